import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.evaluation.scenes import HEIGHT, WIDTH, found, split_of, thing
from tpu_detection.core.records import KeypointSchema
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import score
from tpu_detection.evaluation.results import read_results, write_results

SPLIT = split_of({42: [thing(2, 5, 6)], 0: []}, keypoints=KeypointSchema(("head", "tail")))
DOG = found(2, 5, 6)
ENTRY = {"image_id": 42, "category_id": 90, "score": 0.9, "bbox": [5, 6, 10, 10], "segmentation": DOG.mask}
RUNS = [5 * HEIGHT + 6, *[10, HEIGHT - 10] * 9, 10, (WIDTH - 14) * HEIGHT - 16]


@pytest.fixture
def read(tmp_path):
    def read(content, split=SPLIT):
        path = tmp_path / "results.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_results(path, split)

    return read


def test_the_data_sets_own_ids_are_written(tmp_path):
    write_results(tmp_path / "new" / "results.json", SPLIT, {torch.tensor(42): [DOG]})
    assert json.loads((tmp_path / "new" / "results.json").read_text()) == [ENTRY]


def test_keypoints_and_empty_results_read_back(tmp_path):
    points = np.array([[1.5, 2.25, 7], [3, 4, -1]])
    write_results(tmp_path / "poses.json", SPLIT, {0: [found(1, 5, 6, keypoints=points)]})
    np.testing.assert_array_equal(read_results(tmp_path / "poses.json", SPLIT)[0][0].keypoints, points)
    write_results(tmp_path / "none.json", SPLIT, {})
    assert read_results(tmp_path / "none.json", SPLIT) == {42: [], 0: []}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link.json").symlink_to("results.json")
    write_results(tmp_path / "link.json", SPLIT, {42: [DOG]})
    assert json.loads((tmp_path / "results.json").read_text()) == [ENTRY]


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    (tmp_path / "results.json").write_text("earlier")
    with pytest.raises(InputError):
        write_results(tmp_path / "results.json", SPLIT, {5: [DOG]})
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(InputError, match="Cannot write"):
        write_results(tmp_path / "results.json" / "inside.json", SPLIT, {})


