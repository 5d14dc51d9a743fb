"""Random sets read back from each layout of a table as they were written, and every row is accounted for."""

import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.data.exports import HEIGHT, WIDTH, labels_of, paint, read, save_images, write
from tests.data.test_properties import seeded
from tpu_detection.data import masks
from tpu_detection.data.dataset import survey_dataset
from tpu_detection.data.options import ReadOptions


@st.composite
def label_sets(draw):
    names = st.text("ab1é猫'\"#,; ", min_size=1, max_size=5).map(lambda name: " ".join(name.split())).filter(bool)
    classes = draw(st.lists(names, min_size=1, max_size=3, unique=True))

    def item():
        x1, y1 = draw(st.integers(0, WIDTH - 4)), draw(st.integers(0, HEIGHT - 4))
        box = (x1, y1, draw(st.integers(x1 + 3, WIDTH)), draw(st.integers(y1 + 3, HEIGHT)))
        return draw(st.sampled_from(classes)), box

    counts = [draw(st.integers(1, 3)), *draw(st.lists(st.integers(0, 3), max_size=2))]
    starts = st.text("#a,'é", max_size=2)
    return {f"{draw(starts)}{number}.jpg": [item() for _ in range(count)] for number, count in enumerate(counts)}


def sized(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def runs(box, order):
    edges = np.flatnonzero(np.diff(paint([box]).ravel(order), prepend=0, append=0))
    return " ".join(f"{start + 1} {end - start}" for start, end in edges.reshape(-1, 2))


def by_object(width, cells):
    return lambda objects: [[name, *cells(box)] for name, box in objects] or [[""] * width]


def as_dicts(objects):
    return [
        dict(zip(("label", "x", "y", "width", "height"), (name, *sized(box)), strict=True)) for name, box in objects
    ]


def as_lists(objects):
    return {"category": [name for name, _ in objects], "bbox": [sized(box) for _, box in objects]}


def as_text(objects):
    return ";".join(" ".join(map(str, box)) for _, box in objects) or "no_box"


XYWH = {"xywh": "bbox"}
TABLES = {
    "corners": ("class,xmin,ymin,xmax,ymax", by_object(5, list), None),
    "a list a row": ("class,bbox", by_object(2, lambda box: [sized(box)]), XYWH),
    "dicts in a cell": ("annotations", lambda objects: [[as_dicts(objects)]], None),
    "JSON in a cell": ("objects", lambda objects: [[json.dumps(as_lists(objects))]], {"xywh": "objects"}),
    "lists in two cells": ("labels,bbox", lambda objects: [list(as_lists(objects).values())], XYWH),
    "text in a cell": ("labels,BoxesString", lambda each: [[as_lists(each)["category"], as_text(each)]], None),
    "runs down": ("ClassId,EncodedPixels", by_object(2, lambda box: [runs(box, "F")]), None),
    "runs across": ("class,rle", by_object(2, lambda box: [runs(box, "C")]), {"runs_across": "rle"}),
}
ROWS = {
    "lists": lambda objects: [{"objects": as_lists(objects)}],
    "records": lambda objects: [{"license": None, "objects": as_dicts(objects) or None}],
    "at the top": lambda objects: [as_lists(objects)],
    "a row a box": lambda each: [{"label": name, "bbox": sized(box)} for name, box in each] or [{"bbox": None}],
}


def write_table(folder, labels, layout, separator=",", quoting=csv.QUOTE_MINIMAL):
    header, rows_of, _ = TABLES[layout]
    save_images(folder, labels)
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerow(["image", *header.split(",")])
        writer.writerows([image, *row] for image, objects in labels.items() for row in rows_of(objects))
    return folder / "labels.csv"


def write_rows(folder, labels, layout):
    save_images(folder, labels)
    rows = ({"file_name": image} | row for image, objects in labels.items() for row in ROWS[layout](objects))
    return write(folder / "metadata.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("layout", TABLES)
@seeded(10)
@given(label_sets(), st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
@example(labels={"0.jpg": [("1", (0, 0, 3, 3)), ("1", (1, 1, 4, 4))]}, separator=";", quoting=csv.QUOTE_MINIMAL)
def test_a_table_reads_back_the_same(layout, labels, separator, quoting):
    with tempfile.TemporaryDirectory() as folder:
        write_table(Path(folder), labels, layout, separator, quoting)
        dataset = read(folder, columns=TABLES[layout][2])
    assert (labels_of(dataset), dataset.has_masks) == (labels, layout.startswith("runs"))
    for record in dataset.splits["all"].records:
        for item, (_, box) in zip(record.annotations, labels[record.path.name], strict=True):
            assert np.array_equal(masks.decode_mask(item, HEIGHT, WIDTH), paint([box]))


@pytest.mark.parametrize("layout", ROWS)
@seeded(10)
@given(label_sets())
def test_metadata_reads_back_the_same(layout, labels):
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder), labels, layout)
        assert labels_of(read(folder, columns=None if layout == "records" else XYWH)) == labels


@seeded(8)
@given(labels=label_sets())
def test_parquet_reads_back_the_same(tmp_path, monkeypatch, labels):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with tempfile.TemporaryDirectory() as temporary:
        save_images(folder := Path(temporary), labels)
        rows = [{"image": {"path": name, "bytes": None}, "objects": as_lists(each)} for name, each in labels.items()]
        file = folder / "labels.parquet"
        datasets.Dataset.from_list(rows).to_parquet(file)
        assert list(labels_of(read(file, columns=XYWH)).values()) == list(labels.values())


@pytest.mark.parametrize("layout", ["a list a row", "runs across"])
@seeded(25)
@given(label_sets())
def test_without_its_flag_a_table_is_read_right_or_the_flag_is_named(layout, labels):
    with tempfile.TemporaryDirectory() as folder:
        dataset = survey_dataset(write_table(Path(folder), labels, layout), ReadOptions(), "quick")
    ((role, column),) = TABLES[layout][2].items()
    assert labels_of(dataset) == labels or f"--columns {role}={column}" in dataset.problems[0].remedy


@pytest.mark.parametrize("layout", [*TABLES, *ROWS])
def test_damage_is_explained_and_the_rows_still_add_up(tmp_path, layout):
    labels = {"a.jpg": [("cat", (40, 30, 44, 33)), ("dog", (30, 20, 33, 24))], "b.jpg": [], "c.jpg": []}
    file = (write_table if layout in TABLES else write_rows)(tmp_path, labels, layout)
    whole = file.read_text()

    @seeded(15)
    @given(st.integers(0, len(whole)), st.integers(0, 6), st.sampled_from(['"', "#", "\n", ",", "null", "[", "}", ""]))
    def damage(start, length, inserted):
        write(file, whole[:start] + inserted + whole[start + length :])
        dataset = survey_dataset(tmp_path, ReadOptions(), "quick")
        errors = [each.cause for each in dataset.problems if each.fatal]
        assert not any("do not add up" in cause for cause in errors)
        assert errors or dataset.entries.read == 2 or dataset.problems

    damage()
