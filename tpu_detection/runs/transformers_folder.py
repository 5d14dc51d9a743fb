"""A model that transformers saved, in a folder or at hf://OWNER/NAME, read as if it were a checkpoint."""

import logging
import re
from pathlib import Path

from torch import Tensor

from tpu_detection.config import Config, DataConfig
from tpu_detection.config.model import IMAGENET
from tpu_detection.data.reading.remote import local_copy
from tpu_detection.export import manifest as export
from tpu_detection.models.detr.saved import CONFIG, PROCESSOR, read_saved
from tpu_detection.models.downloads import download
from tpu_detection.runs.checkpoint import Manifest
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

_REPOSITORY = re.compile(r"(?:hf://|https://huggingface\.co/)([\w.-]+(?:/[\w.-]+)?)")
_WAY_OUT = (
    "Check the name, the connection and, for a private model, `hf auth login`. Offline, give a folder that "
    "`save_pretrained` wrote."
)
_FILES = (CONFIG, export.MANIFEST, "model.safetensors", "pytorch_model.bin")


def find_transformers_folder(place: Location) -> Path | None:
    """None where `place` is something else. Of a repository on the Hub, this fetches only the JSON files."""
    if named := _REPOSITORY.fullmatch(place.text):
        return _from_hub(named[1], place)
    if place.text.startswith(("http://", "https://")):
        return None
    folder = place.parent if place.name in _FILES else place
    names = folder.names()
    has_weights = any(name.startswith(("model", "pytorch_model")) for name in names)
    return local_copy(folder.text) if CONFIG in names and (has_weights or PROCESSOR in names) else None


def read_transformers_folder(place: Location, folder: Path) -> tuple[Location, Manifest, dict[str, Tensor]]:
    named = _REPOSITORY.fullmatch(place.text)
    settings, model = read_saved(folder, str(place), named and named[1])
    settings = settings.model_copy(update={"weights": place.text if named else str(folder), "base_weights": IMAGENET})
    # One of our own exports also says how its run prepared the images.
    own = export.read_export_manifest(folder) if (folder / export.MANIFEST).is_file() else None
    data, scale = (own.data, own.scale) if own else (DataConfig(), None)
    manifest = Manifest(
        step=0,
        classes=tuple(model.class_names[1:]),
        keypoints=None,
        config=Config(model=settings, data=data),
        scale=scale,
    )
    logger.info("Loaded a %s with %d class(es) from %s.", settings.name, len(manifest.classes), place)
    return Location.of(folder), manifest, model.state_dict()


def _from_hub(repository: str, place: Location) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name))
        except errors.LocalEntryNotFoundError:
            # A lost connection must not pass for a model without a processor. The cache remembers a file's absence.
            if name == CONFIG or (not constants.HF_HUB_OFFLINE and try_to_load_from_cache(repository, name) is None):
                raise
        except errors.EntryNotFoundError:
            pass
        return None

    source = f"{place} from the Hugging Face Hub"
    if (config := download(source, lambda: fetch(CONFIG), _WAY_OUT)) is None:
        return None  # The repository may hold a run.
    download(source, lambda: fetch(PROCESSOR), _WAY_OUT)
    return config.parent
