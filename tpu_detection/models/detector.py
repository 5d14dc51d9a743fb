"""The interface between a detector and everything that trains, runs or exports it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from tpu_detection.core.canvas import Size
from tpu_detection.core.resizing import as_stored, resize_to_floats
from tpu_detection.core.specs import InputSpec, OutputSpec
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.credentials import without_secrets
from tpu_detection.errors import InputError
from tpu_detection.models.eager_rewrites import eager_rewrites
from tpu_detection.models.list_api import pad_inputs, run_on_lists
from tpu_detection.ops.boxes import fill_padding
from tpu_detection.ops.rewrites import tpu_rewrites
from tpu_detection.ops.select import positions

BACKGROUND = "__background__"


class Detector(nn.Module):
    """A detector whose shapes depend only on those of its input, so that it compiles once.

    A subclass sets `inputs` and `outputs`, and implements `losses` and `detect`. It can then be called as
    torchvision's detectors are, and passed to `train`. docs/add-a-detector.md has an example.
    """

    inputs: InputSpec
    outputs: OutputSpec
    score_threshold: float = 0.05
    """`detect` keeps the detections that score above it."""
    canvases: Sequence[Size] | None = None
    """The (height, width) sizes that lists of images are padded to. None derives them from `inputs`."""
    canvas_fallback: bool = False
    """Whether a batch that fits none of `canvases` gets a default one, instead of an error. `load` sets it."""
    object_slots: int = 128
    """How many objects each image's targets are padded to. It doubles when an image has more."""
    head_slots: int | None = None
    """In training, an R-CNN's mask or keypoint head takes a random sample of at most so many RoIs of each image."""
    class_names: Sequence[str] = ()
    """The name of each label, from 0. `load` and `train` set it."""
    trained_checkpoint: str | None = None
    """Where `load` or `train` took the weights from."""
    trained_images: Mapping[str, Any] | None = None
    """Digests of the images that the weights were trained on, which `evaluate` and `train` keep out of scores."""
    trained_scale: tuple[float, float, float] | None = None
    """The 5th, 50th and 95th percentiles of the factor by which that run resized its images."""
    trained_data: Mapping[str, Any] | None = None
    """That run's `data` section, which says how it prepared its images."""
    trained_tile: int | None = None
    """The side of that run's tiles. In evaluation mode a call on lists refuses a larger image, unless this is None."""
    trained_thresholds: Mapping[str, Any] | None = None
    """The score thresholds with the best F1 on that run's validation images, which `score_threshold="auto"` uses."""
    class_layers: ClassVar[Mapping[str, int]] = {}
    """Maps a pattern for each layer with per-class outputs to the number of adjacent outputs that a class has.

    Training from other weights keeps the outputs of each class with the same name.
    """
    background_has_a_row: ClassVar[bool] = True
    """True if those outputs begin with label 0. Otherwise they begin with label 1, and extra rows may end them."""
    most_objects: int | None = None
    """How many of an image's objects it can learn from, if that is limited."""
    optimizer_settings: Mapping[str, Any] = {}
    """Defaults for a config's `optimizer` section, which `train` uses when it is passed this model."""

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        """Return scalar losses, whose sum is minimised. Slots of `targets` that are not `valid` must not count."""
        raise NotImplementedError(f"{type(self).__name__} needs a method losses(images, targets).")

    def detect(self, images: ImageBatch) -> Instances:
        """Return boxes in canvas pixels, with labels and scores, best first, in `outputs.max_detections` slots."""
        raise NotImplementedError(f"{type(self).__name__} needs a method detect(images).")

    def backbone_parameters(self) -> Iterable[nn.Parameter]:
        """Return the weights that `optimizer.backbone_lr_scale` applies to: those of `backbone`, without its FPN."""
        backbone = getattr(self, "backbone", nn.Identity())
        return getattr(backbone, "body", backbone).parameters()

    def rate_scale(self, name: str) -> float:
        """Return an extra factor on the learning rate of the parameter with that name."""
        return 1

    def forward(self, images: Any, targets: Any = None) -> Any:
        """Return the losses in training mode, and the detections otherwise.

        With lists of images and targets this behaves as torchvision's detectors do. With an `ImageBatch` and
        `Instances` it is `forward_padded`.
        """
        if isinstance(images, ImageBatch):
            return self.forward_padded(images, targets)
        return run_on_lists(self, images, targets)

    def pad(
        self, images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]] | None = None
    ) -> tuple[ImageBatch, Instances | None]:
        """Check, resize and pad torchvision's lists on the host, for a call on padded batches."""
        if not torch.compiler.is_dynamo_compiling():
            self.check_changes()  # Under torch.compile, the call on the padded batch skips this check.
        return pad_inputs(self, images, targets)

    def forward_padded(self, images: ImageBatch, targets: Instances | None = None) -> dict[str, Tensor] | Instances:
        """Call `losses` or `detect` with a TPU's kernels. This neither resizes the images nor checks their values."""
        if not torch.compiler.is_dynamo_compiling():  # Dynamo cannot tell whose method a part has.
            self.check_changes()
        device = images.pixels.device
        with tpu_rewrites(device), eager_rewrites(self, device):
            return self.losses(images, self._ground_truth(targets)) if self.training else self.detect(images)

    def __getstate__(self) -> dict[str, Any]:
        """Leave any URL's password or token out of a pickle, which may be passed on."""
        place = self.trained_checkpoint
        return super().__getstate__() | ({"trained_checkpoint": without_secrets(place)} if place else {})

    def check_changes(self) -> None:
        """Raise InputError if the user has changed the model in a way that it cannot honour."""

    def most_positives(self) -> int | None:
        """Return the most positive RoIs of an image that `head_slots` samples from, or None if it has no effect."""
        return None

    def check_for_trainer(self) -> None:
        """Raise InputError for a change that `train` would lose, since other processes load the images and train."""

    def normalize(self, images: ImageBatch) -> Tensor:
        """Return the pixels [B, C, H, W], normalised as `inputs` says, with zeros in the padding."""
        pixels, spec = images.pixels.float() / 255 if images.pixels.dtype == torch.uint8 else images.pixels, self.inputs
        if spec.channels not in (1, pixels.shape[1]) and pixels.shape[1] != 1:
            raise InputError(
                f"The images have {pixels.shape[1]} channels, but image_mean has {spec.channels}. Convert them to "
                "RGB, or pass image_mean and image_std with one value per channel and replace the first convolution."
            )
        mean, std = (pixels.new_tensor(each)[:, None, None] for each in (spec.mean, spec.std))
        height, width = images.sizes[:, None, None, None].unbind(-1)
        inside = (positions(pixels.shape[2], pixels)[:, None] < height) & (positions(pixels.shape[3], pixels) < width)
        return torch.where(inside, (pixels - mean) / std, 0)

    def resize(self, image: Tensor, target: dict[str, Tensor] | None) -> tuple[Tensor, Any]:
        """Resize one image of a list and its target, on the host."""
        spec, sides = self.inputs, self.inputs.min_sizes
        drawn = sides[int(torch.randint(len(sides), ()))] if self.training and len(sides) > 1 else None
        size = spec.resized((image.shape[1], image.shape[2]), drawn)
        if target is not None:
            transform = GeneralizedRCNNTransform(sides, spec.max_size, spec.mean, spec.std, fixed_size=size[::-1])
            target = transform.eval().resize(image[:1], target)[1]
        # The image gets the same pixels as from its file, whether or not the user has made floats of it.
        pixels = as_stored(image) if spec.resampling.antialias else image
        return resize_to_floats(pixels, size, spec.resampling), target

    def _ground_truth(self, targets: Instances | None) -> Instances:
        if targets is None:
            raise InputError("In training mode the model needs targets. Call model.eval() first to get detections.")
        spec = self.outputs
        for field, is_needed in ("labels", True), ("masks", spec.masks), ("keypoints", spec.num_keypoints is not None):
            if is_needed and getattr(targets, field, None) is None:
                raise InputError(f"This model trains on {field}. Pass targets as Instances that have them.")
        return targets._replace(boxes=fill_padding(targets.boxes, targets.valid))
