"""bf16 on XLA against float32, at a size that takes the kernels through their tiles and loops.

What bf16 allows is measured: the same model in PyTorch's own bf16 on the CPU, where every kernel is the plain one.
"""

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from tests.detectors import drawn, gradients_of, inference_step, prepared, train_step
from tpu_detection import Instances
from tpu_detection.backend.kernels import pooling as kernels
from tpu_detection.config import parse_config
from tpu_detection.models.build import build_model
from tpu_detection.ops import pooling

STEP = 2.0**-8
"""Between one bf16 number and the next, as a share of it."""
MARGIN = 3
"""Two roundings of one computation are equally good, and differ by chance."""
ROIS = 700
OPTIONS = {"min_size": 256, "max_size": 320, "box_batch_size_per_image": ROIS, "box_positive_fraction": 0.01}
OPTIONS |= {"rpn_pre_nms_top_n_test": 300, "box_score_thresh": 0, "box_detections_per_img": 20}
CPU = torch.device("cpu")


def new_model(targets):
    torch.manual_seed(0)
    settings = {"name": "maskrcnn", "backbone": "resnet18", "stages": 3, "channels": 80, "options": OPTIONS}
    settings |= {"weights_backbone": "never/loaded", "trainable_backbone_layers": 1}
    model = prepared(build_model(parse_config({"model": settings}, "the test"), 3, load_weights=False))
    for norm in model.backbone.modules():
        if isinstance(norm, FrozenBatchNorm2d):
            nn.init.uniform_(norm.weight, 0.4, 0.9), nn.init.normal_(norm.bias, std=0.1)
    model.roi_heads.box_predictor.cls_score.weight.data.mul_(5)

    # Rounding ranks proposals differently, and other RoIs would give other losses.
    corners, sides = torch.rand(2, 2, ROIS, 2)
    boxes = torch.cat([corners * 200, corners * 200 + 10 + sides * 120], -1)
    for row, target in enumerate(targets):
        boxes[row, 1::90] = target["boxes"][0] + torch.rand(8, 4) * 6
    model.register_buffer("proposals", boxes)
    model.rpn.register_forward_hook(
        lambda _, __, outputs: (Instances(model.proposals, model.proposals[..., 0] > -1), outputs[1])
    )
    return model


def training(device, precision):
    images, targets = drawn([(256, 320), (256, 300)], (3, 2))
    step = train_step(new_model(targets), device, precision)
    pooled = []
    step.model.roi_heads.box_head.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0].detach()))
    losses = step(*step.model.pad(images, targets), 0.0).losses.cpu()
    return dict(zip(step.loss_names, losses, strict=True)), gradients_of(step), pooled[0].cpu().float().flatten(1)


@pytest.fixture(scope="module")
def exact():
    return training(CPU, "fp32")


@pytest.fixture(scope="module")
def plain():
    return training(CPU, "bf16")


def errors_of(found, exact):
    """Each loss's error, and each gradient's in direction and in norm, as shares."""
    errors = {name: (found[0][name] / loss - 1).abs() for name, loss in exact[0].items()}
    for name, gradient in exact[1].items():
        own = found[1][name]
        errors[f"direction of {name}"] = (own / own.norm() - gradient / gradient.norm()).norm()
        errors[f"norm of {name}"] = (own.norm() / gradient.norm() - 1).abs()
    return errors


def errors_with_rois(found, exact):
    """A few misplaced RoIs of the background hardly move a loss or a gradient, so their features count too."""
    worst = ((found[2] - exact[2]).norm(dim=1) / exact[2].norm(dim=1)).max()
    return errors_of(found, exact) | {"the worst RoI's features": worst}


def faults(found, exact, plain):
    allowed = errors_with_rois(plain, exact)
    # A gradient's rounding errors point every way, so they change its norm less than its direction.
    allowed |= {name: allowed[name.replace("norm of", "direction of")] / 2 for name in allowed if "norm of" in name}
    errors = errors_with_rois(found, exact)
    return [name for name, error in errors.items() if not error <= MARGIN * max(allowed[name], STEP / 2)]


def test_each_loss_and_gradient(xla, exact, plain, monkeypatch):
    tiles = []

    def counted(products, values, down, across, call=kernels.pool_tile):
        tiles.append(down.shape[1])
        return call(products, values, down, across)

    monkeypatch.setattr(kernels, "pool_tile", counted)
    assert faults(training(xla, "bf16"), exact, plain) == []
    assert sum(tiles) == ROIS > max(tiles), "The box head's RoIs should take several tiles."
    assert max(errors_of(plain, exact).values()) < 0.15


def last_tile_from_the_wrong_rows(products, values, down, across, call=kernels.pool_tile):
    return call(products, values, down.roll(1, 3) if 8 < down.shape[1] < ROIS / 2 else down, across)


def gradient_a_tenth_too_large(*arguments, call=pooling._Products.backward):
    gradient, *others = call(*arguments)
    return gradient * 1.1, *others


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (kernels, "pool_tile", last_tile_from_the_wrong_rows),
        (pooling._Products, "backward", gradient_a_tenth_too_large),
    ],
)
def test_a_broken_kernel_is_caught(xla, exact, plain, monkeypatch, owner, name, broken):
    from tpu_detection.backend.xla import row_loop

    monkeypatch.setattr(owner, name, broken)
    # torch_xla keeps the loop that it traced with the sound kernel.
    monkeypatch.setattr(row_loop._loop_op, "_computations", {})
    assert faults(training(xla, "bf16"), exact, plain)


def test_detections(xla):
    images, targets = drawn([(256, 320), (256, 300)], (3, 2))

    def detect(device, precision):
        model = new_model(targets)
        return inference_step(model, device, precision)(model.pad(images)[0])

    exact = detect(CPU, "fp32")

    def errors(found):
        """The share of detections that near ties have replaced, and the largest errors of the others."""
        distances = (exact.boxes[:, :, None] - found.boxes[:, None]).abs().amax(3)
        distance, twin = distances.where(exact.labels[:, :, None] == found.labels[:, None], torch.inf).min(2)
        same, rows = distance < 1, torch.arange(2)[:, None]
        scores, masks = ((getattr(found, key)[rows, twin] - getattr(exact, key))[same] for key in ("scores", "masks"))
        return 1 - same.float().mean(), torch.stack([each.abs().max() for each in (distance[same], scores, masks)])

    (replaced, ours), (_, allowed) = errors(detect(xla, "bf16")), errors(detect(CPU, "bf16"))
    assert exact.valid.all() and replaced <= 0.15
    assert (ours <= MARGIN * allowed).all(), (ours, allowed)
