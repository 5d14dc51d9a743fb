import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.data.exports import NOISE, save_image, write
from tpu_detection.data.pixels.images import inspect_image, load_image
from tpu_detection.errors import InputError

GREY = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (48, 1))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.jpg", Image.fromarray(GREY)),
        ("cmyk.jpg", Image.fromarray(GREY).convert("CMYK")),
        ("rgba.png", Image.fromarray(GREY).convert("RGBA")),
        ("alpha.png", Image.fromarray(GREY).convert("LA")),
        ("palette.png", Image.fromarray(GREY).convert("P")),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("16-bit.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255)),
    ],
)
def test_every_mode_gives_the_same_rgb(tmp_path, name, image):
    loaded = load_image(save_image(tmp_path / name, image))
    assert loaded.mode == "RGB"
    assert np.abs(np.asarray(loaded, dtype=int) - GREY[..., None]).max() <= (3 if name.endswith("jpg") else 0)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_every_orientation_is_turned_once(tmp_path, suffix):
    for orientation in range(1, 9):
        path = save_image(tmp_path / f"a{suffix}", orientation=orientation)
        loaded = load_image(path)
        with Image.open(path) as stored:
            assert np.array_equal(loaded, ImageOps.exif_transpose(stored))
        assert np.array_equal(loaded, ImageOps.exif_transpose(loaded))
        size = (64, 48) if orientation >= 5 else (48, 64)
        assert {inspect_image(path, decode=decode).size for decode in (False, True)} == {size}


def test_the_content_decides_the_format(tmp_path):
    assert np.array_equal(load_image(save_image(tmp_path / "a.png").rename(tmp_path / "a.jpg")), NOISE)


def test_unreadable_files_are_named(tmp_path):
    cut = write(tmp_path / "cut.jpg", save_image(tmp_path / "a.jpg").read_bytes()[:900])
    postscript = save_image(tmp_path / "a.eps").rename(tmp_path / "postscript.jpg")
    cases = [
        (cut, "truncated"),
        (tmp_path / "gone.jpg", "missing"),
        (postscript, "none of JPEG"),
        (tmp_path, "directory"),
    ]
    for path, cause in cases:
        with pytest.raises(InputError, match=f"{path.name}: .*{cause}"):
            load_image(path)
