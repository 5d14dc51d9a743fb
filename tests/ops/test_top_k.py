import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tpu_detection.backend import EAGER
from tpu_detection.backend.kernels import selection
from tpu_detection.ops.top_k import top_k, top_k_by_counting
from tpu_detection.ops.top_mask import top_mask


def check(select, values, k, device):
    best, index = select(values.to(device), k)
    expected = values.sort(dim=1, descending=True, stable=True)
    assert torch.equal(best.cpu(), expected.values[:, :k])
    assert torch.equal(index.cpu().long(), expected.indices[:, :k])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(count=st.integers(1, 5000), k=st.integers(1, 80), distinct=st.sampled_from([1, 3, 100, 10**6]))
def test_top_k_is_the_head_of_a_stable_sort(count, k, distinct):
    values = torch.randint(distinct, (2, count), generator=torch.Generator().manual_seed(count))
    check(top_k_by_counting, values.float().log(), min(k, count), "cpu")


@pytest.mark.parametrize(("count", "k"), [(9001, 70), (9001, 2000), (300, 400), (3000, 3000)])
def test_ties_break_alike_on_every_device(device, count, k):
    values = torch.randint(300, (4, count), generator=torch.Generator().manual_seed(0)).float()
    check(top_k, torch.stack([values[0], -values[1] - 1, (values[2] % 2).log(), values[3] - 290]), k, device)


@pytest.mark.parametrize(("count", "k"), [(9001, 8000), (4000, 5000), (300, 20)])
def test_an_onnx_export_selects_in_rounds_that_tensorrt_takes(count, k, monkeypatch):
    asked, topk = [], torch.topk

    def as_in_onnx(values, k):
        """Break ties as ONNX's TopK does."""
        asked.append(k)
        return topk(values, k)[0], values.argsort(dim=1, descending=True, stable=True)[:, :k]

    monkeypatch.setattr(torch, "topk", as_in_onnx)
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    check(top_k, torch.randint(3, (2, count), generator=torch.Generator().manual_seed(0)).log(), k, "cpu")
    assert max(asked) <= 3840 and sum(asked) == min(count, k)


def test_a_million_values_with_ties(device):
    values = torch.randint(50_000, (2, 1_000_003), generator=torch.Generator().manual_seed(0)).float()
    values[1, 40:] = -torch.inf
    expected = values.sort(dim=1, descending=True, stable=True)
    found, index = top_k_by_counting(values.to(device), 100)
    assert found.cpu().equal(expected.values[:, :100]) and index.cpu().equal(expected.indices[:, :100].int())


def test_each_row_marks_its_own_count(device):
    values, counts = torch.tensor([[1.0, -2, 1, -torch.inf, 1]] * 4), torch.tensor([0, 2, 4, 5], dtype=torch.int32)
    expected = [[0, 0, 0, 0, 0], [1, 0, 1, 0, 0], [1, 1, 1, 0, 1], [1, 1, 1, 1, 1]]
    assert top_mask(values.to(device), counts.to(device)).cpu().tolist() == expected
    assert EAGER.run(selection.top_mask, values, counts).tolist() == expected
