"""Several data sets as one, and a choice of their classes."""

import json

import pytest

from tests.tiny_runs import drop_masks, tiny_config, tiny_shapes
from tpu_detection import InputError, ReadOptions, evaluate, load, train
from tpu_detection.cli import main
from tpu_detection.data.classes.choice import new_names
from tpu_detection.data.for_training import Needs, from_files


def other_names(document):
    names = {"circle": "triangle", "square": "kite", "triangle": "circle"}
    for each in document["categories"]:
        each["name"] = names[each["name"]]


def names_in(split):
    return sorted((str(r.path), split.classes[a.label - 1], a.box) for r in split.records for a in r.annotations)


def test_sets_are_merged_by_name_and_each_keeps_its_split(shapes, tmp_path, caplog):
    other = tiny_shapes(tmp_path, 5, other_names, seed=1)
    both, *alone = (from_files(each, Needs()) for each in ([shapes, other], shapes, other))
    assert both.train.classes == both.val.classes == ("circle", "square", "triangle", "kite")
    assert names_in(both.train) == sorted(row for each in alone for row in names_in(each.train))
    assert names_in(both.val) == sorted(row for each in alone for row in names_in(each.val))
    assert "has no class ['kite']" in caplog.text
    with pytest.raises(InputError, match="in two of the data sets"):
        from_files([shapes, shapes / "annotations.json"], Needs())
    assert from_files([shapes, tiny_shapes(tmp_path / "boxes", 1, drop_masks)], Needs()).task == "box"


def test_a_merged_run_is_scored_on_what_it_held_out(shapes, tmp_path, capsys):
    other, run = tiny_shapes(tmp_path / "other", 5, other_names, seed=1), tmp_path / "run"
    choice = ["kite=square", "square", "circle"]
    metrics = train([shapes, other], run, config=tiny_config(), classes=choice, device="cpu")
    assert load(run).class_names[1:] == ["square", "circle"]
    assert evaluate(run, [shapes, other], device="cpu", save_results=tmp_path / "both.json").items() <= metrics.items()
    assert (tmp_path / "both.json").read_text() == (run / "results.json").read_text()
    evaluate(run, other, device="cpu", save_results=tmp_path / "one.json")
    assert {each["image_id"] for each in json.loads((tmp_path / "one.json").read_text())} == {1, 4}
    assert "box_ap" in evaluate(run, shapes, device="cpu", options=ReadOptions(classes=["*=shape"]))


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (["c", "a"], {"c": "c", "a": "a"}),
        (["a=x", "c = x"], {"a": "x", "c": "x"}),
        (["a=c"], {"a": "c", "c": "c"}),
        (["a=c", "c=a"], {"a": "c", "c": "a"}),
        (["c=z", "*"], {"c": "z", "a": "a", "b=1": "b=1"}),
        (["b=1", "*=rest"], {"b=1": "b=1", "a": "rest", "c": "rest"}),
        (["b=1=b"], {"b=1": "b"}),
        (["A", "C=z"], {"a": "A", "c": "z"}),
        (["a=C", "*"], {"a": "C", "b=1": "b=1", "c": "C"}),
    ],
)
def test_what_a_choice_means(choice, expected):
    assert list(new_names(choice, ["a", "b=1", "c"]).items()) == list(expected.items())


def test_check_data_and_results_follow_the_choice(shapes, tmp_path, capsys):
    def command(*words):
        return main([*map(str, words), "--json"]), capsys.readouterr()

    _, printed = command("check-data", shapes, "--classes", '"circle=a, b",square')
    assert json.loads(printed.out)["classes"] == ["a, b", "square"]
    code, printed = command("check-data", shapes, "--classes", "circel")
    assert code == 1 and "Did you mean 'circle'" in printed.err
    truth = json.loads((shapes / "annotations.json").read_text())["annotations"]
    swapped = [each | {"score": 1, "category_id": {1: 2, 2: 1, 3: 3}[each["category_id"]]} for each in truth]
    (tmp_path / "found.json").write_text(json.dumps(swapped))
    scoring = "evaluate", "--results", tmp_path / "found.json", "--data", shapes
    assert json.loads(command(*scoring)[1].out)["box_ap"] == pytest.approx(100 / 3)
    assert json.loads(command(*scoring, "--classes", "circle=square")[1].out)["box_ap"] == pytest.approx(100)


def test_copies_of_an_image_in_two_sets_are_named(shapes, tmp_path, caplog):
    from_files([shapes, tiny_shapes(tmp_path, 4)], Needs())
    assert "4 images are in more than one" in caplog.text
