"""An ONNX export's file for images of any size, and its runner."""

import json
import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import tpu_detection
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.exports.destination import check_destination
from tpu_detection.inference.threshold_choice import write_thresholds

onnx = pytest.importorskip("onnx")
detect = pytest.importorskip("tpu_detection.exports.onnx.detect")


@pytest.fixture(scope="module")
def detector(exported):
    return detect.Detector(exported("onnx") / "detector.onnx")


@pytest.fixture
def photo(labelled):
    return Image.open(labelled / "shapes_0001.png").convert("RGB").resize((131, 77))


def with_metadata(folder, path, **values):
    model = onnx.load(folder / "detector.onnx")
    for entry in model.metadata_props:
        entry.value = json.dumps(values[entry.key]) if entry.key in values else entry.value
    onnx.save(model, path)
    return detect.Detector(path)


def test_it_gives_what_predict_gives_at_any_size(detector, mask_run, photo):
    predictor = tpu_detection.Predictor(mask_run, score_threshold=0, device="cpu")
    for size in [(131, 77), (45, 301), (200, 200), (17, 11), (900, 40)]:
        found, (expected,) = detector.detect(image := photo.resize(size), 0), predictor(image)
        assert list(found["names"]) == list(expected.names) != [] and found["masks"].dtype == bool
        assert found["scores"] == pytest.approx(expected.scores, abs=1e-4)
        assert found["boxes"] == pytest.approx(expected.boxes, abs=0.05)
        assert (found["masks"] != expected.masks).sum() <= 0.01 * expected.masks.sum()


def test_the_threshold_is_optional_and_may_leave_nothing(detector, photo):
    every = detector.detect(photo, 0)
    some, none = (detector.detect(photo, float(every["scores"][place])) for place in (2, 0))
    assert all(np.array_equal(some[key], every[key][:2]) for key in every)
    assert (none["boxes"].shape, none["masks"].shape) == ((0, 4), (0, 77, 131))
    _, scores, _, _ = detector.session.run(None, {"image": np.asarray(photo)})
    assert list(scores) == [score for score in every["scores"] if score > 0.5]
    assert detector.detect(photo.resize((1, 1)), 0)["masks"].shape[1:] == (1, 1)


def test_auto_takes_each_classs_threshold(exported, detector, photo, tmp_path):
    every = detector.detect(photo, 0)
    with pytest.raises(ValueError, match="no measured thresholds"):
        detector.detect(photo, "auto")
    for overall, own in ((0, 1), (1, 0)):
        thresholds = {"overall": overall, "classes": {str(every["names"][0]): own}}
        found = with_metadata(exported("onnx"), tmp_path / "x.onnx", thresholds=thresholds).detect(photo, "auto")
        kept = (every["names"] == every["names"][0]) == (own == 0)
        assert np.array_equal(found["boxes"], every["boxes"][kept])
        assert np.array_equal(found["masks"], every["masks"][kept])


def test_the_runner_takes_a_file_of_thresholds_for_its_classes(detector, tmp_path):
    first, *others = detector.classes
    write_thresholds(file := tmp_path / "strict.json", Thresholds(0.4, {first: 0.9}))
    assert detector.thresholds(str(file)) == [0.9] + [0.4] * len(others)
    write_thresholds(file, Thresholds(0.4, {"unicorn": 0.9}))
    for wrong in (str(file), "atuo", 50):
        with pytest.raises(ValueError, match="from 0 to 1, auto, or a file"):
            detector.thresholds(wrong)


def test_many_large_masks_come_in_several_calls(exported, photo, monkeypatch):
    predictor = tpu_detection.Predictor(exported("onnx"), score_threshold=0)
    (whole,) = predictor(photo)
    monkeypatch.setattr("tpu_detection.exports.onnx.reading._MASK_BYTES", 3 * 77 * 131)
    assert len(whole) > 3 and np.array_equal(predictor(photo)[0].masks, whole.masks)


def test_the_runner_reads_files_as_predict_does(exported, detector, photo, tmp_path):
    (turned := Image.Exif())[0x0112] = 6
    photo.save(tmp_path / "turned.jpg", exif=turned)
    for mode in ("L", "LA", "RGBA", "1"):
        photo.convert(mode).save(tmp_path / f"{mode}.png")
    photo.convert("P").save(tmp_path / "palette.png", transparency=bytes(range(200)))
    for expected in tpu_detection.predict(exported("onnx"), tmp_path, score_threshold=0):
        found = detector.detect(expected.path, 0)
        assert np.array_equal(found["boxes"], expected.boxes) and np.array_equal(found["masks"], expected.masks)


