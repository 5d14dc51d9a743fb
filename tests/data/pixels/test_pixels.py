"""Images that are not of 8 bits keep their contrast, by one rule from training to exports."""

from contextlib import nullcontext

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
from tpu_detection.data.for_training import Needs, from_datasets, from_files
from tpu_detection.data.pixels.bands import check_depth, choose_ranges, to_bytes
from tpu_detection.data.pixels.images import read_stored
from tpu_detection.data.pixels.tiff_pages import open_page, pages_of
from tpu_detection.errors import InputError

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


@pytest.mark.parametrize(
    ("dtype", "low", "high", "trained", "other"),
    [
        ("uint16", 0, 4000, None, "0 4095"),
        ("int32", 0, 255, None, "0 255"),
        ("int16", -1000, 400, None, "-99"),
        ("float32", 0, 4000, None, "0 4095"),
        ("uint16", 0, 4000, (0, 65535), "0 4095"),
        ("uint16", 0, 60000, (0, 4095), "0 65535"),
        ("uint16", 0, 4000, (29000, 29300), "0 4095"),
        ("float32", 0, 255, (0, 1), "0 255"),
        ("float32", 0, 1, (0, 255), "0 1"),
        ("uint16", 0, 60000, None, None),
        ("float32", 0, 0.1, None, None),
        ("uint16", 0, 60, (0, 65535), None),
        ("uint16", 29100, 29500, (29000, 29300), None),
    ],
)
def test_a_depth_in_doubt_is_refused_with_both_readings(dtype, low, high, trained, other):
    ranges = trained and {"integer": [trained], "float": [trained]}
    with pytest.raises(InputError, match=f"a.tif .* or --pixel-range {other[:3]}") if other else nullcontext():
        check_depth((low + RAMP * (high - low)).astype(dtype), ranges, "a.tif")


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535)])
def test_one_image_of_another_depth_is_found_outside_the_sample(tmp_path, monkeypatch, dtype, white):
    monkeypatch.setattr("tpu_detection.data.pixels.images.SAMPLED_IMAGES", 1)
    usual = variants((RAMP * white).astype(dtype))
    write_set(tmp_path, [*usual[:3], (RAMP[::-1, ::-1] * 4095).astype(np.uint16), usual[3]])
    with pytest.raises(InputError, match=r"3\.tif .* --pixel-range 0 65535 or --pixel-range 0 4095"):
        from_files(tmp_path, Needs())


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("options", [{}, {"bigtiff": True}, {"byteorder": ">"}, {"compression": "zlib"}])
def test_a_page_is_read_without_those_before_it(tmp_path, dtype, options):
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, np.arange(6, dtype=dtype).repeat(64).reshape(6, 8, 8), photometric="minisblack", **options)
    assert [np.max(read_stored(path, page)) for page in pages_of(path)] == list(range(6))
    with open_page(path, 4) as file, tifffile.TiffFile(file) as rest:
        assert [page.asarray().max() for page in rest.pages] == [4, 5]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {"compression": "tiff_lzw"}) for mode in ("P", "RGBA", "CMYK")),
        ("1", {"compression": "group4"}),
        ("YCbCr", {"compression": "jpeg"}),
        ("RGB", {"compression": "packbits", "strip_size": 200, "tiffinfo": {274: 6}}),
        (None, {"compression": "zlib", "tile": (16, 16), "predictor": True, "bigtiff": True}),
        (None, {"compression": "jpeg", "tile": (16, 16), "byteorder": ">"}),
    ],
)
def test_a_compressed_page_is_what_pillow_finds_by_walking(tmp_path, mode, options):
    path, values = tmp_path / "a.tif", np.random.default_rng(0).integers(0, 256, (3, 40, 24, 3), np.uint8)
    if mode:
        first, *rest = (Image.fromarray(each).convert(mode) for each in values)
        first.save(path, save_all=True, append_images=rest, **options)
    else:
        tifffile.imwrite(path, values, photometric="rgb", **options)
    with Image.open(path) as image:
        image.seek(2)
        np.testing.assert_array_equal(read_stored(path, 2), image.convert("RGB"))


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_tiff_that_is_cut_short_does_not_pass_for_one_of_fewer_pages(tmp_path, share):
    tifffile.imwrite(path := tmp_path / "a.tif", np.ones((6, 16, 16), np.uint8), photometric="minisblack")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        read_stored(path, pages_of(path)[-1])


def test_the_limit_on_an_image_counts_its_bands(tmp_path, monkeypatch):
    monkeypatch.setattr("tpu_detection.data.reading.limits.VALUES", 4 * HEIGHT * WIDTH)
    write_set(tmp_path, [SENSORS["12 bits in colour"], SENSORS["five bands"]])
    assert read_stored(tmp_path / "0.tif").shape[2] == 3
    with pytest.raises(InputError, match=r"over the limit .* with 5 bands"):
        read_stored(tmp_path / "1.tif")


def test_a_border_without_data_takes_no_contrast():
    values = SENSORS["thermal"].copy()
    values[:, :12] = 65535
    assert np.ptp(to_bytes(values, choose_ranges([values]))[:, 12:]) > 250
