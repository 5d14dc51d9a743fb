import numpy as np
import torch
from torchvision.ops import masks_to_boxes

from tpu_detection import InputSpec
from tpu_detection.data.augmentation.crops import IouCrop, ZoomOut
from tpu_detection.data.loading.examples import Example


def test_boxes_follow_their_pixels():
    image, boxes = torch.zeros(3, 60, 90, dtype=torch.uint8), torch.tensor([[5.0, 5, 40, 30], [50, 20, 85, 55]])
    image[0, 5:30, 5:40], image[0, 20:55, 50:85] = 1, 2
    areas, counts = set(), set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        zoomed = ZoomOut(1, (0.5,) * 3)(Example(image, boxes, torch.tensor([1, 2])), [], rng, 0)
        changed = IouCrop()(zoomed, [], rng, 0)
        painted = masks_to_boxes(changed.image[0] == changed.labels[:, None, None]) + torch.tensor([0, 0, 1, 1])
        assert changed.boxes.equal(painted)
        areas.add(changed.image[0].numel()), counts.add(len(painted))
    assert counts == {1, 2} and min(areas) < 60 * 90 < max(areas) / 4


def test_zooming_out_of_a_large_image_takes_no_more_pixels_than_the_closest_crop_needs():
    example = Example(torch.ones(3, 600, 600, dtype=torch.uint8), torch.tensor([[0.0, 0, 600, 600]]), torch.tensor([1]))
    zoomed = ZoomOut(1, (0,) * 3, InputSpec(30, 30))(example, [], np.random.default_rng(0), 0)
    assert 95 < zoomed.image.shape[1] <= 100
    assert zoomed.boxes.round().equal(masks_to_boxes(zoomed.image[:1]) + torch.tensor([0, 0, 1, 1]))
