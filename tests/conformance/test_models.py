"""What every family's model must do."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tpu_detection
from tests.detectors import (
    assert_one_program,
    assert_same_detections,
    assert_same_training,
    drawn,
    gradients_of,
    inference_step,
    losses_and_gradients,
    train_step,
)
from tests.detrs import ARCHITECTURES
from tests.families import SMALL_MODELS, stock_twin, with_fixed_choices, with_own_draws, with_scalars_joined
from tests.models.rcnn.test_bf16 import MARGIN, STEP, errors_of
from tpu_detection import backend
from tpu_detection.config.families.registry import FAMILIES
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.replayed_calls import call_padded
from tpu_detection.runtime.device import open_device

CPU = torch.device("cpu")


@pytest.fixture(params=SMALL_MODELS)
def new_model(request):
    return SMALL_MODELS[request.param]


slow_for_detrs = pytest.mark.parametrize(
    "new_model",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in ARCHITECTURES)) for name in SMALL_MODELS],
    indirect=True,
)


def batch(counts=(3, 0), seed=0):
    return drawn([(100, 125), (120, 200)], counts, seed=seed)


def training(model, device, precision, batches):
    """The losses and gradients of each batch."""
    step = train_step(model, device, precision)
    for each in batches:
        losses = step(*each, 0.0).losses.cpu()
        yield dict(zip(step.loss_names, losses, strict=True)), with_scalars_joined(gradients_of(step))


def test_every_family_that_a_config_can_build_is_here():
    assert all(family.models.keys() & SMALL_MODELS.keys() for family in FAMILIES if family.exports)


def assert_parity(model, device, counts=(3, 0)):
    images, targets = batch(counts)
    stock = stock_twin(model, images)
    model.to(device)
    with torch.no_grad():
        assert_same_detections(model.eval()(images), stock.eval()(images))
    ours, expected = (losses_and_gradients(each, images, targets) for each in (model, stock))
    assert list(ours[0]) == list(expected[0])
    assert_same_training(*((losses, with_scalars_joined(gradients)) for losses, gradients in (ours, expected)))


@pytest.mark.slow_on_xla
def test_parity_with_the_stock_model(new_model, device):
    assert_parity(new_model(), device)


@pytest.mark.parametrize("counts", [(0, 0), (6, 8)])
def test_parity_without_objects_and_with_many(new_model, counts):
    assert_parity(new_model(), CPU, counts)


class ShapeWatcher(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_integer_index = func is torch.ops.aten.index.Tensor and all(
            each is None or each.dtype != torch.bool for each in args[1]
        )
        assert is_integer_index or torch.Tag.dynamic_output_shape not in func.tags, func
        assert func.namespace != "torchvision" and "grid_sampler" not in str(func), func
        if func.namespace == "tpu_detection":
            with self:  # Watch inside our custom ops too.
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        return func(*args, **(kwargs or {}))


def test_the_tpus_kernels_in_plain_aten(new_model, monkeypatch):
    """The static kernels on the CPU, which the tests of several processes rest on."""
    model = new_model()
    images, targets = model.pad(*batch())
    if type(model).__name__ != "Detr":  # It has no op that needs a second kernel.
        with ShapeWatcher(), pytest.raises(AssertionError):
            model.eval()(images)
    monkeypatch.setattr(backend, "STATIC_DEVICE_TYPES", {"cpu"})
    with ShapeWatcher():
        model.eval()(images)
        sum(model.train()(images, targets).values()).backward()
    assert_parity(model, CPU)


@slow_for_detrs
def test_one_program_with_no_fallback_whatever_the_padding_holds(new_model, chip):
    model = new_model()
    batches = [model.pad(*batch(counts, seed)) for seed, counts in enumerate([(3, 0), (0, 0), (6, 8)])]
    images, targets = batches[0]
    outside = model.normalize(images._replace(pixels=torch.full_like(images.pixels, 2))) == 0
    boxes, labels = targets.boxes.clone(), targets.labels.clone()
    boxes[~targets.valid], labels[~targets.valid] = math.nan, 2**30
    batches.append(
        (
            images._replace(pixels=images.pixels.masked_fill(outside, math.nan)),
            targets._replace(boxes=boxes, labels=labels),
        )
    )

    step, outcomes = train_step(model, chip), []
    with tpu_detection.audit(lines=False) as report:
        for each in batches:
            outcomes.append([value.cpu() for value in step(*each, 0.0)])
            report.step()
    assert_one_program(report, 4)
    assert all(value.isfinite().all() for each in outcomes for value in each)
    torch.testing.assert_close(outcomes[3], outcomes[0], rtol=0, atol=0)

    step, found = inference_step(model, chip), []
    with tpu_detection.audit(lines=False) as report:
        for each, _ in batches:
            found.append(step(each))
            report.step()
    assert_one_program(report, 4)
    torch.testing.assert_close(found[3], found[0], rtol=0, atol=0)
    assert found[0].valid.any() and (found[0].labels[found[0].valid] >= 1).all()


@pytest.mark.slow
def test_a_tpus_arithmetic_decides_alike(new_model, chip):
    pytest.importorskip("jaxlib")
    from tpu_detection.testing.programs import trace_call
    from tpu_detection.testing.quotients import fragile_uses
    from tpu_detection.testing.tpu_arithmetic import with_tpu_arithmetic

    model = new_model()
    images, targets = model.pad(*batch((4, 2)))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 0.0  # So that every call is of the same model.

    def results(device):
        with torch.no_grad():
            found = model.eval()(images.to(device))
            return found.boxes, found.valid, found.labels, model.train()(images.to(device), targets.to(device))

    boxes, *exact, losses = results(CPU)
    model.to(chip)
    with open_device(chip.type, "fp32").matmul_precision():
        assert fragile_uses(trace_call(lambda: results(chip)).bytecode) == []
        outcomes = with_tpu_arithmetic(lambda: results(chip))
    for outcome in outcomes:
        torch.testing.assert_close(outcome[0], boxes, rtol=0, atol=1e-2)
        torch.testing.assert_close(list(outcome[1:3]), exact)
        torch.testing.assert_close(outcome[3], losses, rtol=0, atol=1e-4)


@slow_for_detrs
def test_bf16_is_as_close_to_float32_as_pytorchs_own(new_model, chip, monkeypatch):
    def model():
        return with_fixed_choices(new_model(), monkeypatch)

    batches = [model().pad(*batch((8, 8), seed)) for seed in range(12)]
    exact = list(training(model(), CPU, "fp32", batches))

    def typical_errors(device):
        """Medians, since in so small a model one ReLU that rounding flips moves a whole gradient."""
        errors = list(map(errors_of, training(model(), device, "bf16", batches), exact))
        return {name: torch.stack([each[name] for each in errors]).nanmedian() for name in errors[0]}

    allowed, ours = typical_errors(CPU), typical_errors(chip)
    if isinstance(model(), SetDetector):
        # Among hundreds of weights PyTorch gets some norms nearly right by luck. So these have the R-CNNs' bound.
        for name in [name for name in allowed if name.startswith("norm of")]:
            allowed[name] = allowed[name].maximum(allowed[name.replace("norm of", "direction of")] / 2)
    trained = [name for name, error in allowed.items() if not error.isnan()]
    assert len(trained) > len(allowed) / 2
    assert {
        name: (ours[name], allowed[name]) for name in trained if not ours[name] <= MARGIN * max(allowed[name], STEP)
    } == {}

    exact, ours = (inference_step(new_model(), *each)(batches[0][0]) for each in [(CPU, "fp32"), (chip, "bf16")])
    distances = (exact.boxes[:, :, None] - ours.boxes[:, None]).abs().amax(3).amin(2)
    assert (distances[exact.valid] < 2).float().mean() >= 0.6  # Near ties change places.


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older versions of torch.compile cannot trace transformers")
@pytest.mark.parametrize(
    ("new_model", "device"),
    [
        pytest.param(name, device, marks=[pytest.mark.large] * (device == "tpu" and name != "retinanet"))
        for name in SMALL_MODELS
        for device in ("cpu", "tpu")
    ],
    indirect=True,
)
def test_both_passes_go_through_torch_compile_as_one_graph(new_model, device):
    def training_pass(model, call):
        torch.manual_seed(0)
        losses = call(images.to(device), targets.to(device))
        names, weights = zip(
            *((name, each) for name, each in model.named_parameters() if each.requires_grad), strict=True
        )
        gradients = dict(zip(names, torch.autograd.grad(sum(losses.values()), weights, allow_unused=True), strict=True))
        gradients = with_scalars_joined({name: each.cpu() for name, each in gradients.items() if each is not None})
        return {name: each.item() for name, each in losses.items()}, gradients

    model = with_own_draws(new_model()).train().to(device)
    images, targets = model.pad(*batch())
    compiled = torch.compile(model, fullgraph=True, backend="tpu" if device.type == "tpu" else "aot_eager")
    try:
        found = training_pass(model, compiled)
    finally:
        torch._dynamo.reset()
    assert_same_training(found, training_pass(model, lambda *batch: call_padded(model, *batch)))
