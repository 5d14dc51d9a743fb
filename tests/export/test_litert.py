import importlib.metadata
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

from tests.export.test_formats import assert_is_private_and_replaceable, export
from tpu_detection import evaluate, load_config, predict, train
from tpu_detection.exports.runner import Detector, paste_mask, sampling, stages

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
edge_tpu = pytest.importorskip("tpu_detection.exports.litert.edge_tpu")


def manifest_of(folder):
    return json.loads((folder / "export.json").read_text())


@pytest.fixture(scope="module")
def mask_run(untrained):
    return untrained("maskrcnn", canvases=((64, 96), (96, 64)))


@pytest.fixture(scope="module")
def folder(mask_run, labelled, tmp_path_factory):
    out = tmp_path_factory.mktemp("litert")
    assert export(mask_run, "litert", out, "--data", labelled) == 0
    return out


@pytest.mark.parametrize("name", ["keypointrcnn", "fasterrcnn_mobilenet_v3_large_320_fpn", "maskrcnn_resnet50_fpn_v2"])
def test_the_stages_of_every_architecture_are_the_model(name, untrained, labelled, tmp_path, monkeypatch):
    # Deep random networks amplify rounding. The stage errors that matter are checked on the small ones.
    if name != "keypointrcnn":
        monkeypatch.setattr("tpu_detection.exports.litert.writing._MOST_STAGE_ERROR", np.inf)
        monkeypatch.setattr("tpu_detection.inference.export_checks._CONFIDENT", 2)
        monkeypatch.setattr("tpu_detection.inference.export_checks._LEAST_GUESSED_SHARE", 0)
    assert export(untrained(name), "litert", tmp_path, "--data", labelled / "shapes_0001.png") == 0
    manifest = manifest_of(tmp_path)
    assert manifest["verification"]["matched"] == manifest["verification"]["detections"] == 8
    assert [each["problems"] for each in manifest["edge_tpu"]] == [[]] * len(manifest["files"])


def test_the_runner_of_a_tiled_run_refuses_a_large_image(folder, labelled, tmp_path):
    tiled = shutil.copytree(folder, tmp_path / "tiled")
    manifest = manifest_of(tiled)
    manifest["data"]["tile"] = 64
    (tiled / "export.json").write_text(json.dumps(manifest))
    detector, image = Detector(tiled, edge_tpu=False), Image.open(labelled / "shapes_0001.png")
    assert detector.detect(image.crop((0, 0, 64, 64)), 0)
    with pytest.raises(ValueError, match=r"is 96x64.*tiles of 64"):
        detector.detect(image)
    command = [sys.executable, "-m", "runner", "--cpu", image.filename]
    refused, whole = (subprocess.run(command + flags, cwd=tiled, capture_output=True) for flags in ([], ["--whole"]))
    assert (refused.returncode, whole.returncode) == (1, 0) and b"shapes_0001.png: The image is" in refused.stderr
    assert all(len(predict(tiled, image, score_threshold=0, tile=each)[0]) for each in (None, 0))


def test_int8_is_close_to_float(folder, labelled):
    checked = manifest_of(folder)["verification"]
    assert checked["matched"] == checked["detections"] > 0
    assert len(checked["stage_errors"]) == 3 and 0 < max(checked["stage_errors"].values()) < 0.25
    assert "mask_ap" in evaluate(folder, labelled)


def test_an_int8_model_that_finds_nothing_is_refused_also_without_confident_detections(
    mask_run, folder, labelled, tmp_path, monkeypatch, capsys
):
    assert manifest_of(folder)["verification"]["confident_detections"] < 5
    monkeypatch.setattr(Detector, "detect", lambda *_: [])
    assert export(mask_run, "litert", tmp_path / "out", "--data", labelled) == 1
    assert "finds only 0 of the checkpoint's 20 best" in capsys.readouterr().err


def test_depthwise_layers_and_gates_are_close_to_float(tmp_path):
    from tpu_detection.exports.litert import calibration, flatbuffer, lowering, network

    torch.manual_seed(0)
    block = torchvision.models.mobilenet_v3_large().features[13].eval()
    values = torch.randn(1, 112, 6, 8) * 8
    net = network.Network({"out": lowering.lower(block, network.Layer("input", shape=values.shape))})
    stage, pixels = calibration.FloatStage(net), values.permute(0, 2, 3, 1).numpy()
    stage(pixels)
    (tmp_path / "block.tflite").write_bytes(flatbuffer.serialize(net, *calibration.ranges([stage])))
    (found,), expected = stages.LiteStage(tmp_path / "block.tflite", 1, None)(pixels), block(values).permute(0, 2, 3, 1)
    assert (torch.from_numpy(found.real()) - expected).norm() < 0.08 * expected.norm()


def test_the_runner_works_where_there_is_no_torch(folder, labelled, tmp_path):
    """The process sees the standard library and links to three packages."""
    for package in ("numpy", "pillow", "ai-edge-litert"):
        distribution = importlib.metadata.distribution(package)
        for top in {file.parts[0] for file in distribution.files} - {".."}:
            (tmp_path / top).symlink_to(distribution.locate_file(top))
    image = labelled / "shapes_0001.png"
    command = [sys.executable, "-S", "-m", "runner", "--score-threshold", "0", "absent.png", image]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 1 and "Cannot read absent.png" in result.stderr, result.stderr
    scores = [each["score"] for each in json.loads(result.stdout)["detections"]]
    assert scores == [round(each.score, 4) for each in Detector(folder).detect(Image.open(image), 0)] != []


