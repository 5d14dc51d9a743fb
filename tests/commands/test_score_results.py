import json
import shutil

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tpu_detection import evaluate
from tpu_detection.cli import main
from tpu_detection.commands import score_table
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.evaluation import metrics
from tpu_detection.inference.scoring.results_outcome import plan_results

SIZED = {"ap": 0, "ap50": 1, "ap75": 2, "ap_small": 3, "ap_medium": 4, "ap_large": 5, "ar": 8}
POSES = {"ap": 0, "ap50": 1, "ap75": 2, "ap_medium": 3, "ap_large": 4, "ar": 5}
TASKS = {"box": ("bbox", SIZED), "mask": ("segm", SIZED), "keypoint": ("keypoints", POSES)}
HIT = {"image_id": 0, "category_id": 0, "score": 1, "bbox": [5, 5, 20, 20]}


def noisy_results(truth, task):
    """Near misses, duplicates, wrong classes, parts of crowds, tied scores, and one image over the limit."""
    random = np.random.default_rng(0)
    results = []
    for number, each in enumerate(truth.dataset["annotations"]):
        image = truth.imgs[each["image_id"]]
        for _ in range(130 if number == 0 else 6 if each["iscrowd"] else random.integers(0, 4)):
            x, y, width, height = each["bbox"]
            spread = random.uniform(0, 0.15) * np.array([width, height])
            label = each["category_id"] if random.random() < 0.9 else int(random.choice(list(truth.cats)))
            result = {"image_id": image["id"], "category_id": label, "score": round(random.random(), 1)}
            x, y = (x, y) + spread * random.normal(size=2)
            width, height = np.array([width, height]) * (0.4 if each["iscrowd"] else random.uniform(0.9, 1.1))
            if task == "box":
                result["bbox"] = [x, y, width, height]
            elif task == "mask":
                part = [[x, y, x + width, y, x + width, y + height]]
                polygons = part if each["iscrowd"] else each["segmentation"]
                shift = spread * random.normal(size=2)
                moved = [(np.reshape(polygon, (-1, 2)) + shift).ravel().tolist() for polygon in polygons]
                mask = coco_mask.merge(coco_mask.frPyObjects(moved, image["height"], image["width"]))
                result["segmentation"] = mask | {"counts": mask["counts"].decode()}
            else:
                points = np.reshape(each["keypoints"], (-1, 3)).astype(float)
                points[points[:, 2] == 0, :2] = x, y
                points[:, :2] += spread * random.normal(size=(len(points), 2)) / 2
                result["keypoints"] = points.ravel().tolist()
            results.append(result)
    return [results[index] for index in random.permutation(len(results))]


@pytest.fixture
def run(tmp_path):
    def run(results, data, split=None):
        (tmp_path / "results.json").write_text(json.dumps(results))
        plan = plan_results(tmp_path / "results.json", data, split=split, options=ReadOptions())
        outcome = plan.finish(plan.truth)
        return metrics.score(outcome.truth, outcome.detections, outcome.tasks).summary

    return run


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("task", TASKS)
def test_metrics_equal_pycocotools_on_coco_without_its_images(run, tiny_coco, tmp_path, task, split):
    folder = shutil.copytree(tiny_coco / "annotations", tmp_path / "coco" / "annotations")
    truth = COCO(folder / f"{'person_keypoints' if task == 'keypoint' else 'instances'}_{split}2017.json")
    results = noisy_results(truth, task)
    summary = run(results, folder.parent, None if split == "val" else split)

    iou_type, positions = TASKS[task]
    reference = COCOeval(truth, truth.loadRes(results), iou_type)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    expected = {f"{task}_{name}": 100 * reference.stats[index] for name, index in positions.items()}
    assert 5 < expected[f"{task}_ap"] < 95
    ours = {key: value for key, value in summary.items() if key.startswith(task)}
    assert ours == pytest.approx(expected, abs=1e-6, rel=0)


