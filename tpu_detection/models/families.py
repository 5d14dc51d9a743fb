"""Tables that tie each family's record in config/families/ to torchvision's classes and builders."""

from types import ModuleType

from torchvision.models import detection, segmentation

from tpu_detection.config.families import dense, rcnn, ssd
from tpu_detection.config.families.registry import family_of
from tpu_detection.models.dense import standalone as dense_standalone
from tpu_detection.models.dense.fcos import FCOS
from tpu_detection.models.dense.retinanet import RetinaNet
from tpu_detection.models.rcnn import standalone as rcnn_standalone
from tpu_detection.models.rcnn.model import FasterRCNN, GeneralizedRCNN, KeypointRCNN, MaskRCNN
from tpu_detection.models.segmentation import FCN, LRASPP, DeepLabV3
from tpu_detection.models.ssd import standalone as ssd_standalone
from tpu_detection.models.ssd.model import SSD

STATIC_CLASSES: dict[type, type] = {
    detection.MaskRCNN: MaskRCNN,
    detection.KeypointRCNN: KeypointRCNN,
    detection.FasterRCNN: FasterRCNN,
    detection.generalized_rcnn.GeneralizedRCNN: GeneralizedRCNN,
    detection.RetinaNet: RetinaNet,
    detection.FCOS: FCOS,
    detection.ssd.SSD: SSD,
    segmentation.FCN: FCN,
    segmentation.DeepLabV3: DeepLabV3,
    segmentation.LRASPP: LRASPP,
}
"""Our class for each of torchvision's. A subclass comes before its base."""
_STANDALONE = {rcnn.FAMILY: rcnn_standalone, dense.FAMILY: dense_standalone, ssd.FAMILY: ssd_standalone}


def standalone_module(name: str) -> ModuleType:
    """Return the module that builds the model of that name from torchvision's own classes."""
    return _STANDALONE[family_of(name)]
