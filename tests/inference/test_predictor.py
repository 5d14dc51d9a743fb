"""`predict` and `Predictor` from Python."""

import io
import itertools
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.detectors import tiny_model
from tests.tiny_runs import CLASSES, untrained_run
from tpu_detection import InputError, Predictor, Thresholds, evaluate, load, predict
from tpu_detection.runs.checkpoint import add_thresholds
from tpu_detection.storage.location import Location


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return untrained_run(tmp_path_factory.mktemp("run"), "maskrcnn")


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run, score_threshold=0, device="cpu")


def test_every_kind_of_source_gives_the_same_result(predictor, shapes):
    photo = Image.open(path := shapes / "shapes_0001.png")
    array = np.asarray(photo)
    tensor = torch.tensor(array).permute(2, 0, 1)
    sources = [path, str(shapes / "*_0001.*"), photo, array, array / 255, array.astype(np.uint16) * 257, tensor[None]]
    first, *others = predictor(sources)
    assert len(others) == 6 and (first.path, others[1].path, first.size) == (path, None, (64, 96))
    assert first.masks.shape == (4, 64, 96) and first.keypoints is None
    assert first.names.tolist() == [CLASSES[label - 1] for label in first.labels]
    for other in others:
        np.testing.assert_allclose(other.boxes, first.boxes, atol=1e-3)
    assert [each.path.name for each in predictor(shapes)] == [f"shapes_000{number}.png" for number in range(1, 10)]


def test_it_streams_an_endless_source_and_can_pass_over_bad_files(predictor, tmp_path):
    endless = (np.zeros((20 + number, 30, 3), np.uint8) for number in itertools.count())
    assert [each.size[0] for each in itertools.islice(predictor.stream(endless), 3)] == [20, 21, 22]
    (tmp_path / "bad.png").write_text("no image")
    sources, faults = [tmp_path / "bad.png", Image.new("L", (9, 9))], []
    assert len(list(predictor.stream(sources, lambda name, _: faults.append(name)))) == len(faults) == 1
    with pytest.raises(InputError, match=r"bad\.png"):
        predictor(sources)


@pytest.mark.parametrize("threshold", [0, 1])
def test_a_result_shows_itself_and_converts(run, shapes, threshold):
    pytest.importorskip("supervision")
    model = load(run)
    (found,) = predict(model, shapes / "shapes_0001.png", score_threshold=threshold, device="cpu")
    assert model.score_threshold == 0.05 and len(found) == 4 * (1 - threshold)
    assert np.array_equal(Image.open(io.BytesIO(found._repr_png_())), found.draw())
    assert ("nothing" in repr(found)) == bool(threshold)
    converted = found.to_supervision()
    assert np.array_equal(converted.xyxy, found.boxes) and np.array_equal(converted.mask, found.masks)
    assert converted["class_name"].tolist() == found.names.tolist()


@pytest.mark.parametrize(
    ("own", "expected"),
    [(None, [(192, 256), (288, 192), (192, 320)]), ([(320, 320)], [(320, 320)] * 3)],
)
def test_a_model_without_canvases_of_its_own_pads_photographs_little(own, expected):
    model, seen = tiny_model("box", min_size=192, max_size=320), []
    model.canvases = own
    model.backbone.register_forward_pre_hook(lambda _, pixels: seen.append(tuple(pixels[0].shape[2:])))
    predict(model, [torch.zeros(3, *size) for size in [(48, 64), (96, 64), (36, 64)]], device="cpu")
    assert seen == expected


def test_a_prediction_is_filtered_like_an_array(predictor, shapes):
    (found,) = predictor(shapes / "shapes_0001.png")
    mask = found.scores > found.scores[2]
    for chosen, rows in [(mask, [0, 1]), (torch.tensor(mask), [0, 1]), ([3, 0], [3, 0]), (slice(1, 3), [1, 2])]:
        assert np.array_equal(found[chosen].boxes, found.boxes[rows])
        assert np.array_equal(found[chosen].masks, found.masks[rows]) and found[chosen].path == found.path
    assert [len(found[each]) for each in (-1, torch.tensor(0), [], found.scores > 1)] == [1, 1, 0, 0]
    assert len(found[[]][found[[]].scores > 0]) == 0 and len(list(found)) == len(found) == 4
    for wrong, error in [(mask[:2], IndexError), (4, IndexError), ("boxes", TypeError), (found.scores, TypeError)]:
        with pytest.raises(error):
            found[wrong]


def test_auto_takes_each_classes_stored_threshold(run, predictor, shapes, tmp_path, caplog):
    with pytest.raises(InputError, match=r"stores no score thresholds.*--save-thresholds"):
        Predictor(run, score_threshold="auto", device="cpu")
    (every,) = predictor(photo := shapes / "shapes_0001.png")
    name, copy = str(every.names[0]), shutil.copytree(run, tmp_path / "run")
    add_thresholds(Location.of(copy), Thresholds(0.01, {name: float(every.detections[1].score)}))
    expected = every[(every.names != name) | (every.scores > every.scores[1])]
    for model, classes in [(copy, None), (load(copy), ["renamed", "too"])]:
        (found,) = predict(model, photo, score_threshold="auto", classes=classes, device="cpu")
        assert 0 < len(found) < len(every) and np.array_equal(found.scores, expected.scores)
    assert "limit of 4 detections before" in caplog.text

    classes, page = ["circle" if each == name else "square" for each in CLASSES], tmp_path / "report.html"
    result = evaluate(copy, shapes, classes=classes, split="all", device="cpu", report=page)
    assert result.threshold_source == "stored" and "data:image/jpeg" in page.read_text("utf-8")
    # The model drops scores up to 0.05, so nothing is known of 0.01.
    assert [row["score_threshold"] for row in result.classes.values()] == [every.detections[1].score, 0.05, 0.05]
