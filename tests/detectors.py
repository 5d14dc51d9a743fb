"""Small detectors, their inputs, and torchvision as an oracle that draws the same samples."""

import copy

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import masks_to_boxes
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tests.conftest import DATA
from tpu_detection.backend import mark_step
from tpu_detection.config import OptimizerConfig
from tpu_detection.inference.step import InferenceStep
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep

CHANNELS = 8
KEYPOINTS = 4
SMALL = {
    "min_size": 128,
    "max_size": 160,
    "rpn_pre_nms_top_n_train": 60,
    "rpn_post_nms_top_n_train": 40,
    "rpn_pre_nms_top_n_test": 60,
    "rpn_post_nms_top_n_test": 30,
    "rpn_batch_size_per_image": 16,
    "box_batch_size_per_image": 16,
    "box_detections_per_img": 6,
    "box_score_thresh": 0.0,
}


def tiny_backbone(channels=3):
    def stage(inputs, stride):
        return nn.Sequential(nn.Conv2d(inputs, CHANNELS, stride + 1, stride, stride // 2), nn.ReLU())

    body = nn.Sequential(stage(channels, 4), *(stage(CHANNELS, 2) for _ in range(3)))
    return BackboneWithFPN(body, {name: name for name in "0123"}, [CHANNELS] * 4, CHANNELS)


def tiny_model(kind="mask", classes=3, **settings):
    torch.manual_seed(0)
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((16,), (32,), (64,), (96,), (128,)), ((0.5, 1.0, 2.0),) * 5),
        "box_head": TwoMLPHead(CHANNELS * 49, 16),
        "box_predictor": FastRCNNPredictor(16, classes),
    }
    if kind == "mask":
        parts["mask_head"] = MaskRCNNHeads(CHANNELS, (CHANNELS,), 1)
        parts["mask_predictor"] = MaskRCNNPredictor(CHANNELS, CHANNELS, classes)
    if kind == "keypoint":
        parts["keypoint_head"] = KeypointRCNNHeads(CHANNELS, (CHANNELS,))
        parts["keypoint_predictor"] = KeypointRCNNPredictor(CHANNELS, KEYPOINTS)
    cls = {"box": tpu_detection.FasterRCNN, "mask": tpu_detection.MaskRCNN, "keypoint": tpu_detection.KeypointRCNN}
    return prepared(cls[kind](tiny_backbone(), **(parts | SMALL | settings)))


def model_with_every_head(**settings):
    model, keypoint_heads = tiny_model(**settings), tiny_model("keypoint").roi_heads
    for name in ("keypoint_roi_pool", "keypoint_head", "keypoint_predictor"):
        setattr(model.roi_heads, name, getattr(keypoint_heads, name))
    return model


def prepared(model):
    """Spread a new model's scores out, so that rounding does not decide their order, and pin its samples."""
    with torch.no_grad():
        model.rpn.head.cls_logits.weight.mul_(30)
        model.rpn.head.bbox_pred.weight.mul_(5)
        model.rpn.head.conv[0][0].weight.mul_(5)
    model.object_slots = 8
    model.rpn.fg_bg_sampler.draw_keys = scattered_keys
    model.roi_heads.fg_bg_sampler.draw_keys = falling_keys
    return model


def scattered_keys(like):
    count = like.shape[-1]
    keys = torch.randperm(count, generator=torch.Generator().manual_seed(0)) / count
    return keys.to(like.device).expand(like.shape)


def falling_keys(like):
    """Prefer early boxes. That picks the same proposals with and without padding between them."""
    return torch.linspace(0.99, 0, like.shape[-1]).to(like.device).expand(like.shape)


def oracle(model, images):
    """Return torchvision's model with the same weights, canvas and samples."""
    stock = tpu_detection.to_torchvision(model)
    canvas = model.pad(images)[0].pixels.shape[2:]
    stock.transform.max_by_axis = lambda shapes: [shapes[0][0], *canvas]
    shapes = []
    stock.rpn.head.register_forward_hook(lambda _, __, out: shapes.append([each.shape[1:] for each in out[0]]))

    def anchor_keys(labels):
        levels = scattered_keys(labels).split([shape.numel() for shape in shapes[-1]])
        return torch.cat(
            [keys.view(shape).permute(1, 2, 0).flatten() for keys, shape in zip(levels, shapes[-1], strict=True)]
        )

    stock.rpn.fg_bg_sampler = _sampler_with(anchor_keys, stock.rpn.fg_bg_sampler)
    stock.roi_heads.fg_bg_sampler = _sampler_with(falling_keys, stock.roi_heads.fg_bg_sampler)
    return stock


