"""Copies and nearly equal frames stay on one side of a split, and what was trained on is not scored."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.identity import copies
from tpu_detection.data.identity.history import History
from tpu_detection.data.identity.looks import look_of
from tpu_detection.data.pixels.images import inspect_image
from tpu_detection.data.reading import to_records
from tpu_detection.data.reading.merging import scored_split
from tpu_detection.data.splitting.holding_out import SplitRule
from tpu_detection.data.splitting.splits import train_val
from tpu_detection.errors import InputError


def scene(seed, shift=0):
    """A smooth picture, as seen by a camera that has panned by `shift` pixels."""
    cells = np.random.default_rng(seed).integers(0, 256, (6, 32, 3), np.uint8)
    return Image.fromarray(cells).resize((256, 48), Image.Resampling.BICUBIC).crop((shift, 0, shift + 64, 48))


def write(folder, pictures, seed=0):
    rng, images, annotations = np.random.default_rng(seed), [], []
    for number, (name, picture) in enumerate(pictures.items(), 1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name)
        images.append({"id": number, "file_name": name, "width": picture.width, "height": picture.height})
        box = [*rng.integers(0, 30, 2).tolist(), 9, 9]
        annotations.append({"id": number, "image_id": number, "category_id": 1, "bbox": box})
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}
    (folder / "annotations.json").write_text(json.dumps(document))
    return folder


def numbered(numbers, prefix=""):
    return {f"{prefix}{number}.png": scene(number) for number in numbers}


def pairs_of(*folders, history=None, **rule):
    return train_val([read_dataset(each) for each in folders], SplitRule(**rule), history or History())


def sides(*folders, **arguments):
    pairs = pairs_of(*folders, **arguments)
    return [{record.path.stem for pair in pairs for record in pair[side].records} for side in (0, 1)]


def history_of(folder):
    ((train, val),) = pairs_of(folder)
    return History().extended(train.records, val.records)


def scored(folder, history, split=None):
    return {record.path.stem for record in scored_split([read_dataset(folder)], split, history).records}


@pytest.fixture(params=["decoded", "too large to decode"])
def either_size(request, monkeypatch):
    if request.param != "decoded":
        monkeypatch.setattr(to_records, "DECODED_IMAGES", 0)
        monkeypatch.setattr(copies, "_SAMPLED_PAIRS", 20)


def test_stored_digests_stay_valid(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 2 1 255\n" + bytes(range(6)))
    assert inspect_image(tmp_path / "a.ppm", decode=True, with_pixels=True).digests == (
        "49b6585c61255aab",
        "5857900d8887de0b",
    )


def test_stored_looks_stay_valid(tmp_path):
    (record,) = read_dataset(write(tmp_path, {"a.png": Image.linear_gradient("L").rotate(90)})).splits["all"].records
    assert (
        look_of(replace(record, annotations=()))
        == "1098586db56eaeb0e2354818fcf2f43544748016779c8dfcf1d44d6b47f02492808080000000"
    )


def test_metadata_and_lossless_formats_do_not_hide_a_copy(tmp_path):
    (exif := Image.Exif())[270] = "a caption"
    scene(0).save(tmp_path / "a.jpg"), scene(0).save(tmp_path / "b.jpg", exif=exif)
    Image.open(tmp_path / "a.jpg").save(tmp_path / "c.bmp")
    a, b, c = (inspect_image(each, decode=True, with_pixels=True).digests for each in sorted(tmp_path.iterdir()))
    assert a == b and a[0] != c[0] and a[1] == c[1]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif"])
def test_a_small_object_on_a_plain_background_tells_images_apart(tmp_path, suffix):
    digests = set()
    for place in range(8):
        (picture := Image.new("RGB", (1600, 1200), "grey")).paste("red", (160 + 16 * place, 160, 176 + 16 * place, 176))
        picture.save(tmp_path / f"a.{suffix}")
        digests.add(inspect_image(tmp_path / f"a.{suffix}", decode=False).digests)
    assert len(digests) == 8


KINDS = {
    "equal files": lambda n, k: (f"{'abc'[k]}_{n}.png", scene(n)),
    "Roboflow": lambda n, k: (f"p_{n}_jpg.rf.{k:032x}.png", scene(n).rotate(90 * k)),
    "frames": lambda n, k: (f"clip_{n}_{k + 8}.png", scene(n, k)),
}


@pytest.mark.parametrize("rule", [{}, {"seed": 1}, {"every": 3}])
@pytest.mark.parametrize("kind", KINDS)
def test_an_automatic_split_keeps_copies_together(tmp_path, either_size, kind, rule):
    folder = write(tmp_path, dict(KINDS[kind](n, k) for n in range(10) for k in range(3)))
    train, val = ({name.split("_")[1] for name in side} for side in sides(folder, **rule))
    assert not train & val and len(train | val) == 10 and 2 <= len(val) <= 4


def test_a_resized_copy_under_any_name_stays_with_its_photo(tmp_path):
    smaller = {f"z{9 - n}.jpg": scene(n).resize((56, 42)) for n in range(10)}
    val = sides(write(tmp_path, numbered(range(10)) | smaller))[1]
    assert len(val) == 4 and {f"z{9 - int(name)}" for name in val if name.isdigit()} < val


def test_unrelated_images_are_split_as_if_copies_were_not_looked_for(tmp_path, either_size):
    folder = write(tmp_path, numbered(range(30)))
    assert sides(folder) == sides(folder, ignores_copies=True)


@pytest.mark.parametrize("rule", [{}, {"every": 5}])
def test_one_clip_is_held_out_in_blocks(tmp_path, either_size, monkeypatch, rule):
    monkeypatch.setattr("tpu_detection.data.splitting.holding_out._LEAST_BLOCK", 10)
    folder = write(tmp_path, {f"{number}.png": scene(0, number) for number in range(100)})
    assert sorted(map(int, sides(folder, **rule)[1])) == [*range(40, 50), *range(90, 100)]


def test_copies_of_one_image_cannot_be_split(tmp_path):
    with pytest.raises(InputError, match="has one image, in 5 copies"):
        sides(write(tmp_path, {f"{number}.png": scene(0) for number in range(5)}))


def test_an_image_in_two_of_a_sets_own_splits_leaves_training(tmp_path):
    write(tmp_path / "train", numbered(range(6))), write(tmp_path / "test", numbered([0, 9], "t"))
    write(tmp_path / "val", numbered([5, 6], "v"))
    assert sides(tmp_path) == [{"1", "2", "3", "4"}, {"v5", "v6"}]
    assert [len(each.places) for each in read_dataset(tmp_path).problems if "has a copy" in each.cause] == [2]


def test_a_set_that_validates_on_its_training_images_is_split_anew(tmp_path):
    write(tmp_path / "train", numbered(range(10))), write(tmp_path / "val", numbered(range(10)))
    train, val = sides(tmp_path)
    assert (len(train), len(val), train & val) == (8, 2, set())
    assert scored(tmp_path, history_of(tmp_path)) == val


def test_merged_sets_agree_on_each_images_side(tmp_path):
    first, second = write(tmp_path / "a", numbered(range(20))), write(tmp_path / "b", numbered(range(10, 30)))
    write(tmp_path / "c/train", numbered([30, 31])), write(tmp_path / "c/val", numbered(range(5)))
    train, val = sides(first, second, tmp_path / "c")
    assert not train & val and len(train | val) == 32 and sides(first)[1] <= val


def test_retraining_keeps_each_side_and_shares_out_the_new_images(tmp_path):
    first = write(tmp_path / "a", numbered(range(20)))
    train, val = sides(write(tmp_path / "b", numbered(range(30))), history=history_of(first), seed=7)
    assert sides(first)[0] < train and sides(first)[1] < val and len(val) == 6


def test_retraining_on_splits_that_were_drawn_anew(tmp_path):
    first = write(tmp_path / "a", numbered(range(20)))
    trained, held_out = sides(first)
    write(tmp_path / "b/train", numbered(range(12))), write(tmp_path / "b/val", numbered(range(12, 21)))
    train, val = sides(tmp_path / "b", history=history_of(first))
    assert train == {name for name in trained if int(name) < 12} != {*map(str, range(12))}
    assert val == {name for name in held_out if int(name) >= 12} | {"20"}


def test_retraining_needs_an_image_that_was_not_trained_on(tmp_path):
    first = write(tmp_path / "a", numbered(range(20)))
    trained, held_out = (write(tmp_path / str(n), numbered(map(int, each))) for n, each in enumerate(sides(first)))
    with pytest.raises(InputError, match="initial weights were trained on every image"):
        sides(trained, history=history_of(first))
    assert [len(each) for each in sides(held_out, history=history_of(first))] == [3, 1]


def test_scoring_goes_by_content(tmp_path, either_size, caplog):
    first = write(tmp_path / "a", numbered(range(10)))
    history, (trained, held_out) = history_of(first), sides(first)
    familiar_names = write(tmp_path / "b", {f"{number}.png": scene(50 + number) for number in range(10)})
    assert len(scored(familiar_names, history)) == 10
    renamed = write(tmp_path / "c", numbered(range(12), "june/x"))
    assert scored(renamed, history) == {f"x{name}" for name in [*held_out, 10, 11]}
    with caplog.at_level(logging.WARNING):
        assert len(scored(renamed, history, "all")) == 12
    assert "was trained on 8 of the 12 images" in caplog.text
    with pytest.raises(InputError, match=r"trained on every image.*--split all"):
        scored(write(tmp_path / "d", numbered(map(int, trained))), history)


def saved_again(numbers):
    return {f"again_{number}.jpg": scene(number).resize((96, 64)) for number in numbers}


def test_a_copy_that_was_resized_saved_as_jpeg_and_labelled_anew_is_known(tmp_path):
    first = write(tmp_path / "a", numbered(range(10)))
    again = write(tmp_path / "b", saved_again(range(12)), seed=1)
    history = History.from_dict(history_of(first).to_dict())
    held_out = {f"again_{name}" for name in sides(first)[1]}
    assert scored(again, history) == held_out | {"again_10", "again_11"}
    assert sides(again, history=history, seed=5)[1] == held_out
    write(tmp_path / "c/train", numbered(range(6))), write(tmp_path / "c/val", saved_again([4, 5, 6]))
    assert sides(tmp_path / "c")[0] == {"0", "1", "2", "3"}


def test_a_fixed_cameras_new_frames_are_new(tmp_path):
    def day(name, seed):
        frames = {f"{number}.png": scene(0) for number in range(5)}
        for number, frame in enumerate(frames.values()):
            frame.putpixel((number, seed), (0, 0, 0))
        return write(tmp_path / name, frames, seed)

    assert len(scored(day("friday", 2), history_of(day("monday", 1)))) == 5


def test_a_clip_that_goes_on_in_another_set_stays_on_its_side(tmp_path):
    folders = [
        write(tmp_path / str(start), {f"{n}_{k}.png": scene(n, k) for n in range(5) for k in range(start, start + 3)})
        for start in (0, 3)
    ]
    train, val = ({name[0] for name in side} for side in sides(*folders))
    assert (len(train), len(val), train & val) == (4, 1, set())


def test_names_stand_in_for_the_digests_that_a_release_did_not_store(tmp_path):
    history = History.of_names(["0.png", "1.png"], ["2.png"])
    assert scored(write(tmp_path, numbered(range(3), "may/") | numbered([3], "june/")), history) == {"2", "3"}