@pytest.mark.parametrize(
    "change",
    [
        {"image_id": "42", "category_id": "90", "score": "0.9", "bbox": ["5", "6", "10.0", "1e1"]},
        {"image_id": 42.0, "category_id": 90.0},
        {"image_id": "000000000042"},
        {"image_id": "photo_42"},
        {"image_id": "photo_42.jpg"},
        {"bbox": None},
        {"bbox": [], "keypoints": [], "id": 0, "area": 3},
        {"segmentation": [[5, 6, 15, 6, 15, 16, 5, 16]]},
        {"segmentation": {"size": [HEIGHT, WIDTH], "counts": RUNS}},
    ],
)
def test_other_spellings_read_the_same(read, change):
    assert read([ENTRY | change]) == {42: [DOG], 0: []}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings_and_a_coco_wrapper_read_the_same(read, encoding):
    text = json.dumps({"annotations": [ENTRY]}, indent=1).replace("\n", "\r\n")
    assert read(text.encode(encoding))[42] == [DOG]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": float("nan")}, 'detection 2: "score" is nan'),
        ({"bbox": [1, 2, 3]}, r'detection 2: "bbox" is \[1, 2, 3\]'),
        ({"bbox": [9, 9, -3, 3]}, "detection 2 of image 42: .* negative size"),
        ({"image_id": 7}, r"lack 1 of its 2 images, such as image_id 7\. .*\[42, 0\]"),
        ({"segmentation": []}, 'detection 1 has "segmentation" and detection 2 does not'),
        ({"segmentation": {"size": [28, 28], "counts": "0"}}, r"\[28, 28\], but the image's are \[60, 80\]"),
        ({"segmentation": DOG.mask | {"counts": DOG.mask["counts"][:-4]}}, "add up to 60x80"),
        ({"segmentation": DOG.mask | {"counts": RUNS[:-1]}}, "add up to 60x80"),
        ({"segmentation": [[5, 6, 10, 10]]}, "not a polygon"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "not a polygon in the image"),
    ],
)
def test_a_bad_detection_is_named(read, change, message):
    with pytest.raises(InputError, match=f"results.json.*{message}"):
        read([ENTRY, ENTRY | change])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'[{"image_id": 4', "not valid JSON.*column 16"),
        (b"[" * 100_000, "not valid JSON"),
        ({"boxes": []}, "no list of detections"),
        ([[42, 5, 6, 10, 10, 0.9, 90]], "not a JSON object"),
        ({"annotations": [{"image_id": 42, "category_id": 90}]}, '"score" is missing'),
        ([ENTRY | {"keypoints": [1, 2, 3]}], "each of the 2 keypoints"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(read, content, message):
    with pytest.raises(InputError, match=f"results.json.*{message}"):
        read(content)


def test_ids_that_could_be_file_names_are_read_as_ids_with_a_warning(read, caplog):
    records = [dataclasses.replace(r, path=Path(f"{42 - r.image_id}.jpg")) for r in SPLIT.records]
    assert read([ENTRY], dataclasses.replace(SPLIT, records=tuple(records)))[42] == [DOG]
    assert "another's file name" in caplog.text


def test_class_indices_in_place_of_category_ids_are_refused(read):
    split = split_of({42: []}, category_ids=(1, 3))
    with pytest.raises(InputError, match=r"category_id 2 is not among the data set's \(1, 3\).*indices"):
        read([ENTRY | {"category_id": 1}, ENTRY | {"category_id": 2}], split)


def test_classes_that_the_data_set_lacks_are_counted_and_left_out(read, caplog):
    assert read([ENTRY, ENTRY | {"category_id": 55}])[42] == [DOG]
    assert "Scoring leaves out 1 such detection." in caplog.text


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123456789O`o", max_size=6),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(field=st.sampled_from([*ENTRY, "keypoints", "counts"]), value=JSON)
def test_a_damaged_file_is_scored_or_refused(tmp_path_factory, field, value):
    change = {"segmentation": DOG.mask | {field: value}} if field == "counts" else {field: value}
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps([ENTRY | change]))
    try:
        assert 0 <= score(SPLIT, read_results(path, SPLIT), ["box"]).summary["box_ap"] <= 100
    except InputError as error:
        assert "damaged.json" in str(error)


SCENE = {
    key: [thing(1 + place % 3, 12 * place, 10 * (place % 2))] for place, key in enumerate([10, 20, 30, 40, 50, 60])
}


def scene_results(image_id, category_id, box=lambda x, y: [x, y, 10, 10]):
    return [
        {
            "image_id": image_id(place, key),
            "category_id": category_id(each.label),
            "score": 1,
            "bbox": box(*each.box[:2]),
        }
        for place, (key, (each,)) in enumerate(SCENE.items())
    ]


@pytest.mark.parametrize("ids", [(0, 1, 2), (1, 2, 3), (1, 3, 7)])
@pytest.mark.parametrize("first_class", [0, 1])
@pytest.mark.parametrize("image_id", [lambda _, key: key, lambda place, _: place, lambda place, _: place + 1])
def test_other_tools_ids_score_right_and_are_named(read, caplog, ids, first_class, image_id):
    split = split_of(SCENE, ("a", "b", "c"), ids)
    detections = read(scene_results(image_id, lambda label: label - 1 + first_class), split)
    assert score(split, detections, ["box"]).summary["box_ap"] == pytest.approx(100)
    assert ("category_id was read as" in caplog.text) == (ids != tuple(range(first_class, first_class + 3)))
    assert ("image_id was read as" in caplog.text) == (image_id(0, 10) != 10)


def test_a_near_zero_ap_comes_with_its_cause(read, caplog):
    split = split_of(SCENE, ("a", "b", "c"), (1, 2, 3))
    with pytest.raises(InputError, match="category_id 2 is often on 'a'"):
        read(scene_results(lambda _, key: key, lambda label: label % 3 + 1), split)
    read(scene_results(lambda _, key: key, lambda label: 1 + (label == 1)), split)  # As a weak model's might be.
    assert "mostly of another class" in caplog.text
    read(scene_results(lambda _, key: 70 - key, lambda label: label), split)
    assert "image ids mean other images" in caplog.text
    with pytest.raises(InputError, match=r"only as .centre x"):
        read(scene_results(lambda _, key: key, lambda label: label, lambda x, y: [x + 5, y + 5, 10, 10]), split)
