import math

import pytest
import torch
from scipy.optimize import linear_sum_assignment

import tpu_detection
from tests.detectors import assert_one_program
from tpu_detection.backend import fetch
from tpu_detection.ops import hungarian_match

PROBLEMS = 40


def problems(kind, slots, queries, seed=0):
    """The first has no object and the second no padding. Padded slots hold NaN, and lie anywhere."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(PROBLEMS, slots, queries, generator=generator)
    rising = torch.arange(1.0, slots + 1)[:, None] * torch.arange(1.0, queries + 1)
    costs = {
        "random": noise * 5,
        "tied": noise.round(),
        "equal": torch.ones_like(noise),
        "alike": noise[:, :1] + noise * 1e-2,  # A new model's: all objects want the same queries.
        "long paths": rising.expand_as(noise),
    }[kind]
    valid = torch.rand(PROBLEMS, slots, generator=generator) < torch.rand(PROBLEMS, 1, generator=generator)
    valid[0], valid[1] = False, True
    return costs.masked_fill(~valid[:, :, None], math.nan), valid


def paired_costs(costs, valid, device):
    """The costs of each problem's pairs, which must be one to one and as many as possible."""
    objects, matched = (each.cpu() for each in fetch(hungarian_match(costs.to(device), valid.to(device))))
    assert objects.dtype == torch.int32 and (objects[~matched] == 0).all()
    for table, real, own, has in zip(costs, valid, objects.long(), matched, strict=True):
        assert len(own[has].unique()) == has.sum() == min(real.sum(), table.shape[1]) and real[own[has]].all()
        yield table[own[has], has.nonzero()[:, 0]].double()


def least_total(table):
    return table.double()[linear_sum_assignment(table.numpy())].sum().item()


@pytest.mark.parametrize("kind", ["random", "tied", "equal", "alike", "long paths"])
@pytest.mark.parametrize(("slots", "queries"), [(1, 1), (12, 40), (24, 24), (30, 7)])
def test_the_total_cost_is_scipys(kind, slots, queries, device):
    costs, valid = problems(kind, slots, queries)
    totals = [each.sum().item() for each in paired_costs(costs, valid, device)]
    assert totals == pytest.approx(
        [least_total(table[real]) for table, real in zip(costs, valid, strict=True)], abs=1e-5
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 3e38])
@pytest.mark.parametrize(("slots", "queries"), [(12, 40), (30, 7)])
def test_costs_that_are_not_finite_are_avoided_as_far_as_possible(bad, slots, queries, device):
    costs, valid = problems("random", slots, queries)
    is_bad = (
        torch.rand(costs.shape, generator=torch.Generator().manual_seed(1)) < torch.linspace(0, 1, 40)[:, None, None]
    )
    found = paired_costs(costs.masked_fill(is_bad, bad), valid, device)
    for pairs, table, real, forbidden in zip(found, costs, valid, is_bad, strict=True):
        total = torch.where(pairs.abs() < 1e30, pairs, 1e4).sum().item()
        assert total == pytest.approx(least_total(table.masked_fill(forbidden, 1e4)[real]), abs=1e-2)


def test_leading_axes_broadcast_and_nothing_to_match_is_no_fault():
    costs, valid = problems("random", 6, 9)
    stacked = hungarian_match(torch.stack([costs, -costs], 1), valid[:, None])
    torch.testing.assert_close(stacked.objects[:, 1], hungarian_match(-costs, valid).objects)
    assert hungarian_match(torch.tensor([[4, 1, 3], [2, 0, 5]])).objects.tolist() == [1, 0, 0]
    assert hungarian_match(torch.zeros(2, 0, 3)).matched.tolist() == [[False] * 3] * 2
    with pytest.raises(tpu_detection.InputError, match=r"costs is \[40, 9, 6\] and valid is \[40, 6\]"):
        hungarian_match(costs.mT, valid)


def test_any_count_of_objects_is_one_program(xla):
    batches = [[each.to(xla) for each in problems("random", 5, 11, seed)] for seed in range(3)]
    with tpu_detection.audit(lines=False) as report:
        for each in batches:
            fetch(hungarian_match(*each))
            report.step()
    assert_one_program(report, 3)
