"""`weights=`, with a server on this machine in the place of PyTorch's."""

import functools
import http.server
import threading

import pytest
import torch
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import tpu_detection

WEIGHTS = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1


@pytest.fixture
def served(tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(WEIGHTS.value, "url", f"http://127.0.0.1:{server.server_port}/weights.pth")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "weights.pth"
        server.shutdown()


def test_coco_v1_weights_load_with_no_epsilon_and_old_keys(served):
    state = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    state = {key: value for key, value in state.items() if "num_batches" not in key}
    torch.save({key.replace("rpn.head.conv.0.0", "rpn.head.conv"): value for key, value in state.items()}, served)

    with pytest.warns(UserWarning, match="pretrained"):
        legacy = tpu_detection.fasterrcnn_resnet50_fpn(pretrained=True, progress=False)
    for model in (
        legacy,
        *(tpu_detection.fasterrcnn_resnet50_fpn(weights=each) for each in (WEIGHTS, "DEFAULT")),
    ):
        assert {each.eps for each in model.modules() if isinstance(each, FrozenBatchNorm2d)} == {0.0}
        torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)

    model = tpu_detection.fasterrcnn_resnet50_fpn(weights="COCO_V1", trainable_backbone_layers=1)
    trained = {name.split(".")[0] for name, each in model.backbone.body.named_parameters() if each.requires_grad}
    assert trained == {"layer4"}


def test_a_failed_download_names_the_way_out(served):
    with pytest.raises(tpu_detection.InputError, match=r"could not download http://127.*save it as .*weights.pth"):
        tpu_detection.fasterrcnn_resnet50_fpn(weights="DEFAULT")
    served.write_text("<html>Please log in</html>")
    with pytest.raises(tpu_detection.InputError, match="Delete that file"):
        tpu_detection.fasterrcnn_resnet50_fpn(weights="DEFAULT")