def _sampler_with(draw_keys, stock_sampler):
    """Return a sampler in which torchvision decides how many of each kind to take, and the keys decide which."""

    def choose(candidates, count, keys):
        chosen = torch.zeros_like(candidates)
        chosen[torch.where(candidates, keys, -1).topk(int(count)).indices] = True
        return chosen

    def sample(labels):
        positives, negatives = stock_sampler(labels)
        return (
            [choose(each >= 1, drawn.sum(), draw_keys(each)) for each, drawn in zip(labels, positives, strict=True)],
            [choose(each == 0, drawn.sum(), draw_keys(each)) for each, drawn in zip(labels, negatives, strict=True)],
        )

    return sample


def photos(classes=3, keypoints=KEYPOINTS):
    """Return two labelled images of different sizes: Penn-Fudan's where it is present, and otherwise drawn ones."""
    folder = DATA / "PennFudanPed"
    if not folder.is_dir():
        return drawn([(150, 170), (120, 200)], [2, 3], classes, keypoints)
    images, targets = [], []
    for name in ("FudanPed00001", "PennPed00002"):
        images.append(to_tensor(Image.open(folder / "PNGImages" / f"{name}.png").convert("RGB")))
        ids = torch.from_numpy(np.array(Image.open(folder / "PedMasks" / f"{name}_mask.png")))
        targets.append(_target(ids == ids.unique()[1:, None, None], classes, keypoints))
    return images, targets


def drawn(sizes, counts, classes=3, keypoints=KEYPOINTS, seed=0):
    """Return images of noise with `counts` bright ellipses on them, and their targets."""
    generator = torch.Generator().manual_seed(seed)
    images, targets = [], []
    for (height, width), count in zip(sizes, counts, strict=True):
        cy, cx, ry, rx = torch.rand(4, count, 1, 1, generator=generator)
        y, x = torch.arange(height)[:, None] / height, torch.arange(width) / width
        masks = ((y - cy) / (0.08 + ry / 4)) ** 2 + ((x - cx) / (0.08 + rx / 4)) ** 2 < 1
        images.append(torch.rand(3, height, width, generator=generator) / 2 + masks.any(0) / 2)
        targets.append(_target(masks, classes, keypoints))
    return images, targets


def _target(masks, classes, keypoints):
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    along = torch.rand(len(boxes), keypoints, 2, generator=torch.Generator().manual_seed(1))
    points = boxes[:, None, :2] + along * (boxes[:, None, 2:] - boxes[:, None, :2])
    visibility = (torch.arange(keypoints) % 3).flip(0).expand(len(boxes), -1)[..., None]
    return {
        "boxes": boxes,
        "labels": torch.arange(len(boxes)) * 37 % (classes - 1) + 1,
        "masks": masks.to(torch.uint8),
        "keypoints": torch.cat([points, visibility], 2),
    }


def train_step(model, device, precision="fp32"):
    """Return a step without momentum or weight decay, so that its velocities are the gradients."""
    return TrainStep(model, open_device(device.type, precision), OptimizerConfig(momentum=0, weight_decay=0))


def inference_step(model, device, precision="fp32"):
    return InferenceStep(model, open_device(device.type, precision))


def gradients_of(step):
    names = [name for name, weight in step.model.named_parameters() if weight.requires_grad]
    return {name: step.optimizer.state[f"momentum/{name}"].cpu().clone() for name in names}


def losses_and_gradients(model, images, targets):
    model.train().zero_grad()
    losses = model(images, targets)
    sum(losses.values()).backward()
    mark_step(next(model.parameters()).device)  # Each gradient that is read would compile its own program.
    gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}
    return {name: loss.item() for name, loss in losses.items()}, gradients


