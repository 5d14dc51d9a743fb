import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import ExifTags, Image

from tests.tiny_runs import tiny_config
from tpu_detection.commands import predict
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.storage import Location
from tpu_detection.errors import InputError
from tpu_detection.inference.image_files import PicturePlaces, find_images
from tpu_detection.models.build import build_model
from tpu_detection.runs.checkpoint import WEIGHTS, Manifest, write_checkpoint

CLASSES = ("=1+1", "猫")


def untrained_run(folder, name):
    torch.manual_seed(0)
    config = tiny_config(name)
    keypoints = KeypointSchema(("a", "b", "c"), skeleton=((0, 1),)) if name == "keypointrcnn" else None
    model = build_model(config, 3, num_keypoints=3, load_weights=False)
    manifest = Manifest(step=0, classes=CLASSES, keypoints=keypoints, config=config)
    write_checkpoint(Location.of(folder), manifest, {WEIGHTS: safetensors.torch.save(model.state_dict())})
    return folder


@pytest.fixture(scope="module")
def mask_run(tmp_path_factory):
    return untrained_run(tmp_path_factory.mktemp("run"), "maskrcnn")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photo(name, size=(90, 60), **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.radial_gradient("L").resize(size).save(name, **options)
    return Path(name)


def run(checkpoint, inputs, out="out", threshold=0.0):
    code = predict.run(checkpoint, inputs, out=out, device="cpu", precision=None, score_threshold=threshold)
    return code, json.loads(Path(out, "predictions.json").read_text())


@pytest.mark.parametrize(
    ("name", "extra"), [("fasterrcnn", set()), ("maskrcnn", {"mask"}), ("keypointrcnn", {"keypoints"})]
)
def test_json_and_pictures_are_of_the_upright_image(name, extra, caplog):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    code, results = run(untrained_run(Path("run"), name), [photo("turned.JPG", exif=exif)])
    (image,) = results.pop("images")
    assert (code, results) == (0, {"version": 1, "classes": list(CLASSES), "unreadable": []})
    assert (image["path"], image["width"], image["height"]) == ("turned.JPG", 60, 90)
    assert Image.open(Path("out", image["picture"])).size == (60, 90)
    assert len(image["detections"]) == 4 and "limit of 4 detections" in caplog.text
    for each in image["detections"]:
        assert each.keys() == {"class", "label", "score", "box"} | extra
        assert each["class"] == CLASSES[each["label"] - 1]
        assert each["box"][2] <= 60 and each["box"][3] <= 90


def test_a_url_and_a_labels_file_are_named_for_what_they_are(mask_run):
    Path("labels.json").write_text('{"images": []}')
    code, results = run(mask_run, [photo("a.png"), "memory://bucket/photos", "labels.json"])
    url, labels = (each["error"] for each in results["unreadable"])
    assert code == 1 and "is a URL" in url and "holds no image" in labels


def test_the_threshold_keeps_the_surer_detections(mask_run):
    everything = run(mask_run, [photo("a.png")])[1]["images"][0]["detections"]
    threshold = (everything[1]["score"] + everything[2]["score"]) / 2
    kept = run(mask_run, ["a.png"], threshold=threshold)[1]["images"][0]["detections"]
    assert [each["box"] for each in kept] == [each["box"] for each in everything[:2]]


def test_bad_inputs_are_reported_and_the_rest_is_done(mask_run, caplog):
    photo("in/a.png").write_bytes(photo("in/c.png").read_bytes()[:200])
    Path("in/b.heic").write_bytes(b"not an image")
    code, results = run(mask_run, ["gone.jpg", "in"])
    assert code == 1 and [each["path"] for each in results["images"]] == ["in/c.png"]
    assert [each["path"] for each in results["unreadable"]] == ["gone.jpg", "in/a.png", "in/b.heic"]
    assert all(each["path"] in each["error"] in caplog.text for each in results["unreadable"])


def test_equal_names_and_a_second_run_in_the_same_folder_lose_nothing(mask_run):
    names = ["in/a.jpg", "in/a.png", "in/left/a.jpg", "in/right/a.jpg"]
    before = {name: photo(name, (50 + number, 40)).read_bytes() for number, name in enumerate(names)}
    for _ in range(2):
        images = run(mask_run, ["in"], out="in")[1]["images"]
        assert [each["path"] for each in images] == names
        assert [Image.open(Path("in", each["picture"])).width for each in images] == [50, 51, 52, 53]
    assert {name: Path(name).read_bytes() for name in names} == before


def test_no_picture_lands_on_an_input_under_any_of_its_names():
    images = [photo("in/a.jpg"), photo("in/a.pred.jpg"), photo("in/A.png")]
    Path("link").symlink_to("in")
    names = list(map(PicturePlaces(images, Path("link")).take, images))
    assert names == ["a-2.pred.jpg", "a.pred.pred.jpg", "A.pred.jpg"]
    with pytest.raises(InputError, match="would be overwritten"):
        PicturePlaces([photo("in/predictions.json", format="PNG")], Path("link"))


def test_files_folders_and_globs_give_each_image_once():
    names = ["set [1]/a.JPG", "set [1]/deep/é.png", "more/b.png", "more/x/c.png"]
    for name in [*names, "set [1]/._a.jpg", "set [1]/.cache/a.jpg", "more/d.jpg"]:
        photo(name)
    Path("set [1]/notes.txt").touch()
    Path("link").symlink_to("more")
    found = find_images(["set [1]", "more/**/*.png", "link/b.png"])
    assert found == ([Path(name) for name in names], {})


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        (["*.tif"], {}, r"\*.tif does not exist, and matches no images"),
        (["a.png"], {"threshold": 50}, "from 0 to 1"),
        (["a.png"], {"threshold": float("nan")}, "from 0 to 1"),
        (["a.png"], {"out": "a.png"}, "Cannot write a.png/predictions.json"),
    ],
)
def test_a_mistake_is_named(mask_run, inputs, settings, message):
    photo("a.png")
    with pytest.raises(InputError, match=message):
        run(mask_run, inputs, **settings)
