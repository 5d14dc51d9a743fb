"""`tpu-detection predict`: write detections as JSON, a picture of each image, and an annotated copy of each video."""

import json
import logging
import signal
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from tpu_detection.commands.prediction_files.journal import Entry, Journal, as_json, threshold_keys
from tpu_detection.commands.prediction_files.label_folder import check_no_labels, hand_over
from tpu_detection.commands.prediction_files.labels import LabelFormat, write_labels
from tpu_detection.data.identity.history import History
from tpu_detection.data.reading.predicted import RESULTS_NAME
from tpu_detection.errors import InputError
from tpu_detection.inference.frames import still_frames
from tpu_detection.inference.image_files import VIDEO_SUFFIX, PicturePlaces, find_images, lines_of, video_of
from tpu_detection.inference.prediction import Prediction
from tpu_detection.inference.predictor import Predictor
from tpu_detection.inference.video import EncodingError, is_video, writing_video
from tpu_detection.process.progress import progress_bar
from tpu_detection.process.signals import handling_signals
from tpu_detection.storage.atomic_file import output_file, replacing
from tpu_detection.storage.ownership import PICTURE_MARK
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

_LONGEST_JPEG_SIDE = 65500


def run(
    checkpoint: str | Path,
    images: Sequence[str | Path],
    *,
    out: str | Path,
    save_labels: LabelFormat | None = None,
    frame_stride: int | None = None,
    **options: Any,
) -> int:
    """Predict on every readable input, and return 1 if any was unreadable. `options` are those of `Predictor`."""
    if frame_stride and not save_labels:
        raise InputError("--frame-stride chooses the frames that --save-labels writes. Add that, or leave it out.")
    paths, unreadable = find_images(images)
    if not paths:
        raise InputError("\n".join(unreadable.values()) or "Give at least one image.")
    places = PicturePlaces(paths, out := Path(out))
    predictor = Predictor(checkpoint, **options)
    ready = predictor.detector
    tile = ready.tile(options.get("tile"))
    settings = {"model": ready.digest(), **threshold_keys(predictor.thresholds, predictor.classes), "tile": tile}
    if not isinstance(options["score_threshold"], float | int):
        _log_thresholds(predictor)
    settings |= {"precision": options["precision"]}
    settings |= {"pixel_range": pixel_range} if (pixel_range := options.get("pixel_range")) else {}
    with closing(Journal(out, settings, paths)) as journal, handling_signals(signal.default_int_handler):
        _predict(predictor, paths, out, places, journal, unreadable, save_labels)
        if ready.hosts.is_first:
            if save_labels:
                _save_labels(predictor, out, journal, save_labels, frame_stride)
            _summarise(journal, out, None if tile else ready.max_detections)
            journal.remove()
            if save_labels:
                hand_over(out)
    if unreadable and ready.hosts.is_first:
        logger.warning("\n  ".join([f"{counted(len(unreadable), 'input')} had a fault:", *unreadable.values()]))
    return 1 if unreadable else 0


def _log_thresholds(predictor: Predictor) -> None:
    values = predictor.thresholds.of_each(predictor.classes)
    if len(set(values)) == 1:
        logger.info("The score threshold is %g.", values[0])
    else:
        logger.info("Each class has its own score threshold, from %g to %g.", min(values), max(values))


def _predict(
    predictor: Predictor,
    paths: Sequence[Path],
    out: Path,
    places: PicturePlaces,
    journal: Journal,
    unreadable: dict[str, str],
    save_labels: LabelFormat | None,
) -> None:
    ready, history = predictor.detector, History()
    with suppress(InputError):  # A damaged split.json stops only what would score the model.
        history = ready.history()

    def begin() -> set[tuple[str, int | None]]:
        if save_labels:
            check_no_labels(out)
        journal.begin()
        for entry in journal.entries():
            places.reserve(entry.get("picture") or video_of(entry.get("lines", "")))
            if "error" in entry:
                unreadable[entry["path"]] = entry["error"]
        return {(entry["path"], entry.get("page")) for entry in journal.entries()}

    if done := ready.hosts.on_first(begin):
        logger.info("Resuming in %s, after %s.", out, counted(len(done), "finished input"))

    def note(name: str, error: InputError) -> None:
        unreadable[name] = str(error)

    def add(entry: Entry) -> None:
        """Record a finished input together with any fault, which a resumed command must report too."""
        journal.add(entry | ({"error": unreadable[entry["path"]]} if entry["path"] in unreadable else {}))

    are_videos = {path: is_video(path) for path in paths if (str(path), None) not in done}
    videos = [path for path in are_videos if are_videos[path]]
    shown = progress_bar("Predicting", len(paths), "file", iterable=paths, disable=not ready.hosts.is_first)
    images = (frame for path in shown if not are_videos.get(path, True) for frame in still_frames(path))
    results = predictor.stream((each for each in images if (str(each.path), each.number) not in done), note)
    if not ready.hosts.is_first:  # It does its share, and the first host writes.
        for stream in (results, *(predictor.stream(path, note) for path in videos)):
            sum(1 for _ in stream)
        return
    try:
        for result in results:
            journal.lock.confirm()
            add(_write_image(result, out, places, unreadable))
        for path in videos:
            journal.lock.confirm()
            entry = _write_video(predictor.stream(path, note), path, out, places, unreadable)
            if entry["frames"]:
                add(entry)
    except KeyboardInterrupt:
        journal.write_results(predictor.classes, unreadable, history, finished=False)
        logger.info("%s has the finished images. Run the same command again to resume.", out / RESULTS_NAME)
        raise

    journal.write_results(predictor.classes, unreadable, history)


