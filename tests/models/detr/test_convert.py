"""from_transformers and the way back."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tpu_detection
from tests.detectors import assert_same_detections, assert_same_training, drawn, losses_and_gradients, tiny_model
from tests.detrs import ARCHITECTURES, Oracle, repeatable, small_detr, stock_detr, stock_processor
from tpu_detection.errors import InputError

transformers = pytest.importorskip("transformers")
each_model = pytest.mark.parametrize("name", ARCHITECTURES)


def batch(counts=(3, 1)):
    return drawn([(100, 125), (120, 200)], counts)


def assert_parity(stock, counts=(3, 1)):
    ours = repeatable(tpu_detection.from_transformers(stock, stock_processor(stock.config.model_type)))
    assert_same_training(*(losses_and_gradients(each, *batch(counts)) for each in (ours, Oracle(ours, stock))))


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
    loaded = transformers.AutoModelForObjectDetection.from_pretrained(tmp_path, use_kernels=False)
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
    ],
    ids=str,
)
def test_parity_with_the_very_model_that_was_converted(name, settings):
    assert_parity(stock_detr(name, **settings))


def test_more_objects_than_queries_is_said_and_matched_as_in_transformers(caplog):
    assert_parity(stock_detr("detr", num_queries=5), (7, 2))
    assert "has 7 objects, and the model has 5 queries" in caplog.text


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
    with pytest.raises(InputError, match="MaskRCNN has no twin"):
        tpu_detection.to_transformers(tiny_model())
    with pytest.raises(InputError, match="position_embedding_type='learned' is not supported"):
        tpu_detection.from_transformers(stock_detr("detr", position_embedding_type="learned"))


def test_a_change_to_the_layers_is_never_lost_in_silence():
    stock = stock_detr("detr")
    with stock.model.encoder.register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match="model.encoder"):
        ours = tpu_detection.from_transformers(stock)
    stock.class_labels_classifier = ours.class_labels_classifier = nn.Linear(32, 7)
    with pytest.raises(InputError, match=r"class_labels_classifier\.weight is not what.*id2label"):
        tpu_detection.from_transformers(stock)
    with pytest.raises(InputError, match="no longer those of a detr"):
        tpu_detection.to_transformers(ours)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("detr", {"image_mean": [0.5, 0.4, 0.3]}),
        ("d_fine", {}),
        ("d_fine", {"do_normalize": True}),
        ("rf_detr", {}),
        (
            "rt_detr_v2",
            {"size": {"max_height": 128, "max_width": 128}, "do_pad": True, "pad_size": {"height": 128, "width": 128}},
        ),
    ],
    ids=str,
)
def test_images_are_prepared_as_the_processor_does(name, settings):
    processor = stock_processor(name, **settings)
    model = tpu_detection.from_transformers(stock_detr(name), processor)
    # Smooth, since the two resize with different filters.
    image = (torch.rand(1, 3, 3, 4) * 255).round()
    image = nn.functional.interpolate(image, (60, 80), mode="bilinear")[0].byte()
    expected = processor([image], return_tensors="pt")["pixel_values"]
    found = model.normalize(model.pad([image / 255])[0])
    torch.testing.assert_close(found[..., : expected.shape[2], : expected.shape[3]], expected, rtol=0, atol=0.03)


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
