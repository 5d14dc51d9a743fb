"""`train(dry_run=True, tpu=...)`: the plan and the estimates for a slice that is not here."""

import math
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from tests.families import retinanet
from tests.tiny_runs import tiny_config
from tests.training.planning.test_derive import chosen, data
from tpu_detection import InputError, train
from tpu_detection.backend.front_end import Started
from tpu_detection.config import parse_config
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.extras import require_extra
from tpu_detection.runtime import device as devices
from tpu_detection.runtime.hosts import Hosts
from tpu_detection.training.blank_step import BlankStep
from tpu_detection.training.planning import collect, derive, estimates, plan, request, target


@pytest.fixture
def stand_in(monkeypatch):
    """Replace the estimates' processes: a step takes a billion multiply-adds and 3 GiB. Record what they are asked."""
    asked = []

    def answer(method, *arguments):
        asked.append(method.__name__)
        return [Counter(heads=10**9)] * len(arguments[0]) if method.__name__ == "training_work" else 3 * 2**30

    monkeypatch.setattr(estimates, "in_tracing_process", answer)
    monkeypatch.setattr(estimates, "require_extra", lambda *_: None)
    return asked


class FirstOfSeveral(Hosts):
    def gather(self, value):
        return [value] * self.count

    def on_first(self, function):
        return function()


