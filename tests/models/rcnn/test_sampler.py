import pytest
import torch

from tpu_detection.models.rcnn.sampler import Sampler


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"), [(50, 50, (4, 12)), (2, 50, (2, 14)), (50, 3, (4, 3)), (0, 0, (0, 0))]
)
def test_negatives_fill_what_positives_leave(positives, negatives, expected):
    place = torch.arange(200)[None]
    positive, negative = place < positives, place >= 200 - negatives
    samples = Sampler(16, 0.25)(positive, negative)
    chosen = samples.index[samples.valid].long()
    assert len(set(chosen.tolist())) == sum(expected)
    assert positive[0, chosen[: expected[0]]].all() and negative[0, chosen[expected[0] :]].all()
    assert samples.positive[0].tolist() == [slot < expected[0] for slot in range(16)]


def test_every_candidate_is_equally_likely():
    torch.manual_seed(0)
    positive = (torch.arange(40) < 10).expand(4000, -1)
    shares = Sampler(8, 0.25)(positive, ~positive).index.flatten().bincount() / 4000
    torch.testing.assert_close(shares, torch.full((40,), 0.2), rtol=0, atol=0.03)
