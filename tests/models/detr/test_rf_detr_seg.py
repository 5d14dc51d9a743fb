"""What RF-DETR-Seg adds to the box model. tests/conformance compares its losses and gradients with transformers'."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import tpu_detection
from tests.detectors import drawn
from tests.detrs import Oracle, choices_of, small_detr, stock_processor
from tests.models.detr.test_saved import save
from tests.tiny_runs import tiny_shapes
from tpu_detection.cli import main
from tpu_detection.core.rle import MaskCrop
from tpu_detection.core.structures import Instances
from tpu_detection.data.loading.mask_rasters import rasterise
from tpu_detection.errors import InputError
from tpu_detection.models.detr.mask_points import Lattice
from tpu_detection.ops.random import uniform

their_loss = pytest.importorskip("transformers.loss.loss_rf_detr")
PICTURE = Image.effect_mandelbrot((96, 96), (-2, -1, 1, 1), 20).convert("RGB")


def test_the_matching_has_transformers_costs_and_the_masks_change_it():
    model, batch = small_detr("rf_detr_seg"), drawn([(96, 96)], [8])
    ours, oracle = choices_of(model, *batch), Oracle(model)
    model.eval()  # In training it would refuse the patch.
    with mock.patch.object(their_loss, "linear_sum_assignment", wraps=their_loss.linear_sum_assignment) as solve:
        oracle(*batch)
    theirs = torch.stack([call.args[0].T for call in solve.call_args_list])
    torch.testing.assert_close(ours.costs[0], theirs[[2, 3, 0, 1, 4, 5]], rtol=0, atol=1e-4)  # Its last layer is first.
    model.config.mask_class_loss_coefficient = model.config.mask_dice_loss_coefficient = 0
    assert (choices_of(model, *batch).objects != ours.objects).any()


def test_the_matching_samples_as_many_points_as_the_authors_and_not_as_transformers():
    model, (images, targets) = small_detr("rf_detr_seg"), drawn([(96, 96)], [2])
    with mock.patch.object(Lattice, "of", wraps=Lattice.of) as lattice:
        model(images, targets)
    assert lattice.call_args_list[0].args[0] == 24 * 24 // 16
    labels = [{"class_labels": torch.tensor([0]), "boxes": torch.full((1, 4), 0.5), "masks": torch.ones(1, 96, 96)}]
    with mock.patch.object(their_loss, "sample_point", wraps=their_loss.sample_point) as sample:
        tpu_detection.to_transformers(model)(images[0][None], labels=labels)
    assert sample.call_args_list[0].args[1].shape[1] == 20 * 4 // 16  # It counts the queries' box coordinates.


def test_a_mask_reaches_the_edge_as_the_authors_does_and_transformers_fades():
    corner = Lattice.of(1, torch.zeros(1, 1, 2))
    assert corner.features(torch.ones(1, 1, 4, 4, 1)).item() == 1
    assert their_loss.sample_point(torch.ones(1, 1, 4, 4), torch.zeros(1, 1, 2), align_corners=False).item() == 0.25


def test_every_part_of_the_canvas_gets_its_share_of_the_points():
    torch.manual_seed(0)
    cells = torch.eye(9).view(1, 1, 3, 3, 9).expand(2000, -1, -1, -1, -1)
    shares = Lattice.of(7, torch.rand(2000, 1, 2)).features(cells)
    assert shares.shape[2] == 7 and shares.mean((0, 1, 2)).tolist() == pytest.approx([1 / 9] * 9, abs=0.005)


def test_each_image_and_step_draws_other_points():
    model, (images, targets) = small_detr("rf_detr_seg"), drawn([(96, 96)], [2])
    model.draw_noise = uniform
    with mock.patch.object(Lattice, "of", wraps=Lattice.of) as lattice:
        for _ in range(2):
            model(images * 2, targets * 2)
    shifts = torch.cat([call.args[1].flatten() for call in lattice.call_args_list])
    assert len(shifts.unique()) == len(shifts) == 2 * 2 * 3 * 6


@pytest.mark.parametrize(("side", "wrong"), [(100, 0), (700, 0.005)])
def test_rasters_in_windows_give_the_labels_of_whole_masks(side, wrong):
    (target,) = drawn([(side, side + 8)], [6])[1]
    pixels = np.arange(side), np.arange(side + 8)
    rasters, windows = zip(*(rasterise(MaskCrop.of(each.numpy()), *pixels) for each in target["masks"]), strict=True)
    whole = Instances(target["boxes"][None], torch.ones(1, 6, dtype=torch.bool), masks=target["masks"][None] * 255)
    small = whole._replace(
        masks=torch.from_numpy(np.stack(rasters))[None], mask_windows=torch.tensor([windows]).float()
    )
    lattice = Lattice.of(5000, torch.tensor([[[0.3, 0.8], [0.123, 0.456]]]))
    expected, found = (lattice.labels(each, (side, side + 8)) for each in (whole, small))
    assert (found != expected).sum() <= wrong * expected.sum() and expected.sum() > 1000


def outside_their_boxes(found):
    masks = found.masks
    for mask, (left, top, right, bottom) in zip(masks, found.boxes.astype(int), strict=True):
        mask[top : bottom + 1, left : right + 1] = False
    return masks.sum()


def test_masks_are_those_of_transformers_and_leave_their_boxes(tmp_path):
    stock, processor = save("rf_detr_seg", tmp_path), stock_processor("rf_detr_seg")
    image = PICTURE.resize((288, 96), Image.Resampling.NEAREST)  # Shrinking it gives the picture again.
    with torch.no_grad():
        outputs = stock(**processor(PICTURE, return_tensors="pt"))
    (expected,) = processor.post_process_instance_segmentation(outputs, 0, 0, [(96, 288)], return_binary_maps=True)
    (found,) = tpu_detection.predict(tmp_path, image, score_threshold=0, device="cpu")
    masks = found.masks[found.masks.any((1, 2))]  # transformers drops empty ones.
    assert (masks != expected["segmentation"].numpy()).mean() < 1e-4 and outside_their_boxes(found) > 1000


def test_tiles_keep_what_lies_outside_the_boxes():
    model, image = small_detr("rf_detr_seg").eval(), PICTURE.resize((160, 96))
    (found,) = tpu_detection.predict(model, image, score_threshold=0, device="cpu", tile=96)
    assert found.masks.shape[1:] == (96, 160) and outside_their_boxes(found) > 1000


def test_saved_labels_can_be_trained_on(tmp_path):
    save("rf_detr_seg", tmp_path / "model")
    PICTURE.save(tmp_path / "picture.png")
    flags = ["--checkpoint", tmp_path / "model", tmp_path / "picture.png", "--out", tmp_path / "out", "--device", "cpu"]
    assert main(["predict", *map(str, flags), "--score-threshold", "0", "--save-labels", "coco"]) == 0
    labels = json.loads(next((tmp_path / "out").rglob("instances_default.json")).read_text())["annotations"]
    assert any(max(polygon[::2]) > sum(each["bbox"][::2]) + 2 for each in labels for polygon in each["segmentation"])
    assert main(["check-data", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize(("source", "name"), [("rf_detr", "rf_detr_seg"), ("rf_detr_seg", "rf_detr")])
def test_either_models_weights_start_the_other(source, name, shapes, tmp_path, caplog):
    save(source, tmp_path / "model", ("circle", "square", "triangle"))
    settings = {"weights": tmp_path / "model", "model": name, "max_steps": 1, "lr": 1e-12, "device": "cpu"}
    assert ("mask_ap" in tpu_detection.train(shapes, tmp_path / "run", **settings)) == (name == "rf_detr_seg")
    before, after = (tpu_detection.load(tmp_path / each) for each in ("model", "run"))
    assert (before.model_name, after.model_name, after.inputs) == (source, name, before.inputs)
    shared = min(before.state_dict(), after.state_dict(), key=len)
    torch.testing.assert_close(*({key: each.state_dict()[key] for key in shared} for each in (before, after)))
    assert "spatial_features_proj" in caplog.text
    assert tpu_detection.train(shapes, tmp_path / "run", **settings)["finished"]  # The same command finds its run.


def test_data_without_masks_is_refused_with_the_box_models_name(tmp_path):
    save("rf_detr_seg", tmp_path / "model")
    data = tiny_shapes(tmp_path / "data", 4, lambda coco: [each.pop("segmentation") for each in coco["annotations"]])
    with pytest.raises(InputError, match=r"needs a mask for every object.*rf_detr\b.*--boxes-as-masks"):
        tpu_detection.train(data, tmp_path / "run", weights=tmp_path / "model", device="cpu")