def simulate(monkeypatch, generation, chips, hosts=1):
    """Make this machine the first host of a slice."""
    job = SimpleNamespace(address="", index=0, count=hosts)
    started = Started("tpu", torch.device("cpu"), chips, job)
    front_end = SimpleNamespace(processes=lambda *_, **__: 1, start=lambda *_: started)
    monkeypatch.setattr(devices, "front_end_named", lambda _: front_end)
    monkeypatch.setattr(Hosts, "connect", lambda _, index, count: FirstOfSeveral(index, count))
    for module in (devices, target):
        monkeypatch.setattr(module, "has_tpu", lambda: True)
        monkeypatch.setattr(module, "tpu_chips", lambda: [generation] * (chips // hosts))


@pytest.mark.parametrize(("name", "chips", "hosts"), [("v5e-1", 1, 1), ("v6e-8", 8, 1), ("v5p-32", 16, 4)])
def test_the_plan_is_the_one_that_the_slice_gets(name, chips, hosts, shapes, stand_in, monkeypatch):
    described = train(shapes, tpu=name, dry_run=True)
    simulate(monkeypatch, name[:3], chips, hosts)
    opened = train(shapes, dry_run=True)
    assert described["config"] == opened["config"] and opened["config"]["train"]["batch_size"] == max(chips, 2)
    assert described["plan"].startswith(opened["plan"] + "\nSlice ") and "estimates" not in opened


def test_the_batch_follows_the_memory_of_the_named_chip():
    def batch(name):
        settings = collect.collect(request.Request.of(None, {"model.name": "maskrcnn_resnet50_fpn_v2"}))
        given = data(size=(1000, 1600))
        return derive.choose_config(given, devices.described_slice(name), settings).train.batch_size

    assert (batch("v5e-1"), batch("v6e-1")) == (4, 8)


def test_the_memory_of_this_machine_does_not_limit_the_slice(shapes, stand_in, monkeypatch):
    monkeypatch.setattr(plan, "host_memory", lambda: 1000)
    assert "Batch     256" in train(shapes, tpu="v6e-256", dry_run=True)["plan"]


def test_the_plan_is_shown_first_and_the_hours_are_the_work_at_the_peak(shapes, stand_in):
    shown = []
    config = tiny_config(train={"batch_size": 16, "micro_batches": 2, "epochs": 500, "max_steps": None})
    result = train(
        shapes, config=config, tpu="v6e-4", dry_run=True, on_plan=lambda text: shown.append((text, len(stand_in)))
    )
    assert [(text.split()[0], asked) for text, asked in shown] == [
        ("Task", 0),
        ("Slice", 0),
        ("Matmuls", 1),
        ("Memory", 2),
    ]
    assert result["plan"] == "\n".join(text for text, _ in shown)
    figures, text = result["estimates"], " ".join(result["plan"].split())
    assert [figures[key] for key in ("batch_per_chip", "steps", "matmul_gmac_per_step")] == [2, 500, 2]
    assert figures["least_hours"] == pytest.approx(500 * 2e9 * 2 / 918e12 / 3600)
    assert "lower bound, not a forecast" in text and "3.00 GiB by XLA's CPU compiler" in text and "has 32 GiB" in text


def test_without_torch_xla_only_the_memory_is_missing(shapes, stand_in, monkeypatch):
    monkeypatch.setattr(estimates, "require_extra", require_extra)
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    result = train(shapes, tpu="v6e-8", dry_run=True)
    assert result["estimates"]["least_hours"] > 0 and result["estimates"]["cpu_compiler_memory_gib"] is None
    assert "tpu-detection[xla]" in result["plan"].splitlines()[-1]


def test_an_estimate_that_fails_keeps_the_plan(shapes, monkeypatch):
    monkeypatch.setattr(estimates, "in_tracing_process", lambda *_: 1 / 0)
    result = train(shapes, tpu="v6e-8", dry_run=True)
    assert "Batch     8" in result["plan"] and "Not counted. ZeroDivisionError" in result["plan"]
    assert result["estimates"]["least_hours"] is None


def test_each_canvas_counts_as_often_as_the_run_meets_it():
    wide, tall = (64, 96), (96, 64)
    order, given = BatchOrder([wide] * 7 + [tall] * 3, 2, seed=0), data()

    def counts(config, steps):
        run = SimpleNamespace(order=order, total_steps=steps, record=SimpleNamespace(config=config))
        return estimates.steps_by_canvas(run, given)

    for steps in (1, 12, 15):
        assert counts(tiny_config(), steps) == Counter(order.batch(step).canvas for step in range(steps))
    drawn = chosen(given, {"model": {"name": "d_fine"}, "augment": {"size_factors": [0.5, 1], "plain_epochs": 1}})
    assert counts(drawn, 18) == {wide: 4, tall: 2, (320, 320): 6, (640, 640): 6}


def test_the_key_of_a_config_names_the_slice_only_for_a_tpu_that_is_missing(shapes, stand_in):
    config = tiny_config(tpu="v5e-1")
    assert "estimates" not in train(shapes, config=config, dry_run=True)
    assert train(shapes, config=config, device="tpu", dry_run=True)["estimates"]["tpu"] == "v5e-1"
    assert train(shapes, config=config, tpu="v6e-1", dry_run=True)["estimates"]["tpu"] == "v6e-1"


def test_the_slice_is_no_part_of_a_run(shapes, stand_in, tmp_path):
    train(shapes, tmp_path, config=tiny_config(), device="cpu", max_hours=1e-9)
    assert "Resuming" in train(shapes, tmp_path, config=tiny_config(), tpu="v5e-1", dry_run=True)["plan"]


@pytest.mark.parametrize(
    ("here", "arguments", "message"),
    [
        (None, {"device": "tpu", "dry_run": True}, "as in --tpu v6e-8"),
        (None, {"tpu": "v6e-2", "dry_run": True}, "(?s)no TPU 'v6e-2'.*v4-8, v4-16.*v6e-1, v6e-4, v6e-8"),
        (None, {"tpu": "v6e-8", "device": "cpu", "dry_run": True}, "different devices"),
        (None, {"tpu": "v6e-8", "batch_size": 12, "dry_run": True}, "does not divide among the 8 chips"),
        (None, {"tpu": "v6e-8"}, "has no TPU. Add --dry-run"),
        (("v5e", 8), {"tpu": "v6e-8"}, "chips are v5e"),
        (("v6e", 4), {"tpu": "v6e-8"}, "has 4 chips and not 8"),
    ],
)
def test_a_wrong_slice_is_refused(here, arguments, message, shapes, tmp_path, monkeypatch):
    if here:
        simulate(monkeypatch, *here)
    with pytest.raises(InputError, match=message):
        train(shapes, tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_the_named_slice_is_opened_where_it_is(monkeypatch):
    simulate(monkeypatch, "v6e", 16, 4)
    device = target.target_device(None, None, "v6e-16", None, dry_run=False)
    assert (device.chips, device.hosts.count, device.described) == (16, 4, None)


@pytest.mark.slow
def test_a_step_too_large_for_this_machine_is_counted_and_compiled(shapes, capfd):
    pytest.importorskip("torch_xla")
    images, model = 2**16, retinanet(classes=4)
    result = train(shapes, model=model, batch_size=images, tpu="v6e-1", dry_run=True)
    config, figures = parse_config(result["config"], "the plan"), result["estimates"]
    (work,) = BlankStep(config, devices.described_slice("v6e-1"), 1, None, model).training_work(config.data.canvases)
    assert figures["matmul_gmac_per_step"] == pytest.approx(images * work.total() / 1e9), result["plan"]
    pixels = images * math.prod(config.data.canvases[0])
    assert 6 * pixels < figures["cpu_compiler_memory_gib"] * 2**30 < 100 * pixels, result["plan"]
    assert "dump" not in capfd.readouterr().err
