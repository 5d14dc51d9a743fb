"""Random sets read back as they were written, and random damage never gives a traceback."""

import io
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.data.exports import (
    HEIGHT,
    WIDTH,
    WRITERS,
    as_read_by,
    coco,
    corners,
    labelme,
    labels_of,
    paint,
    read,
    save_images,
    shape,
    write,
)
from tpu_detection.commands.data_summary import describe
from tpu_detection.core.rle import from_pixels
from tpu_detection.data import masks
from tpu_detection.data.dataset import survey_dataset
from tpu_detection.data.formats.coco_writer import write_coco
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.summary import summarise

EFFORT = int(os.environ.get("TPU_DETECTION_TEST_EFFORT", 1))


def seeded(examples):
    return settings(
        max_examples=examples * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def label_sets(draw):
    """Each object keeps to its own column, since a PNG mask cannot hold an overlap."""
    names = st.text("abAB1 _.-é猫<&'\"#:,", min_size=1, max_size=6).map(str.strip).filter(bool)
    classes = draw(st.lists(names, min_size=1, max_size=3, unique=True))

    def item(left):
        x1, y1 = left + draw(st.integers(0, 7)), draw(st.integers(0, HEIGHT - 4))
        box = (x1, y1, draw(st.integers(x1 + 3, left + 16)), draw(st.integers(y1 + 1, HEIGHT)))
        return draw(st.sampled_from(classes)), box

    counts = [draw(st.integers(1, 4)), *draw(st.lists(st.integers(0, 4), max_size=2))]
    return {
        f"{number}{draw(st.text('a é.%#', max_size=3))}x.jpg": [item(16 * column) for column in range(count)]
        for number, count in enumerate(counts)
    }


@pytest.mark.parametrize("name", WRITERS)
@seeded(15)
@given(labels=label_sets())
def test_a_set_reads_back_the_same_and_again_through_coco(name, labels):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        WRITERS[name](folder / "set", labels)
        dataset = read(folder / "set")
        write_coco(dataset, text := io.StringIO(), folder)
        for result in (dataset, read(write(folder / "again.json", text.getvalue()))):
            assert (labels_of(result), result.has_masks) == (as_read_by(name, labels), name != "voc")
            [split] = result.splits.values()
            for record in split.records:
                for item, (_, box) in zip(record.annotations, labels[record.path.name], strict=True):
                    assert np.array_equal(masks.decode_mask(item, HEIGHT, WIDTH), paint([box]))


OUTSIDE, CLICK, FLAT = (70, 50, 90, 60), (20, 20, 21, 21), (20, 20, 20, 30)


@pytest.mark.parametrize("name", WRITERS)
@seeded(10)
@given(labels=label_sets(), data=st.data())
def test_each_object_is_read_or_dropped_with_its_cause(name, labels, data):
    # A mask cannot reach outside its image, and its one pixel goes where no other object is.
    kinds = [(0, 47, 1, 48)] if name == "masks" else [OUTSIDE, CLICK, FLAT]
    labels = {image: [each for each in own if each[1][0] or name != "masks"] for image, own in labels.items()}
    labels["sound.jpg"] = [("a", (4, 6, 24, 36))]
    flaws = {image: data.draw(st.lists(st.sampled_from(kinds), max_size=len(kinds))) for image in labels}
    flawed = {image: own + [("a", box) for box in flaws[image]] for image, own in labels.items()}
    sound, lost = (sum(map(len, each.values())) for each in (labels, flaws))
    with tempfile.TemporaryDirectory() as temporary:
        WRITERS[name](Path(temporary), flawed)
        dataset = read(temporary, allow_losses=True, mask_values="objects", yolo_rows="polygons")
    entries = dataset.entries
    assert labels_of(dataset) == as_read_by(name, labels)
    assert (entries.seen, entries.read, entries.dropped.total()) == (sound + lost, sound, lost)
    assert {each.cause: len(each.places) for each in dataset.problems}.items() >= entries.dropped.items()


@seeded(50)
@given(ids=arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=40), elements=st.integers(0, 3)))
def test_run_lengths_agree_with_pycocotools(ids):
    instances = masks.encode_instances(ids)
    assert set(instances) == set(ids.flat) - {0}
    for value, rle in instances.items():
        assert rle == from_pixels(ids == value) == masks.checked_rle(rle)
        assert np.array_equal(masks.rle_pixels(rle), ids == value)


