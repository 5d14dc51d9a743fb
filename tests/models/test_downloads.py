"""`weights=`, with a server on this machine in the place of PyTorch's."""

import functools
import http.server
import threading

import huggingface_hub
import pytest
import torch
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import tpu_detection
from tpu_detection.models.downloads import download, read_url, torch_hub_file
from tpu_detection.models.pretrained import torchvision_state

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
    for model in (legacy, *(tpu_detection.fasterrcnn_resnet50_fpn(weights=each) for each in (WEIGHTS, "DEFAULT"))):
        assert {each.eps for each in model.modules() if isinstance(each, FrozenBatchNorm2d)} == {0.0}
        torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)

    model = tpu_detection.fasterrcnn_resnet50_fpn(weights="COCO_V1", trainable_backbone_layers=1)
    trained = {name.split(".")[0] for name, each in model.backbone.body.named_parameters() if each.requires_grad}
    assert trained == {"layer4"}


def test_a_failed_download_names_the_way_out(served):
    with pytest.raises(tpu_detection.InputError, match=r"Cannot download http://127.*save it as .*weights.pth"):
        tpu_detection.fasterrcnn_resnet50_fpn(weights="DEFAULT")
    served.write_text("<html>Please log in</html>")
    with pytest.raises(tpu_detection.InputError, match="broke off, or arrived damaged"):
        tpu_detection.fasterrcnn_resnet50_fpn(weights="DEFAULT")
    assert not torch_hub_file(WEIGHTS.url).exists()


def test_a_broken_download_is_not_kept_and_a_damaged_cache_is_replaced(served):
    torch.save({"a": torch.ones(9)}, served)
    whole = served.read_bytes()
    for size in (0, 1, len(whole) // 2):
        served.write_bytes(whole[:size])
        with pytest.raises(tpu_detection.InputError, match="broke off"):
            torchvision_state(WEIGHTS)
    served.write_bytes(whole)
    assert torchvision_state(WEIGHTS)["a"].sum() == 9
    torch_hub_file(WEIGHTS.url).write_bytes(whole[:-30])
    assert torchvision_state(WEIGHTS)["a"].sum() == 9


def test_a_wrong_argument_is_not_blamed_on_the_download(served):
    with pytest.raises(ValueError, match=r"^The parameter 'num_classes'"):
        tpu_detection.fasterrcnn_resnet50_fpn(weights="DEFAULT", num_classes=3)


def test_a_failing_server_and_a_cut_transfer_are_tried_again_but_a_refusal_is_not(monkeypatch):
    answers = [(503, b""), (200, b"wh"), (200, b"whole"), (403, b""), (200, b"whole")]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, content = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", "5")
            self.end_headers()
            self.wfile.write(content)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        request = functools.partial(read_url, f"http://127.0.0.1:{server.server_port}/w.pth")
        assert download("w.pth", request, "Try later.") == b"whole"
        with pytest.raises(tpu_detection.InputError, match=r"w.pth: .*403.*Check your login or token. Try later."):
            download("w.pth", request, "Try later.")
        server.shutdown()


@pytest.mark.parametrize("offline", [False, True])
def test_a_lost_connection_does_not_pass_for_a_model_without_a_processor(offline, tmp_path, monkeypatch):
    def only_the_config(repository, name):
        if name != "config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", only_the_config)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(tpu_detection.InputError, match="Cannot download hf://ann/cats"):
        tpu_detection.load("hf://ann/cats")
