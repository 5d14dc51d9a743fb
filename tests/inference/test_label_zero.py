"""To RetinaNet and FCOS label 0 can be a class."""

import pytest
import torch

from tests.families import retinanet
from tpu_detection import InputError, predict

IMAGE = torch.rand(3, 64, 96, generator=torch.Generator().manual_seed(0))


def sure_of(label, classes):
    model = retinanet(classes).eval()
    layer = model.head.classification_head.cls_logits
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.fill_(-9).view(-1, classes)[:, label] = 3
    return model


@pytest.mark.parametrize(
    ("label", "count", "classes", "name"),
    [(0, 1, None, "0"), (0, 2, ["cat", "dog"], "cat"), (1, 2, ["cat", "dog"], "dog"), (1, 2, ["cat"], "cat")],
)
def test_a_name_for_every_label_makes_zero_a_class(label, count, classes, name):
    model = sure_of(label, count)
    (found,) = predict(model, IMAGE, classes=classes, device="cpu")
    assert list(found.names) == [name] * model.detections_per_img


def test_objects_of_a_nameless_label_zero_are_not_dropped_in_silence():
    model = sure_of(0, 3)
    for classes in (None, ["cat", "dog"]):
        with pytest.raises(InputError, match="label 0"):
            predict(model, IMAGE, classes=classes, device="cpu")
    model.class_names = ["background", "cat", "dog"]
    assert len(predict(model, IMAGE, device="cpu")[0]) == 0
