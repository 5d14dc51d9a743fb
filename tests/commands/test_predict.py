import json
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from tests.data.exports import labels_of, write_voc
from tests.inference.films import write_film
from tests.tiny_runs import CLASSES, untrained_run
from tpu_detection.cli import main
from tpu_detection.commands import predict
from tpu_detection.commands.prediction_files import labels
from tpu_detection.core import rle
from tpu_detection.core.records import Annotation, Record
from tpu_detection.data.dataset import read_dataset
from tpu_detection.errors import InputError
from tpu_detection.inference.image_files import PicturePlaces, find_images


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


def scan(name):
    return photo(name, save_all=True, append_images=[Image.new("L", (30, 50))])


def run(checkpoint, inputs, out="out", threshold=0.0, **more):
    code = predict.run(checkpoint, inputs, out=out, device="cpu", precision=None, score_threshold=threshold, **more)
    return code, results_in(out)


def results_in(out):
    return json.loads(Path(out, "predictions.json").read_text())


@pytest.mark.parametrize(
    ("name", "extra"), [("fasterrcnn", set()), ("maskrcnn", {"mask"}), ("keypointrcnn", {"keypoints"})]
)
def test_json_and_pictures_are_of_the_upright_image(name, extra, caplog):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    code, results = run(untrained_run(Path("run"), name), [photo("turned.JPG", exif=exif)])
    (image,) = results.pop("images")
    assert (code, results) == (0, {"version": 1, "classes": list(CLASSES), "score_threshold": 0, "unreadable": []})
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
        (["a.png"], {"out": "a.png"}, "Cannot write a.png/predictions.jsonl"),
    ],
)
def test_a_mistake_is_named(mask_run, inputs, settings, message):
    photo("a.png")
    with pytest.raises(InputError, match=message):
        run(mask_run, inputs, **settings)


def test_a_stopped_run_keeps_its_detections_and_a_rerun_goes_on(mask_run, monkeypatch):
    names, drawn = [str(photo(f"in/{number}.png", (60 + number, 40))) for number in range(5)], []

    def save(picture, path, call=predict._save):
        drawn.append(path.name[0])
        if len(drawn) == 4:
            raise KeyboardInterrupt
        call(picture, path)

    whole = run(mask_run, ["in"], out="whole")[1]
    monkeypatch.setattr(predict, "_save", save)
    with pytest.raises(KeyboardInterrupt):
        run(mask_run, ["in"])
    assert results_in("out") == whole | {"images": whole["images"][:3], "finished": False}
    with Path("out/predictions.jsonl").open("a") as journal:
        journal.write('{"path": "in/3.p')  # As a kill leaves it.
    photo(names[1], (61, 40))
    resumed = run(mask_run, ["in"])[1]
    assert drawn == list("0123134") and sorted(resumed["images"], key=lambda each: each["path"]) == whole["images"]
    assert not Path("out/predictions.jsonl").exists()


def test_a_file_of_the_users_in_the_folder_is_not_replaced(mask_run):
    theirs = {path: path.read_bytes() for path in [photo("out/a.pred.jpg")]}
    for name in ("a.png", "b.png", "a.png"):
        run(mask_run, [photo(name)])
    assert sorted(os.listdir("out")) == ["a-2.pred.jpg", "a.pred.jpg", "b.pred.jpg", "predictions.json"]
    photo("out/a-2.pred.jpg")  # Without a mark, as earlier releases drew it.
    assert run(mask_run, ["a.png"])[1]["images"][0]["picture"] == "a-2.pred.jpg"
    for name in ("predictions.jsonl", "predictions.json"):
        theirs[Path("out", name)] = b'{"mine": 1}'
        Path("out", name).write_bytes(b'{"mine": 1}')
        with pytest.raises(InputError, match=f"{name} exists"):
            run(mask_run, ["a.png"])
    assert {path: path.read_bytes() for path in theirs} == theirs
    Path("c.pred.jsonl").write_text("mine")
    assert PicturePlaces([Path("c.mp4")], Path()).take(Path("c.mp4"), suffix=".pred.mp4") == "c-2.pred.mp4"


