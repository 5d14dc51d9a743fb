import subprocess
import sys

# A process of its own, since the patch cannot be undone.
SCRIPT = """
import torch, torch_xla, tpu_detection, tpu_detection.ops
from torchvision.ops import batched_nms, nms, roi_align

def run(device):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 9, 9).to(device).requires_grad_()
    rois = torch.tensor([[0.0, 1, 1, 6, 7], [1, 1, 1, 6, 6], [1, 5, 5, 9, 9]]).to(device)
    scores, groups = torch.rand(3).to(device), torch.tensor([0, 1, 1]).to(device)
    with tpu_detection.audit() as report:
        pooled = roi_align(x, rois, 2)
        pooled.sum().backward()
        results = [pooled, x.grad, nms(rois[:, 1:], scores, 0.5), batched_nms(rois[:, 1:], scores, groups, 0.5)]
        results = [each.cpu() for each in results]
    return results, {fallback.op for fallback in report.steps[0].fallbacks}

assert {"torchvision::roi_align", "torchvision::nms"} <= run(torch_xla.device())[1]
tpu_detection.patch_torchvision()
tpu_detection.patch_torchvision()
results, fallbacks = run(torch_xla.device())
assert not fallbacks, fallbacks
torch.testing.assert_close(results, run("cpu")[0])
"""


def test_only_the_call_patches_and_then_nothing_falls_back(xla):
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
