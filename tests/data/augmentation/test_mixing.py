from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import masks_to_boxes

from tests.data.augmentation.test_augmenter import pasted
from tpu_detection import InputSpec
from tpu_detection.config import AugmentConfig, parse_config
from tpu_detection.core.records import Annotation, LostImage, Record, Split
from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.augmentation import objects
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.augmentation.rotation import rotated
from tpu_detection.data.loading.batch_maker import BatchMaker
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.loading.loader import load_batches
from tpu_detection.data.training_data import TrainingData

CANVAS = (64, 96)
INPUTS = InputSpec(64, 96, mean=(0,) * 5, std=(1,) * 5)
EVERYTHING = {"mosaic": 0.5, "copy_paste": 0.5, "rotation": 20, "shift": 0.1, "scale_jitter": (0.7, 1.4)}


def discs(number, count=3):
    """Return an image of five bands with discs that have their label as their value, and a keypoint at their centre."""
    y, x = np.mgrid[:64, :96] + 0.5
    centres = [(16 + 32 * each, 16 + (number * 7 + each * 11) % 32) for each in range(count)]
    masks = torch.tensor(np.array([np.hypot(x - cx, y - cy) < 12 for cx, cy in centres])).view(count, 64, 96).bool()
    labels = torch.arange(count) + 1 + 3 * number
    image = (masks * labels[:, None, None]).sum(0).byte().expand(5, -1, -1)
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    keypoints = torch.tensor([(*each, 2.0) for each in centres]).view(count, 1, 3)
    return Example(image, boxes, labels, map(MaskCrop.of, masks.numpy()), keypoints)


def augmented(seed, room=16, examples=None, **settings):
    examples = examples or (discs(number, 0 if (seed + number) % 5 == 0 else 3) for number in range(5))
    return Augmenter(AugmentConfig(**settings), INPUTS, (0,), room=room)(
        examples, CANVAS, np.random.default_rng(seed), 0
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"mosaic": 1},
        {"copy_paste": 1},
        {"rotation": 180},
        {"shift": 0.5},
        {"random_crop": 1},
        {"zoom_out": 0.3, "iou_crop": 0.8},
        EVERYTHING,
    ],
    ids=" ".join,
)
def test_every_label_lies_on_its_own_pixels(settings):
    images = set()
    for seed in range(12):
        image, target = augmented(seed, **settings)
        images.add(image.numpy().tobytes())
        assert len(image) == 5 and image.shape[1] <= CANVAS[0] and image.shape[2] <= CANVAS[1]
        fields = (target[key] for key in ("boxes", "labels", "masks", "mask_windows", "keypoints"))
        for box, label, raster, window, ((x, y, shown),) in zip(*fields, strict=True):
            mask = pasted(raster, window, image.shape[1:]) > 0.5
            torch.testing.assert_close(masks_to_boxes(mask[None])[0] + torch.tensor([0, 0, 1, 1]), box, atol=1, rtol=0)
            assert image[4][mask].median() == label
            assert 0 <= x <= image.shape[2] and 0 <= y <= image.shape[1]
            if shown and "copy_paste" not in settings:
                assert box[0] - 1 <= x <= box[2] + 1 and box[1] - 1 <= y <= box[3] + 1
    assert len(images) > 6


@pytest.mark.parametrize("key", ["mosaic", "copy_paste"])
def test_what_has_no_slot_leaves_no_pixels_and_objects_keep_their_scale(key):
    counts = []
    for seed in range(20):
        image, target = augmented(seed, room=4, **{key: 1})
        counts.append(len(target["labels"]))
        areas = image[0].flatten().bincount(minlength=16)
        areas[[0, *target["labels"].tolist()]] = 0
        assert areas.max() < 0.25 * np.pi * 12**2
        assert ((target["boxes"][:, 2:] - target["boxes"][:, :2]) <= 24).all()
    assert max(counts) == 4


def test_a_sliver_loses_its_label_and_a_small_whole_object_keeps_it():
    boxes = torch.tensor([[0.0, 0, 21, 10], [10, 20, 30, 30], [40, 40, 41, 41]])
    example = Example(torch.zeros(3, 64, 96), boxes, torch.tensor([1, 2, 3]))
    assert objects.cropped(example, 0, 20, (64, 64)).boxes.tolist() == [[0, 20, 10, 30], [20, 40, 21, 41]]


def test_the_box_of_a_round_object_does_not_grow_with_rotation():
    turned = rotated(replace(discs(2), masks=None), 45, 0, 0, INPUTS.mean)
    torch.testing.assert_close(turned.boxes[1], rotated(discs(2), 45, 0, 0, INPUTS.mean).boxes[1], atol=1, rtol=0)


def test_only_the_images_that_are_used_are_read():
    unread = set()
    for seed in range(16):
        examples = iter([discs(number) for number in range(5)])
        augmented(seed, examples=examples, mosaic=0.5, copy_paste=0.5)
        unread.add(len(list(examples)))
    assert unread == {0, 1, 3, 4}


def run_of(model, **augment):
    """Return the data and config of six images. The last is lost."""
    three = (Annotation(1, (0, 0, 9, 9), 81),) * 3
    records = (*(Record(each, Path("a"), *CANVAS, three) for each in range(5)), LostImage(5, Path("a"), *CANVAS, ()))

    def read(record):
        example = discs(record.image_id)
        return Example(example.image[:3], example.boxes, example.labels)

    split = Split(records, ("a",), (1,))
    config = parse_config({"model": model, "data": {"object_slots": 8}, "augment": augment}, "The config")
    return TrainingData("box", split, split, read), config


def batches(data, config, steps, part=range(2), total=12):
    make = BatchMaker(data.read, data.augmenter(config, 3, total), 0, data.slot_counts(config), data.blank)
    return [each for (each,) in load_batches(make, data.examples, BatchOrder([CANVAS] * 6, 2, 0), steps, [part])]


STRETCHED = {"name": "rt_detr_v2", "options": {"min_size": 64, "max_size": 96, "architecture": {"num_queries": 100}}}


@pytest.mark.parametrize(("plain_epochs", "total", "first_plain"), [(1, 12, 9), (1, 10, 7), (5, 8, 4)])
def test_the_last_epochs_get_the_batches_of_a_run_that_only_flips(plain_epochs, total, first_plain):
    varied = run_of(STRETCHED, mosaic=1, size_factors=[2], plain_epochs=plain_epochs)
    pairs = zip(*(batches(*each, range(total), total=total) for each in (varied, run_of(STRETCHED))), strict=True)
    assert [one[0].pixels.equal(other[0].pixels) for one, other in pairs] == [
        each >= first_plain for each in range(total)
    ]


def test_sizes_and_mosaics_are_the_same_after_resuming_and_on_every_host():
    run = run_of(STRETCHED, mosaic=0.5, rotation=10, size_factors=[0.5, 1, 2])
    whole = batches(*run, range(12))
    # At half the size there would be fewer cells than queries.
    assert {tuple(images.pixels.shape[2:]) for images, _ in whole} == {CANVAS, (128, 192)}
    assert all((images.sizes == torch.tensor(images.pixels.shape[2:])).all() for images, _ in whole)
    assert {targets.valid.shape[1] for _, targets in whole} == {8}
    for (images, targets), (own, own_targets) in zip(whole[5:], batches(*run, range(5, 12), range(1, 2)), strict=True):
        assert images.pixels[1:].equal(own.pixels) and targets.boxes[1:].equal(own_targets.boxes)
