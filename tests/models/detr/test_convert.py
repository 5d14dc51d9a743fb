"""from_transformers and the way back."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn

import tpu_detection
from tests.detectors import assert_same_detections, assert_trains_like, drawn, tiny_model
from tests.detrs import ARCHITECTURES, Oracle, repeatable, small_detr, stock_detr, stock_processor
from tpu_detection.errors import InputError
from tpu_detection.models.detr.stock_classes import auto_class

transformers = pytest.importorskip("transformers")
each_model = pytest.mark.parametrize("name", ARCHITECTURES)


def batch(counts=(3, 1)):
    return drawn([(100, 125), (120, 200)], counts)


@each_model
def test_the_way_back_loads_in_plain_transformers(name, tmp_path):
    stock = stock_detr(name, ("cat", "=1+1")).eval()
    frozen, weight = next(stock.named_parameters())
    weight.requires_grad_(False)
    ours = tpu_detection.from_transformers(stock)
    assert ours.class_names[1:] == ["cat", "=1+1"] and not ours.training
    assert not {each.data_ptr() for each in ours.parameters()} & {each.data_ptr() for each in stock.parameters()}

    back = tpu_detection.to_transformers(ours)
    assert type(back) is type(stock) and not back.get_parameter(frozen).requires_grad
    back.save_pretrained(tmp_path)
    loaded = auto_class(name).from_pretrained(tmp_path, use_kernels=False)
    assert loaded.config.id2label == stock.config.id2label
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    pixels = torch.rand(1, 3, 96, 96)
    torch.testing.assert_close(loaded(pixels).pred_boxes, stock(pixels).pred_boxes)


@each_model
def test_a_model_can_be_copied_and_pickled(name):
    model, images = small_detr(name).eval(), batch()[0]
    with torch.no_grad():
        expected = model(images)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_same_detections(other(images), expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("detr", {}),
        ("detr", {"auxiliary_loss": False, "eos_coefficient": 0.3, "class_cost": 3}),
        ("rt_detr_v2", {"num_denoising": 0}),
        ("rt_detr_v2", {"auxiliary_loss": False}),
        ("rt_detr_v2", {"num_feature_levels": 3, "decoder_n_levels": 3}),
        ("d_fine", {"decoder_layers": 3, "num_denoising": 2}),
        ("rf_detr", {"group_detr": 1}),
        ("rf_detr", {"auxiliary_loss": False}),
        ("rf_detr_seg", {"auxiliary_loss": False, "mask_downsample_ratio": 5, "mask_point_sample_ratio": 64}),
        ("rf_detr_seg", {"decoder_layers": 3, "mask_class_loss_coefficient": 2, "mask_point_sample_ratio": 4}),
    ],
    ids=str,
)
def test_parity_with_the_very_model_that_was_converted(name, settings):
    stock = stock_detr(name, **settings)
    ours = repeatable(tpu_detection.from_transformers(stock, stock_processor(name)))
    assert_trains_like(ours, Oracle(ours, stock), *batch())


def test_more_objects_than_queries_are_refused():
    model = small_detr("detr", num_queries=5)
    assert sum(model(*batch((5, 2))).values()).isfinite()
    with pytest.raises(InputError, match=r"has 6 objects.*only 5.*num_queries"):
        model(*batch((6, 2)))


@pytest.mark.parametrize("name", ["rt_detr_v2", "d_fine", "rf_detr"])
def test_the_same_pixels_give_the_same_boxes_whatever_the_image_fills(name):
    model = small_detr(name)
    (pixels, sizes), targets = model.pad(*batch())
    # The padding is 0 after normalising, and so is the mean.
    for row, mean in zip(pixels.unbind(1), model.inputs.mean, strict=True):
        row[:, 48:], row[:, :, 64:] = mean, mean
    targets = targets._replace(boxes=targets.boxes / 2)
    whole, part = (tpu_detection.ImageBatch(pixels, each) for each in (sizes, sizes.new_tensor([[48, 64]] * 2)))
    with torch.no_grad():
        torch.testing.assert_close(model(part, targets), model(whole, targets))
        expected = model.eval()(whole).boxes.minimum(torch.tensor([64.0, 48.0] * 2))
        torch.testing.assert_close(model(part).boxes, expected)


@each_model
def test_parity_on_a_canvas_that_the_image_does_not_fill(name):
    model = small_detr(name)
    model.canvases = [(192, 192)]
    assert_trains_like(model, Oracle(model), *batch())
    with torch.no_grad():
        assert_same_detections(model.eval()(batch()[0]), Oracle(model).eval()(batch()[0]))


@pytest.mark.parametrize(("size", "side"), [((96, 128), 128), ((127, 60), 128), ((48, 64), 64), ((160, 90), 160)])
def test_detr_with_square_counts_in_the_square_round_the_image(size, side):
    model = small_detr("detr").eval()
    model.inputs, model.resize_rule = tpu_detection.InputSpec(128, 128), "square"
    model.predict = lambda _: (torch.zeros(1, 10, 3), torch.full((1, 10, 4), 0.25))
    found = model(tpu_detection.ImageBatch(torch.zeros(1, 3, 160, 160), torch.tensor([size], dtype=torch.int32)))
    assert found.boxes[0, 0].tolist() == [side / 8, side / 8, 3 * side / 8, 3 * side / 8]


@pytest.mark.parametrize(
    ("name", "module", "path"),
    [
        ("detr", "for_object_detection", "generalized_box_iou"),
        ("d_fine", "rt_detr", "RTDetrHungarianMatcher.forward"),
        ("rf_detr", "lw_detr", "LwDetrImageLoss.loss_labels"),
        ("rf_detr_seg", "rf_detr", "RfDetrImageLoss.loss_masks"),
    ],
)
def test_a_patch_on_transformers_loss_is_refused_in_training(name, module, path, monkeypatch):
    model, module = small_detr(name), importlib.import_module(f"transformers.loss.loss_{module}")
    owner, _, attribute = path.rpartition(".")
    monkeypatch.setattr(getattr(module, owner, module), attribute, lambda *_: None)
    with pytest.raises(InputError, match=rf"patched \S*{path}"):
        model(*batch())
    assert len(model.eval()(batch()[0])) == 2


@pytest.mark.parametrize("name", ["d_fine", "rf_detr"])
def test_a_padded_batch_with_too_few_cells_is_refused(name):
    images = tpu_detection.ImageBatch(torch.rand(1, 3, 32, 32), torch.tensor([[32, 32]], dtype=torch.int32))
    with pytest.raises(InputError, match="cells, and the model has 10 queries"):
        small_detr(name).eval()(images)


def test_other_models_are_refused_by_name():
    config = transformers.YolosConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    for model in (transformers.YolosForObjectDetection(config), stock_detr("detr").model, nn.Linear(1, 1)):
        with pytest.raises(InputError, match=f"{type(model).__name__} cannot be converted.*D-FINE"):
            tpu_detection.from_transformers(model)
    with pytest.raises(InputError, match="MaskRCNN has no counterpart"):
        tpu_detection.to_transformers(tiny_model())
    with pytest.raises(InputError, match="position_embedding_type='learned' is not supported"):
        tpu_detection.from_transformers(stock_detr("detr", position_embedding_type="learned"))


def test_a_change_to_the_layers_is_never_lost_in_silence(monkeypatch):
    stock = stock_detr("detr")
    ours = tpu_detection.from_transformers(stock)
    for model, convert in (stock, tpu_detection.from_transformers), (ours, tpu_detection.to_transformers):
        encoder = getattr(model, "model", model).encoder
        with encoder.register_forward_hook(lambda *_: None), pytest.raises(InputError, match=r"patch on \S*encoder"):
            convert(model)
    with ours.backbone.register_forward_hook(lambda *_: None), pytest.raises(InputError, match="hook on backbone"):
        ours(*batch())
    with monkeypatch.context() as patch:
        patch.setattr(type(stock.model), "forward", lambda *_: None)
        with pytest.raises(InputError, match=r"patched DetrModel\.forward"):
            tpu_detection.from_transformers(stock)
    stock.class_labels_classifier = ours.class_labels_classifier = nn.Linear(32, 7)
    with pytest.raises(InputError, match=r"class_labels_classifier\.weight is not what.*id2label"):
        tpu_detection.from_transformers(stock)
    with pytest.raises(InputError, match="no longer those of a detr"):
        tpu_detection.to_transformers(ours)


def test_what_is_given_in_transformers_form_is_named():
    with pytest.raises(InputError, match="processor is a str"):
        tpu_detection.from_transformers(stock_detr("detr"), "a/folder")
    model, target = small_detr("detr"), {"boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]]), "class_labels": torch.zeros(1)}
    with pytest.raises(InputError, match=r"class_labels \+ 1"):
        model([torch.rand(3, 64, 64)], [target])
    model.class_names = ["cat", "dog"]
    with pytest.raises(InputError, match="the background and then 2 names"):
        tpu_detection.to_transformers(model)


def test_a_processor_that_we_cannot_follow_is_refused():
    with pytest.raises(InputError, match="do_resize=False"):
        tpu_detection.from_transformers(stock_detr("detr"), stock_processor("detr", do_resize=False))