def assert_usable_or_explained(folder):
    dataset = survey_dataset(folder, ReadOptions(), "decode")
    describe(summarise(dataset)).encode()
    json.dumps(summarise(dataset), allow_nan=False)
    assert not any("add up to the file" in problem.cause for problem in dataset.problems)
    assert dataset.splits or any(problem.fatal for problem in dataset.problems)
    for split in dataset.splits.values():
        for record in split.records:
            for item in record.annotations:
                x1, y1, x2, y2 = item.box
                assert np.isfinite(item.box).all() and x1 < x2 and y1 < y2 and 1 <= item.label <= len(split.classes)
                assert masks.decode_mask(item, record.height, record.width).shape == (record.height, record.width)


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_bytes(tmp_path, name):
    WRITERS[name](tmp_path)
    files = sorted(file for file in tmp_path.rglob("*") if file.is_file() and file.stem != "b")
    tokens = st.sampled_from(
        [b"-", b"9e99", b"nan", b"\0", b"\n", b",", b"[", b"/", b'"', b"\xff", b"99999", b"*", b"&"]
    )

    @seeded(80)
    @given(
        st.sampled_from(files), st.integers(0, 999), st.sampled_from([0, 1, 5, 10**6]), tokens | st.binary(max_size=4)
    )
    def damage(file, position, length, inserted):
        whole = file.read_bytes()
        start = position % len(whole)
        write(file, whole[:start] + inserted + whole[start + length :])
        try:
            assert_usable_or_explained(tmp_path)
        finally:
            write(file, whole)

    damage()


def slots(value):
    """Every (container, key) in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def rich_coco():
    content = coco()
    content["categories"][0] |= {"keypoints": ["l", "r"], "skeleton": [[1, 2]], "sigmas": [1, 1], "flip_idx": [1, 0]}
    content["annotations"][0]["keypoints"] = [5, 7, 2, 9, 9, 1]
    content["annotations"][1]["segmentation"] = from_pixels(paint([(30, 8, 60, 20)]))
    content["annotations"][2]["segmentation"] = {"size": [48, 64], "counts": [0, 768, 2304]}
    return content


def rich_labelme():
    box = (4, 6, 24, 36)
    kinds = [(corners(box), "polygon", 1), (box, "rectangle", 1), (box, "circle", None), (box[:2], "point", 1)]
    return labelme("a.jpg", [shape("cat", *kind) for kind in kinds])


def rich_yolo():
    pose = {"kpt_shape": [2, 2], "flip_idx": [1, 0], "kpt_names": {"0": ["l", "r"]}, "kpt_oks_sigmas": [1, 1]}
    return {"path": ".", "train": ["."], "val": "a.txt", "nc": 1, "names": {"0": "cat"}, **pose}


ODD_NUMBERS = [-1, 0.5, 10**400, 1e14, float("nan")]
ODD_TEXTS = ["", "x", "/", "\0", "\ud800", "x" * 300]
ODD_VALUES = [None, True, *ODD_NUMBERS, *ODD_TEXTS, [], [[]], [[1]], {}]


@pytest.mark.parametrize(("name", "make"), [("a.json", rich_coco), ("a.json", rich_labelme), ("data.yaml", rich_yolo)])
def test_values_of_the_wrong_kind(tmp_path, name, make):
    save_images(tmp_path)
    if make is rich_yolo:
        write(tmp_path / "a.txt", "0 .5 .5 .5 .5 .4 .4 .6 .6")

    @seeded(200)
    @given(st.integers(0, len(list(slots(make()))) - 1), st.sampled_from([..., *ODD_VALUES]))
    def replace(index, value):
        container, key = list(slots(content := make()))[index]
        if value is ...:
            del container[key]
        else:
            container[key] = value
        write(tmp_path / name, json.dumps(content))
        assert_usable_or_explained(tmp_path)

    replace()
