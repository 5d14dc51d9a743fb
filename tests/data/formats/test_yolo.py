import shutil

import pytest

from tests.data.exports import (
    LABELS,
    assert_mentions,
    first_record,
    labels_of,
    read,
    read_early,
    refusal,
    save_image,
    warnings_of,
    write,
    write_yolo,
)

NAMES = "names: [cat, dog]\n"
VAL = {"c.jpg": LABELS["a.jpg"]}


def with_rows(folder, rows, config=NAMES):
    write_yolo(folder, polygons=False, config=config)
    write(folder / "labels" / "a.txt", rows)
    return folder


@pytest.mark.parametrize("config", [NAMES, "nc: 2\nnames:\n- cat\n- dog\n", "names:\n\t1:\xa0dog\n\t0: cat  # pets\n"])
@pytest.mark.parametrize("polygons", [False, True])
def test_names_as_a_list_or_a_dict(tmp_path, config, polygons):
    write_yolo(tmp_path, polygons=polygons, config=config)
    for path in (tmp_path, tmp_path / "data.yaml", tmp_path / "labels"):
        dataset = read(path)
        assert (labels_of(dataset), dataset.has_masks, dataset.problems) == (LABELS, polygons, ())
        assert dataset.splits["all"].category_ids == (0, 1)


def test_names_stay_text(tmp_path):
    write_yolo(tmp_path, config="names: [no, 1.10, 007, null]")
    assert read(tmp_path).splits["all"].classes == ("no", "1.10", "007", "null")


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("{kind}/{split}", "path: ../datasets/pets\ntrain: images/train\nval: images/valid\ntest:\n"),
        ("{kind}/{split}", "path: /content/old\ntrain: [Images/Train/]\nval: ./images/valid\n"),
        ("{kind}/{split}", "train: C:\\me\\pets\\images\\train\nval: C:\\me\\pets\\images\\valid\n"),
        ("{kind}/{split}", "train: train.txt\nval: val.txt\n"),
        ("{kind}/{split}", ""),
        ("{split}/{kind}", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"),
        ("{split}/{kind}", "train: /content/pets/train\nval: /content/pets/valid\n"),
        ("{split}", "train: train\nval: valid\n"),
    ],
)
def test_layouts_also_after_a_move(tmp_path, layout, config):
    for split, labels in [("train", LABELS), ("valid", VAL)]:
        images, texts = (layout.format(kind=kind, split=split) for kind in ("images", "labels"))
        write_yolo(tmp_path, labels, images=images, texts=texts, config=config + NAMES)
    if ".txt" in config:
        write(tmp_path / "train.txt", "data/images/train/a.jpg\r\n./images/train/b.jpg\r\n")
        write(tmp_path / "val.txt", "/old/images/valid/c.jpg")
    dataset = read(tmp_path)
    assert {name: labels_of(dataset, name) for name in dataset.splits} == {"train": LABELS, "val": VAL}


def test_a_config_apart_from_its_data(tmp_path):
    write_yolo(tmp_path / "sets" / "pets", config="")
    config = write(tmp_path / "configs" / "pets.yaml", "path: ../sets/pets\ntrain: images\n" + NAMES)
    assert labels_of(read(config)) == LABELS


def test_a_copy_reads_its_own_files(tmp_path):
    write_yolo(tmp_path / "first", config=f"path: {tmp_path / 'first'}\ntrain: images\n" + NAMES)
    dataset = read(shutil.copytree(tmp_path / "first", tmp_path / "copy"))
    assert first_record(dataset).path == tmp_path / "copy" / "images" / "a.jpg"
    assert "not from the path in it" in warnings_of(dataset)


def test_a_split_that_repeats_or_is_absent_is_reported(tmp_path):
    write_yolo(tmp_path, config="train: images\nval: images\ntest: /old/test/images\n" + NAMES)
    dataset = read(tmp_path)
    assert list(dataset.splits) == ["train"]
    assert_mentions(warnings_of(dataset), "val, as train", "'/old/test/images' is not in")


@pytest.mark.parametrize("names_file", ["classes.txt", "labels/classes.txt", "obj.names", None])
def test_without_a_config(tmp_path, names_file):
    write_yolo(tmp_path, config="")
    if names_file:
        write(tmp_path / names_file, "cat\r\ndog\r\n")
    dataset = read(tmp_path)
    assert dataset.splits["all"].classes == (("cat", "dog") if names_file else ("0", "1"))
    assert ("no names" in warnings_of(dataset)) == (not names_file)


