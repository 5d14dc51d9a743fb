"""A dry run reads the settings of weights that lie elsewhere, and not the weights."""

import json

import huggingface_hub
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.tiny_runs import tiny_config
from tpu_detection import train
from tpu_detection.storage.location import Location


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Empty every cache, and fail a test that asks for a download."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("torch.hub.download_url_to_file", lambda url, *_, **__: pytest.fail(url))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names, **_: pytest.fail(str(names)))


def planned(shapes, **arguments):
    return train(shapes, device="cpu", dry_run=True, **arguments)


def in_a_bucket(folder, monkeypatch):
    """Copy a folder to a store in memory that fails a test which reads weights."""
    bucket = Location.of(f"memory://{folder.parent.name}/{folder.name}")
    for file in folder.rglob("*.*"):
        (bucket / file.relative_to(folder).as_posix()).write(file.read_bytes())
    for name in ("cat_file", "get_file"):

        def read(store, path, *rest, original=getattr(MemoryFileSystem, name), **options):
            return pytest.fail(path) if path.endswith(".safetensors") else original(store, path, *rest, **options)

        monkeypatch.setattr(MemoryFileSystem, name, read)
    return bucket.text


@pytest.mark.parametrize(
    ("model", "start"),
    [
        (None, "timm/resnet18.a1_in1k"),
        ("maskrcnn_resnet50_fpn", "COCO_V1"),
        ("detr", "detr_resnet50, from hf://facebook/detr-resnet-50"),
        ("d_fine_nano", "hf://ustc-community/dfine-nano-coco"),
        ("rf_detr_seg", "rf_detr_seg_small, from hf://Roboflow/rf-detr-seg-small"),
    ],
)
def test_a_named_model_is_planned_offline(model, start, shapes):
    assert planned(shapes, model=model)["plan"].splitlines()[0].endswith(start)


def test_a_model_of_transformers_is_planned_from_its_json_files(shapes, tmp_path, monkeypatch):
    from tests.models.detr.test_saved import save

    save("detr", folder := tmp_path / "model")
    expected = planned(shapes, weights=folder)["config"]
    bucket = in_a_bucket(folder, monkeypatch)
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: folder / name)
    for place in ("hf://ann/cats", bucket):
        assert planned(shapes, weights=place)["config"] == expected | {"model": expected["model"] | {"weights": place}}

    # A published size that a run has fetched before is planned from what it fetched.
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, name: str(folder / name))
    width = planned(shapes, model="detr")["config"]["model"]["options"]["architecture"]["d_model"]
    assert width == json.loads((folder / "config.json").read_text())["d_model"]


def test_a_run_in_a_bucket_is_started_from_and_resumed_without_its_tensors(shapes, tmp_path, monkeypatch):
    train(shapes, run := tmp_path / "run", config=tiny_config(), device="cpu", max_hours=1e-9)
    expected, bucket = planned(shapes, weights=run)["config"], in_a_bucket(run, monkeypatch)
    assert planned(shapes, weights=bucket)["config"] == expected | {"model": expected["model"] | {"weights": bucket}}
    for arguments in ({"out": bucket, "config": tiny_config()}, {"resume_from": bucket}):
        assert "Resuming  from step" in planned(shapes, **arguments)["plan"]
