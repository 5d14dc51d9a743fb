"""Read and write a model as transformers saves it, in a folder or at hf://OWNER/NAME."""

import re
from pathlib import Path

from tpu_detection.config.model import IMAGENET, ModelConfig
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.detr.convert import take_over
from tpu_detection.models.detr.saved import CONFIG, PROCESSOR, read_saved, require_processor, write_saved
from tpu_detection.models.downloads import download
from tpu_detection.storage.location import Location

__all__ = ["require_processor", "write_saved"]

_REPOSITORY = re.compile(r"(?:hf://|https://huggingface\.co/)([\w.-]+(?:/[\w.-]+)?)")
_WAY_OUT = (
    "Check the name, the connection and, for a private model, `hf auth login`. Offline, give a folder that "
    "`save_pretrained` wrote."
)


def is_transformers_folder(names: list[str]) -> bool:
    """True if `save_pretrained` wrote a folder that holds files with these names."""
    return CONFIG in names and any(name.startswith(("model", "pytorch_model", PROCESSOR)) for name in names)


def read_transformers_folder(place: Location, folder: Path) -> tuple[ModelConfig, SetDetector]:
    """Load the model at `place`, and take over its layers. `folder` is a local copy of at least its JSON files."""
    named = _REPOSITORY.fullmatch(place.text)
    settings, stock = read_saved(folder, str(place), named and named[1])
    settings = settings.model_copy(update={"weights": place.text if named else str(folder), "base_weights": IMAGENET})
    return settings, take_over(stock, settings)


def download_hub_config(place: Location) -> Path | None:
    """Download the JSON files of a model on the Hub, and return their folder. Return None for any other place."""
    if not (named := _REPOSITORY.fullmatch(place.text)):
        return None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name))
        except errors.LocalEntryNotFoundError:
            # Only the Hub can say that a model has no processor. The cache remembers it, for a call that is offline.
            if name == CONFIG or try_to_load_from_cache(repository, name) is None:
                raise
        except errors.EntryNotFoundError:
            pass
        return None

    repository, source = named[1], f"{place} from the Hugging Face Hub"
    if (config := download(source, lambda: fetch(CONFIG), _WAY_OUT)) is None:
        return None  # The repository may hold a run.
    download(source, lambda: fetch(PROCESSOR), _WAY_OUT)
    return config.parent
