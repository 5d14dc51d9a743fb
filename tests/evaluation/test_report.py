import math
from collections import defaultdict
from html.parser import HTMLParser

import pytest
from PIL import Image

from tests.evaluation.scenes import HEIGHT, WIDTH, found, split_of, thing
from tpu_detection.core.log_rows import EvaluationRow, TrainingRow
from tpu_detection.errors import InputError
from tpu_detection.evaluation.assessment import assess
from tpu_detection.evaluation.charts import line_chart
from tpu_detection.evaluation.metrics import Scores, score
from tpu_detection.evaluation.mistakes import find_mistakes
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.pictures import _marks
from tpu_detection.evaluation.report import Origin, Report, _training_charts

OBJECTS = {1: [thing(1, 0, 0), thing(2, 20, 0)], 2: [thing(2, 0, 0)]}
DETECTIONS = {1: [found(1, 0, 0), found(2, 20, 0)], 2: [found(1, 0, 0, score=0.95)]}
HISTORY = [
    TrainingRow(1, 0.01, 2.0, {"loss_mask": 1.0}, 1, 1, 0),
    TrainingRow(2, 0.01, math.nan, {"loss_mask": math.inf}, 1, 1, 0),
    EvaluationRow(2, {"box_ap": 40.0, "box_ap50": 60.0}),
]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.texts, self.attributes = defaultdict(list), defaultdict(list)
        self.source = source
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        for name, value in attrs:
            self.attributes[name].append(value)

    def handle_data(self, data):
        if data.strip():
            self.texts[self.lasttag].append(data.strip())


@pytest.fixture
def report(tmp_path):
    def report(split, detections, load_image=lambda record: Image.new("RGB", (WIDTH, HEIGHT)), **changes):
        outcome, path = Outcome(split, detections, ["box", "mask"], load_image), tmp_path / "report.html"
        scores = score(split, detections, outcome.tasks)
        origin = Origin(**{"title": "run", "history": HISTORY, "settings": "seed: 0"} | changes)
        Report(outcome, scores, assess(outcome, scores, floor=0)).write(path, origin)
        return Page(path.read_text(encoding="utf-8"))

    return report


def test_every_loss_has_a_line_whatever_its_name():
    losses = {"classification": 1, "loss_mask": 2, "loss_box": 3, "box": 4, "total": 5}
    history = [HISTORY[0]._replace(loss=15, losses=losses), HISTORY[2]]
    lines = (chart := _training_charts(history, Scores({}, {}), None)[0]).lines
    assert [y * chart.y.end for ((_, y),) in lines.values()] == pytest.approx([15, *losses.values()])
    assert list(lines) == ["total", "classification", "mask", "loss_box", "box", "total (part)"]


def test_a_loss_below_zero_stays_in_its_chart():
    chart = line_chart("Loss", "step", {"total": [(1, 2), (2, -1)]})
    assert [y for _, y in chart.lines["total"]] == [1, 0] and chart.y.ticks[2] == (pytest.approx(1 / 3), "0")


def test_the_page_holds_the_figures_and_needs_no_other_file(report):
    page = report(split_of(OBJECTS), DETECTIONS)
    assert {"Loss", "Validation AP", "Box", "Mask", "By threshold"} <= set(page.texts["h3"])
    assert page.texts["b"] == ["50.0", "50.0", "50.5", "50.5"]
    assert "dog predicted as cat" in page.attributes["title"]
    assert page.texts["h3"][-2:] == ["photo_2.jpg", "photo_1.jpg"]
    assert [source[:11] for source in page.attributes["src"]] == ["data:image/"] * 4
    assert "href" not in page.attributes and "url(" not in page.source
    assert "nan" not in "".join(page.attributes["points"])


@pytest.mark.parametrize("text", ["<script>alert(1)</script>", '" onload="x', "=1+1", "{{ 7 * 7 }}", "猫 & é"])
def test_users_text_stays_text(report, text):
    split = split_of(OBJECTS | {text: [thing(1, 0, 0)]}, classes=(text, "dog"))
    page = report(split, DETECTIONS, title=text, settings=text)
    assert all(text in page.texts[tag] for tag in ("h1", "th", "span", "pre"))
    assert f"dog predicted as {text}" in page.attributes["title"]
    assert "<script" not in page.source and "onload" not in page.attributes


@pytest.mark.parametrize("objects", [OBJECTS, {1: []}])
def test_a_run_that_found_nothing_still_has_a_report(report, objects):
    page = report(split_of(objects), {}, history=[])
    assert "no threshold can be suggested" in page.source and "Training" not in page.texts["h2"]


def test_a_vanished_image_is_named_in_place_of_its_picture(report):
    def load_image(record):
        raise InputError(f"{record.path.name} is gone")

    assert "photo_2.jpg is gone" in report(split_of(OBJECTS), DETECTIONS, load_image=load_image).source


def test_many_classes_share_a_row_of_the_matrix_and_none_is_lost(report):
    labels = range(1, 31)
    split = split_of({i: [thing(i, 0, 0)] for i in labels}, [f"c{i}" for i in labels], labels)
    page = report(split, {i: [found(i, 0, 0)] for i in range(1, 11)})
    assert "(10 more) predicted as (10 more)" in page.attributes["title"]
    assert sum("predicted as (nothing)" in title for title in page.attributes["title"]) == 20


def test_a_long_curve_is_averaged_onto_round_axes():
    chart = line_chart("Loss", "step", {"total": enumerate([0.0, 2.6] * 45_000)})
    assert [label for _, label in chart.x.ticks] == ["0", "20,000", "40,000", "60,000", "80,000", "100,000"]
    assert [y * chart.y.end for _, y in chart.lines["total"]] == pytest.approx([1.3] * 250)


def test_each_mistake_is_marked_and_a_pair_shares_its_colour():
    objects = {1: [thing(1, 0, 0), thing(2, 20, 0), thing(1, 40, 0), thing(1, 60, 0)]}
    detections = {1: [found(1, 60, 0), found(1, 0, 40), found(1, 20, 0), found(1, 0, 0)]}
    truth, predicted = _marks(find_mistakes(split_of(objects), detections).images[0])
    assert [mark.note for mark in truth] == ["", "wrong class", "missed", ""]
    assert [mark.note for mark in predicted] == ["", "false", "wrong class", ""]
    assert truth[0] == predicted[3] != truth[3] == predicted[0]


def test_a_name_without_a_font_is_in_the_legend(report):
    assert "#1 is \U000f0001" in report(split_of(OBJECTS, classes=("\U000f0001", "dog")), DETECTIONS).texts["li"]