def test_the_runner_scales_or_refuses_deep_images_and_refuses_more_than_a_tile(exported, detector, photo, tmp_path):
    grey = np.asarray(photo.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 4).save(tmp_path / "grey.png")
    (tmp_path / "colour.png").write_bytes(imagecodecs.png_encode(np.asarray(photo).astype(np.uint16) * 4))
    for name in ("grey.png", "colour.png"):
        with pytest.raises(ValueError, match="over 8 bits"):
            detector.detect(tmp_path / name)
    with pytest.raises(ValueError, match=r"takes uint8 \[height, width, 3\]"):
        detector.detect(np.zeros((8, 8, 5), np.uint8))
    other = with_metadata(exported("onnx"), tmp_path / "x.onnx", pixel_range={"integer": [[0, 1020]]}, tile=100)
    with pytest.raises(ValueError, match=r"is 131x77.*tiles of 100"):
        other.detect(photo)
    other.tile = None
    assert np.array_equal(
        other.detect(tmp_path / "grey.png", 0)["boxes"], detector.detect(Image.fromarray(grey), 0)["boxes"]
    )


def test_the_command_needs_neither_torch_nor_this_package(exported, detector, photo, tmp_path):
    photo.save(tmp_path / "photo.png")
    script = (
        "import runpy, sys; sys.modules.update(torch=None, onnx=None, tpu_detection=None); "
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    words = [exported("onnx") / "detect.py", "missing.png", "photo.png", "--score-threshold", "0"]
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: 'missing.png': No such file")
    rows, expected = json.loads(done.stdout)["detections"], detector.detect(photo, 0)
    assert [row["class"] for row in rows] == list(expected["names"])
    masks = coco_mask.decode(coco_mask.frPyObjects([row["mask"] for row in rows], 77, 131))
    assert np.array_equal(masks.transpose(2, 0, 1), expected["masks"])


def test_every_file_names_its_classes_and_has_small_constant_top_ks(exported):
    for name in ("detector.onnx", "detector_64x96.onnx"):
        onnx.checker.check_model(model := onnx.load(exported("onnx") / name))
        assert {each.key: json.loads(each.value) for each in model.metadata_props}["classes"][2] == "triangle"
        constants = {each.name: each for each in model.graph.initializer}
        constants |= {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
        counts = [
            onnx.numpy_helper.to_array(constants[node.input[1]]) for node in model.graph.node if node.op_type == "TopK"
        ]
        assert max(counts) == 16
    assert not {"Shape", "NonZero", "Loop"} & {node.op_type for node in model.graph.node}


def test_an_export_without_the_file_still_predicts_and_keeps_a_users_own_runner(exported, photo, tmp_path):
    older = shutil.copytree(exported("onnx"), tmp_path / "older")
    (older / "detector.onnx").unlink()
    with pytest.raises(tpu_detection.InputError, match=r"detector\.onnx is missing"):
        tpu_detection.predict(older, photo)
    (older / "export.json").write_text(json.dumps(json.loads((older / "export.json").read_text()) | {"any_size": None}))
    (found,), (expected,) = (
        tpu_detection.predict(each, photo, score_threshold=0) for each in (older, exported("onnx"))
    )
    assert len(found) and found.boxes == pytest.approx(expected.boxes, abs=0.05)
    with pytest.raises(tpu_detection.InputError, match=r"holds detect\.py"):
        check_destination(older, overwrite=True)


def test_the_check_fails_if_only_this_file_is_wrong(exported, mask_run, tmp_path, monkeypatch):
    def spoilt(job):
        shutil.copytree(exported("onnx"), job.folder, dirs_exist_ok=True)
        written = type(job.manifest).model_validate_json((job.folder / "export.json").read_text())
        job.manifest.files, job.manifest.any_size = written.files, written.any_size
        model = onnx.load(job.folder / "detector.onnx")
        next(node for node in model.graph.node if node.output[0] == "masks").op_type = "Not"
        onnx.save(model, job.folder / "detector.onnx")

    exported("onnx")
    monkeypatch.setattr("tpu_detection.exports.onnx.writing.write", spoilt)
    with pytest.raises(tpu_detection.InputError, match="gives only 0 of"):
        tpu_detection.export(mask_run, tmp_path / "out", format="onnx")
    assert not list(tmp_path.iterdir())
