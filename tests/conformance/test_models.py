"""What every family's model must do."""

import math
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tpu_detection
from tests.detectors import (
    assert_one_program,
    assert_same_detections,
    assert_same_training,
    assert_tpu_arithmetic_decides_alike,
    drawn,
    gradients_of,
    inference_step,
    losses_and_gradients,
    train_step,
)
from tests.detrs import ARCHITECTURES, Steering, choices_of, term_norms
from tests.families import SMALL_MODELS, stock_counterpart, with_own_draws
from tests.models.rcnn.test_bf16 import MARGIN, STEP, errors_of
from tpu_detection import backend
from tpu_detection.config.families.registry import FAMILIES
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.rcnn.repeatable import make_repeatable
from tpu_detection.models.replayed_calls import call_padded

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


def test_every_family_that_a_config_can_build_is_here():
    assert all(family.models.keys() & SMALL_MODELS.keys() for family in FAMILIES if family.exports)


def assert_parity(model, device, counts=(3, 0)):
    images, targets = batch(counts)
    stock, terms = stock_counterpart(model, images), term_norms(model, images, targets)
    model.to(device)
    with torch.no_grad():
        assert_same_detections(model.eval()(images), stock.eval()(images))
    ours, expected = (losses_and_gradients(each, images, targets) for each in (model, stock))
    assert list(ours[0]) == list(expected[0])
    assert_same_training(ours, expected, terms)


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
    """The tests of several processes rely on running the static kernels on the CPU."""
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


def assert_one_program_whatever_the_padding_holds(model, training, inference):
    """Check two steps that have not run yet. model: one like theirs, on the CPU."""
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

    outcomes = []
    with tpu_detection.audit(lines=False) as report:
        for each in batches:
            outcomes.append([value.cpu() for value in training(*each, 0.0)])
            report.step()
    assert_one_program(report, 4)
    assert all(value.isfinite().all() for each in outcomes for value in each)
    torch.testing.assert_close(outcomes[3], outcomes[0], rtol=0, atol=0)

    found = []
    with tpu_detection.audit(lines=False) as report:
        for each, _ in batches:
            found.append(inference(each))
            report.step()
    assert_one_program(report, 4)
    torch.testing.assert_close(found[3], found[0], rtol=0, atol=0)
    assert found[0].valid.any() and (found[0].labels[found[0].valid] >= 1).all()


def test_an_rcnn_is_one_program_whatever_the_padding_holds(chip):
    """The bf16 test checks this for the other families, on the programs that it compiles anyway."""
    first, second, third = (SMALL_MODELS["fasterrcnn"]() for _ in range(3))
    assert_one_program_whatever_the_padding_holds(first, train_step(second, chip), inference_step(third, chip))


@pytest.mark.slow
def test_a_tpus_arithmetic_decides_alike(new_model, chip):
    pytest.importorskip("jaxlib")
    model = new_model()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 0.0  # So that every call is of the same model.
    assert_tpu_arithmetic_decides_alike(model, *batch((4, 2)), chip, box_tolerance=1e-2)


def losses_and_gradients_of(step, batch):
    losses = step(*batch, 0.0).losses.cpu()
    return dict(zip(step.loss_names, losses, strict=True)), gradients_of(step)


def typical(name, errors):
    """Return the median over the batches, or the mean for the biases that give a DETR's boxes and D-FINE's scalars.

    Those biases' gradient is a sum of the L1 loss's signs. Rounding flips one in about half of the batches, on any
    device, so the median jumps between two levels that are ten times apart. A scalar's error is one random number a
    batch, and two medians of twelve can be three times apart by chance.
    """
    return errors.nanmean() if re.search(r"bbox_embed.*layers\.2\.bias|\.lab\.", name) else errors.nanmedian()