def _save_labels(predictor: Predictor, out: Path, journal: Journal, format: LabelFormat, stride: int | None) -> None:
    ready = predictor.detector
    if not any(journal.entries()):  # An empty data set would only stand in the way of the next command.
        return
    try:
        count = write_labels(out, format, journal.entries(), predictor.classes, ready.keypoints, stride)
    except KeyboardInterrupt:
        logger.info("The labels in %s are not finished. Run the same command again to resume.", out)
        raise
    logger.info("%s is now a data set of %s, with the model's %s labels.", out, counted(count, "image"), format)
    if not stride and any(journal.entries("frames")):
        logger.info("It has one frame for each second of video. --frame-stride N takes every Nth frame instead.")
    if format == "yolo" and ready.task == "mask":
        logger.warning("Label Studio's converter misreads YOLO's polygons as boxes. For that tool, save coco.")


def _write_image(result: Prediction, out: Path, places: PicturePlaces, faults: dict[str, str]) -> Entry:
    """Draw an image's picture and return its entry. If drawing fails, the detections are still kept."""
    assert result.path is not None
    picture: str | None = places.take(result.path, result.frame)
    try:
        _save(result.draw(), out / str(picture))
    except InputError as error:
        faults[str(result.path)], picture = str(error), None
    page = {} if result.frame is None else {"page": result.frame}
    size = {"height": result.size[0], "width": result.size[1]}
    return {"path": str(result.path), **page, **size, "picture": picture, "detections": _detections(result)}


def _write_video(
    results: Iterable[Prediction], path: Path, out: Path, places: PicturePlaces, faults: dict[str, str]
) -> Entry:
    """Write a video's detections and annotated copy. If encoding fails, the detections are still kept."""
    video = places.take(path, suffix=VIDEO_SUFFIX)
    lines = lines_of(video)
    entry: Entry = {"path": str(path), "video": video, "lines": lines, "frames": 0}
    frames = iter(results)
    if (first := next(frames, None)) is None:
        return entry

    def recorded() -> Generator[tuple[Prediction, float], None, None]:
        with replacing(out / lines) as file:
            for result in progress_bar(path.name, None, "frame", iterable=chain([first], frames), leave=False):
                seconds = result.seconds or 0.0
                row = {"frame": result.frame, "seconds": round(seconds, 4), "detections": _detections(result)}
                file.write(json.dumps(row) + "\n")
                entry.update(frames=entry["frames"] + 1, height=result.size[0], width=result.size[1])
                yield result, seconds

    with closing(recorded()) as rows:
        try:
            with output_file(out / video) as draft, writing_video(draft) as add:
                for result, seconds in rows:
                    add(result.draw(), seconds)
        except EncodingError as error:
            sum(1 for _ in rows)
            fault = f"{path} gets no annotated copy: {error}. Its detections are in {out / lines}."
            faults[str(path)], entry["video"] = f"{faults.get(str(path), '')} {fault}".strip(), None
    return entry


def _detections(result: Prediction) -> list[Entry]:
    return [as_json(each, result.classes) for each in result.detections]


def _summarise(journal: Journal, out: Path, limit: int | None) -> None:
    counts = [len(entry["detections"]) for entry in journal.entries("detections")]
    if counts:
        found = f"{counted(sum(counts), 'object')} in {counted(len(counts), 'image')}"
        logger.info(f"Found {found}. Wrote {out / RESULTS_NAME} and pictures.")
    for entry in journal.entries("frames"):
        files = " and ".join(str(out / entry[key]) for key in ("video", "lines") if entry[key])
        logger.info(f"Wrote {files}, of {counted(entry['frames'], 'frame')}.")
    if limit and (full := counts.count(limit)):
        logger.warning(f"{counted(full, 'image')} reached the model's limit of {limit} detections, and may hold more.")


def _save(picture: Image.Image, path: Path) -> None:
    picture.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
    with output_file(path) as draft:
        picture.save(draft, "JPEG", quality=90, comment=PICTURE_MARK)
