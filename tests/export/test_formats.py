import json
import re
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image

import tpu_detection
from tests.tiny_runs import in_new_process, output_of
from tpu_detection import InputError, evaluate, load
from tpu_detection.cli import main
from tpu_detection.exports import pt2, torchvision_format
from tpu_detection.exports.destination import appearing_whole, check_destination
from tpu_detection.inference.export_checks import Reference

PACKAGES = {"stablehlo": ["torch_xla", "jaxlib"], "onnx": ["onnxscript", "onnxruntime"], "litert": ["ai_edge_litert"]}


def export(run, format, out, *flags):
    for package in PACKAGES.get(format, ()):
        pytest.importorskip(package)
    return main(["export", "--checkpoint", str(run), "--format", format, "--out", str(out), *map(str, flags)])


def results(source, data, path):
    evaluate(source, data, split="all", device="cpu", save_results=path)
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("format", "name"),
    [
        *((format, "maskrcnn") for format in ("torchvision", "pt2", "stablehlo", "onnx")),
        ("torchvision", "keypointrcnn"),
        ("torchvision", "fasterrcnn_mobilenet_v3_large_320_fpn"),
        ("stablehlo", "fasterrcnn"),
        ("onnx", "keypointrcnn"),
    ],
)
def test_an_export_detects_what_its_checkpoint_does(
    format, name, untrained, mask_run, exported, labelled, tmp_path, monkeypatch
):
    if (format, name) == ("onnx", "keypointrcnn"):  # As for a backbone that needs a trace for each canvas.
        monkeypatch.setattr(
            pytest.importorskip("tpu_detection.exports.onnx.tracing"), "_for_any_canvas", lambda *_: None
        )
    if name == "maskrcnn":
        run, out = mask_run, exported(format)
    else:
        run, out = untrained(name), tmp_path / "export"
        assert export(run, format, out, "--data", labelled) == 0
    found, expected = (results(each, labelled, tmp_path / "results.json") for each in (out, run))
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys() and ours["category_id"] == theirs["category_id"]
        for key in ours.keys() & {"bbox", "score", "keypoints"}:
            assert ours[key] == pytest.approx(theirs[key], abs=0.02 if key != "score" else 1e-4)

    manifest = json.loads((out / "export.json").read_text())
    assert (manifest["version"], manifest["classes"][2], manifest["canvases"]) == (1, "triangle", [[64, 96]])
    assert {"boxes", "scores", "labels"} <= {each["name"] for each in manifest["files"][0]["outputs"]}
    assert_is_private_and_replaceable(out)


def assert_is_private_and_replaceable(out):
    places = [b"site-packages", *(bytes(each) for each in (out.parent, Path(__file__).parents[2]))]
    assert not [(path, each) for path in out.rglob("*.*") for each in places if each in path.read_bytes()]
    check_destination(out, overwrite=True)


@pytest.mark.parametrize("name", ["notes.txt", "run/config.json", "runner/mine.py"])
def test_an_export_with_a_file_of_the_users_is_not_replaced(mask_run, exported, tmp_path, capsys, name):
    out = shutil.copytree(exported("torchvision"), tmp_path / "out")
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    assert export(mask_run, "torchvision", out, "--overwrite") == 1 and f"holds {name}" in capsys.readouterr().err
    (out / "export.json").write_text("[]")
    assert export(mask_run, "torchvision", out, "--overwrite") == 1 and "not an export" in capsys.readouterr().err
    assert (out / name).read_text() == "mine"


