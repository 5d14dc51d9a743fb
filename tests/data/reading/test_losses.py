"""A few bad records are dropped and reported. The loss of much of a set is an error."""

import json

import pytest

from tests.data.exports import (
    WRITERS,
    assert_mentions,
    coco,
    labelme,
    labels_of,
    paint,
    read,
    read_early,
    refusal,
    save_images,
    shape,
    warnings_of,
    write,
    write_coco,
    write_labelme,
    write_yolo,
)
from tpu_detection.cli import main
from tpu_detection.core.rle import from_pixels
from tpu_detection.data.formats import voc

SOUND, OUTSIDE, PAST_THE_EDGE, CLICK = (4, 6, 24, 36), (70, 50, 90, 60), (30, 20, 90, 70), (20, 20, 21, 21)
with_boxes = pytest.mark.parametrize("name", ["coco", "yolo", "voc", "labelme"])


def one_each(boxes, prefix="n"):
    return {f"{prefix}{number}.jpg": [("cat", box)] for number, box in enumerate(boxes)}


def assert_refused_unless_meant(path, *parts, **options):
    assert_mentions(refusal(path, **options), "--allow-losses", *parts)
    assert_mentions(warnings_of(read(path, allow_losses=True, **options)), *parts)
    assert read_early(path, **options).splits


@with_boxes
@pytest.mark.parametrize(("box", "cause"), [(OUTSIDE, "outside its image"), (PAST_THE_EDGE, "past the edge")])
def test_boxes_off_their_images(tmp_path, name, box, cause):
    WRITERS[name](tmp_path, one_each([SOUND] * 2 + [box] * 4))
    assert_refused_unless_meant(tmp_path, cause, "4 of 6")


@with_boxes
def test_a_few_bad_records_are_dropped_and_counted(tmp_path, name):
    WRITERS[name](tmp_path, one_each([SOUND] * 4 + [OUTSIDE, CLICK]))
    dataset = read(tmp_path)
    assert (dataset.entries.read, dataset.entries.dropped.total()) == (4, 2)
    assert_mentions(warnings_of(dataset), "stray click", "outside its image")
    assert labels_of(read_early(tmp_path))["n5.jpg"] == [("cat", CLICK)]


def test_a_small_split_that_is_lost_is_not_hidden_by_a_large_one(tmp_path):
    write_coco(tmp_path / "train", {"a.jpg": [("cat", (4, 6, 24 + n, 36)) for n in range(30)]})
    write_coco(tmp_path / "val", one_each([SOUND] + [OUTSIDE] * 3))
    assert_refused_unless_meant(tmp_path, "val: 3 of 4")


def test_shapes_that_enclose_nothing(tmp_path):
    write_labelme(tmp_path)
    write(tmp_path / "a.json", labelme("a.jpg", [shape("cat", (1, 2, 30, 40), "line")] * 3))
    assert_refused_unless_meant(tmp_path, "encloses nothing", "3 of 4")


def test_many_crowds_and_cvats_brush_masks(tmp_path):
    content = coco(labels := one_each([SOUND] * 6))
    for entry in content["annotations"][:3]:
        entry |= {"iscrowd": 1, "segmentation": from_pixels(paint([SOUND]))}
    write_coco(tmp_path, labels, content)
    assert_refused_unless_meant(tmp_path, "--crowds-as-objects", "3 of 6")
    for entry in content["annotations"]:
        entry["attributes"] = {"occluded": False}
    write_coco(tmp_path, labels, content)
    for dataset, crowds in [(read(tmp_path), 0), (read_early(tmp_path), 3)]:
        assert sum(record.annotations[0].crowd for record in dataset.splits["all"].records) == crowds


@pytest.mark.parametrize("name", ["yolo", "voc", "labelme", "masks"])
def test_images_whose_label_files_are_gone(tmp_path, name):
    WRITERS[name](tmp_path, one_each([SOUND] * 6))
    files = sorted(file for file in tmp_path.rglob("n*") if file.suffix != ".jpg")
    for file in files[:2]:
        file.unlink()
    assert "without a label file" in warnings_of(read(tmp_path))
    files[2].unlink()
    assert_refused_unless_meant(tmp_path, "label file", "3 of 6")


def test_yolo_label_files_that_fit_no_image(tmp_path):
    write_yolo(tmp_path, one_each([SOUND] * 4))
    for number in range(4):
        write(tmp_path / "more" / f"frame{number}.txt", "0 .5 .5 .2 .2")
    assert_refused_unless_meant(tmp_path, "more: 4 files")


@pytest.mark.parametrize("line", ["val: images/valid", "dev: images/val"])
def test_a_yolo_split_whose_path_or_name_is_wrong(tmp_path, line):
    write_yolo(tmp_path, one_each([SOUND] * 6), images="images/train", texts="labels/train", config="")
    config = f"train: images/train\n{line}\nnames: [cat]"
    write_yolo(tmp_path, one_each([SOUND], "v"), images="images/val", texts="labels/val", config=config)
    assert_refused_unless_meant(tmp_path, "labels/val")


@pytest.mark.parametrize("folder", ["images/backgrounds", "unseen"])
def test_yolo_folders_that_need_no_labels(tmp_path, folder):
    write_yolo(tmp_path, config="train: images\ntest: unseen\nnames: [cat, dog]")
    save_images(tmp_path / folder, one_each([SOUND] * 4))
    assert len(labels_of(read(tmp_path))) == 6


def test_a_folder_of_no_split(tmp_path):
    for folder, count in [("train", 3), ("val", 1), ("dev", 4)]:
        write_labelme(tmp_path / folder, one_each([SOUND] * count))
    assert_refused_unless_meant(tmp_path, "none of the splits", "4 of 8")


def test_a_coco_file_of_no_split(tmp_path):
    train, dev = one_each([SOUND] * 3), one_each([SOUND] * 3, "d")
    save_images(tmp_path, train | dev)
    write(tmp_path / "train.json", coco(train))
    write(tmp_path / "whole.json", coco(train))
    assert "whole.json" in warnings_of(read(tmp_path))
    write(tmp_path / "dev.json", coco(dev))
    assert_refused_unless_meant(tmp_path, "dev.json: 3 images")


def test_an_unknown_split_in_a_coco_file(tmp_path):
    content = coco()
    content["images"][0]["split"], content["images"][1]["split"] = "Train", "holdout"
    write_coco(tmp_path, content=content)
    assert_mentions(refusal(tmp_path), "b.jpg", "'holdout'")


def test_an_object_that_a_reader_overlooks_is_an_error(tmp_path, monkeypatch):
    def forgetful(*arguments, read=voc.read):
        draft = read(*arguments)
        draft.images[0].objects.pop()
        return draft

    monkeypatch.setattr(voc, "read", forgetful)
    WRITERS["voc"](tmp_path)
    assert "a.xml: 2 entries, and 1 accounted for" in refusal(tmp_path)


def test_the_command_reports_the_sum_and_takes_the_way_out(tmp_path, capsys):
    write_coco(tmp_path, one_each([SOUND] + [OUTSIDE] * 3))
    assert main(["check-data", str(tmp_path)]) == 1
    assert "Of 4 labels, 1 were read and 3 dropped" in capsys.readouterr().out
    assert main(["check-data", str(tmp_path), "--json", "--allow-losses"]) == 0
    dropped = {"An object that lies outside its image was dropped": 3}
    entries = json.loads(capsys.readouterr().out)["entries"]
    assert entries == {"seen": 4, "read": 1, "passed_over": 0, "dropped": dropped}