@pytest.fixture
def annotations(tmp_path):
    """As makesense writes them: the first object has id 0, which pycocotools never counts as found."""
    outline = [[5, 5, 25, 5, 25, 25, 5, 25]]
    content = {
        "images": [{"id": 0, "file_name": "absent.jpg", "height": 40, "width": 50}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 0, "bbox": [5, 5, 20, 20], "segmentation": outline}],
    }
    path = tmp_path / "labels.json"
    path.write_text(json.dumps(content))
    return path


def test_ids_of_zero_are_scored_like_any_other(run, annotations):
    summary = run([HIT], annotations)
    assert [line.split() for line in score_table.table(summary).splitlines()] == [
        ["AP", "AP50", "AP75", "small", "medium", "large", "AR"],
        ["box", "100.0", "100.0", "100.0", "100.0", "-", "-", "100.0"],
    ]


def test_an_empty_file_scores_zero_on_all_that_is_labelled(run, annotations, caplog):
    summary = run([], annotations)
    assert summary["box_ap"] == summary["mask_ap"] == 0
    assert "1 of 1 images have objects but no detections" in caplog.text


def test_a_runs_own_results_are_scored_on_the_images_that_it_held_out(run, annotations):
    content = json.loads(annotations.read_text())
    content["images"].append(content["images"][0] | {"id": 1, "file_name": "trained.jpg"})
    content["annotations"].append(content["annotations"][0] | {"id": 1, "image_id": 1})
    annotations.write_text(json.dumps(content))
    annotations.with_name("split.json").write_text(SavedSplit(["trained.jpg"], ["absent.jpg"]).to_json())
    assert run([HIT], annotations)["box_ar"] == 100
    assert run([HIT], annotations, "all")["box_ar"] == 50


def test_categories_with_one_name_keep_their_own_results(run, annotations):
    content = json.loads(annotations.read_text())
    content["categories"].append({"id": 7, "name": "cat"})
    other = {"category_id": 7, "bbox": [28, 5, 20, 20]}
    content["annotations"].append({"image_id": 0} | other)
    annotations.write_text(json.dumps(content))
    assert run([HIT, HIT | other], annotations)["box_ap"] == pytest.approx(100)
    assert run([HIT], annotations)["box_ap"] == pytest.approx(50)


def test_a_predictions_file_is_matched_by_any_spelling_and_must_be_whole(run, annotations):
    detection = {"label": 2, "score": 0.9, "box": [5, 5, 25, 25]}
    image = {"path": "absent.jpg", "height": 40, "width": 50, "detections": [detection]}
    file = {"version": 1, "classes": ["dog", "Cat"], "images": [image], "score_threshold": 0.05}
    assert run(file, annotations)["box_ap"] == pytest.approx(100)
    with pytest.raises(InputError, match=r"under 0\.5.*--score-threshold 0\.05"):
        run(file | {"score_threshold": 0.5}, annotations)
    content = json.loads(annotations.read_text())
    content["images"].append(content["images"][0] | {"id": 1, "file_name": "other.jpg"})
    annotations.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"lacks 1 of the 2 images.*other\.jpg"):
        run(file, annotations)


def test_an_unknown_split_is_named(run, annotations):
    with pytest.raises(InputError, match=r"no split 'dev'.*: all"):
        run([], annotations, "dev")


@pytest.fixture
def results(tmp_path):
    path = tmp_path / "found.json"
    path.write_text(json.dumps([HIT | {"score": 0.4}, HIT | {"score": 0.2, "bbox": [28, 5, 20, 20]}]))
    return path


def test_precision_is_counted_at_a_threshold_that_was_not_fitted_unless_asked(results, annotations, tmp_path):
    def counted(**arguments):
        result = evaluate(results, annotations, **arguments)
        return result.threshold_source, *(result.classes["cat"][key] for key in ("score_threshold", "precision"))

    assert counted() == ("default", 0.5, None)
    assert counted(score_threshold=0.1) == ("given", 0.1, 0.5)
    assert counted(target_precision=0.9, save_thresholds=tmp_path / "t.json") == ("target", 0.2, 1)
    assert counted(score_threshold=tmp_path / "t.json") == ("given", 0.2, 1)


