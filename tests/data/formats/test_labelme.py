import base64
import io
import math

import numpy as np
import pytest
from PIL import Image

from tests.data.exports import (
    HEIGHT,
    LABELS,
    NOISE,
    WIDTH,
    assert_mentions,
    corners,
    first_record,
    labelme,
    labels_of,
    paint,
    read,
    refusal,
    save_image,
    shape,
    warnings_of,
    write,
    write_labelme,
)
from tpu_detection.data.masks import decode_mask
from tpu_detection.data.pixels.images import load_image

BOX, OTHER_BOX = (4, 6, 24, 36), (30, 8, 60, 20)


def with_shapes(folder, *shapes):
    save_image(folder / "a.jpg")
    write(folder / "a.json", labelme("a.jpg", list(shapes)))
    return folder


def masks_of(dataset):
    return [decode_mask(item, HEIGHT, WIDTH) for item in first_record(dataset).annotations]


def embedded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_group_id_joins_shapes_of_one_label(tmp_path):
    shapes = [shape("cat", corners(BOX), group=0), shape("dog", corners(BOX), group=0), shape("cat", corners(BOX))]
    dataset = read(with_shapes(tmp_path, *shapes, shape("cat", OTHER_BOX, "rectangle", group=0)))
    assert labels_of(dataset)["a.jpg"] == [("cat", (4, 6, 60, 36)), ("dog", BOX), ("cat", BOX)]
    assert np.array_equal(masks_of(dataset)[0], paint([BOX, OTHER_BOX], [1, 1]))


@pytest.mark.parametrize("points", [BOX, (24, 36, 4, 6), (24, 6, 4, 36), (4, 36, 24, 6), corners(BOX)])
def test_rectangles_from_any_corner(tmp_path, points):
    dataset = read(with_shapes(tmp_path, shape("cat", points, "rectangle")))
    assert (labels_of(dataset)["a.jpg"], dataset.has_masks) == ([("cat", BOX)], False)


def test_circles(tmp_path):
    dataset = read(with_shapes(tmp_path, shape("ball", (30, 24, 42, 40), "circle")))
    assert labels_of(dataset)["a.jpg"] == [("ball", (10, 4, 50, 44))]
    assert masks_of(dataset)[0].sum() == pytest.approx(math.pi * 20**2, rel=0.01)


def test_mask_shapes(tmp_path):
    patch = Image.fromarray(np.tri(5, 3, dtype=np.uint8))
    dataset = read(with_shapes(tmp_path, shape("cat", (10, 20, 12, 24), "mask") | {"mask": embedded(patch)}))
    assert np.array_equal(masks_of(dataset)[0], np.pad(patch, ((20, 23), (10, 51))))


def test_what_is_no_object_is_left_out_and_reported(tmp_path):
    shapes = [shape(name, corners(BOX)) for name in ("cat", "_background_", "__ignore__")]
    dataset = read(with_shapes(tmp_path, *shapes, shape("cat", BOX, "line"), shape("cat", BOX)))
    assert (dataset.splits["all"].classes, labels_of(dataset)["a.jpg"]) == (("cat",), [("cat", BOX)])
    assert_mentions(warnings_of(dataset), "_background_", "__ignore__", "shapes[3]: 'line'", "under three points")


def test_grouped_points_are_keypoints(tmp_path):
    shapes = [shape("cat", BOX, "rectangle", 1), shape("cat", OTHER_BOX, "rectangle", 2)]
    shapes += [shape("right_ear", (5, 7), "point", 1), shape("left_ear", (40, 9), "point", 2)]
    dataset = read(with_shapes(tmp_path, *shapes))
    assert dataset.splits["all"].keypoints.flip_order == (1, 0)
    keypoints = [item.keypoints.tolist() for item in first_record(dataset).annotations]
    assert keypoints == [[[0, 0, 0], [5, 7, 2]], [[40, 9, 2], [0, 0, 0]]]
    assert "which point is which" in refusal(with_shapes(tmp_path, *shapes, shapes[-1]))


def test_an_image_that_exists_only_in_the_file(tmp_path):
    write(tmp_path / "a.json", labelme("a.jpg", [shape("cat", corners(BOX))]) | {"imageData": embedded(NOISE)})
    assert np.array_equal(load_image(first_record(read(tmp_path)).path), NOISE)


def test_renamed_pairs_and_unlabelled_images(tmp_path):
    write_labelme(tmp_path)
    for suffix in (".jpg", ".json"):
        (tmp_path / f"a{suffix}").rename(tmp_path / f"c{suffix}")
    save_image(tmp_path / "a.jpg")
    write(tmp_path / "settings.json", {"theme": "dark"})
    dataset = read(tmp_path)
    assert labels_of(dataset) == {"b.jpg": LABELS["b.jpg"], "c.jpg": LABELS["a.jpg"]}
    assert_mentions(warnings_of(dataset), "without a label file", "a.jpg")


def test_names_typed_in_several_ways(tmp_path):
    names = ["black cat", " black\xa0 cat", "Black_cat"]
    dataset = read(with_shapes(tmp_path, *(shape(name, corners(BOX), "Polygon ") for name in names)))
    assert [item.label for item in first_record(dataset).annotations] == [2, 2, 1]
    assert "'Black_cat' and 'black cat'" in warnings_of(dataset)
    assert "'blob'" in refusal(with_shapes(tmp_path, shape("cat", corners(BOX), "blob")))


def test_an_emptied_file_is_an_error(tmp_path):
    write_labelme(tmp_path)
    write(tmp_path / "b.json", "")
    assert_mentions(refusal(tmp_path), "b.json", "it is empty")
