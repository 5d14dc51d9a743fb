import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tpu_detection.ops.window_masks import positive_pixels, probabilities_in_image


@pytest.mark.parametrize("window", [(0, 0, 50, 300), (0, 0, 80, 400), (-7, 20, 30, 31), (2, 3, 6, 8), (60, 0, 70, 9)])
@pytest.mark.parametrize("cells", [(slice(None), slice(None)), (0, 8), (5, slice(3, 5)), (slice(0), slice(0))])
def test_logits_are_stretched_as_torch_resizes_them(window, cells):
    logits = -torch.rand(12, 9, generator=torch.Generator().manual_seed(0))
    logits[cells] = logits[cells] * 100 + 70 if logits[cells].numel() > 2 else 1000
    left, top, right, bottom = window
    resized = F.interpolate(logits[None, None], (bottom - top, right - left), mode="bilinear")[0, 0]
    expected = F.pad(resized, (left, 100, top, 400), value=-torch.inf)[:300, :50]

    found = probabilities_in_image(logits[None], torch.tensor([window]).float(), (300, 50))[0]
    torch.testing.assert_close(found, expected.sigmoid(), rtol=0, atol=1e-3)
    inside, top, left = positive_pixels(logits, window, (300, 50))
    pixels = np.zeros((300, 50), bool)
    pixels[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    np.testing.assert_array_equal(pixels, expected > 0)