def test_what_appears_in_the_folder_during_an_export_is_kept(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(InputError, match="not an export"), appearing_whole(out, overwrite=True):
        with pytest.raises(InputError, match="Another process"), appearing_whole(out, overwrite=True):
            pass
        out.mkdir()
        (out / "notes.txt").write_text("mine")
    assert list(tmp_path.rglob("*")) == [out, out / "notes.txt"]


def test_export_returns_its_manifest_and_prints_nothing(mask_run, tmp_path, capsys):
    written = tpu_detection.export(mask_run, out := tmp_path / "out", format="torchvision")
    assert written == json.loads((out / "export.json").read_text()) | {"folder": str(out), "notes": []}
    assert written["verification"]["matched"] > 0 and capsys.readouterr().out == ""
    for model, place, format, cause in [
        (load(mask_run), tmp_path / "new", "onnx", "trained_checkpoint"),
        (mask_run, tmp_path / "new", "tensorrt", "Use one of: torchvision"),
        (mask_run, "memory://export", "onnx", "Give a local path"),
        (mask_run, "", "onnx", "`out` is empty"),
    ]:
        with pytest.raises(InputError, match=cause):
            tpu_detection.export(model, place, format=format)


def test_an_export_cannot_be_loaded_as_a_model(exported):
    with pytest.raises(InputError, match=r"but an export.*Give its run"):
        load(exported("torchvision"))


def test_two_formats_load_without_this_package(exported):
    script = f"""
import sys
sys.modules.update(tpu_detection=None, torch_xla=None)
import torch
program = torch.export.load({str(exported("pt2") / "detector_64x96.pt2")!r}).module()
image = torch.rand(3, 64, 96)
boxes, scores, labels, masks = program(image[None], torch.tensor([[64, 96]], dtype=torch.int32))
import model, torchvision
stock = model.load()
assert type(stock) is torchvision.models.detection.MaskRCNN
torch.testing.assert_close(stock([image])[0]["boxes"], boxes[0], rtol=0, atol=1e-2)
"""
    subprocess.run([sys.executable, "-c", script], cwd=exported("torchvision"), check=True)


def test_predict_takes_an_export_and_any_shape_of_image(exported, tmp_path, capsys):
    Image.effect_noise((50, 300), 60).save(tall := tmp_path / "tall.png")
    flags = ["predict", "--checkpoint", str(exported("onnx")), str(tall), "--out", str(tmp_path / "out")]
    assert main([*flags, "--score-threshold", "0"]) == 0
    (image,) = json.loads((tmp_path / "out" / "predictions.json").read_text())["images"]
    assert image["detections"][0]["mask"]["size"] == [300, 50]
    assert main([*flags, "--device", "xla"]) == 1 and "its own runtime" in capsys.readouterr().err


def test_a_wrong_export_is_caught_and_leaves_the_earlier_one(mask_run, exported, tmp_path, monkeypatch, capsys):
    def spoilt(job, write=torchvision_format.write):
        with torch.no_grad():
            job.model.roi_heads.mask_predictor.mask_fcn_logits.weight.neg_()
            job.model.roi_heads.box_predictor.bbox_pred.bias.add_(1)
        return write(job)

    earlier = shutil.copytree(exported("torchvision"), tmp_path / "earlier")
    before = (earlier / "weights.pth").read_bytes()
    assert export(mask_run, "torchvision", earlier) == 1 and "--overwrite" in capsys.readouterr().err
    assert export(mask_run, "torchvision", mask_run, "--overwrite") == 1 and "not an export" in capsys.readouterr().err
    monkeypatch.setattr(torchvision_format, "write", spoilt)
    assert export(mask_run, "torchvision", tmp_path / "new") == 1
    assert export(mask_run, "torchvision", earlier, "--overwrite") == 1
    assert "so it was not kept" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [earlier] and (earlier / "weights.pth").read_bytes() == before


@pytest.mark.parametrize("format", PACKAGES)
def test_a_missing_package_is_named(format, mask_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main(["export", "--checkpoint", str(mask_run), "--format", format, "--out", str(tmp_path)]) == 1
    assert f'pip install "tpu-detection[{format}]"' in capsys.readouterr().err


@pytest.mark.parametrize("format", ["torchvision", "pt2", "stablehlo", "onnx"])
def test_a_damaged_export_is_named(format, exported, labelled, tmp_path):
    folder = shutil.copytree(exported(format), tmp_path / "copy")
    manifest = json.loads((folder / "export.json").read_text())
    model = folder / (manifest["any_size"] or manifest["files"][0])["file"]
    model.write_bytes(model.read_bytes()[:1000])
    with pytest.raises(InputError, match=f"Cannot load {re.escape(str(folder))}"):
        evaluate(folder, labelled)
    (folder / "export.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        evaluate(folder, labelled)


@pytest.mark.parametrize(
    ("entry", "old", "new"),
    [
        ("sample_inputs/model.pt", b"", b"a pickle"),
        ("model_weights_config.json", b'"use_pickle": false', b'"use_pickle": true'),
        ("models/model.json", b'"guards_code": []', b'"guards_code": ["x"]'),
        ("models/model.json", b"torch.ops.aten.conv2d.default", b"torch.hub.load"),
        ("models/model.json", b'"pixels"', b'"pixels=print()"'),
        ("models/model.json", b"builtins.tuple", b"collections.defaultdict"),
    ],
)
def test_a_pt2_file_that_could_run_code_is_refused(exported, tmp_path, entry, old, new):
    with (
        zipfile.ZipFile(exported("pt2") / "detector_64x96.pt2") as source,
        zipfile.ZipFile(tmp_path / "x.pt2", "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new, 1) if name.endswith(entry) else source.read(name))
    with pytest.raises(InputError, match="could run code"):
        pt2.load(tmp_path / "x.pt2")


def export_under_faults(run, out, format):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    assert export(run, format, out) == 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    Reference.require_same = lambda *_: signal.raise_signal(signal.SIGTERM)
    export(run, "torchvision", out)


@pytest.mark.parametrize(
    "format", ["torchvision", *(pytest.param(each, marks=pytest.mark.slow) for each in ("pt2", "onnx"))]
)
def test_a_full_disk_or_a_kill_leaves_nothing(mask_run, tmp_path, format):
    printed = output_of(in_new_process(export_under_faults, mask_run, tmp_path / "out", format), 143)
    assert f"error: Cannot write {tmp_path / 'out'}: File too large" in printed and not list(tmp_path.iterdir())
    (tmp_path / "out.unfinished-export" / "new").mkdir(parents=True)  # As `kill -9` leaves it.
    assert export(mask_run, "torchvision", tmp_path / "out") == 0 and list(tmp_path.iterdir()) == [tmp_path / "out"]
