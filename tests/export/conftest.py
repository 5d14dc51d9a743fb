import pytest
import safetensors.torch
import torch

from tests.export.test_formats import export
from tests.tiny_runs import add_keypoints, tiny_config, tiny_shapes
from tpu_detection.core.records import KeypointSchema
from tpu_detection.data.splitting.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.models.build import build_model
from tpu_detection.runs.checkpoint import WEIGHTS, Manifest, write_checkpoint
from tpu_detection.storage.location import Location

CLASSES = ("circle", "square", "triangle")


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    return tiny_shapes(tmp_path_factory.mktemp("labelled"), 4, add_keypoints)


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """Makes a run whose random weights give scores, masks and heatmaps that are far from tied."""

    def make(name, canvases=((64, 96),)):
        builder = {"name": name, "backbone": None, "channels": None, "stages": None} if "_" in name else {"name": name}
        config = tiny_config(model=builder, data={"canvases": canvases})
        torch.manual_seed(0)
        built = build_model(config, 4, num_keypoints=3, load_weights=False)
        for module in built.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():
            built.backbone(torch.randn(4, 3, 64, 96))
            built.rpn.head.cls_logits.weight.normal_(std=0.3)
        keypoints = KeypointSchema(("top", "left_side", "right_side")) if "keypoint" in name else None
        files = {WEIGHTS: safetensors.torch.save(built.state_dict()), SPLIT_FILE: SavedSplit([], []).to_json().encode()}
        folder = tmp_path_factory.mktemp(name)
        write_checkpoint(
            Location.of(folder), Manifest(step=0, classes=CLASSES, keypoints=keypoints, config=config), files
        )
        return folder

    return make


@pytest.fixture(scope="session")
def mask_run(untrained):
    return untrained("maskrcnn")


@pytest.fixture(scope="session")
def exported(mask_run, tmp_path_factory):
    home = tmp_path_factory.mktemp("exports")

    def folder(format):
        assert (home / format).exists() or export(mask_run, format, home / format) == 0
        return home / format

    return folder
