import pytest
import torch
import torchvision

import tpu_detection
from tpu_detection import InputError, ops
from tpu_detection.ops.suppression import nms_top


def crowd(count, seed=0):
    """Whole-number corners and few distinct scores, so that IoUs meet the threshold exactly and scores tie."""
    torch.manual_seed(seed)
    corner = torch.randint(40, (count, 2))
    return torch.cat([corner, corner + torch.randint(12, (count, 2))], 1).float(), torch.randint(50, (count,)) / 50


@pytest.mark.parametrize(("count", "threshold"), [(0, 0.5), (1, 0.5), (700, 0.0), (700, 0.3), (700, 0.5)])
def test_matches_torchvision(device, count, threshold):
    boxes, scores = crowd(count)
    with tpu_detection.audit(lines=False) as report:
        kept = ops.nms(boxes.to(device), scores.to(device), threshold)
    assert (kept.device.type, report.fallback_count) == (device.type, 0)
    torch.testing.assert_close(kept.cpu(), torchvision.ops.nms(boxes, scores, threshold))


def test_a_long_chain_keeps_every_other_box(device):
    left = torch.arange(3001.0)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    assert ops.nms(boxes.to(device), (-left).to(device), 0.5).cpu().tolist() == list(range(0, 3001, 2))


def test_categories_with_large_ids(device):
    boxes, _ = crowd(600)
    scores, categories = torch.rand(600), torch.randint(3, (600,))
    kept = ops.batched_nms(boxes.to(device), scores.to(device), (categories + 2**30).to(device), 0.45)
    torch.testing.assert_close(kept.cpu(), torchvision.ops.batched_nms(boxes, scores, categories, 0.45))


@pytest.mark.parametrize("limit", [10, 400])
def test_padded_forms_ignore_garbage_in_one_graph(device, limit):
    boxes = torch.stack([crowd(300, seed)[0] for seed in range(3)])
    scores, groups = torch.rand(3, 300), torch.randint(2, (3, 300))
    valid = torch.rand(3, 300) < torch.tensor([[1.0], [0.5], [0.0]])
    boxes[~valid], scores[~valid] = torch.nan, torch.nan

    on_device = [each.to(device) for each in (boxes, scores, valid, groups)]
    tpu_detection.backend.mark_step(device)
    with tpu_detection.audit(lines=False) as report:
        index, real = ops.padded_nms(*on_device[:2], 0.45, limit, valid=on_device[2], idxs=on_device[3])
        index, real, top = tpu_detection.backend.fetch([index, real, nms_top(*on_device, 0.45, limit)])
    if device.type != "tpu":  # Outside a step, TorchTPU runs each op by itself.
        assert (report.steps[0].executions, report.fallback_count) == (int(device.type == "xla"), 0)
    assert index.shape == real.shape == top.shape == (3, limit)
    for row in range(3):
        present = valid[row].nonzero()[:, 0]
        kept = torchvision.ops.batched_nms(boxes[row, present], scores[row, present], groups[row, present], 0.45)
        assert index[row, real[row]].tolist() == top[row, top[row] < 300].tolist() == present[kept][:limit].tolist()


def test_bad_shapes_are_named():
    with pytest.raises(InputError, match=r"scores has shape \[2\], but must be \[3\]"):
        ops.nms(torch.zeros(3, 4), torch.zeros(2), 0.5)
    with pytest.raises(InputError, match=r"must be \[B, N, 4\]"):
        ops.padded_nms(torch.zeros(3, 4), torch.zeros(3), 0.5, 2)
