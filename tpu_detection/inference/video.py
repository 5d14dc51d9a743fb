"""Read videos as a player shows them, and write them, through PyAV."""

import math
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from tpu_detection.data.pixels.images import open_image
from tpu_detection.data.reading.parsing import check_pixels
from tpu_detection.data.reading.problems import Fault
from tpu_detection.errors import InputError
from tpu_detection.extras import install_command
from tpu_detection.inference.video_endings import is_cut_short
from tpu_detection.wording import counted

_USUAL_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".avi", ".mkv", ".webm", ".ogv", ".wmv", ".asf", ".flv", ".mxf"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mjpg", ".mjpeg", ".h264", ".h265", ".hevc", ".y4m", ".dv"),
    *(".f4v", ".qt", ".lrv", ".m2v", ".m2t", ".264", ".265", ".ivf", ".nut", ".rm", ".rmvb", ".divx", ".dav"),
)
"""An unreadable file with one of these suffixes is reported. FFmpeg finds the videos among all other files."""
_NOTHING_ELSE = {"protocol_whitelist": "none"}
"""FFmpeg is handed the one open file. Without a protocol, no playlist can make it open another, or a URL."""
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_WITH_DURATION = ("flv", "asf", "mxf", "rm")
"""The containers whose header gives the duration. For some others FFmpeg only estimates it."""
_QUARTER_TURNS = {0: [], 90: ["transpose=clock"], 180: ["hflip", "vflip"], 270: ["transpose=cclock"]}
_COLOUR_SPACES, _UNSTATED_COLOURS = (0, 1, 4, 5, 6, 7, 9), 2
"""FFmpeg's numbers for colour spaces. Its scaler refuses others, such as the "reserved" one of some cameras."""
_CLOCK = Fraction(1, 90_000)
_USUAL_RATE = 25
_PRIMING, _LONGEST_GAP = 0.1, 10
"""In seconds: how early an encoder may begin the sound, and the gap that means a broadcast's clock was reset."""

Frames = Generator[tuple[np.ndarray, float], None, None]


class EncodingError(InputError):
    """The encoder refuses the frames, or PyAV is not there to encode them."""


def is_video(path: Path) -> bool:
    """True if the file's suffix or content is a video's. An animated image counts, and a song with a cover does not."""
    if path.suffix.lower() in _USUAL_SUFFIXES:
        return True
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        return False
    with suppress(Fault, OSError), path.open("rb") as file, open_image(file) as image:
        return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)
    with suppress(InputError), _opened(path) as (container, stream):
        # FFmpeg finds a bare run of frames in any archive of photographs.
        if container.format.flags & _av(path).format.Flags.no_timestamps.value or "_pipe" in container.format.name:
            return False
        # To FFmpeg a still image, such as a HEIC, is a video of one frame.
        return len(list(islice((packet for packet in container.demux(stream) if packet.size), 2))) == 2
    return False


def read_video(path: Path) -> Frames:
    """Yield each RGB frame, upright and with square pixels, and its time in seconds.

    A file that is cut short or has lost frames gives those that it has, and then an InputError.
    """
    try:
        yield from _webp_frames(path) if _is_webp(path) else _ffmpeg_frames(path)
    except Fault as fault:
        raise fault.about(path) from None


