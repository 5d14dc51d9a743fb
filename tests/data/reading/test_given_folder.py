"""A file that is there is found, whichever of a set's folders is given."""

import pytest

from tests.data.exports import (
    LABELS,
    WRITERS,
    as_read_by,
    assert_mentions,
    coco,
    labels_of,
    read,
    read_early,
    refusal,
    save_images,
    write,
    write_yolo,
)

VAL = {"a.jpg": [("dog", (1, 2, 30, 40))]}


@pytest.mark.parametrize("name", ["coco", "yolo", "voc", "masks"])
def test_each_folder_of_a_set(tmp_path, name):
    WRITERS[name](tmp_path / "set")
    folders = [folder for folder in (tmp_path / "set").iterdir() if folder.is_dir()]
    assert [labels_of(read(folder)) for folder in folders] == [as_read_by(name)] * len(folders)


@pytest.mark.parametrize(
    ("layout", "given"),
    [("{kind}/{split}", "images/val"), ("{kind}/{split}", "labels/val")]
    + [("{split}/{kind}", given) for given in ("val", "val/images", "val/labels")],
)
def test_one_split_of_a_yolo_set_has_the_sets_names(tmp_path, layout, given):
    folders = {split: layout.format(kind="images", split=split) for split in ("train", "val")}
    config = f"train: {folders['train']}\nval: {folders['val']}\nnames: [cat, dog]"
    for split, labels in [("train", LABELS), ("val", {"c.jpg": LABELS["a.jpg"]})]:
        texts = layout.format(kind="labels", split=split)
        write_yolo(tmp_path / "set", labels, images=folders[split], texts=texts, config=config)
    dataset = read(tmp_path / "set" / given)
    assert (labels_of(dataset), dataset.problems) == ({"c.jpg": LABELS["a.jpg"]}, ())
    if given == "val":
        assert read_early(tmp_path / "set" / given).splits["all"].classes == ("0", "1")


@pytest.mark.parametrize("given", ["images/val", "{}", "{}/val.json"])
@pytest.mark.parametrize("folder", ["annotations/val", "coco_annotations", "export"])
def test_coco_labels_apart_from_their_images(tmp_path, folder, given):
    save_images(tmp_path / "set/images/val", VAL)
    save_images(tmp_path / "set/images/train", {"b.jpg": []})
    write(tmp_path / "set" / folder / "val.json", coco(VAL))
    assert labels_of(read(tmp_path / "set" / given.format(folder))) == VAL


def test_another_sets_images_are_not_borrowed(tmp_path):
    WRITERS["coco"](tmp_path / "sets/other")
    assert "missing" in refusal(write(tmp_path / "sets/mine/a.json", coco()))
    (tmp_path / "sets/old_labels").mkdir()  # Its name makes `sets` look like one set's folder.
    assert "missing" in refusal(tmp_path / "sets/mine/a.json")


@pytest.mark.parametrize(("place", "cause"), [("a.xyz", "format that is not read"), ("a/b/c/d/e/a.jpg", "below")])
def test_an_image_that_is_there_but_not_read_is_not_called_missing(tmp_path, place, cause):
    write(tmp_path / "set" / place, "pixels")
    message = refusal(write(tmp_path / "set/a.json", coco({place.rpartition("/")[2]: LABELS["a.jpg"]})))
    assert_mentions(message, cause, place)
    assert "is missing" not in message


def test_a_missing_image_is_reported_also_from_the_images_folder(tmp_path):
    WRITERS["coco"](tmp_path / "set")
    (tmp_path / "set/images/b.jpg").unlink()
    assert_mentions(refusal(tmp_path / "set/images"), "b.jpg", "missing")


def test_a_folder_without_images_or_labels_points_to_the_set(tmp_path):
    WRITERS["voc"](tmp_path / "set")
    lists = write(tmp_path / "set/ImageSets/Main/train.txt", "a\nb").parents[1]
    assert f"give {tmp_path / 'set'}." in refusal(lists)
