"""Give a new run of a published model its size's name, and the settings that its authors trained it with."""

from tpu_detection.config import Config
from tpu_detection.config.families.detr_sizes import published_size
from tpu_detection.config.families.registry import MODELS, base_name
from tpu_detection.config.nested import set_values
from tpu_detection.runs.saved_model import SavedModel
from tpu_detection.training.planning.settings import Origin, Setting, Settings

_NAME, _ARCHITECTURE = "model.name", "model.options.architecture."
_FROZEN_NORMS = "freeze_backbone_batch_norms"


def name_size(settings: Settings, weights: SavedModel | None, earlier: Config | None) -> str | None:
    """Let a name without a size, such as d_fine, stand for the size of the earlier run, or else of the weights.

    Return the name of the weights' model. If their size is none of the published ones, they suit any that is asked for.
    """
    asked, section = settings.get(_NAME), (weights and weights.model) or {}
    if own := section.get("name"):
        architecture = (section.get("options") or {}).get("architecture") or {}
        own = published_size(own, architecture, settings.get("model.weights")) or own
        own = asked if base_name(asked) == own else own
    size = earlier.model.name if earlier else own
    if asked and base_name(size) == asked:
        settings.entries[_NAME] = Setting(size, settings.origin(_NAME))
    return size if asked in (None, base_name(size)) and base_name(size) == base_name(own) else own


def follow_authors(settings: Settings, name: str | None, weights: SavedModel | None, earlier: Config | None) -> None:
    """Set what transformers' configs have otherwise than the authors. A run, also as weights, keeps what it had."""
    if not (kind := MODELS.get(str(settings.get(_NAME, name)))) or (weights and weights.kind != "transformers"):
        return
    values = dict(kind.training)
    if earlier:
        had = getattr(earlier.model.options, "architecture", None) or {}
        values = {key: had.get(key) for key in values}
    elif _FROZEN_NORMS in values and settings.get("model.trainable_backbone_layers") in range(kind.backbone_stages):
        values[_FROZEN_NORMS] = True  # The statistics of a frozen stage must not move either.
    settings.put(Origin.WEIGHTS, set_values(values, _ARCHITECTURE))