def test_saved_thresholds_are_replaced_until_they_are_edited(results, annotations, tmp_path):
    file = tmp_path / "t.json"
    for target in (0.4, 0.9):
        evaluate(results, annotations, target_precision=target, save_thresholds=file)
    file.write_text(edited := file.read_text().replace('"cat": 0.2', '"cat": 0.3'))
    with pytest.raises(InputError, match="has been edited"):
        evaluate(results, annotations, save_thresholds=file)
    assert file.read_text() == edited
    assert evaluate(results, annotations, score_threshold=file).classes["cat"]["score_threshold"] == 0.3


def test_a_report_without_images_or_a_run_says_so(results, annotations, tmp_path, capsys):
    command = ["evaluate", "--results", results, "--data", annotations, "--report", tmp_path / "new/page.html"]
    assert main(list(map(str, command))) == main(list(map(str, command))) == 0
    page = (tmp_path / "new/page.html").read_text()
    assert "There are no pictures" in page and "<h2>Training" not in page and str(tmp_path) not in page
    assert "\ncat " in capsys.readouterr().out


def test_a_report_has_its_list_of_label_errors_beside_it(annotations, tmp_path):
    results, page = tmp_path / "found.json", tmp_path / "page.html"
    results.write_text(json.dumps([HIT, HIT | {"bbox": [28, 5, 20, 20]}]))
    (tmp_path / "page.label_errors.csv").write_text("mine")
    command = ["evaluate", "--results", results, "--data", annotations, "--report", page]
    for flags, note in (([], "The image cannot be read"), (["--label-pictures", 0], "--label-pictures 1")):
        assert main(list(map(str, command + flags))) == 0
        assert note in page.read_text() and "page.label_errors-2.csv" in page.read_text()
    ours, theirs = (each.read_text() for each in sorted(tmp_path.glob("*.csv")))
    assert ",cat,28.0,5.0,48.0,25.0,1.0," in ours and theirs == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"report": "labels.json"}, "never overwritten"),
        ({"save_thresholds": "labels.json"}, "never overwritten"),
        ({"report": "."}, "is a folder"),
        ({"report": "labels.json/page.html"}, "not a writable folder"),
        ({"report": "out", "save_thresholds": "out"}, "name one file"),
        ({"score_threshold": "auto"}, "stores no score thresholds.*--save-thresholds"),
        ({"score_threshold": "atuo"}, "no such file"),
        ({"score_threshold": "labels.json"}, "holds no score thresholds"),
        ({"score_threshold": {"overall": 0.5, "classes": {"dog": 0.1}}}, "are for the classes"),
        ({"score_threshold": {"cat": 0.1}}, "must look like"),
        ({"score_threshold": 50}, "from 0 to 1"),
        ({"target_precision": 90}, "such as 0.9"),
        ({"label_pictures": 9}, "Give --report too"),
        ({"label_pictures": -1, "report": "out"}, "0 or more"),
        ({"tile": 64}, "only when a model detects"),
    ],
)
def test_wrong_arguments_are_refused(results, annotations, monkeypatch, arguments, message):
    monkeypatch.chdir(results.parent)
    with pytest.raises(InputError, match=message):
        evaluate(results, annotations, **arguments)


def test_a_runs_own_results_take_its_thresholds_also_under_other_class_names(results, annotations):
    own = results.rename(results.with_name("results.json"))
    own.with_name("run.json").write_text("{}")
    own.with_name("metrics.json").write_text(json.dumps({"thresholds": {"overall": 0.1, "classes": {"cat": 0.3}}}))
    assert evaluate(own, annotations).classes["cat"]["score_threshold"] == 0.3
    renamed = evaluate(own, annotations, options=ReadOptions(classes=["*=pet"]))
    assert (renamed.threshold_source, renamed.classes["pet"]["score_threshold"]) == ("stored", 0.1)
