"""XLA raises nothing for a bad value, so the list interface must, before anything is traced."""

import pytest
import torch
from torchvision import tv_tensors

import tpu_detection
from tests.detectors import drawn, tiny_model


def first_box(*box):
    return lambda target: target["boxes"].__setitem__(0, torch.tensor(box))


def change(key, function):
    return lambda target: target.update({key: function(target[key])})


FAULTS = {
    r"Object 1 of image 1 has the label 3, but with num_classes=3": change("labels", lambda x: x + 1),
    r"image 1 has the label -1": change("labels", lambda x: -x),
    r"labels of image 1 are torch.float32": change("labels", torch.Tensor.float),
    r"labels of image 1 have shape \[1\], but must be \[2\]": change("labels", lambda x: x[:1]),
    r"Box 0 of image 1 .* NaN": first_box(0, torch.nan, 5, 5),
    r"Box 0 of image 1 .* infinite": first_box(0, 0, torch.inf, 5),
    r"Box 0 of image 1 .* inverted.*xywh": first_box(40, 40, 10, 10),
    r"Box 0 of image 1 .* empty.*Sanitize": first_box(4, 4, 4, 9),
    r"boxes of image 1 are XYWH": change(
        "boxes", lambda x: tv_tensors.BoundingBoxes(x, format="XYWH", canvas_size=(9, 9))
    ),
    r"boxes of image 1 are a list": change("boxes", torch.Tensor.tolist),
    r"masks of image 1 have shape \[2, 80, 60\], but must be \[2, 60, 80\]": change("masks", lambda x: x.mT),
    r"masks of image 1 hold values from 0 to 255": change("masks", lambda x: x * 255),
    r"image 1 has no 'masks'": lambda target: target.pop("masks"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_target_is_named_before_anything_compiles(device, message):
    model, (images, targets) = tiny_model().to(device), drawn([(60, 80)] * 2, (0, 2))
    FAULTS[message](targets[1])
    # TorchTPU itself compiles to move a tensor that is not contiguous, before the model sees it.
    moved = [
        {key: x.contiguous().to(device) if type(x) is torch.Tensor else x for key, x in each.items()}
        for each in targets
    ]
    tpu_detection.backend.mark_step(device)
    with tpu_detection.audit(lines=False) as report, pytest.raises(tpu_detection.InputError, match=message):
        model([image.to(device) for image in images], moved)
    assert report.compiles == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: ([], []), "empty"),
        (lambda x, y: (x, None), "needs targets"),
        (lambda x, y: (x, y[:1]), "2 images, so targets must be"),
        (lambda x, y: (x[0], y[0]), "single dict"),
        (lambda x, y: ([x[0], x[1].permute(1, 2, 0)], y), r"image 1 has shape \[60, 80, 3\]"),
        (lambda x, y: ([x[0], x[1].numpy()], y), "image 1 is a ndarray"),
        (lambda x, y: ([x[0], x[1] * torch.nan], y), "image 1 has NaN"),
        (lambda x, y: ([x[0], x[1][:2]], y), "Image 1 has 2 channels"),
        (lambda x, y: ([torch.rand(4, 60, 80)] * 2, y), "4 channels, but image_mean has 3"),
        (lambda x, y: (x, [each | {"labels": each["labels"] * 0} for each in y]), "image 0 has the label 0"),
    ],
)
def test_a_bad_call_is_named(call, message):
    with pytest.raises(tpu_detection.InputError, match=message):
        tiny_model()(*call(*drawn([(60, 80)] * 2, (1, 2))))


def test_bad_keypoints_are_named():
    images, targets = drawn([(60, 80)], (2,))
    with pytest.raises(tpu_detection.InputError, match=r"must be \[2, 4, 3\]"):
        tiny_model("keypoint")(images, drawn([(60, 80)], (2,), keypoints=17)[1])
    targets[0]["keypoints"][1, 1, 0] = torch.nan
    with pytest.raises(tpu_detection.InputError, match="Object 1 of image 0 has a NaN"):
        tiny_model("keypoint")(images, targets)


def test_floats_up_to_255_are_refused():
    with pytest.raises(ValueError, match=r"image 0.*0\.\.1"):
        tiny_model().eval()([torch.rand(3, 60, 80) * 255])