def assert_same_training(ours, expected, term_norms=None):
    """Check losses to 1e-4, and each gradient to 1e-3 of its own norm or of a thousandth of the largest norm.

    term_norms: the result of `tests.detrs.term_norms`. Those scalar gradients may be off by 1e-3 of their terms.
    """
    torch.testing.assert_close(ours[0], expected[0], rtol=0, atol=1e-4)
    assert expected[1]
    floor = max(gradient.norm() for gradient in expected[1].values()) * 1e-3
    for name, gradient in expected[1].items():
        size = max(gradient.norm(), floor, (term_norms or {}).get(name, 1e-30))
        error = ((ours[1][name] - gradient).norm() / size).item()
        assert error <= 1e-3, name


def assert_trains_like(model, stock, images, targets):
    assert_same_training(losses_and_gradients(model, images, targets), losses_and_gradients(stock, images, targets))


def rounding_noise(stock, images, expected):
    """Return how far float32's rounding can move a box, in pixels, on any CPU and in any order of summation.

    A sum of K terms is off by about sqrt(K) half-steps of float32. Here every layer's output is moved that far.
    """
    generator = torch.Generator().manual_seed(0)

    def shake(layer, _, output):
        size = 2**-24 * layer.weight[0].numel() ** 0.5 * output.square().mean().sqrt()
        return output + size * torch.randn(output.shape, generator=generator)

    stock = copy.deepcopy(stock)
    for layer in stock.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(shake)
    pairs = [pair for _ in range(2) for pair in zip(stock(images), expected, strict=True)]
    return max((a["boxes"] - b["boxes"]).abs().max().item() for a, b in pairs)


def assert_same_detections(ours, expected, noise=None):
    """Compare two lists of detections. For a deep model, pass its `rounding_noise`: both sides carry that much."""
    assert sum(len(each["boxes"]) for each in expected) > 0
    tolerances = {
        "boxes": 1e-2,
        "labels": 0,
        "scores": 1e-4,
        "masks": 1e-3,
        "keypoints": 1e-2,
        "keypoints_scores": 1e-3,
    }
    if noise:
        assert noise < 0.2, "Rounding alone changes this model's detections. Spread its scores out."
        tolerances |= {key: max(tolerances[key], 3 * noise) for key in ("boxes", "keypoints")}
    for found, wanted in zip(ours, expected, strict=True):
        assert found.keys() == wanted.keys()
        for key, value in wanted.items():
            torch.testing.assert_close(
                found[key].cpu(), value, rtol=0, atol=tolerances[key], msg=lambda m, k=key: f"{k}: {m}"
            )


def assert_one_program(report, steps):
    assert [(step.compiles, step.executions) for step in report.steps] == [(1, 1)] + [(0, 1)] * (steps - 1), str(report)
    assert report.fallback_count == 0, str(report)


def assert_tpu_arithmetic_decides_alike(model, images, targets, chip, box_tolerance):
    from tpu_detection.testing.programs import trace_call
    from tpu_detection.testing.quotients import fragile_uses
    from tpu_detection.testing.tpu_arithmetic import with_tpu_arithmetic

    images, targets = model.pad(images, targets)

    def results(device):
        with torch.no_grad():
            found = model.eval()(images.to(device))
            return found.boxes, found.valid, found.labels, model.train()(images.to(device), targets.to(device))

    boxes, *exact, losses = results("cpu")
    model.to(chip)
    with open_device(chip.type, "fp32").matmul_precision():
        assert fragile_uses(trace_call(lambda: results(chip)).bytecode) == []
        outcomes = with_tpu_arithmetic(lambda: results(chip))
    for outcome in outcomes:
        torch.testing.assert_close(outcome[0], boxes, rtol=0, atol=box_tolerance)
        torch.testing.assert_close(list(outcome[1:3]), exact)
        torch.testing.assert_close(outcome[3], losses, rtol=0, atol=1e-4)


def varying_batch(seed, device):
    """Return lists on the device, as the tutorial's loop sends them. Sizes and object counts vary with the seed."""
    images, targets = drawn([(90 + seed, 150), (70, 100 + 3 * seed)], (seed, 2), seed=seed)
    images = [image.to(device) for image in images]
    return images, [{key: value.to(device) for key, value in target.items()} for target in targets]