def test_missing_and_empty_label_files_mean_background(tmp_path):
    write_yolo(tmp_path, LABELS | {"empty.jpg": []})
    save_image(tmp_path / "images" / "missing.jpg")
    assert labels_of(read(tmp_path)) == LABELS | {"empty.jpg": [], "missing.jpg": []}


def test_box_and_polygon_rows_in_one_file(tmp_path):
    with_rows(tmp_path, "0 0.5 0.5 0.5 0.5\n1 0 0 0.5 0 0 0.5\n")
    dataset = read(tmp_path)
    assert labels_of(dataset)["a.jpg"] == [("cat", (16, 12, 48, 36)), ("dog", (0, 0, 32, 24))]
    assert not dataset.has_masks
    assert_mentions(warnings_of(dataset), "a.jpg: 1 without a mask", "--boxes-as-masks")
    filled = read(tmp_path, boxes_as_masks=True)
    assert filled.has_masks
    assert first_record(filled).annotations[0].segmentation[0].tolist() == [16, 12, 48, 12, 48, 36, 16, 36]


@pytest.mark.parametrize(
    "row",
    [
        "0.0\t.5  5e-1 0.5 0.50 ",
        "0,0.5,0.5,0.5,0.5",
        "0, 0.5, 0.5, 0.5, 0.5",
        "0 0,5 0,500 0,5 0,5",
        "# cat\r0 .5 .5 .5 .5\r\r",
    ],
)
def test_other_spellings_of_a_row(tmp_path, row):
    assert labels_of(read(with_rows(tmp_path, row)))["a.jpg"] == [("cat", (16, 12, 48, 36))]


@pytest.mark.parametrize(("width", "points"), [(3, "0.25 0.5 2 0 0 0 0.5 0.25 2"), (2, "0.25 0.5 0 0 0.5 0.25")])
def test_pose(tmp_path, width, points):
    config = f"kpt_shape: [3, {width}]\nflip_idx: [0, 2, 1]\n" + NAMES
    dataset = read(with_rows(tmp_path, f"0 0.5 0.5 0.5 0.5 {points}", config))
    assert first_record(dataset).annotations[0].keypoints.tolist() == [[16, 24, 2], [0, 0, 0], [32, 12, 2]]
    assert (dataset.splits["all"].keypoints.flip_order, dataset.splits["all"].keypoints.sigmas) == ((0, 2, 1), None)


def test_a_person_gets_cocos_sigmas(tmp_path):
    config = "kpt_shape: [17, 3]\nflip_idx: [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]\n" + NAMES
    schema = read(with_rows(tmp_path, "0 .5 .5 .5 .5" + " .5 .5 2" * 17, config)).splits["all"].keypoints
    assert (schema.names[11], schema.sigmas[11]) == ("left_hip", 0.107)


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ("2 0.5 0.5 0.5 0.5", ["2, where they are 0 to 1"]),
        ("-1 0.5 0.5 0.5 0.5", ["-1, where"]),
        ("cat 0.5 0.5 0.5 0.5", ["the class is 'cat'"]),
        ("0 32 24 10 10", ["not fractions", "32"]),
        ("0 0.5 0.5 0.5 0.5 0.93", ["6 values", "confidence"]),
        ("0 0.5 nan 0.5 0.5", ["'nan'"]),
        ("0 0.5 0.5 0.5 0.5 0.4 0.4 2 0.6 0.6 1", ["kpt_shape"]),
    ],
)
def test_broken_rows_are_named(tmp_path, row, parts):
    assert_mentions(refusal(with_rows(tmp_path, f"\n{row}")), "a.txt: line 2", *parts)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("nc: 3\n" + NAMES, "nc is 3, with 2 names"),
        ("names:\n  0: cat\n  0: dog\n", "two different values"),
        ("names: [cat, dog\n", "not valid YAML"),
        ("train: /\npath: /\n" + NAMES, "'/' is not in"),
        ("train: elsewhere\n" + NAMES, "'elsewhere' is not in"),
        ("kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]\n" + NAMES, "does not pair"),
    ],
)
def test_broken_configs_are_named(tmp_path, config, cause):
    write_yolo(tmp_path, config=config)
    assert_mentions(refusal(tmp_path), "data.yaml", cause)


def with_more(folder, more, polygons=False):
    write_yolo(folder, polygons=polygons)
    for file in folder.glob("labels/*.txt"):
        write(file, "".join(f"{row} {more}\n" for row in file.read_text().splitlines()))
    return folder


@pytest.mark.parametrize("polygons", [False, True])
@pytest.mark.parametrize("more", ["7", "0.83 7", "1", "0.83 1"])
def test_a_trackers_columns_are_left_out_only_on_request(tmp_path, more, polygons):
    assert_mentions(refusal(with_more(tmp_path, more, polygons)), "a.txt: line 1", "--yolo-rows tracked")
    dataset = read(tmp_path, yolo_rows="tracked")
    assert (labels_of(dataset), dataset.has_masks, dataset.problems) == (LABELS, polygons, ())