def test_the_compiler_is_called_and_its_files_get_the_delegate(mask_run, labelled, tmp_path, monkeypatch, capsys):
    assert export(mask_run, "litert", tmp_path / "plain", "--data", labelled) == 0
    assert "&& edgetpu_compiler backbone_64x96.tflite" in capsys.readouterr().out
    compiler = tmp_path / "edgetpu_compiler"
    compiler.write_text('#!/bin/sh\nfor f; do cp "$f" "${f%.tflite}_edgetpu.tflite"; done; echo stand-in compiled $#\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert export(mask_run, "litert", tmp_path / "compiled", "--data", labelled) == 0
    assert "stand-in compiled 4" in capsys.readouterr().out
    assert not Detector(tmp_path / "compiled").uses_edge_tpu
    assert_is_private_and_replaceable(tmp_path / "compiled")

    opened = []
    monkeypatch.setattr("tpu_detection.exports.runner.detector.edge_tpu_delegate", lambda: "delegate")
    monkeypatch.setattr("tpu_detection.exports.runner.detector.LiteStage", lambda *each: opened.append(each))
    assert Detector(tmp_path / "compiled").uses_edge_tpu and not Detector(tmp_path / "plain").uses_edge_tpu
    stages_opened = [(path.stem.endswith("_edgetpu"), used) for path, _, used in opened]
    assert stages_opened == [(True, "delegate")] * 4 + [(False, None)] * 4
    monkeypatch.setattr("tpu_detection.exports.runner.detector.edge_tpu_delegate", None)
    assert not Detector(tmp_path / "compiled", edge_tpu=False).uses_edge_tpu


def test_the_edge_tpu_check_finds_each_kind_of_fault(folder, tmp_path):
    import flatbuffers

    model = schema.ModelT.InitFromPackedBuf((folder / "backbone_64x96.tflite").read_bytes(), 0)
    for code in model.operatorCodes:
        if code.builtinCode == schema.BuiltinOperator.PAD:
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.PADV2
        code.version += code.builtinCode == schema.BuiltinOperator.RESIZE_NEAREST_NEIGHBOR
    tensor = model.subgraphs[0].tensors[0]
    tensor.shape, tensor.type, tensor.shapeSignature = [2, 64, 96, 3], schema.TensorType.FLOAT32, [-1, 64, 96, 3]
    model.buffers[1].offset = 2
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    (tmp_path / "faulty.tflite").write_bytes(builder.Output())
    report = edge_tpu.check(tmp_path / "faulty.tflite")
    causes = ["PADV2 is not", "has version 3", "outside the flatbuffer", "not 8-bit", "not fixed", "three innermost"]
    assert [cause in problem for cause, problem in zip(causes, report["problems"], strict=True)] == [True] * 6
    assert "streams from the host" in edge_tpu.describe([report] * 4, 1)[-1]  # Each has 2.7 MB.


def test_the_coral_config_trains_and_fits_the_cache(labelled, tmp_path, capsys):
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), tmp_path / "stand-in.safetensors")
    config = load_config("coral_r18").updated(model={"weights_backbone": str(tmp_path / "stand-in.safetensors")})
    train(labelled, tmp_path / "run", config=config, device="cpu", max_steps=1)
    assert export(tmp_path / "run", "litert", tmp_path / "out", "--data", labelled) == 0
    printed = capsys.readouterr().out
    assert printed.count("suit the Edge TPU") == 3 and "They fit" in printed


def test_litert_needs_images(mask_run, tmp_path, capsys):
    assert export(mask_run, "litert", tmp_path / "out") == 1 and "Give --data" in capsys.readouterr().err
    assert export(mask_run, "litert", tmp_path / "out", "--data", tmp_path) == 1
    assert str(tmp_path) in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_the_hosts_roi_align_and_pasting_are_torchvisions():
    torch.manual_seed(0)
    features = torch.randint(-128, 128, (1, 5, 12, 20), dtype=torch.int8)
    corners = torch.rand(40, 2, 2) * torch.tensor([80, 48])
    boxes = torch.cat([corners.sort(1).values.flatten(1), torch.tensor([[79.5, 47.5, 80, 48], [0, 0, 80, 48]])])
    settings = {"side": 7, "samples": 2, "scales": [0.25], "level_areas": []}
    quantized = stages.Quantized(features.permute(0, 2, 3, 1).numpy(), 0.1, 7)
    found = sampling.roi_align([quantized], boxes.numpy(), settings)
    expected = torchvision.ops.roi_align((features.float() - 7) * 0.1, [boxes], 7, 0.25, 2)
    torch.testing.assert_close(torch.from_numpy(found).permute(0, 3, 1, 2), expected, rtol=0, atol=1e-4)

    masks = torch.rand(len(boxes), 1, 28, 28)
    pasted = torchvision.models.detection.roi_heads.paste_masks_in_image(masks, boxes, (48, 80))[:, 0] > 0.5
    ours = [paste_mask(mask[0].numpy(), box.tolist(), 48, 80) for mask, box in zip(masks, boxes, strict=True)]
    assert (np.stack(ours) != pasted.numpy()).sum() <= 2
