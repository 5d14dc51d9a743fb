import csv
import json
import signal
from dataclasses import replace

import fsspec
import pytest
import torch

from tests.tiny_runs import tiny_config
from tpu_detection import train
from tpu_detection.core.records import Detection
from tpu_detection.data.for_training import Needs, from_datasets, from_files
from tpu_detection.process.signals import handling_signals
from tpu_detection.runtime.hosts import ONE_HOST
from tpu_detection.training import artifacts, label_check, loop
from tpu_detection.training.label_check import images_to_check, training_outcome

CONFIG = tiny_config("fasterrcnn", train={"max_steps": 1, "batch_size": 2})


@pytest.fixture(scope="module")
def data(shapes):
    return from_files(shapes, Needs(CONFIG.data))


class Finder:
    """This finds one object in each image, and fails at the image `failing_at`."""

    def __init__(self, failing_at=None):
        self.failing_at = failing_at

    def predict(self, items):
        for number, (key, _) in enumerate(items, 1):
            if number == self.failing_at:
                raise RuntimeError("The device is gone.")
            yield key, [Detection(1, (0, 0, 9, 9), 0.9, mask={})]


def test_the_sample_is_bounded_by_the_training_and_by_a_limit(data, monkeypatch):
    def chosen(data, steps):
        return [each.image_id for each in images_to_check(data, CONFIG, steps, CONFIG.model.inputs, compiles=False)]

    assert (chosen(data, 1), chosen(data, 100)) == ([2, 6], [2, 3, 5, 6, 8, 9])
    monkeypatch.setattr(label_check, "MOST_EXAMPLES", 4)
    assert (len(chosen(data, 100)), len(chosen(replace(data, tile=64), 100))) == (4, 2)


def test_no_image_is_chosen_that_would_compile(data):
    tall = replace(data.train.records[0], height=96, width=64)
    data = replace(data, train=replace(data.train, records=(tall, *data.train.records[1:])))
    eager, compiled = (images_to_check(data, CONFIG, 100, CONFIG.model.inputs, compiles) for compiles in (False, True))
    assert eager[0] is tall and compiled == eager[1:]


def test_a_bad_image_a_stop_or_a_failure_leaves_the_images_so_far(data, tmp_path, caplog):
    def checked(predictor, records=data.train.records, should_stop=lambda: False):
        outcome = training_outcome(predictor, data, records, ONE_HOST, should_stop)
        assert all(each.mask is None for found in outcome.detections.values() for each in found)
        return [record.image_id for record in outcome.truth.records]

    first, second, *_ = data.train.records
    assert checked(Finder(), [replace(first, path=tmp_path / "gone.png"), second]) == [3]
    assert checked(Finder(), should_stop=iter([False, False, True]).__next__) == [2, 3]
    assert checked(Finder(failing_at=2)) == [2] and "The device is gone" in caplog.text


class Moving(torch.utils.data.Dataset):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 6

    def __getitem__(self, index):
        image, (x, y) = torch.zeros(3, 400, 400), torch.randint(300, (2,), generator=self.generator).tolist()
        image[:, y : y + 30, x : x + 30] = 1
        return image, {"boxes": torch.tensor([[x, y, x + 30.0, y + 30]]), "labels": torch.tensor([1])}


@pytest.mark.parametrize("repeats", [True, False])
def test_a_random_dataset_is_checked_only_on_the_images_that_its_labels_describe(tmp_path, repeats):
    dataset = Moving(None if repeats else torch.Generator().manual_seed(0))
    data = from_datasets(dataset, None, Needs(CONFIG.data), None, tmp_path)
    outcome = training_outcome(Finder(), data, data.train.records, ONE_HOST, lambda: False)
    assert outcome.truth.records == (data.train.records if repeats else ())
    assert all(outcome.load_image(each).getbbox() == each.annotations[0].box for each in outcome.truth.records)


def test_a_run_lists_its_training_labels_and_keeps_an_edited_list(shapes, tmp_path, monkeypatch):
    def finding_all_and_one_more(self, items):
        records = {each.image_id: each for each in data.train.records + data.val.records}
        for key, _ in items:
            found = [Detection(each.label, each.box, 0.9) for each in records[key].annotations]
            yield key, found + [Detection(1, (0, 0, 3, 3), 0.99)] * (key in (2, 4))

    data = from_files(shapes, Needs(CONFIG.data))
    monkeypatch.setattr(loop.PaddedPredictor, "predict", finding_all_and_one_more)
    store, run = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/run"
    train(shapes, run, config=CONFIG, device="cpu")
    listed = store.read_text(f"{run}/label_errors.csv")
    rows = [(row["split"], row["kind"], row["image"]) for row in csv.DictReader(listed.splitlines())]
    assert rows == [("train", "no label", "shapes_0002.png"), ("val", "no label", "shapes_0004.png")]
    page = store.read_text(f"{run}/report.html")
    assert page.count('alt="A close-up') == 2 and "checked 2 of its 6 training images" in page

    store.write_text(f"{run}/label_errors.csv", edited := listed.replace("no label", "fixed"))
    train(shapes, run, config=CONFIG, device="cpu", overwrite=True)
    assert [store.read_text(f"{run}/label_errors{end}.csv") for end in ("", "-2")] == [edited, listed]
    assert "label_errors-2.csv" in store.read_text(f"{run}/report.html")

    monkeypatch.setattr(artifacts, "review_labels", lambda *_, **__: 1 / 0)
    assert train(shapes, run, config=CONFIG, device="cpu", overwrite=True)["finished"]
    assert store.glob(f"{run}/*.csv") == [f"/{tmp_path.name}/run/label_errors.csv"]
    store.rm(f"memory://{tmp_path.name}", recursive=True)


def test_ctrl_c_during_the_check_leaves_a_finished_run(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "training_outcome", lambda *_: signal.raise_signal(signal.SIGINT))
    # A shell makes its background jobs ignore SIGINT.
    with handling_signals(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        train(shapes, tmp_path, config=CONFIG, device="cpu")
    assert json.loads((tmp_path / "metrics.json").read_text())["finished"] and (tmp_path / "report.html").exists()
