import numpy as np
import pytest
from PIL import Image

from tests.data.exports import (
    HEIGHT,
    LABELS,
    NOISE,
    WIDTH,
    assert_mentions,
    first_record,
    labels_of,
    paint,
    read,
    read_early,
    refusal,
    save_image,
    save_images,
    warnings_of,
    write,
)
from tpu_detection.data.masks import decode_mask
from tpu_detection.data.splitting.holding_out import SplitRule
from tpu_detection.data.splitting.splits import train_val

BOXES = [(4, 6, 24, 36), (30, 8, 64, 48)]


def with_mask(folder, mask, image_name="images/a.png", mask_name="masks/a.png"):
    save_image(folder / image_name)
    save_image(folder / mask_name, mask)
    return folder


def palette(ids):
    image = Image.fromarray(ids)
    image.putpalette([9] * 765 + [224, 224, 192])
    return image


def coloured(*colours):
    return Image.fromarray(np.array(colours, dtype=np.uint8)[paint(BOXES)])


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(paint(BOXES, [3, 255])),
        Image.fromarray(paint(BOXES, [256, 26001], np.uint16)),
        palette(paint([*BOXES, (0, 0, 2, 48)], [1, 7, 255])),
        coloured((0, 0, 0), (0, 0, 200), (200, 0, 0)),
        coloured((9, 9, 9, 0), (0, 0, 0, 255), (200, 0, 0, 255)),
    ],
    ids=["8-bit", "16-bit", "palette with VOC's void", "RGB", "RGBA"],
)
def test_each_value_is_an_object(tmp_path, mask):
    dataset = read(with_mask(tmp_path, mask))
    assert labels_of(dataset) == {"a.png": [("object", box) for box in BOXES]}
    for item, box in zip(first_record(dataset).annotations, BOXES, strict=True):
        assert np.array_equal(decode_mask(item, HEIGHT, WIDTH), paint([box]))


@pytest.mark.parametrize(
    ("image_name", "mask_name", "split"),
    [
        ("PNGImages/a.png", "PedMasks/a_mask.png", "all"),
        ("a.JPG", "a_mask.png", "all"),
        ("a.png", "a-mask.PNG", "all"),
        ("images/val/a.jpg", "annotations/val/a.png", "val"),
        ("train/images/a.jpg", "train/masks/a.jpg.png", "train"),
        ("train_images/a_gt.png", "train_masks/a_gt.png", "train"),
        ("face_masks/images/a.png", "face_masks/labels/a.png", "all"),
        ("face_masks/a.png", "face_masks/a_mask.png", "all"),
    ],
)
def test_layouts(tmp_path, image_name, mask_name, split):
    dataset = read(with_mask(tmp_path, Image.fromarray(paint(BOXES)), image_name, mask_name))
    assert [record.path for record in dataset.splits[split].records] == [tmp_path / image_name]


def test_a_binary_mask_with_regions_apart_is_not_guessed(tmp_path):
    with_mask(tmp_path, Image.fromarray(paint(BOXES) > 0))
    assert_mentions(refusal(tmp_path), "masks/a.png", "--mask-values objects", "--mask-values classes")
    assert labels_of(read(tmp_path, mask_values="classes")) == {"a.png": [("object", box) for box in BOXES]}
    for dataset in (read(tmp_path, mask_values="objects"), read_early(tmp_path)):
        assert labels_of(dataset) == {"a.png": [("object", (4, 6, 64, 48))]}


def test_a_binary_mask_of_one_region_needs_no_flag(tmp_path):
    dataset = read(with_mask(tmp_path, Image.fromarray(paint([BOXES[0], (60, 0, 61, 1)]) > 0)))
    assert (len(first_record(dataset).annotations), dataset.problems) == (1, ())


@pytest.mark.parametrize("folder", ["masks", "SegmentationClass"])
def test_each_region_of_a_semantic_mask_is_an_object_of_its_class(tmp_path, folder):
    boxes = [(0, 0, 3, 5), *BOXES]
    with_mask(tmp_path, Image.fromarray(paint(boxes, [1, 1, 2])), mask_name=f"{folder}/a.png")
    assert "--mask-values classes" in refusal(tmp_path)
    assert "no names" in warnings_of(read(tmp_path, mask_values="classes"))
    write(tmp_path / "classes.txt", "cat\ndog")
    dataset = read(tmp_path, mask_values="classes")
    assert labels_of(dataset) == {"a.png": list(zip(["cat", "cat", "dog"], boxes, strict=True))}
    assert np.array_equal(decode_mask(first_record(dataset).annotations[1], HEIGHT, WIDTH), paint(BOXES[:1]))


def test_other_signs_of_classes(tmp_path):
    write(with_mask(tmp_path / "named", Image.fromarray(paint(BOXES))) / "classes.txt", "cat\ndog")
    assert "2 classes are listed" in refusal(tmp_path / "named")
    assert "background of 0" in refusal(with_mask(tmp_path / "full", Image.fromarray(paint(BOXES) + 1)))
    for number in range(8):
        mask = Image.fromarray(paint(BOXES[:1], [1 + number % 2]))
        with_mask(tmp_path / "pets", mask, f"images/{number}.png", f"masks/{number}.png")
    assert "come and go" in refusal(tmp_path / "pets")


def test_a_folder_named_for_instances_settles_it(tmp_path):
    with_mask(tmp_path, Image.fromarray(paint(BOXES, [1, 1])), mask_name="instances/a.png")
    assert labels_of(read(tmp_path)) == {"a.png": [("object", (4, 6, 64, 48))]}


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (Image.fromarray(paint(BOXES)).resize((32, 24)), "it is 64x48, and the labels are for 32x24"),
        (Image.fromarray(paint(BOXES, [255, 255])).rotate(10, Image.Resampling.BILINEAR), "smoothed"),
        (NOISE.convert("L"), "like a photo"),
    ],
)
def test_broken_masks_are_named(tmp_path, mask, cause):
    assert_mentions(refusal(with_mask(tmp_path, mask)), "masks/a.png", cause)


def test_penn_fudan(pennfudan):
    dataset = read(pennfudan)
    ((train, val),) = train_val([dataset], SplitRule(every=4))
    assert (len(train.records), len(val.records), dataset.problems) == (127, 43, ())
    record = val.records[1]
    ids = np.asarray(Image.open(pennfudan / "PedMasks" / "FudanPed00005_mask.png"))
    masks = [decode_mask(item, record.height, record.width) for item in record.annotations]
    assert np.array_equal(sum(value * mask for value, mask in enumerate(masks, 1)), ids)


@pytest.mark.parametrize("names", ["labelmap.txt", "class_names.txt"])
def test_class_masks_give_the_instances_their_classes(tmp_path, names):
    save_images(tmp_path / "JPEGImages")
    for image, objects in LABELS.items():
        boxes, file = [box for _, box in objects], image.replace("jpg", "png")
        classes = Image.fromarray(paint(boxes, [["cat", "dog"].index(name) + 1 for name, _ in objects]))
        classes.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        save_image(tmp_path / "SegmentationClass" / file, classes)
        save_image(tmp_path / "SegmentationObject" / file, Image.fromarray(paint(boxes)))
    colours = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:0,128,0::\ncat:128,0,0::\n"
    write(tmp_path / names, colours if names == "labelmap.txt" else "_background_\ncat\ndog\n")
    assert labels_of(read(tmp_path)) == LABELS
