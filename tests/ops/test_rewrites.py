import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import tpu_detection
from tpu_detection.ops import rewrites
from tpu_detection.ops.rewrites import tpu_rewrites

CALLS = {
    "nearest doubling": lambda x: F.interpolate(x, size=(20, 28)),
    "nearest uneven": lambda x: F.interpolate(x, size=(19, 27)),
    "nearest shrinking": lambda x: F.interpolate(x, size=5),
    "bilinear factor": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "bilinear corners": lambda x: F.interpolate(x, (33, 9), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, (21, 30), mode="bicubic"),
}


@pytest.mark.parametrize("name", CALLS)
def test_rewritten_layers_keep_values_and_gradients_on_the_device(chip, name):
    def run(device):
        torch.manual_seed(0)
        x = torch.randn(2, 3, 10, 14).to(device).requires_grad_()
        with tpu_rewrites(device):
            y = CALLS[name](x)
        y.backward(torch.randn(y.shape).to(device))
        return y.detach().cpu(), x.grad.cpu()

    with tpu_detection.audit(lines=False) as report:
        torch.testing.assert_close(run(chip), run(torch.device("cpu")), rtol=1e-5, atol=1e-5)
    assert report.fallback_count == 0


def test_doubling_in_bf16_is_exact(chip):
    x = torch.randn(2, 3, 5, 7).bfloat16()
    with tpu_rewrites(chip):
        doubled = F.interpolate(x.to(chip), scale_factor=2)
    assert torch.equal(doubled.cpu(), F.interpolate(x, scale_factor=2))


def test_frozen_norm_is_folded_only_where_that_changes_nothing(chip):
    def norm():
        layer = FrozenBatchNorm2d(4)
        for buffer in layer.buffers():
            buffer.uniform_(0.5, 2)
        return layer

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, 2, 1), norm(), nn.Conv2d(4, 4, 3, groups=4, bias=False), norm(), norm()]
    model = nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True), norm())
    x = torch.randn(2, 3, 12, 12)

    def run(device):
        with tpu_rewrites(device):
            y = model.to(device)(x.to(device))
        return [each.detach().cpu() for each in (y, *torch.autograd.grad(y.mean(), list(model.parameters())))]

    torch.testing.assert_close(run(torch.device("cpu")), run(chip))
    with torch.autocast(chip.type, dtype=torch.bfloat16), tpu_rewrites(chip):
        assert model[:2](x.to(chip)).dtype == torch.bfloat16


@pytest.mark.parametrize("side", [3, 5, 7])
def test_a_stem_on_blocks_of_pixels(chip, side):
    """Small whole numbers, which bf16 holds exactly."""
    torch.manual_seed(0)
    stem, x = nn.Conv2d(3, 4, side, 2, side // 2), torch.randint(-1, 2, (2, 3, 10, 14)).float()
    stem.load_state_dict({key: torch.randint_like(value, -1, 2) for key, value in stem.state_dict().items()})
    expected = stem(x)
    with torch.autocast(chip.type, dtype=torch.bfloat16), tpu_rewrites(chip):
        assert torch.equal(stem.to(chip)(x.to(chip)).cpu().float(), expected)


def test_a_resnets_stem_and_pool_as_one(chip):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 4, 7, 2, 3), FrozenBatchNorm2d(4, eps=0), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    layers[0].load_state_dict({key: torch.randint_like(each, -1, 2) for key, each in layers[0].state_dict().items()})
    x = torch.randint(-1, 2, (2, 3, 12, 20)).float()
    expected = layers(x)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), layers[0].bias)
    rewrites.applied.clear()
    with torch.autocast(chip.type, dtype=torch.bfloat16), tpu_rewrites(chip):
        found = layers.to(chip)(x.to(chip))
        frozen = copy.deepcopy(layers).requires_grad_(False)(x.to(chip))
    # TorchTPU's pool hides a stem that is being trained.
    assert rewrites.applied["pooled stem"] == {"xla": 2, "tpu": 1}[chip.type]
    assert torch.equal(found.cpu().float(), expected) and torch.equal(frozen.cpu().float(), expected)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), layers[0].bias)[0].cpu(), expected_gradient)


@pytest.mark.parametrize("inplace", [False, True])
def test_the_relu_of_the_roi_heads(chip, inplace):
    def run(device):
        x = torch.arange(-196.0, 196).view(1, 2, 14, 14).bfloat16().to(device).requires_grad_()
        with tpu_rewrites(device):
            doubled = 2 * x
            y = F.relu(doubled, inplace)
        return [each.detach().cpu() for each in (doubled, y, *torch.autograd.grad(y, x, x.detach()))]

    torch.testing.assert_close(run(chip), run(torch.device("cpu")), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("settings", [{}, {"affine": False}, {"track_running_stats": False}], ids=str)
def test_batch_norm_has_the_cpus_type_values_and_gradients(chip, settings, training, dtype, tolerance):
    def run(device):
        torch.manual_seed(0)
        norm, x = nn.BatchNorm2d(3, **settings).train(training), (3 * torch.randn(4, 3, 5, 7) + 1).to(dtype).to(device)
        norm.load_state_dict({key: torch.rand(each.shape) + 0.5 for key, each in norm.state_dict().items()})
        with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16), tpu_rewrites(device):
            y = norm.to(device)(x.requires_grad_())
        gradients = torch.autograd.grad(y, [x, *norm.parameters()], torch.randn(y.shape).to(dtype).to(device))
        return [each.detach().cpu() for each in (y, *gradients, *norm.buffers())]

    torch.testing.assert_close(run(chip), run(torch.device("cpu")), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("change", [lambda y: y.mul_(2), lambda y: y[:, 0].zero_(), lambda y: torch.neg(y, out=y)])
def test_an_output_that_was_changed_in_place_is_not_folded(change, monkeypatch):
    monkeypatch.setattr("tpu_detection.backend.STATIC_DEVICE_TYPES", {"cpu"})
    conv, norm, x = nn.Conv2d(3, 4, 1).requires_grad_(False), FrozenBatchNorm2d(4), torch.randn(2, 3, 5, 5)

    def run():
        change(y := conv(x))
        return norm(y)

    with tpu_rewrites(x.device):
        found = run()
    torch.testing.assert_close(found, run())