@pytest.mark.parametrize("more", ["7", "0.83 7", "0.83 1"])
def test_an_early_run_keeps_its_reading_of_a_trackers_columns(tmp_path, more):
    assert labels_of(read_early(with_more(tmp_path, more))) == LABELS


@pytest.mark.parametrize(
    ("points", "shape"),
    [
        ("0.52 0.48", "[1, 2]"),
        ("0.95 0.9", "[1, 2]"),
        ("0.4 0.4 0.6 0.4", "[2, 2]"),
        ("0.4 0.4 0.9 0.6 0.6 0.8", "[3, 2] or [2, 3]"),
        ("0.4 0.4 0.6 0.4 0.5 0.5 0.42 0.6 0.58 0.6", "[5, 2]"),
    ],
)
def test_rows_that_could_be_polygons_or_keypoints_are_not_guessed(tmp_path, points, shape):
    with_rows(tmp_path, f"0 0.5 0.5 0.45 0.55 {points}")
    assert_mentions(refusal(tmp_path), "a.txt: line 1", f"kpt_shape: {shape}", "--yolo-rows polygons")
    for dataset in (read(tmp_path, yolo_rows="polygons"), read_early(tmp_path)):
        assert first_record(dataset).annotations[0].segmentation[0][:2].tolist() == [32, 24]


@pytest.mark.parametrize(
    "rows",
    [
        "0 .4 .3 .5 .4 .4 .5 .3 .4",
        "0 .4 .3 .5 .4 .4 .5 .3 .4 .4 .3",
        "0 .4 .3 .5 .3 .6 .4 .5 .5 .4 .5 .3 .4",
        "0 .4 .3 .5 .3 .4 .5\n0 .4 .3 .6 .3 .5 .4 .4 .6",
        "0 .8 .8 .9 .8 .8 .9",
    ],
    ids=["turned box", "closed ring", "convex", "two lengths", "no box"],
)
def test_rows_that_can_only_be_polygons_need_no_flag(tmp_path, rows):
    assert first_record(read(with_rows(tmp_path, rows))).annotations[0].segmentation


def test_a_row_behind_a_comment_sign_is_counted(tmp_path):
    dataset = read(with_rows(tmp_path, "# pets\n#0 .5 .5 .2 .2\n0 .5 .5 .5 .5 # cat"))
    assert (dataset.entries.seen, dataset.entries.read, dataset.entries.dropped.total()) == (4, 2, 1)
    assert "a.txt: line 2" in warnings_of(dataset)


@pytest.mark.parametrize("texts", ["labels", "images", "my_texts"])
def test_label_files_may_keep_the_images_suffix(tmp_path, texts):
    write_yolo(tmp_path, texts=texts)
    file = tmp_path / texts / "a.txt"
    file.rename(file.with_name("a.jpg.txt"))
    assert labels_of(read(tmp_path)) == LABELS
    assert labels_of(read_early(tmp_path, skip_bad_images=True))["a.jpg"] == []


@pytest.mark.parametrize("images", ["JPEGImages", "photos", "img"])
def test_images_are_found_whatever_their_folder_is_called(tmp_path, images):
    write_yolo(tmp_path, images=images)
    assert labels_of(read(tmp_path)) == LABELS


def test_a_folder_without_labels_does_not_become_background_in_silence(tmp_path):
    write_yolo(tmp_path, images="images/monday", texts="labels/monday", config="train: images\n" + NAMES)
    save_image(tmp_path / "images/tuesday/c.jpg")
    write(tmp_path / "labels/monday/gone.txt", "0 0.5 0.5 0.2 0.2\n")
    assert_mentions(warnings_of(read(tmp_path, skip_bad_images=True)), "tuesday", "gone")


def test_the_first_track_adds_no_point_to_a_polygon(tmp_path):
    write_yolo(tmp_path)
    for file in tmp_path.glob("labels/*.txt"):
        write(file, "".join(f"{row} 0.91 {track}\n" for track, row in enumerate(file.read_text().splitlines(), 1)))
    write(tmp_path / "labels/b.txt", "")
    for dataset in (read(tmp_path, yolo_rows="tracked"), read_early(tmp_path)):
        assert labels_of(dataset)["a.jpg"] == LABELS["a.jpg"]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_in_any_encoding_is_background(tmp_path, content, caplog):
    assert labels_of(read(with_rows(tmp_path, content)))["a.jpg"] == []
    assert not caplog.messages
