"""What holds for every format."""

import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests.data.exports import (
    HEIGHT,
    LABELS,
    WIDTH,
    WRITERS,
    as_read_by,
    assert_mentions,
    coco,
    first_record,
    labels_of,
    paint,
    read,
    refusal,
    save_image,
    save_images,
    warnings_of,
    write,
    write_coco,
    write_labelme,
    write_voc,
)
from tpu_detection.core.rle import from_pixels
from tpu_detection.data.masks import decode_mask
from tpu_detection.data.pixels.images import load_image
from tpu_detection.data.reading import to_records

every_format = pytest.mark.parametrize("name", WRITERS)


def files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


@every_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_and_macos_leave_them(tmp_path, name, encoding):
    labels = {"café 1.v2.JPG": [("chèvre", (4, 6, 24, 36)), ("<b>&", (30, 8, 60, 20))]}
    WRITERS[name](tmp_path, labels)
    for file in files_in(tmp_path):
        if file.suffix in (".json", ".txt", ".yaml", ".xml"):
            write(file, file.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
        for clutter in (f"._{file.name}", ".DS_Store", tmp_path / "__MACOSX" / file.name):
            write(file.parent / clutter, b"\0\5\26\7")
        if file.suffix == ".JPG":
            file.rename(file.with_name(unicodedata.normalize("NFD", file.stem) + ".jpg"))
    before = {file: file.read_bytes() for file in files_in(tmp_path)}
    dataset = read(tmp_path, encoding="cp1252" if encoding == "cp1252" else None)
    assert (dataset.format, [*labels_of(dataset).values()]) == (name, [*as_read_by(name, labels).values()])
    assert not dataset.problems
    assert {file: file.read_bytes() for file in files_in(tmp_path)} == before


@every_format
def test_splits_in_folders_may_repeat_names(tmp_path, name):
    val = {"a.jpg": [("cat", (1, 2, 30, 40)), ("dog", (40, 2, 50, 9))]}
    WRITERS[name](tmp_path / "export" / "Train", LABELS)
    WRITERS[name](tmp_path / "export" / "valid", val)
    for config in list(tmp_path.rglob("data.yaml")):
        config.unlink()
        write(tmp_path / "export" / "classes.txt", "cat\ndog")
    dataset = read(tmp_path)
    assert (labels_of(dataset, "train"), labels_of(dataset, "val")) == (as_read_by(name), as_read_by(name, val))
    assert "valid" in dataset.splits["val"].records[0].path.parts
    assert dataset.problems == ()


@every_format
def test_bad_images_are_all_listed_and_skipped_only_on_request(tmp_path, name):
    WRITERS[name](tmp_path, dict.fromkeys(["a.jpg", "gone.jpg", "cut.jpg", "text.jpg"], LABELS["a.jpg"]))
    folder = next(tmp_path.rglob("a.jpg")).parent
    (folder / "gone.jpg").unlink()
    write(folder / "cut.jpg", (folder / "cut.jpg").read_bytes()[:-500])
    write(folder / "text.jpg", "<html>404</html>")
    assert_mentions(refusal(tmp_path), "gone", "missing", "cut.jpg", "text.jpg", "--skip-bad-images")
    dataset = read(tmp_path, skip_bad_images=True)
    assert list(labels_of(dataset)) == ["a.jpg"]
    assert sorted(len(problem.places) for problem in dataset.problems if "skipped" in problem.cause) == [1, 1, 1]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp"])
def test_truncation_is_found_in_sets_too_large_to_decode(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(to_records, "DECODED_IMAGES", 0)
    write_coco(tmp_path, {f"a{suffix}": LABELS["a.jpg"]})
    image = tmp_path / "images" / f"a{suffix}"
    whole = image.read_bytes()
    write(image, whole + b"a trailer, as phones add")
    assert read(tmp_path).problems == ()
    write(image, whole[:-500])
    assert "truncated" in refusal(tmp_path)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("as_rle", [False, True])
def test_labels_on_the_stored_pixels_turn_with_the_image(tmp_path, orientation, as_rle):
    pixels = paint([(4, 6, 24, 36)])
    content = coco({"a.png": [("cat", (4, 6, 24, 36))]})
    content["annotations"][0]["keypoints"] = [5.5, 7.5, 2, 0, 0, 0]
    if as_rle:
        content["annotations"][0]["segmentation"] = from_pixels(pixels)
    pixels[7, 5] = 2
    save_image(tmp_path / "a.png", Image.fromarray(pixels), orientation)
    dataset = read(write(tmp_path / "a.json", content))
    record = first_record(dataset)
    [item], shown = record.annotations, np.asarray(load_image(record.path))[..., 0]
    assert shown.shape == (record.height, record.width) == (WIDTH, HEIGHT)
    assert np.array_equal(decode_mask(item, record.height, record.width), shown > 0)
    assert item.box == Image.fromarray(shown).getbbox()
    assert item.keypoints.tolist() == [[*(np.argwhere(shown == 2)[0][::-1] + 0.5), 2], [0, 0, 0]]
    assert "EXIF" in warnings_of(dataset)


@every_format
def test_labels_on_the_upright_image_stay(tmp_path, name):
    WRITERS[name](tmp_path)
    save_image(next(tmp_path.rglob("a.jpg")), Image.new("RGB", (HEIGHT, WIDTH)), orientation=6)
    dataset = read(tmp_path)
    assert (labels_of(dataset), dataset.problems) == (as_read_by(name), ())


def test_a_swapped_size_without_exif_is_an_error(tmp_path):
    write_coco(tmp_path)
    save_image(tmp_path / "images" / "a.jpg", Image.new("RGB", (HEIGHT, WIDTH)))
    assert_mentions(refusal(tmp_path), "a.jpg", "it is 48x64, and the labels are for 64x48")


def test_a_name_that_fits_two_images_is_not_guessed(tmp_path):
    write(tmp_path / "labels.json", coco())
    save_images(tmp_path / "monday")
    save_images(tmp_path / "tuesday")
    assert_mentions(refusal(tmp_path), "Several files fit", "monday/a.jpg", "tuesday/a.jpg")
    write(tmp_path / "labels.json", coco({f"D:\\tuesday\\{name}": items for name, items in LABELS.items()}))
    assert first_record(read(tmp_path)).path == tmp_path / "tuesday" / "a.jpg"


def test_one_image_does_not_stand_in_for_another(tmp_path):
    save_image(tmp_path / "monday" / "a.jpg")
    write(tmp_path / "labels.json", coco(dict.fromkeys(["monday/a.jpg", "tuesday/a.jpg"], LABELS["a.jpg"])))
    assert_mentions(refusal(tmp_path), "tuesday/a.jpg", "lead to one image")


def test_leaks_repeats_and_unseen_classes_are_reported(tmp_path):
    save_images(tmp_path / "images")
    write(tmp_path / "train.json", coco(LABELS | {"b.jpg": LABELS["b.jpg"] * 2}))
    write(tmp_path / "val.json", coco({"a.jpg": [("Cat", (4, 6, 74, 36))]}))
    assert_mentions(
        warnings_of(read(tmp_path)), "copy in the training split", "labelled twice", "'Cat' in val", "past its image"
    )


def test_validating_on_the_test_split_is_reported(tmp_path):
    write_labelme(tmp_path / "train")
    write_labelme(tmp_path / "test")
    assert "test split is validated on" in warnings_of(read(tmp_path))


def test_a_folder_with_two_formats(tmp_path):
    write_voc(tmp_path)
    write(tmp_path / "converted.json", coco())
    assert "--format voc" in warnings_of(read(tmp_path))
    assert read(tmp_path, format="voc").format == "voc"
    assert "No yolo labels" in refusal(tmp_path, format="yolo")


def test_folders_named_after_classes_are_no_splits(tmp_path):
    write_labelme(tmp_path / "test_tubes")
    write_labelme(tmp_path / "flasks")
    assert {name: len(split.records) for name, split in read(tmp_path).splits.items()} == {"all": 4}


def test_a_whole_set_in_a_folder_called_labels_ignores_its_neighbours(tmp_path):
    write_labelme(tmp_path / "labels")
    write(tmp_path / "data.yaml", "names: [other]")
    assert read(tmp_path / "labels").format == "labelme"


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_coco(tmp_path / "set")
    shutil.move(tmp_path / "set" / "images", tmp_path / "disk")
    (tmp_path / "set" / "images").symlink_to(tmp_path / "disk")
    (tmp_path / "disk" / "up").symlink_to(tmp_path)
    (tmp_path / "disk" / "self.jpg").symlink_to(tmp_path / "disk" / "self.jpg")
    assert labels_of(read(tmp_path / "set")) == LABELS


def test_paths_without_labels(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "typo")
    save_images(tmp_path)
    assert "COCO JSON, YOLO" in refusal(tmp_path)
    assert "Unpack it" in refusal(write(tmp_path / "export.zip", "PK"))
    assert "no usable objects" in refusal(write(tmp_path / "a.json", coco() | {"annotations": []}))


def test_many_faults_make_a_short_message_without_control_characters(tmp_path):
    message = refusal(write(tmp_path / "a.json", coco({f"\x1b[2J{n}.jpg": LABELS["a.jpg"] for n in range(500)})))
    assert_mentions(message, "500 times", "490 more", "\\x1b[2J0.jpg")
    assert len(message.splitlines()) == 13


def test_reading_imports_no_torch():
    modules = "tpu_detection.data.splitting.splits, tpu_detection.data.summary"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
