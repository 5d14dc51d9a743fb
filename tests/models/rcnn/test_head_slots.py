"""The mask and keypoint heads run on no more slots than they need."""

from itertools import permutations

import pytest
import torch

from tests.detectors import drawn, model_with_every_head
from tpu_detection import backend
from tpu_detection.models.rcnn.sampler import Samples

HEADS = ("loss_mask", "loss_keypoint")


def head_losses(model, images, targets):
    losses = model.train()(images, targets)
    return torch.stack([losses[name] for name in HEADS]).detach()


@pytest.mark.parametrize("is_static", [False, True])
def test_the_mean_over_all_samples_is_the_full_loss(is_static, monkeypatch):
    monkeypatch.setattr(backend, "STATIC_DEVICE_TYPES", {"cpu"} if is_static else set())
    model, batch = model_with_every_head(box_batch_size_per_image=12), drawn([(96, 96)] * 2, [5, 1])
    sampler, full = type(model.roi_heads.fg_bg_sampler), head_losses(model, *batch)
    model.head_slots, draw, estimates = 2, sampler.__call__, []
    for order in permutations(range(3)):  # The first image fills its three slots for positives.

        def reordered(self, *candidates, order=order):
            samples = draw(self, *candidates)
            if self is model.roi_heads.fg_bg_sampler:
                assert samples.positive[0, :3].all()
                index = samples.index.clone()
                for row in samples.positive[:, 2].nonzero()[:, 0]:
                    index[row, :3] = samples.index[row, list(order)]
                return Samples(index, *samples[1:])
            return samples

        monkeypatch.setattr(sampler, "__call__", reordered)
        estimates.append(head_losses(model, *batch))
    assert (torch.stack(estimates).std(0) > 1e-5).all()
    torch.testing.assert_close(torch.stack(estimates).mean(0), full)


@pytest.mark.parametrize(("counts", "rows"), [([1, 0], range(1, 33)), ([0, 0], [1])])
def test_a_cpu_runs_the_heads_on_filled_slots_and_every_weight_gets_a_gradient(counts, rows):
    model, seen = model_with_every_head(box_batch_size_per_image=512), []
    for head in (model.roi_heads.mask_head, model.roi_heads.keypoint_head):
        head.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    sum(model.train()(*drawn([(96, 96)] * 2, counts)).values()).backward()
    assert len(seen) == 2 and all(each in rows for each in seen)
    assert all(each.grad is not None for each in model.roi_heads.parameters())
