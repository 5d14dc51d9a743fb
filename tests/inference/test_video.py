"""A video is read as a player shows it."""

import struct
import tarfile
from fractions import Fraction

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.inference.films import write_film
from tpu_detection.errors import InputError
from tpu_detection.inference.image_files import find_images
from tpu_detection.inference.video import is_video, read_video

pytest.importorskip("av")

NOISE = list(np.random.default_rng(0).integers(0, 256, (12, 32, 48, 3), np.uint8))
TIMES = pytest.approx(np.arange(12) / 25, abs=1e-3)


def times(path):
    return [seconds for _, seconds in read_video(path)]


def animate(path, **options):
    first, *rest = map(Image.fromarray, NOISE)
    first.save(path, save_all=True, append_images=rest, duration=40, **options)
    return path


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda pixels: pixels.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1)),
    ],
)
def test_frames_are_stretched_then_turned_and_mirrored(tmp_path, matrix, shown):
    path = write_film(tmp_path / "a.mp4", NOISE[:1], pixel_shape=Fraction(2))
    ((stored, _),), content = read_video(path), bytearray(path.read_bytes())
    struct.pack_into(">2i4x2i", content, content.index(b"tkhd") + 44, *(each << 16 for each in matrix))
    path.write_bytes(content)
    assert stored.shape == (32, 96, 3)
    np.testing.assert_array_equal(next(read_video(path))[0], shown(stored))


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.mp4", "a.flv"])
def test_time_counts_from_the_first_frame(tmp_path, name):
    assert times(write_film(tmp_path / name, NOISE, first=90_000)) == TIMES


def test_time_goes_on_where_two_recordings_are_joined(tmp_path):
    path = write_film(tmp_path / "a.ts", NOISE[:6])
    path.write_bytes(2 * path.read_bytes())
    assert times(path) == TIMES


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "avi", "ts", "flv", "gif", "png", "webp"])
def test_a_whole_file_is_read_and_a_cut_one_is_reported(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    whole = (animate(path) if suffix in ("gif", "png", "webp") else write_film(path, NOISE, **options)).read_bytes()
    assert is_video(path) and times(path) == TIMES
    for share in (0.4, 0.65, 0.9):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(InputError, match=r"cut short|truncated|damaged"):
            times(path)


def test_side_data_that_pyav_cannot_name_stops_nothing(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "A camera"
    Image.fromarray(NOISE[0]).save(path := tmp_path / "a.mjpeg", "JPEG", exif=exif)
    path.write_bytes(12 * path.read_bytes())
    assert times(path) == TIMES


def test_content_decides_what_is_a_video_and_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    videos = [write_film(tmp_path / name, NOISE, format="mpegts") for name in ("a.ts", "b.recording", "c.jpg")]
    Image.fromarray(NOISE[0]).save(still := tmp_path / "still.gif")
    with tarfile.open("photos.tar", "w") as archive:
        for pixels in NOISE:
            Image.fromarray(pixels).save(".photo.jpg")
            archive.add(".photo.jpg")
    texts = {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{videos[0]}\n#EXT-X-ENDLIST\n",
        "list.txt": "ffconcat version 1.0\nfile a.ts\n",
        "notes.txt": "FFmpeg can play text.\n" * 500,
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match="playlist"):
            times(tmp_path / name)
    assert find_images([tmp_path]) == ([*videos, still], {})
    assert all(map(is_video, videos)) and not is_video(still)