def test_the_copies_beside_saved_labels_are_no_inputs(mask_run):
    inputs = [photo("in/a.png"), photo("in/deep/a.png", (50, 50)), scan("in/scan.tif")]
    run(mask_run, ["in"], out="in/pre", save_labels="yolo")
    added = photo("in/pre/images/a-9.png", (40, 40))
    assert find_images(["in"])[0] == sorted([*inputs, added])
    assert len(find_images(["in/pre"])[0]) == 5


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_a_class_name_that_repeats_is_saved_once(format):
    found = [{"label": label, "box": [1, 1, 20, 20]} for label in (4, 3, 2)]
    entry = {"path": str(photo("a.png")), "height": 60, "width": 90, "detections": found}
    labels.write_labels(Path("out"), format, [entry], ["N/A", "person", "N/A", "hat", "N/A"], None)
    (split,) = read_dataset("out").splits.values()
    assert split.classes == ("N/A", "person", "hat")
    assert [split.classes[each.label - 1] for each in split.records[0].annotations] == ["hat", "N/A", "person"]


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_labels_saved_inside_a_data_set_do_not_take_the_place_of_its_own(mask_run, format):
    write_voc(Path("set"))
    before = read_dataset("set")
    run(mask_run, ["set"], out="set/pre", save_labels=format)
    after = read_dataset("set")
    assert (after.format, after.problems, labels_of(after)) == ("voc", before.problems, labels_of(before))
    assert read_dataset("set/pre").format == format


@pytest.mark.parametrize("is_removed", [False, True])
def test_two_commands_on_one_folder_do_not_mix(mask_run, monkeypatch, is_removed):
    def meanwhile(picture, path, save=predict._save):
        monkeypatch.setattr(predict, "_save", save)
        save(picture, path)
        if is_removed:
            shutil.rmtree("out")
        with nullcontext() if is_removed else pytest.raises(InputError, match="Another process is still running"):
            run(mask_run, [photo("other.png")])

    monkeypatch.setattr(predict, "_save", meanwhile)
    with pytest.raises(InputError, match="was removed") if is_removed else nullcontext():
        run(mask_run, [photo("a.png"), photo("b.png")])
    listed = [each["path"] for each in results_in("out")["images"]]
    assert listed == (["other.png"] if is_removed else ["a.png", "b.png"])
    assert len(os.listdir("out")) == len(listed) + 1


def test_no_name_stops_the_rest(mask_run):
    names = [
        "x" * 251 + ".png",
        os.fsdecode(b"\xff.png"),
        "predictions.json/a.png",
        "b.png",
        "b.pred.jpg/c.png",
        "z.png",
    ]
    code, results = run(mask_run, [photo(f"in/{name}") for name in names])
    assert len(results["images"]) == 6 and (code, results["unreadable"]) == (0, [])
    assert all(Path("out", each["picture"]).is_file() for each in results["images"])


def test_each_page_of_a_tiff_is_an_image(mask_run):
    images = run(mask_run, [scan("scan.tif")])[1]["images"]
    assert [(each["page"], each["width"], each["picture"]) for each in images] == [
        (0, 90, "scan-page0.pred.jpg"),
        (1, 30, "scan-page1.pred.jpg"),
    ]


