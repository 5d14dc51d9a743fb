import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tpu_detection.ops.select import top_k


def check(values, k, device):
    best, index = top_k(values.to(device), k)
    expected = values.sort(dim=1, descending=True, stable=True)
    assert torch.equal(best.cpu(), expected.values[:, :k])
    assert torch.equal(index.cpu().long(), expected.indices[:, :k])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(count=st.integers(1, 5000), k=st.integers(0, 80), distinct=st.sampled_from([1, 3, 100, 10**6]))
def test_top_k_is_the_head_of_a_stable_sort(count, k, distinct):
    values = torch.randint(distinct, (2, count), generator=torch.Generator().manual_seed(count))
    check(values.float().log(), k, "cpu")


def test_ties_break_alike_on_every_device(device):
    check(torch.randint(300, (2, 9001), generator=torch.Generator().manual_seed(0)).float(), 70, device)
