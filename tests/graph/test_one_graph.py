"""What the front ends' counters say about whole steps."""

import re

import pytest
import torch

import tpu_detection
from tests.detectors import assert_one_program, drawn, inference_step, photos, tiny_model, varying_batch
from tests.families import with_own_draws
from tpu_detection.backend import mark_step
from tpu_detection.config import OptimizerConfig
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.offline.tracing import trace
from tpu_detection.training.step import TrainStep


def test_bf16_steps_are_one_program_that_draws_new_samples(chip):
    model = with_own_draws(tiny_model())
    device = open_device(chip.type, "bf16")
    step = TrainStep(model, device, OptimizerConfig(clip_norm=10))
    batch = model.pad(*photos())
    losses = []
    with tpu_detection.audit(lines=False) as report:
        for seed, lr in [(1, 0.0), (None, 0.0), (1, 0.0), (None, 1e-4), (None, 0.9), (None, 1.0)]:
            if seed:
                device.seed(seed)
            losses.append(step(*batch, lr).losses.cpu())
            report.step()
    assert_one_program(report, steps=6)
    assert torch.equal(losses[0], losses[2]) and not torch.equal(losses[0], losses[1])

    infer = inference_step(model, chip, "bf16")
    with tpu_detection.audit(lines=False) as report:
        for seed in range(2):
            found = infer(model.pad(drawn([(100, 150 + seed)] * 2, (1, 1), seed=seed)[0])[0])
            report.step()
    assert_one_program(report, steps=2)
    assert found.boxes.dtype == found.scores.dtype == torch.float32


@pytest.mark.parametrize(("precision", "expected"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_a_backbones_float32_maps_are_pooled_at_the_steps_precision(chip, precision, expected):
    model, pooled = tiny_model().eval(), []
    images, _ = model.pad(photos()[0])
    model.backbone.register_forward_hook(lambda _, __, maps: {name: each.float() for name, each in maps.items()})
    model.roi_heads.box_head.register_forward_pre_hook(lambda _, rois: pooled.append(rois[0].dtype))
    with open_device(chip.type, precision).computing(), torch.no_grad():
        model.to(chip)(images.to(chip))
    assert pooled == [expected]


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
@pytest.mark.parametrize("training", [pytest.param(True, marks=pytest.mark.slow), False])
def test_tracing_anew_gives_the_same_program_without_f64_or_sorts(xla, kind, training):
    """Users who call the core in a loop of their own trace it every step."""
    programs = []
    for seed, counts in enumerate([(0, 1), (5, 2)]):
        model = with_own_draws(tiny_model(kind))
        images, targets = model.pad(*drawn([(100, 140 + 9 * seed), (90, 160)], counts, seed=seed))
        step = TrainStep(model, open_device("xla", "bf16"), OptimizerConfig(clip_norm=10))
        inputs = images.to(xla), targets.to(xla), torch.full((2,), float(seed)).to(xla)
        mark_step(xla)  # It resets the random seed, which is otherwise a growing chain of ops.
        with tpu_detection.audit(lines=False) as report:
            if training:
                programs.append(trace(lambda: step.compute(*inputs), step.state, {}).text)  # noqa: B023
            else:
                programs.append(trace(lambda: model.eval()(inputs[0]), [], {}).text)  # noqa: B023
        assert (report.steps[0].executions, report.fallback_count) == (0, 0)
    assert programs[0] == programs[1]
    assert not re.findall(r"f64|stablehlo\.sort", programs[0])
    # One to a value of an index, never one to an anchor or a pixel.
    sizes = [
        torch.Size(map(int, shape.split("x")[:-1])).numel() for shape in re.findall(r"tensor<([\dx]*)i64>", programs[0])
    ]
    assert max(sizes, default=0) < 500


def test_the_tutorials_loop_stops_compiling(xla):
    model = with_own_draws(tiny_model()).to(xla)
    forward_passes = []
    model.backbone.register_forward_hook(lambda *_: forward_passes.append(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9, weight_decay=0.0005)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.001, total_iters=4)
    mark_step(xla)

    with tpu_detection.audit() as report:
        for seed in range(7):
            loss = sum(model(*varying_batch(seed, xla)).values())
            assert 0 < loss.item() < 20
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            warm_up.step()
            report.step()
        for seed in range(3):
            with torch.inference_mode():
                images = [image.to(xla) for image in drawn([(80, 120 + seed)], (2,), seed=seed)[0]]
                found = model.eval()(images)
            assert found[0]["masks"].to("cpu").shape == (6, 1, 80, 120 + seed)
            report.step()

    assert report.fallback_count == 0, str(report)
    compiles = [step.compiles for step in report.steps]
    assert compiles[3:7] == [0] * 4 and compiles[8:] == [0] * 2, str(report)
    # The last step's backward pass and update, the forward pass, and the sum that .item() reads.
    assert [step.executions for step in report.steps[1:7]] == [3] * 6
    assert len(forward_passes) == 10


def test_the_forward_pass_is_not_left_pending_for_item_or_backward(xla):
    import torch_xla

    losses = with_own_draws(tiny_model()).to(xla)(*drawn([(90, 150), (70, 100)], (0, 2)))
    assert "convolution" not in torch_xla._XLAC._get_xla_tensors_hlo([sum(losses.values())])
