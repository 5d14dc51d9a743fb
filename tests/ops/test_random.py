import torch

from tpu_detection.backend import fetch
from tpu_detection.ops.random import uniform
from tpu_detection.ops.rewrites import tpu_rewrites
from tpu_detection.runtime.device import open_device


def test_numbers_are_uniform_and_unrelated(device):
    open_device(device.type).seed(0)
    values = uniform(4, 100_000, device).cpu()
    assert values.min() >= 0 and values.max() < 1
    counts = torch.stack([row.histc(100, 0, 1) for row in values])
    assert ((counts - 1000).square() / 1000).sum(1).max() < 160  # Chi-squared with 99 degrees, at p = 1e-4.
    # Neighbouring anchors lie 1, 3 and a row of a feature map apart.
    series = torch.cat([values, *(values[:1].roll(lag, 1) for lag in (1, 2, 3, 256, 336))])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 0.015
    # The sampler takes the largest, so those must be spread evenly too.
    assert (values.topk(1000).indices.float().mean(1) - 50_000).abs().max() < 4000


def test_dropout_keeps_the_mean_and_drops_the_same_gradients(chip):
    ones = torch.ones(4, 50, 100).to(chip).requires_grad_()
    with tpu_rewrites(chip):
        dropped, kept = torch.nn.Dropout(0.2)(ones), torch.nn.Dropout(0.2).eval()(ones)
    dropped, gradient = fetch([dropped.detach(), *torch.autograd.grad(dropped.sum(), ones)])
    assert kept is ones and dropped.unique().tolist() == [0, 1.25] and abs(dropped.mean() - 1) < 0.02
    assert torch.equal(gradient, dropped) and not torch.equal(dropped[0], dropped[1])
