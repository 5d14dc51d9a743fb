"""Read and write videos, through PyAV."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tpu_detection.errors import InputError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".flv")
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf,flv"
"""FFmpeg goes by a file's content, and a playlist would make it open other files and URLs."""
_CLOCK = Fraction(1, 90_000)
_USUAL_RATE = 25


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_video(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    """Each upright RGB frame, with its time in seconds."""
    av, count = _av(path), 0
    try:
        with path.open("rb") as file, av.open(file, options={"format_whitelist": _CONTAINERS}) as container:
            for stream in container.streams.video[:1]:
                for count, frame in enumerate(container.decode(stream), 1):
                    seconds = (
                        (count - 1) / float(stream.guessed_rate or _USUAL_RATE) if frame.time is None else frame.time
                    )
                    yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), seconds
    except (av.FFmpegError, OSError) as error:
        where = f" after frame {count - 1}" if count else ""
        raise InputError(f"{path}: The video cannot be decoded{where} ({error.strerror}). Replace it.") from error
    if not count:
        raise InputError(f"{path} has no frames of video. Replace it.")


@contextmanager
def writing_video(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Gives a function that adds a picture at a time in seconds. The file is H.264 without sound."""
    with ExitStack() as stack:
        stream: Any = None
        last = -1

        def add(picture: Image.Image, seconds: float) -> None:
            nonlocal stream, last
            av = _av(path)
            if stream is None:
                container = stack.enter_context(av.open(stack.enter_context(path.open("wb")), "w", format="mp4"))
                stream = container.add_stream("libx264", _USUAL_RATE, options={"preset": "veryfast"})
                stream.time_base = stream.codec_context.time_base = _CLOCK
                stream.width, stream.height = (side + side % 2 for side in picture.size)  # Players need even sides.
                stack.callback(lambda: container.mux(stream.encode()))
            frame = av.VideoFrame.from_image(picture)
            frame.pts = last = max(round(seconds / _CLOCK), last + 1)
            frame.time_base = _CLOCK
            stream.container.mux(stream.encode(frame))

        yield add


def _av(path: Path) -> Any:
    try:
        import av
    except ImportError as error:
        raise InputError(
            f'{path} is a video, which needs PyAV. In the checkout, run: pip install -e ".[video]"'
        ) from error
    return av
