"""Images that are not of 8 bits keep their contrast, by one rule from training to exports."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import tpu_detection
from tests.data.exports import HEIGHT, WIDTH, coco, write
from tests.tiny_runs import tiny_config
from tpu_detection.cli import main
from tpu_detection.data.bands import choose_ranges, to_bytes
from tpu_detection.data.images import read_stored
from tpu_detection.data.sources import Needs, from_datasets, from_files

RAMP = np.linspace(0, 1, HEIGHT * WIDTH).reshape(HEIGHT, WIDTH, 1)
SENSORS = {
    "thermal": (RAMP * 300 + 29_000).astype(np.uint16),
    "12 bits in colour": (RAMP * 4095).astype(np.uint16).repeat(3, 2),
    "CT": (RAMP * 1400 - 1000).astype(np.int16),
    "radar": (RAMP * 25 - 30).astype(np.float32),
    "five bands": (RAMP * [300, 900, 2000, 5000, 9000] + 100).astype(np.uint16),
}


def write_set(folder, images):
    labels = {f"{index}.tif": [("cat", (4, 6, 24, 36))] for index in range(len(images))}
    write(folder / "annotations.json", coco(labels))
    for name, values in zip(labels, images, strict=True):
        bands = {"planarconfig": "contig"} if values.shape[2] > 1 else {}
        tifffile.imwrite(folder / name, values.squeeze(), photometric="minisblack", **bands)
    return folder


def variants(values):
    """Four images that differ only in the order of their rows."""
    return [np.roll(values, 12 * turn, 0) for turn in range(4)]


def sorted_pixels(data):
    return np.sort(np.asarray(data.read(data.train.records[0]).image), 1)


@pytest.mark.parametrize("sensor", SENSORS)
def test_a_file_and_a_dataset_give_the_same_pixels_with_contrast(tmp_path, sensor):
    values = SENSORS[sensor]
    from_file = sorted_pixels(from_files(write_set(tmp_path, variants(values)), Needs()))
    assert from_file.max() - from_file.min() > 250

    target = {"boxes": torch.tensor([[4.0, 6, 24, 36]]), "labels": torch.tensor([1])}
    items = [(torch.from_numpy(each).permute(2, 0, 1), target) for each in variants(values)]
    np.testing.assert_array_equal(sorted_pixels(from_datasets(items, None, Needs(), None, tmp_path)), from_file)


@pytest.mark.parametrize("stray", [2.1, 1e6, np.nan, np.inf, -9999])
def test_one_stray_value_changes_no_other_pixel(stray):
    clean = RAMP.astype(np.float32)
    spoiled = clean.copy()
    spoiled[0, 0] = stray
    for ranges in (None, choose_ranges([spoiled])):
        np.testing.assert_array_equal(to_bytes(spoiled, ranges)[1:], to_bytes(clean)[1:])


def test_a_16_bit_png_keeps_its_low_bits(tmp_path):
    write(tmp_path / "colour.png", bytes(imagecodecs.png_encode(SENSORS["12 bits in colour"])))
    Image.fromarray(SENSORS["thermal"][:, :, 0]).save(tmp_path / "grey.png")
    np.testing.assert_array_equal(read_stored(tmp_path / "colour.png"), SENSORS["12 bits in colour"])
    np.testing.assert_array_equal(read_stored(tmp_path / "grey.png"), SENSORS["thermal"])


def test_prediction_and_exports_scale_as_training_did(tmp_path):
    data = write_set(tmp_path / "data", variants(SENSORS["thermal"]))
    run = tmp_path / "run"
    tpu_detection.train(data, run, config=tiny_config("fasterrcnn", train={"max_steps": 1}), device="cpu")
    assert main(["export", "--checkpoint", str(run), "--format", "pt2", "--out", str(tmp_path / "pt2")]) == 0

    # Its own range would stretch this darker image to white.
    darker = (RAMP * 150 + 29_000).astype(np.uint16)
    file = write_set(tmp_path / "new", [darker]) / "0.tif"
    in_8_bits = to_bytes(darker, {"integer": [(29_000, 29_300)]})
    for model in (run, tmp_path / "pt2", tpu_detection.load(run)):
        expected, *others = tpu_detection.predict(model, [in_8_bits, file, darker], score_threshold=0, device="cpu")
        assert len(expected.scores)
        for found in others:
            np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def test_a_border_without_data_takes_no_contrast():
    values = SENSORS["thermal"].copy()
    values[:, :12] = 65535
    assert np.ptp(to_bytes(values, choose_ranges([values]))[:, 12:]) > 250