def test_a_video_gives_a_video_and_a_line_for_each_frame(mask_run):
    av = pytest.importorskip("av")
    write_film("clip.mp4", [np.full((61, 91, 3), 40 * n, np.uint8) for n in range(5)], "mpeg4", rate=10)
    Path("list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    code, results = run(mask_run, ["list.mp4", "clip.mp4"])
    assert code == 1 and [each["path"] for each in results["unreadable"]] == ["list.mp4"]
    (entry,) = results["videos"]
    rows = [json.loads(line) for line in Path("out", entry["lines"]).read_text().splitlines()]
    found = [(row["frame"], row["seconds"], len(row["detections"])) for row in rows]
    assert found == [(n, n / 10, 4) for n in range(5)]
    with av.open(f"out/{entry['video']}") as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([n / 10 for n in range(5)])
    assert sorted(os.listdir("out")) == ["clip.pred.jsonl", "clip.pred.mp4", "predictions.json"]


@pytest.mark.parametrize("format", ["coco", "yolo"])
@pytest.mark.parametrize("name", ["fasterrcnn", "maskrcnn", "keypointrcnn"])
def test_saved_labels_read_back_and_are_never_replaced(name, format):
    checkpoint, inputs = untrained_run(Path("run"), name), [photo("in/a.jpg"), photo("in/deep/a.png", (70, 60))]
    code, results = run(checkpoint, inputs, save_labels=format)
    assert code == 0
    dataset = read_dataset("out")
    (split,) = dataset.splits.values()
    assert (dataset.format, split.classes, dataset.has_masks) == (format, CLASSES, name == "maskrcnn")
    assert dataset.has_keypoints == (name == "keypointrcnn")
    assert [record.path.name for record in split.records] == ["a.jpg", "a-2.png"]
    for record, image in zip(split.records, results["images"], strict=True):
        found = [each for each in image["detections"] if "mask" not in each or coco_mask.area(each["mask"])]
        assert [each.label for each in record.annotations] == [each["label"] for each in found] != []
        if name != "maskrcnn":
            np.testing.assert_allclose([a.box for a in record.annotations], [d["box"] for d in found], atol=1e-3)
    with pytest.raises(InputError, match="labels are never replaced"):
        run(checkpoint, inputs, save_labels=format)


def test_outlines_cover_a_mask_of_two_parts_also_as_one_yolo_row():
    rows, columns = np.indices((80, 120))
    pixels = (np.hypot(rows - 40, columns - 30) < 25) | ((abs(rows - 20) < 8) & (columns > 100))
    polygons = labels.outlines(rle.from_pixels(pixels))
    (row,) = labels._yolo_rows(Record(1, Path("a"), 80, 120, (Annotation(1, (0, 0, 1, 1), 1, polygons),)))
    joined = (np.array(row.split()[1:], float).reshape(-1, 2) * (120, 80)).ravel()
    assert len(polygons) == 2 and len(polygons[0]) < 2 * 60
    for each in polygons, [joined]:
        assert coco_mask.iou([rle.from_segmentation(each, 80, 120)], [rle.from_pixels(pixels)], [False]) > 0.97


def test_predictions_json_is_scored_by_paths_and_names(capsys):
    checkpoint = untrained_run(Path("run"), "fasterrcnn")
    run(checkpoint, [photo("in/a.jpg"), photo("in/b.jpg", (70, 60))], save_labels="coco")
    assert main(["evaluate", "--results", "out/predictions.json", "--data", "out", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["box_ap"] == pytest.approx(100)


def film(name, count=6, size=(96, 64)):
    return write_film(Path(name), [np.full((*size[::-1], 3), 8 * n, np.uint8) for n in range(count)], "ffv1", rate=4)


def test_a_cut_video_and_one_that_cannot_be_encoded_keep_their_detections(mask_run):
    cut = film("cut.mkv", 12)
    cut.write_bytes(cut.read_bytes()[:-300])
    code, results = run(mask_run, [cut, film("wide.mkv", 2, (20000, 400)), photo("a.png")], threshold=1)
    first, second = (each["error"] for each in results["unreadable"])
    assert code == 1 and "cut short" in first and "cannot encode" in second and len(results["images"]) == 1
    assert [each["video"] for each in results["videos"]] == ["cut.pred.mp4", None]
    assert len(Path("out/wide.pred.jsonl").read_text().splitlines()) == 2 and not Path("out/wide.pred.mp4").exists()


@pytest.mark.parametrize(("flags", "numbers"), [([], [0, 4]), (["--frame-stride", "2"], [0, 2, 4])])
def test_saved_labels_of_a_video_are_those_of_its_frames(mask_run, flags, numbers):
    command = f"predict in --checkpoint {mask_run} --device cpu --score-threshold 0 --out in/pre --save-labels coco"
    Path("in").mkdir()
    video = film("in/clip.mkv")
    assert main([*command.split(), *flags]) == 0
    (split,) = read_dataset("in/pre").splits.values()
    assert [each.path.name for each in split.records] == [f"clip-frame{n:06d}.jpg" for n in numbers]
    assert [np.mean(Image.open(each.path)) for each in split.records] == pytest.approx(np.multiply(numbers, 8), abs=2)
    assert all(each.annotations for each in split.records) and find_images(["in"])[0] == [video]


@pytest.mark.parametrize("moment", ["copying", "moving", "ending"])
def test_labels_that_were_stopped_are_written_again_unless_corrected(mask_run, monkeypatch, capsys, moment):
    inputs = f"{photo('a.png')} {scan('scan.tif')}"
    command = f"predict {inputs} --checkpoint {mask_run} --device cpu --save-labels yolo --out out"
    owner, name, is_last = {
        "copying": (shutil, "copyfile", lambda source, target: "page1" in target.name),
        "moving": (shutil, "move", lambda source, target: target.name == "labels"),
        "ending": (predict, "_summarise", lambda *_: True),
    }[moment]

    def stopped(*arguments, call=getattr(owner, name)):
        call(*arguments)
        if is_last(*arguments):
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, stopped)
        assert main(command.split()) == 130
    if moment != "copying":
        written = Path("out/labels/a.txt").read_text()
        Path("out/labels/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
        assert main(command.split()) == 1 and "never replaced" in capsys.readouterr().err
        Path("out/labels/a.txt").write_text(written)
    assert main(command.split()) == 0
    assert sorted(os.listdir("out/images")) == ["a.png", "scan-page0.tif", "scan-page1.tif"]
    assert len(os.listdir("out/labels")) == 3 and not [*Path("out").glob(".*")]


def test_an_unknown_depth_is_refused_until_the_flag_decides(mask_run, capsys):
    Image.fromarray(np.tile(np.arange(0, 4096, 64, np.uint16), (48, 1))).save("a.png")
    Path("labels.csv").write_text(f"filename,class,xmin,ymin,xmax,ymax\na.png,{CLASSES[0]},4,4,30,30\n")
    for command in ("evaluate --data labels.csv --split all --skip-bad-images --max-detections 4", "predict a.png"):
        words = f"{command} --checkpoint {mask_run} --device cpu".split()
        assert main(words) == 1 and "--pixel-range 0 65535 or --pixel-range 0 4095" in capsys.readouterr().err
        assert main([*words, "--pixel-range", "0", "4095"]) == 0
    assert np.max(Image.open("predictions/a.pred.jpg").convert("L")) > 240


def test_a_pipe_or_a_link_to_its_own_folder_stops_no_search(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe.jpg")
    images, problems = find_images([tmp_path])
    assert images == [tmp_path / "a.jpg"] and list(problems) == [str(tmp_path / "pipe.jpg")]


def test_a_journal_is_not_resumed_under_other_class_thresholds(mask_run, monkeypatch):
    def thresholds(low):
        Path("t.json").write_text(json.dumps({"thresholds": {"overall": 0.9, "classes": {CLASSES[0]: low}}}))
        return "t.json"

    image = photo("a.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(predict.Journal, "remove", lambda _: None)  # As if it were killed at the end.
        assert not run(mask_run, [image], threshold=thresholds(0.8))[1]["images"][0]["detections"]
    _, results = run(mask_run, [image], threshold=thresholds(0))
    assert {each["class"] for each in results["images"][0]["detections"]} == {CLASSES[0]}
    assert (results["score_threshold"], results["class_thresholds"]) == (0.9, {CLASSES[0]: 0, CLASSES[1]: 0.9})
