import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import masks_to_boxes

from tpu_detection import InputSpec
from tpu_detection.config import AugmentConfig
from tpu_detection.core.records import Annotation
from tpu_detection.core.rle import MaskCrop, from_pixels
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.loading.mask_rasters import RASTER, rasterise
from tpu_detection.data.masks import decode_crop

CANVAS = (96, 128)


def two_rectangles():
    """Each is white, with a keypoint just inside its left edge and one inside its right."""
    boxes = torch.tensor([[20.0, 10, 80, 70], [120, 90, 190, 140]])
    masks = np.zeros((2, 150, 200), np.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.int().tolist(), strict=True):
        mask[y1:y2, x1:x2] = 1
    image = torch.from_numpy(masks.max(axis=0) * 255).expand(3, -1, -1)
    keypoints = torch.tensor([[[35.0, 40, 2], [65, 40, 2]], [[135, 115, 2], [175, 115, 1]]])
    return Example(image, boxes, torch.tensor([1, 2]), list(map(MaskCrop.of, masks)), keypoints)


def augmented(example, seed=0, flip_order=(1, 0), **settings):
    augment = Augmenter(AugmentConfig(**settings), InputSpec(96, 128), flip_order)
    return augment(iter([example]), CANVAS, np.random.default_rng(seed), 0)


def pasted(raster, window, size):
    x1, y1, x2, y2 = window.int().tolist()
    canvas = torch.zeros(max(size[0], y2), max(size[1], x2))
    canvas[y1:y2, x1:x2] = interpolate(raster[None, None] / 255, (y2 - y1, x2 - x1), mode="bilinear")
    return canvas[: size[0], : size[1]]


@pytest.mark.parametrize("flip", [0, 1])
def test_plain_resizing_is_torchvisions(flip):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (3, 150, 200), generator=generator, dtype=torch.uint8)
    masks = torch.zeros(1, 150, 200, dtype=torch.uint8)
    masks[0, 30:120, 40:170] = torch.randint(2, (90, 130), generator=generator)
    example = Example(
        image, torch.tensor([[40.0, 30, 170, 120]]), torch.tensor([1]), list(map(MaskCrop.of, masks.numpy()))
    )
    ours, target = augmented(example, horizontal_flip=flip)

    stock = {"boxes": example.boxes, "masks": masks}
    if flip:
        image, stock = image.flip(2), {"boxes": torch.tensor([[30.0, 30, 160, 120]]), "masks": masks.flip(2)}
    theirs, stock = GeneralizedRCNNTransform(96, 128, [0] * 3, [1] * 3).resize(image.float(), stock)
    torch.testing.assert_close(ours.float(), theirs, atol=1.01, rtol=0)
    torch.testing.assert_close(target["boxes"], stock["boxes"])
    assert torch.equal(pasted(target["masks"][0], target["mask_windows"][0], CANVAS), stock["masks"][0].float())


@pytest.mark.parametrize(
    "settings",
    [{"vertical_flip": 0.5}, {"scale_jitter": (0.5, 1.8)}, {"large_scale_jitter": 128}, {"color_jitter": 0.2}],
    ids=lambda settings: next(iter(settings)),
)
def test_pixels_boxes_masks_and_keypoints_stay_aligned(settings):
    images = set()
    for seed in range(25):
        image, target = augmented(two_rectangles(), seed, **settings)
        images.add(image.numpy().tobytes())
        assert image.shape[1] <= CANVAS[0] and image.shape[2] <= CANVAS[1]
        for box, raster, window, keypoints in zip(
            target["boxes"], target["masks"], target["mask_windows"], target["keypoints"], strict=True
        ):
            mask = pasted(raster, window, image.shape[1:]) > 0.5
            if (box[2:] - box[:2]).min() < 5:
                continue
            extent = masks_to_boxes(mask[None])[0] + torch.tensor([0, 0, 1, 1])
            torch.testing.assert_close(extent, box, atol=2, rtol=0)
            assert image[0][mask].float().median() > 150
            for x, y, _ in keypoints[keypoints[:, 2] > 0].int().tolist():
                assert mask[y, x]
    assert len(images) > 3


def test_a_mirror_swaps_left_and_right_and_two_do_not():
    _, once = augmented(two_rectangles(), horizontal_flip=1)
    _, twice = augmented(two_rectangles(), horizontal_flip=1, vertical_flip=1)
    torch.testing.assert_close(once["keypoints"][1], torch.tensor([[16, 73.6, 1], [41.6, 73.6, 2]]))
    torch.testing.assert_close(twice["keypoints"][1], torch.tensor([[41.6, 22.4, 2], [16, 22.4, 1]]))


def test_keypoints_without_mirror_pairs_are_not_flipped():
    _, target = augmented(two_rectangles(), flip_order=None, horizontal_flip=1, vertical_flip=1)
    torch.testing.assert_close(target["boxes"], two_rectangles().boxes * 0.64)


def test_an_object_outside_the_crop_is_dropped_from_every_field():
    targets = [augmented(two_rectangles(), seed, scale_jitter=(3, 3))[1] for seed in range(10)]
    assert min(len(target["boxes"]) for target in targets) < 2
    assert all(len({len(value) for value in target.values()}) == 1 for target in targets)


def test_an_image_without_objects():
    empty = Example(two_rectangles().image, torch.zeros(0, 4), torch.zeros(0), [], torch.zeros(0, 2, 3))
    _, target = augmented(empty, horizontal_flip=1)
    assert target["masks"].shape == (0, RASTER, RASTER)


def test_a_large_mask_keeps_its_area_and_a_border():
    y, x = np.mgrid[:700, :900]
    mask = ((y - 350) / 300) ** 2 + ((x - 500) / 333) ** 2 < 1
    raster, window = map(torch.tensor, rasterise(MaskCrop.of(mask), np.arange(700), np.arange(900)))
    cell_area = (window[2:] - window[:2]).prod() / RASTER**2
    assert raster.sum() / 255 * cell_area == pytest.approx(mask.sum(), rel=1e-4)
    assert raster[2:-2, 2:-2].sum() == raster.sum()


@pytest.mark.parametrize("share", [0, 0.02, 0.3, 1])
def test_a_crop_decoded_from_runs_holds_the_whole_mask(share):
    for pixels in np.random.default_rng(0).random((50, 5, 7)) < share:
        crop = decode_crop(Annotation(1, (0, 0, 7, 5), 1, segmentation=from_pixels(pixels)), 5, 7)
        height, width = crop.pixels.shape
        assert np.array_equal(pixels[crop.top : crop.top + height, crop.left : crop.left + width], crop.pixels)
        assert crop.pixels.sum() == pixels.sum()