@contextmanager
def writing_video(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield a function that adds a picture at a time in seconds. The file is H.264 without sound."""
    try:
        av = _av(path)
    except InputError:  # An animated WebP is read without it.
        raise EncodingError(f"that needs PyAV ({install_command('video')})") from None
    stream: Any = None
    last = -1

    def add(picture: Image.Image, seconds: float) -> None:
        nonlocal stream, last
        if stream is None:
            container = stack.enter_context(av.open(stack.enter_context(path.open("wb")), "w", format="mp4"))
            stream = container.add_stream("libx264", _USUAL_RATE, options={"preset": "veryfast"})
            stream.time_base = stream.codec_context.time_base = _CLOCK
            stream.width, stream.height = (side + side % 2 for side in picture.size)  # Players need even sides.
        frame = av.VideoFrame.from_image(picture)
        frame.pts = last = max(round(seconds / _CLOCK), last + 1)
        frame.time_base = _CLOCK
        stream.container.mux(stream.encode(frame))

    try:
        with ExitStack() as stack:
            yield add
            if stream is not None:
                stream.container.mux(stream.encode())
    except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
        size = f" at {stream.width}x{stream.height} pixels" if stream else ""
        raise EncodingError(f"FFmpeg cannot encode H.264{size} ({getattr(error, 'strerror', error)})") from error


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """Open the file, and yield its container and the stream that a player would show."""
    av = _av(path)
    try:
        with (
            path.open("rb") as named,
            # A file without a name, since FFmpeg would take any .txt for a film of text.
            open(named.fileno(), "rb", closefd=False) as file,
            av.open(file, "r", container_options=_NOTHING_ELSE, metadata_errors="replace") as container,
        ):
            cover = av.stream.Disposition.attached_pic
            streams = [each for each in container.streams.video if each.codec_context and not each.disposition & cover]
            if not streams:
                raise InputError(f"{path} has no video that FFmpeg can decode. Replace or convert it.")
            best = container.streams.best("video")
            yield container, max(streams, key=lambda each: (each.frames != 1, each is best))
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{path}: The video cannot be decoded ({error.strerror}). If it is damaged or cut short, replace it. If it "
            "is a playlist, give the files that it lists."
        ) from error


def _ffmpeg_frames(path: Path) -> Frames:
    av, layout, graph = _av(path), None, None
    with _opened(path) as (container, stream):
        stream.codec_context.thread_count = 1  # With more, FFmpeg does not mark a frame that lacks a part.
        clock = _Clock(av, container, stream)
        for frame in _decoded(av, path, container, stream):
            if frame.colorspace not in _COLOUR_SPACES:
                frame.colorspace = _UNSTATED_COLOURS
            if layout != (layout := (frame.width, frame.height, frame.format.name)):
                graph = _as_shown(av, stream, frame)
            assert graph is not None
            seconds = clock.seconds(frame)
            graph.push(frame)
            yield graph.pull().to_ndarray(), seconds


def _decoded(av: Any, path: Path, container: Any, stream: Any) -> Iterator[Any]:
    """Yield the frames that can be decoded, skipping the others as a player does. Report any loss at the end."""
    count, lost, end, is_torn, last_pts = 0, 0, 0.0, False, None
    for packet in container.demux():
        if packet.time_base and (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            # The header's length is that of the longest stream, which may be the sound.
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        if packet.size:
            is_torn, last_pts = packet.is_corrupt, packet.pts
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            lost += count > 0  # A recording of a broadcast begins between two key frames.
            continue
        count += len(frames)
        is_torn |= any(frame.is_corrupt and frame.pts == last_pts for frame in frames)
        yield from frames
    if not count:
        raise InputError(f"{path} has no frames of video. It is empty, damaged or cut short. Replace it.")
    if (is_cut := is_cut_short(path, container.format.name)) is None and container.format.name in _WITH_DURATION:
        is_cut = end < (container.duration or 0) / av.time_base - max(1.5 * _interval(stream), _PRIMING)
    if is_cut or is_torn or lost:
        cause = "cut short" if is_cut else "damaged or cut short"
        raise InputError(f"{path}: The video is {cause}, and only {counted(count, 'frame')} could be read. Replace it.")


def _as_shown(av: Any, stream: Any, frame: Any) -> Any:
    """Build the FFmpeg filters that turn such a frame into what a player shows, in RGB."""
    width = max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1)
    check_pixels((frame.height, width))
    filters = [f"scale={width}:{frame.height}", "format=rgb24"]
    is_mirrored, degrees = _orientation(frame)
    filters += ["vflip"] * is_mirrored + _QUARTER_TURNS.get(degrees, [f"rotate={math.radians(degrees)}"])
    source = (
        f"buffer=video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base={_CLOCK}"
        f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    )
    graph = av.filter.Graph()
    graph.link_nodes(*(graph.add(*each.split("=", 1)) for each in (source, *filters, "buffersink"))).configure()
    return graph


def _orientation(frame: Any) -> tuple[bool, int]:
    """Return whether to flip the frame upside down, and by how many degrees to turn it clockwise after that."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # PyAV lists no side data if it lacks a name for one kind.
        return False, -frame.rotation % 360
    if matrix is None:
        return False, 0
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    return a * d < b * c, round(math.degrees(math.atan2(b, a))) % 360


class _Clock:
    """This times frames from the start of the video, and keeps counting where timestamps are missing or restart."""

    def __init__(self, av: Any, container: Any, stream: Any) -> None:
        self._interval, self._origin = _interval(stream), 0.0
        self._last: float | None = None
        has_sound = container.streams.audio and container.start_time is not None
        self._sound_start = container.start_time / av.time_base if has_sound else math.inf
        self._may_jump = bool(container.format.flags & av.format.Flags.ts_discont.value)
        # AVI stores no times to show frames at, and those that FFmpeg makes up for it are in the order of decoding.
        self._in_order_of_decoding = container.format.name == "avi"

    def seconds(self, frame: Any) -> float:
        stamp = frame.dts if self._in_order_of_decoding else frame.pts
        seconds = 0.0 if self._last is None else self._last + self._interval
        if stamp is not None and frame.time_base:
            time = float(stamp * frame.time_base)
            if self._last is None:
                self._origin = self._sound_start if time - self._sound_start > _PRIMING else time
            elif (step := time - self._origin - self._last) < 0 or (self._may_jump and step > _LONGEST_GAP):
                self._origin = time - seconds
            seconds = time - self._origin
        self._last = seconds
        return seconds


def _interval(stream: Any) -> float:
    return 1 / float(stream.guessed_rate or _USUAL_RATE)


def _is_webp(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(12)[8:] == b"WEBP"
    return False


def _webp_frames(path: Path) -> Frames:
    """Read an animated WebP through Pillow, since FFmpeg has no decoder for it."""
    with open_image(path) as image:
        for frame in ImageSequence.Iterator(image):
            yield np.asarray(frame.convert("RGB")), frame.info.get("timestamp", 0) / 1000


def _av(path: Path) -> Any:
    try:
        import av
        import av.filter
    except ImportError as error:
        raise InputError(f"{path} is a video, which needs PyAV. Run: {install_command('video')}") from error
    return av
