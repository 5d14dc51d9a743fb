"""The base of the detectors that subclass torchvision's, and so share its constructors and state dicts."""

from collections.abc import Iterator
from typing import NoReturn

from torch import Tensor, nn
from torchvision.models.detection import _utils
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import boxes

from tpu_detection.core.specs import InputSpec, Resampling
from tpu_detection.errors import InputError
from tpu_detection.models.common.stock_checks import patched_functions, refuse, require_stock, skipped_code
from tpu_detection.models.detector import Detector

_TRANSFORM_STEPS = ("forward", "normalize", "batch_images", "postprocess")


class DropInDetector(Detector):
    """torchvision's `transform` and other parts stay in place as settings. They are read at every call."""

    backbone: nn.Module
    transform: GeneralizedRCNNTransform

    @property
    def inputs(self) -> InputSpec:  # type: ignore[override]
        transform, first = self.transform, next(self.backbone.parameters(), None)
        # torchvision spreads a single mean over all channels.
        channels = first.shape[1] if first is not None and first.dim() == 4 else 1
        mean, std = (tuple(map(float, each)) for each in (transform.image_mean, transform.image_std))
        count = max(len(mean), len(std)) if max(len(mean), len(std)) > 1 else channels
        return InputSpec(
            min_size=transform.min_size if isinstance(transform.min_size, int) else tuple(transform.min_size),
            max_size=transform.max_size,
            fixed_size=transform.fixed_size and (transform.fixed_size[1], transform.fixed_size[0]),
            multiple=transform.size_divisible,
            mean=mean * count if len(mean) == 1 else mean,
            std=std * count if len(std) == 1 else std,
            resampling=Resampling(),  # torch.compile cannot trace the default, which is an instance.
        )

    def resize(self, image: Tensor, target: dict[str, Tensor] | None) -> tuple[Tensor, dict[str, Tensor] | None]:
        return self.transform.resize(image, target)

    def check_changes(self) -> None:
        self.check_parts()
        refuse(self.ignored_changes(), training=self.training)

    def check_for_trainer(self) -> None:
        resizing = skipped_code("transform", self.transform, GeneralizedRCNNTransform, ["resize"])
        refuse([*self.ignored_changes(), *resizing])

    def check_parts(self) -> None:
        """Refuse, by name, a swapped part that cannot be made static."""
        require_stock("transform", self.transform, GeneralizedRCNNTransform, _TRANSFORM_STEPS)

    def ignored_changes(self) -> Iterator[str]:
        """Yield the user's patches and hooks on those parts of torchvision that this model does not run."""
        yield from skipped_code(
            "transform", self.transform, GeneralizedRCNNTransform, _TRANSFORM_STEPS, is_called=False
        )
        yield from skipped_code("", None, _utils.Matcher, ("__call__", "set_low_quality_matches_"))
        yield from skipped_code("", None, _utils.BoxCoder, ("encode", "encode_single", "decode", "decode_single"))
        yield from patched_functions(boxes, "box_iou", "batched_nms", "clip_boxes_to_image", "remove_small_boxes")

    def convert_parts(self) -> None:
        """Convert the parts of a torchvision model that has just been given this class."""

    def restore_parts(self, stock: nn.Module) -> None:
        """Undo `convert_parts` on a copy that has torchvision's class again."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise InputError("TorchScript cannot compile this model. Script tpu_detection.to_torchvision(model) instead.")
