import pytest
import torch
import torch.nn.functional as F

import tpu_detection
from tpu_detection.ops.rewrites import xla_rewrites

CALLS = {
    "nearest doubling": lambda x: F.interpolate(x, size=(20, 28)),
    "nearest uneven": lambda x: F.interpolate(x, size=(19, 27)),
    "nearest shrinking": lambda x: F.interpolate(x, size=5),
    "bilinear factor": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "bilinear corners": lambda x: F.interpolate(x, (33, 9), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, (21, 30), mode="bicubic"),
}


@pytest.mark.parametrize("name", CALLS)
def test_rewritten_layers_keep_values_and_gradients_on_the_device(xla, name):
    def run(device):
        torch.manual_seed(0)
        x = torch.randn(2, 3, 10, 14).to(device).requires_grad_()
        with xla_rewrites(device):
            y = CALLS[name](x)
        y.backward(torch.randn(y.shape).to(device))
        return y.detach().cpu(), x.grad.cpu()

    with tpu_detection.audit(lines=False) as report:
        torch.testing.assert_close(run(xla), run(torch.device("cpu")), rtol=1e-5, atol=1e-5)
    assert report.fallback_count == 0
