"""A model of transformers gets its own processor's pixels, on every path."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image

import tpu_detection
from tests.detrs import stock_detr, stock_processor
from tests.export.test_formats import export
from tests.families import small_config
from tpu_detection import InputError, InputSpec, Resampling
from tpu_detection.config import AugmentConfig
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.loading.examples import Example
from tpu_detection.inference.batching import PaddedPredictor
from tpu_detection.models.detr.convert import settings_of
from tpu_detection.models.detr.processor import processor_for

transformers = pytest.importorskip("transformers")
NOISE = torch.randint(256, (3, 301, 466), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PADDED = {"do_pad": True, "pad_size": {"height": 128, "width": 128}}


def test_the_resized_size_is_the_processors():
    inputs, rule = InputSpec(resampling=Resampling(rounding="transformers")), transformers.image_transforms
    for size in itertools.product([*range(100, 2000, 37), 800, 1333, 1334], repeat=2):
        expected = rule.get_size_with_aspect_ratio(size, 800, 1333)
        assert inputs.resized(size) == tuple(min(side, 1333) for side in expected), size
    assert inputs.resized((1, 9000)) == (1, 1333)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("detr", {"size": {"shortest_edge": 128, "longest_edge": 156}, "image_mean": [0.5, 0.4, 0.3]}),
        ("detr", {"resample": Image.Resampling.BICUBIC}),
        ("d_fine", {}),
        ("d_fine", {"do_normalize": True, "resample": Image.Resampling.NEAREST}),
        ("rf_detr", {}),
        ("rt_detr_v2", {"size": {"max_height": 128, "max_width": 128}} | PADDED),
        ("rt_detr_v2", {"size": {"shortest_edge": 128, "longest_edge": 128}} | PADDED),
    ],
    ids=str,
)
def test_lists_the_predictor_and_the_loader_give_the_processors_pixels(name, settings):
    processor, stock = stock_processor(name, **settings), stock_detr(name)
    model = tpu_detection.from_transformers(stock, processor).eval()
    expected = processor([NOISE], return_tensors="pt")["pixel_values"]
    batches = [model.pad([NOISE])[0], model.pad([NOISE / 255])[0]]
    predictor = PaddedPredictor(lambda batch: batches.append(batch) or model(batch), model.inputs.layout, model.inputs)
    with torch.no_grad():
        list(predictor.predict([(0, NOISE.permute(1, 2, 0).numpy())]))
    for batch in batches:
        found = model.normalize(batch)[..., : expected.shape[2], : expected.shape[3]]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)

    example = Example(NOISE, torch.tensor([[8.0, 8, 90, 90]]), torch.tensor([1]))
    augment = Augmenter(AugmentConfig(horizontal_flip=0), model.inputs)
    loaded, _ = augment(iter([example]), batch.pixels.shape[2:], np.random.default_rng(0), 0)
    height, width = batch.sizes[0]
    # The loader keeps bytes, whereas RF-DETR's processor resizes floats.
    torch.testing.assert_close(loaded / 255, batch.pixels[0, :, :height, :width], rtol=0, atol=1.5 / 255)

    written = processor_for(name, model.inputs, model.resize_rule)
    torch.testing.assert_close(written([NOISE], return_tensors="pt")["pixel_values"], expected)
    assert settings_of(model.model_name, stock.config, written).inputs == model.inputs


def test_a_filter_that_we_lack_is_replaced_with_a_warning(caplog):
    settings = settings_of(
        "detr", stock_detr("detr").config, stock_processor("detr", resample=Image.Resampling.LANCZOS)
    )
    assert settings.inputs.resampling.filter == "bicubic" and "filter is lanczos" in caplog.text


def test_torchvisions_detectors_take_no_other_resampling():
    with pytest.raises(InputError, match="as torchvision does"):
        small_config("fcos", model={"resampling": {"antialias": True}})


@pytest.mark.parametrize("antialias", [True, False])
def test_an_export_resamples_as_its_run(antialias, shapes, tmp_path, capsys):
    overrides = {} if antialias else {"model.resampling.antialias": False}
    tpu_detection.train(shapes, tmp_path / "run", config=small_config("detr"), overrides=overrides, device="cpu")
    assert export(tmp_path / "run", "transformers", tmp_path / "out") == 0
    assert ("processor cannot do that" in capsys.readouterr().out) != antialias
    assert tpu_detection.load(tmp_path / "out").inputs.resampling == Resampling("bilinear", antialias, "transformers")
    own, exported = (
        tpu_detection.predict(tmp_path / each, NOISE, score_threshold=0, device="cpu")[0] for each in ("run", "out")
    )
    assert exported.scores[: len(own)] == pytest.approx(own.scores, abs=1e-6)
