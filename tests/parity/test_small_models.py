"""The list interface against torchvision, on every device."""

import pytest
import torch

from tests.detectors import assert_same_detections, assert_trains_like, drawn, oracle, photos, tiny_model


def check_training(model, images, targets, device):
    stock = oracle(model, images)
    assert_trains_like(model.to(device), stock, images, targets)


def check_detections(model, images, device):
    with torch.no_grad():
        expected = oracle(model, images).eval()(images)
        assert_same_detections(model.to(device).eval()(images), expected)


def test_losses_and_gradients(device):
    check_training(tiny_model(), *photos(), device)


@pytest.mark.parametrize("counts", [(0, 3), (0, 0)])
def test_images_without_objects(device, counts):
    check_training(tiny_model(), *drawn([(150, 170), (120, 200)], counts), device)


def test_300_objects_grow_the_slots(device, caplog):
    model = tiny_model()
    check_training(model, *drawn([(128, 160), (100, 150)], (300, 0)), device)
    assert model.object_slots == 512
    assert "grow from 8 to 512" in caplog.text


def test_detections_with_91_classes_and_no_score_threshold(device):
    model = tiny_model(classes=91, box_detections_per_img=100, rpn_post_nms_top_n_test=150)
    with torch.no_grad():
        model.roi_heads.box_predictor.cls_score.weight.mul_(20)
    check_detections(model, photos()[0], device)


@pytest.mark.parametrize("kind", ["box", "keypoint"])
def test_other_heads(kind):
    check_training(tiny_model(kind), *photos(), "cpu")
    check_detections(tiny_model(kind), photos()[0], "cpu")


@pytest.mark.parametrize(
    "settings",
    [
        {"rpn_batch_size_per_image": 100_000, "box_batch_size_per_image": 1000},
        {"rpn_pre_nms_top_n_train": 10_000, "rpn_post_nms_top_n_train": 10_000},
        {"rpn_score_thresh": 0.5, "rpn_nms_thresh": 0.3, "box_bg_iou_thresh": 0.1},
        {
            "box_positive_fraction": 1.0,
            "rpn_positive_fraction": 1.0,
            "box_fg_iou_thresh": 0.2,
            "box_bg_iou_thresh": 0.2,
        },
        {"box_positive_fraction": 0.0, "bbox_reg_weights": (4.0, 3.0, 2.0, 1.0)},
        {"fixed_size": (150, 100), "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.4, 0.3]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings(settings):
    check_training(tiny_model(**settings), *photos(), "cpu")
    check_detections(tiny_model(**settings), photos()[0], "cpu")


def test_a_portrait_canvas():
    images, targets = drawn([(200, 120), (170, 130)], (2, 2))
    check_training(tiny_model(), images, targets, "cpu")
    check_detections(tiny_model(), images, "cpu")


def test_portrait_and_landscape_share_the_square_canvas():
    model, (images, targets) = tiny_model(), drawn([(200, 120), (120, 200)], (2, 2))
    assert model.pad(images)[0].pixels.shape[2:] == (160, 160)
    check_training(model, images, targets, "cpu")


def test_boxes_that_leave_the_image():
    images, targets = drawn([(100, 160)], (3,))
    targets[0]["boxes"][0] = torch.tensor([-9.0, 40.0, 175.0, 112.0])
    targets[0]["masks"][0] = 1
    check_training(tiny_model(box_batch_size_per_image=200), images, targets, "cpu")
    targets[0]["labels"][1] = 0
    with pytest.raises(ValueError, match="image 0 has the label 0"):
        tiny_model().train()(images, targets)
