"""A rewrite that stops matching would only cost speed, so each builder's matches are counted."""

import pytest
import torchvision

import tpu_detection
from tests.detectors import drawn
from tests.families import small_config
from tpu_detection.backend.torchtpu.recorder import record
from tpu_detection.models.build import build_model
from tpu_detection.ops import rewrites
from tpu_detection.runtime.device import open_device

FROZEN_RESNET = {"folded norm": 53, "stem": 2, "pooled stem": 1}
EXPECTED = {
    "fasterrcnn_resnet50_fpn": FROZEN_RESNET | {"resize": 3},
    "maskrcnn_resnet50_fpn": FROZEN_RESNET | {"resize": 3, "maskless ReLU": 8},
    "keypointrcnn_resnet50_fpn": FROZEN_RESNET | {"resize": 4, "maskless ReLU": 8},
    "fasterrcnn_resnet50_fpn_v2": {"stem": 1, "resize": 3},
    "maskrcnn_resnet50_fpn_v2": {"stem": 1, "resize": 3, "maskless ReLU": 8},
    "fasterrcnn_mobilenet_v3_large_fpn": {"folded norm": 46, "stem": 2, "resize": 1},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"folded norm": 46, "stem": 2, "resize": 1},
    "retinanet_resnet50_fpn": FROZEN_RESNET | {"resize": 2},
    "retinanet_resnet50_fpn_v2": {"stem": 1, "resize": 2},
    "fcos_resnet50_fpn": FROZEN_RESNET | {"resize": 2},
    "ssd300_vgg16": {},
    "ssdlite320_mobilenet_v3_large": {"stem": 1},
}


def test_every_builder_is_counted():
    assert (
        EXPECTED.keys()
        == set(torchvision.models.list_models(torchvision.models.detection))
        <= set(tpu_detection.__all__)
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_the_rewrites_match(name, chip):
    model = build_model(small_config(name, model={"weights_backbone": "never/loaded"}), 3, load_weights=False)
    images, targets = model.pad(*drawn([(64, 96)] * 2, (1, 1), keypoints=17))
    rewrites.applied.clear()
    with open_device(chip.type, "bf16").computing():
        if chip.type == "tpu":  # It would run every op, where torch_xla only traces.
            record(model.to(chip), (images.to(chip), targets.to(chip)))
        else:
            model.to(chip)(images.to(chip), targets.to(chip))
    assert +rewrites.applied == EXPECTED[name]
