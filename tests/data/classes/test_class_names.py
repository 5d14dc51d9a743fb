"""One rule matches class names, and categories that share a name stay apart."""

import json
from dataclasses import replace
from functools import partial

import pytest

from tests.tiny_runs import tiny_config, tiny_shapes, untrained_run
from tpu_detection import evaluate, load, train
from tpu_detection.core.class_names import common_spellings, match_names, matching_labels
from tpu_detection.data.classes.choice import new_names
from tpu_detection.data.classes.sides import sided_classes
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.for_training import Needs, from_files
from tpu_detection.data.splitting.saved_split import SavedSplit


def named(*names):
    def edit(document):
        for category, name in zip(document["categories"], names, strict=True):
            category["name"] = name

    return edit


@pytest.mark.parametrize(
    ("names", "others", "expected"),
    [
        (["Traffic_Light", "hot-dog"], ["hotdog", "traffic light"], ["traffic light", "hotdog"]),
        (["a", "A"], ["A"], [None, "A"]),
        (["cat"], ["Cat", "CAT"], [None]),
        (["1-2", "B-", "-1"], ["12", "B", "1"], [None] * 3),
    ],
)
def test_spelling_counts_only_where_it_tells_classes_apart(names, others, expected):
    assert list(map(match_names(names, others).get, names)) == expected


def test_vocs_names_match_cocos_between_a_model_and_data():
    voc = ["motorbike", "aeroplane", "Sofa", "pottedplant", "diningtable", "tv_monitor"]
    coco = ["tv", "dining table", "potted plant", "couch", "airplane", "motorcycle"]
    assert matching_labels(voc, coco) == matching_labels(coco, voc) == {label: 7 - label for label in range(1, 7)}
    assert matching_labels(["sofa", "Couch"], ["couch"]) == {2: 1}
    assert new_names(["couch=seat"], voc) == {"Sofa": "seat"}
    assert common_spellings([["couch"], ["sofa"]]) == [{}, {}]


def test_a_choice_keeps_apart_what_the_data_does():
    assert new_names(["a"], ["A", "a"]) == {"a": "a"}
    assert new_names(["crane"], ["crane [1 of 2]", "crane [2 of 2]"]).keys() == {"crane [1 of 2]", "crane [2 of 2]"}


def test_splits_and_sets_get_the_first_spelling(tmp_path):
    tiny_shapes(tmp_path / "set/train", 3, named("big cat", "dog", "owl"))
    tiny_shapes(tmp_path / "set/val", 3, named("Dog", "Big_Cat", "owl"), seed=1)
    val = read_dataset(tmp_path / "set").splits["val"]
    assert (val.classes, val.category_ids) == (("big cat", "dog", "owl"), (2, 1, 3))
    other = tiny_shapes(tmp_path / "other", 3, named("OWL", "BigCat", "dog"), seed=2)
    assert from_files([tmp_path / "set", other], Needs()).train.classes == val.classes


def test_evaluate_scores_another_spelling_alike(tmp_path):
    run = untrained_run(tmp_path / "run", "fasterrcnn")
    for folder, name in ("same", "big cat"), ("other", "Big_Cat"):
        data = tiny_shapes(tmp_path / folder, 1, named(name, "dog", "owl"))
        evaluate(
            run, data, classes=["big cat", "dog"], split="all", device="cpu", save_results=tmp_path / f"{folder}.json"
        )
    found = json.loads((tmp_path / "other.json").read_text())
    assert found == json.loads((tmp_path / "same.json").read_text()) and 1 in {each["category_id"] for each in found}


def test_yolo_classes_with_one_name_stay_apart(tmp_path):
    tiny_shapes(tmp_path, 1).joinpath("annotations.json").unlink()
    (tmp_path / "classes.txt").write_text("crane\ndog\ncrane\n")
    (tmp_path / "shapes_0001.txt").write_text("2 0.5 0.5 0.2 0.2\n")
    (split,) = read_dataset(tmp_path).splits.values()
    assert (split.classes, split.category_ids) == (("crane [1 of 2]", "dog", "crane [2 of 2]"), (0, 1, 2))
    assert split.records[0].annotations[0].label == 3


def test_roboflows_parent_is_no_namesake(tmp_path):
    parent = {"id": 0, "name": "circle", "supercategory": "none"}

    def edit(document):
        document["categories"] = [parent, *(each | {"supercategory": "circle"} for each in document["categories"])]

    assert read_dataset(tiny_shapes(tmp_path, 1, edit)).splits["all"].classes == ("circle", "square", "triangle")


def test_a_run_that_began_with_names_as_written_resumes_and_is_scored(tmp_path, monkeypatch):
    names = ("crane", "crane", "dog"), ("Dog", "owl", "bat")

    def with_many_lost(content, rename):
        rename(content)
        content["annotations"] += [content["annotations"][0] | {"bbox": [900, 900, 9, 9], "segmentation": []}] * 30

    edits = [partial(with_many_lost, rename=named(*each)) for each in names]
    data = [tiny_shapes(tmp_path / str(seed), 3, edit, seed) for seed, edit in enumerate(edits)]
    arguments = {"config": tiny_config("fasterrcnn"), "device": "cpu"}
    with monkeypatch.context() as patch:
        patch.setattr(
            "tpu_detection.training.api.from_files",
            lambda places, needs, keypoints: from_files(
                places, replace(needs, stored=SavedSplit((), (), early_rules=True)), keypoints
            ),
        )
        train(data, tmp_path / "run", max_hours=1e-9, **arguments)
    assert train(data, tmp_path / "run", **arguments)["resumed_from_step"] == 1
    assert load(tmp_path / "run").class_names[1:] == ["crane", "dog", "Dog", "owl", "bat"]
    evaluate(tmp_path / "run", data[0], split="all", device="cpu", save_results=tmp_path / "found.json")
    assert 2 not in {each["category_id"] for each in json.loads((tmp_path / "found.json").read_text())}


@pytest.mark.parametrize(
    "names",
    [
        "LeftHand",
        "left-turn",
        "l_eye,r_eye",
        "keep right",
        "turnright",
        "LEYE,REYE",
        "wheel_FL,wheel_FR",
        "L1,R1",
        "anti-clockwise",
        "Rechtskurve",
        "flèche gauche",
        "giro_izquierda",
        "поворот налево",
        "левый глаз",
        "左转",
        "우회전",
        "sol,sağ",
        "höger",
        "arrow ←",
    ],
)
def test_a_handed_class_allows_no_mirror(names):
    classes = ["car", *names.split(",")]
    assert sided_classes(classes, vertical=False) and sided_classes(classes, vertical=True)


@pytest.mark.parametrize(
    ("names", "axes"),
    [
        ("east,west", [False]),
        ("westbound", [False]),
        ("thumbs_up", [True]),
        ("upper lip,lower lip", [True]),
        ("upright,bright,copyright,cleft,leftovers,right whale,lock,rock,west highland terrier,top,cup,links", []),
    ],
)
def test_other_names_concern_one_axis_or_none(names, axes):
    assert [vertical for vertical in (False, True) if sided_classes(names.split(","), vertical=vertical)] == axes


def test_cocos_classes_carry_no_side(tiny_coco):
    categories = json.loads((tiny_coco / "annotations/instances_val2017.json").read_text())["categories"]
    classes = [each["name"] for each in categories]
    assert len(classes) == 80 and not sided_classes(classes, vertical=False)
