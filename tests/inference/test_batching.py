from functools import partial

import numpy as np
import pytest
import torch
from faster_coco_eval import mask as coco_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.transforms.functional import to_pil_image, to_tensor

from tests.detectors import drawn, oracle, tiny_model
from tests.detrs import small_detr
from tpu_detection.inference.batching import PaddedPredictor, _encode_mask
from tpu_detection.runtime.audit import audit
from tpu_detection.runtime.device import open_device

LANDSCAPE, PORTRAIT = (150, 200), (90, 60)


def pictures(*sizes):
    return [to_pil_image(image) for image in drawn(sizes, [2] * len(sizes))[0]]


def predict(model, images, device="cpu", canvases=None, batch_size=2):
    predictor = PaddedPredictor.of(model, open_device(device, "fp32"), canvases=canvases, batch_size=batch_size)
    return list(predictor.predict(enumerate(images)))


@pytest.mark.parametrize("kind", ["box", "mask", "keypoint"])
def test_each_image_comes_out_once_as_torchvision_detects_it_alone(kind):
    model = tiny_model(kind).eval()
    images = pictures(LANDSCAPE, PORTRAIT, LANDSCAPE, (120, 200))
    results = predict(model, images)
    assert sorted(key for key, _ in results) == [0, 1, 2, 3]
    for key, found in results:
        pixels = [to_tensor(images[key])]
        with torch.no_grad():
            (expected,) = oracle(model, pixels).eval()(pixels)
        assert [each.label for each in found] == expected["labels"].tolist() != []
        np.testing.assert_allclose([each.box for each in found], expected["boxes"], atol=1e-2)
        np.testing.assert_allclose([each.score for each in found], expected["scores"], atol=1e-4)
        if kind == "mask":
            masks = np.array([coco_mask.decode(each.mask) for each in found])
            assert (masks != (expected["masks"][:, 0] > 0.5).numpy()).sum() < 1e-3 * masks.sum()
        if kind == "keypoint":
            points = torch.cat([expected["keypoints"][..., :2], expected["keypoints_scores"][..., None]], 2)
            np.testing.assert_allclose([each.keypoints for each in found], points, atol=1e-2)


def test_a_partial_batch_does_not_compile_again(xla):
    model = tiny_model("box", classes=7)  # A program that no other test has compiled.
    with audit(lines=False) as report:
        results = predict(model, pictures(*[LANDSCAPE] * 3), "xla")
        report.step()
    assert (len(results), report.compiles, report.fallback_count) == (3, 1, 0)


@pytest.mark.parametrize("size", [PORTRAIT, (1, 1), (3, 2000)])
def test_any_shape_works_with_canvases_that_were_chosen_for_others(size):
    image = pictures(LANDSCAPE)[0].resize(size[::-1])
    ((_, found),) = predict(tiny_model(), [image], canvases=[(128, 160)], batch_size=1)
    assert all(each.mask["size"] == list(size) for each in found)
    assert found or size[0] == 3


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_an_image_with_no_detections_is_still_returned(kind):
    assert predict(tiny_model(kind, box_score_thresh=1.0), pictures(LANDSCAPE)) == [(0, [])]


@pytest.mark.parametrize("box", [(0, 0, 50, 40), (3.7, 9.2, 21.4, 39.9), (50, 40, 50, 40), (7, 0, 7.2, 40)])
def test_a_mask_has_exactly_the_pixels_that_torchvision_pastes(box):
    probabilities = torch.rand(1, 28, 28, generator=torch.Generator().manual_seed(0)) ** 0.5
    box = torch.tensor(box, dtype=torch.float32)
    expected = paste_masks_in_image(probabilities[None], box[None], (40, 50))[0, 0] > 0.5
    np.testing.assert_array_equal(coco_mask.decode(_encode_mask(probabilities, box, (40, 50))), expected)


@pytest.mark.parametrize(("new_model", "count"), [(tiny_model, 6), (partial(small_detr, "rf_detr_seg"), 10)])
def test_the_masks_of_a_large_image_are_never_held_together(new_model, count):
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal largest
            result = function(*args, **kwargs or {})
            largest = max(largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    image = pictures(LANDSCAPE)[0].resize((2000, 1500))
    with Watch():
        ((_, found),) = predict(new_model(), [image], batch_size=1)
    assert len(found) == count and largest < 2 * 2000 * 1500
