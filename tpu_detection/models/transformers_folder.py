"""Read and write a model as transformers saves it, in a folder or at hf://OWNER/NAME."""

import importlib.util
import re
from pathlib import Path

from tpu_detection.config import parse_config
from tpu_detection.config.families.registry import MODELS
from tpu_detection.config.model import IMAGENET, ModelConfig
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.detr.convert import take_over
from tpu_detection.models.detr.saved import CONFIG, PROCESSOR, read_saved, read_settings, require_processor, write_saved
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
    settings = _starting_from(place.text if named else str(folder), settings)
    return settings, take_over(stock, settings)


def read_transformers_settings(place: Location, folder: Path) -> tuple[ModelConfig, list[str]]:
    """Return the settings and the classes of the model at `place`, from a local copy of only its JSON files."""
    settings, classes = read_settings(folder, str(place))
    return _starting_from(place.text, settings), classes


def published_settings(place: Location) -> ModelConfig | None:
    """Return the settings of a published size of a DETR without asking the Hub. Return None for any other place.

    They come from the Hub's cache if an earlier run left its files there, and otherwise from our table of sizes.
    """
    named = _REPOSITORY.fullmatch(place.text)
    sizes = (kind for kind in MODELS.values() if named and kind.size_of and kind.hub_weights == f"hf://{named[1]}")
    if not (named and (kind := next(sizes, None))):
        return None
    from huggingface_hub import try_to_load_from_cache

    config, processor = (try_to_load_from_cache(named[1], name) for name in (CONFIG, PROCESSOR))
    if isinstance(config, str) and processor is not None and importlib.util.find_spec("transformers"):
        return read_transformers_settings(place, Path(config).parent)[0]
    options = {"architecture": dict(kind.layers), "resize": getattr(kind.options, "usual_resize", None)}
    options |= {"min_size": kind.inputs.min_size, "max_size": kind.inputs.max_size}
    settings = parse_config({"model": {"name": kind.size_of, "options": options}}, str(place)).model
    return _starting_from(place.text, settings.model_copy(update={"resampling": settings.usual_resampling}))


def _starting_from(weights: str, settings: ModelConfig) -> ModelConfig:
    return settings.model_copy(update={"weights": weights, "base_weights": IMAGENET})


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
