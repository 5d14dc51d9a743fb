import io
import json

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

import tpu_detection
from tests.data.exports import LABELS, assert_mentions, coco, labels_of, read, write, write_coco, write_voc
from tpu_detection.cli import main
from tpu_detection.data.reading.discovery import walk


def check(path, *flags):
    return main(["check-data", str(path), *map(str, flags)])


def test_a_warning_does_not_fail(tmp_path, capsys):
    write_coco(tmp_path, LABELS | {"c.jpg": [("cat", (5, 5, 5, 9))]})
    assert check(tmp_path, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["ok"], summary["format"], summary["classes"]) == (True, "coco", ["cat", "dog"])
    assert summary["splits"]["all"] == {
        "images": 3,
        "background_images": 1,
        "objects": 3,
        "crowds": 0,
        "objects_per_image": {"min": 0, "median": 1, "max": 2},
        "objects_per_class": {"cat": 1, "dog": 2},
    }
    [problem] = summary["problems"]
    assert (problem["severity"], problem["places"][0]["record"]) == ("warning", "annotations[3] (id 4)")


def test_every_problem_is_reported_at_once(tmp_path, capsys):
    content = coco()
    content["annotations"][0]["category_id"] = 9
    content["annotations"][2]["bbox"][2] = -4
    write_coco(tmp_path / "set", content=content)
    (tmp_path / "set" / "images" / "b.jpg").unlink()
    assert check(tmp_path / "set", "--write-coco", tmp_path / "out.json") == 1
    assert_mentions(capsys.readouterr().out, "Format: coco", "category_id", "negative width", "b.jpg", "Not ready")
    assert not (tmp_path / "out.json").exists()


def test_the_function_returns_the_json_and_prints_nothing(tmp_path, capsys):
    write_coco(tmp_path / "set")
    summary = tpu_detection.check_data(tmp_path / "set", write_coco=str(tmp_path / "out.json"))
    assert summary["ok"] and capsys.readouterr().out == "" and labels_of(read(tmp_path / "out.json")) == LABELS
    assert check(tmp_path / "set", "--json") == 0 and json.loads(capsys.readouterr().out) == summary
    assert not tpu_detection.check_data(tmp_path / "missing")["ok"]


def test_a_terminal_that_lacks_the_letters(tmp_path, monkeypatch):
    write_coco(tmp_path, {"a.jpg": [("猫", (4, 6, 24, 36))]})
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert check(tmp_path) == 0
    assert b"\\u732b" in terminal.buffer.getvalue()


def test_json_is_printed_also_when_nothing_can_be_read(tmp_path, capsys):
    assert check(write(tmp_path / "a.json", '{"images": ['), "--json") == 1
    assert "not valid JSON" in json.loads(capsys.readouterr().out)["problems"][0]["cause"]


def test_written_coco_keeps_splits_and_loads_in_pycocotools(tmp_path):
    val = {"a.jpg": LABELS["b.jpg"]}
    write_coco(tmp_path / "set" / "train")
    write_coco(tmp_path / "set" / "val", val)
    file = tmp_path / "out" / "clean.json"
    assert check(tmp_path / "set", "--write-coco", file) == 0
    again = read(file)
    assert (labels_of(again, "train"), labels_of(again, "val")) == (LABELS, val)
    loaded = COCO(file)
    assert (list(loaded.imgs), list(loaded.anns)) == ([1, 2, 3], [1, 2, 3, 4])
    assert (file.parent / loaded.imgs[3]["file_name"]).samefile(tmp_path / "set" / "val" / "images" / "a.jpg")


def test_written_coco_keeps_real_keypoints(tmp_path, tiny_coco):
    source = tiny_coco / "annotations" / "person_keypoints_val2017.json"
    assert check(source, "--write-coco", tmp_path / "clean.json") == 0
    assert read(tmp_path / "clean.json").splits["all"].keypoints == read(source).splits["all"].keypoints
    ours, theirs = COCO(tmp_path / "clean.json"), COCO(source)
    for image_id in theirs.imgs:
        for first, second in zip(ours.imgToAnns[image_id], theirs.imgToAnns[image_id], strict=True):
            for key in ("bbox", "area", "iscrowd", "category_id", "keypoints", "num_keypoints"):
                assert first[key] == second[key]


def test_the_users_files_are_never_overwritten(tmp_path, capsys):
    file = write_coco(tmp_path)
    before = file.read_bytes()
    for path in (tmp_path, file):
        assert check(path, "--write-coco", file) == 1 and "never overwritten" in capsys.readouterr().err
    assert check(tmp_path, "--preview", tmp_path / "images") == 1 and "folder of its own" in capsys.readouterr().err
    assert file.read_bytes() == before


def test_only_our_own_outputs_are_replaced_and_previews_are_no_inputs(tmp_path, capsys):
    write_voc(tmp_path / "set", {"a.jpg": LABELS["a.jpg"]})
    theirs = [write(tmp_path / name, "mine") for name in ("theirs.json", "previews/all_01_a.jpg")]
    assert check(tmp_path / "set", "--write-coco", theirs[0]) == 1 and "never overwritten" in capsys.readouterr().err
    for _ in range(2):
        assert check(tmp_path / "set", "--write-coco", tmp_path / "ours.json", "--preview", tmp_path / "previews") == 0
    assert [each.read_text() for each in theirs] == ["mine"] * 2
    assert len(list((tmp_path / "previews").iterdir())) == 2 and walk(tmp_path / "previews") == theirs[1:]


def test_previews_show_the_labels_and_find_a_rare_class(tmp_path):
    labels = {f"{n:02}.jpg": [("rare" if n == 17 else "cat", (4, 20, 24, 40))] for n in range(36)}
    write_voc(tmp_path / "set", labels)
    Image.new("RGB", (64, 48)).save(tmp_path / "set" / "JPEGImages" / "17.jpg")
    assert check(tmp_path / "set", "--preview", tmp_path / "preview") == 0
    assert len(list((tmp_path / "preview").iterdir())) == 12
    assert np.asarray(Image.open(tmp_path / "preview" / "all_06_17.jpg")).max() > 100