@slow_for_detrs
def test_bf16_is_one_program_and_as_close_to_float32_as_pytorchs_own(new_model, chip):
    model = new_model()
    is_rcnn, is_detr = isinstance(model, tpu_detection.FasterRCNN), isinstance(model, SetDetector)
    batches = [model.pad(*batch((8, 8), seed)) for seed in range(12)]
    terms = [term_norms(model, *each) for each in batches]
    choices = [choices_of(model, *each) if is_detr else None for each in batches]

    def new_step(device, precision):
        model = new_model()
        if is_rcnn:
            make_repeatable(model)
        steering = Steering(model, choices[0]) if is_detr and precision == "bf16" else None
        return train_step(model, device, precision), steering

    def typical_errors(step, steering):
        """Return the median errors, since in so small a model one ReLU that rounding flips moves a whole gradient."""
        rows = []
        for each, (losses, gradients), norms, chosen in zip(batches, exact, terms, choices, strict=True):
            if steering:
                steering.follow(chosen)
            found = losses_and_gradients_of(step, each)
            row = errors_of(found, (losses, {name: value for name, value in gradients.items() if name not in norms}))
            row |= {name: (found[1][name] - gradients[name]).norm() / norm for name, norm in norms.items()}
            if steering:
                row["cost of the matching"] = chosen.excess_cost(step.model.own_objects.cpu())
            rows.append(row)
        return {name: typical(name, torch.stack([row[name] for row in rows])) for name in rows[0]}

    (training, steering), inference = new_step(chip, "bf16"), inference_step(new_model(), chip, "bf16")
    if not is_rcnn:
        assert_one_program_whatever_the_padding_holds(model, training, inference)

    in_float32 = new_step(CPU, "fp32")[0]
    exact = [losses_and_gradients_of(in_float32, each) for each in batches]
    allowed, ours = typical_errors(*new_step(CPU, "bf16")), typical_errors(training, steering)
    if is_detr:
        # Among hundreds of weights PyTorch gets some norms nearly right by luck. So these have the R-CNNs' bound.
        for name in [name for name in allowed if name.startswith("norm of")]:
            allowed[name] = allowed[name].maximum(allowed[name.replace("norm of", "direction of")] / 2)
        # A layer's scale and bias sum the same rounded gradient, so together they tell its error better.
        for layer in {name.rpartition(".")[0] for name in terms[0]}:
            pair = f"{layer}.scale", f"{layer}.bias"
            allowed |= dict.fromkeys(pair, sum(allowed[name] for name in pair) / 2)
    trained = [name for name, error in allowed.items() if not error.isnan()]
    assert len(trained) > len(allowed) / 2
    assert {
        name: (ours[name], allowed[name]) for name in trained if not ours[name] <= MARGIN * max(allowed[name], STEP)
    } == {}

    reference = inference_step(new_model(), CPU)

    def share_kept(step, batches):
        """Return the share of float32's boxes that are found within 2 pixels. Near ties change places."""
        distances = []
        for images, _ in batches:
            exact, found = reference(images), step(images)
            distances.append((exact.boxes[:, :, None] - found.boxes[:, None]).abs().amax(3).amin(2)[exact.valid])
        return (torch.cat(distances) < 2).float().mean()

    if is_detr:  # A random D-FINE has so many ties that PyTorch's own bf16 keeps under half of its boxes.
        pytorchs = share_kept(inference_step(new_model(), CPU, "bf16"), batches)
        assert share_kept(inference, batches) >= min(0.6, 0.75 * pytorchs)
    else:
        assert share_kept(inference, batches[:1]) >= 0.6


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
        gradients = {name: each.cpu() for name, each in gradients.items() if each is not None}
        return {name: each.item() for name, each in losses.items()}, gradients

    model = new_model()
    if isinstance(model, SetDetector) and torch.__version__ < "2.11":
        pytest.skip("before torch 2.11, torch.compile cannot trace transformers; scripts/test_torchtpu.sh runs this")
    terms, model = term_norms(model, *batch()), with_own_draws(model).train().to(device)
    images, targets = model.pad(*batch())
    compiled = torch.compile(model, fullgraph=True, backend="tpu" if device.type == "tpu" else "aot_eager")
    try:
        found = training_pass(model, compiled)
    finally:
        torch._dynamo.reset()
    assert_same_training(found, training_pass(model, lambda *batch: call_padded(model, *batch)), terms)
