"""The `tpu-detection` command. Each command imports its own code, so `--help` does not wait for torch."""

import argparse
import csv
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, get_args

from tqdm import tqdm

from tpu_detection import __version__
from tpu_detection.credentials import without_secrets
from tpu_detection.data.options import Format, MaskValues, ReadOptions, YoloRows
from tpu_detection.data.reading.problems import printable
from tpu_detection.errors import InputError
from tpu_detection.export.formats import ExportFormat
from tpu_detection.machine.allocator import keep_freed_memory
from tpu_detection.machine.pci import count_tpu_chips

_DEVICES = ("tpu", "xla", "cpu", "cuda")
_CONFIG_HELP = "a YAML file or URL, or the name of a shipped one such as maskrcnn_resnet50_fpn"
_DATA_HELP = "a folder, annotation file or data.yaml, or its URL: COCO, YOLO, VOC, labelme, masks, CSV or Parquet"
_MODEL_HELP = "a run folder, RUN/best, a checkpoint, an export, or transformers' hf://NAME or saved folder"
_HLO_SIGNATURE = rb"(#loc[^\n]*\n)*module @IrToHlo"
_TILE_HELP = "detect in overlapping tiles of this side; default: as in training; 0 takes each image whole"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # With arguments of its own this is a call from another program, whose allocator is not ours to change.
    if argv is None and (
        getattr(arguments, "device", None) == "xla" or (arguments.run is _demo and not count_tpu_chips())
    ):
        keep_freed_memory()
    # Of the processes that torchrun starts on a host, the first speaks for all.
    is_quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    try:
        with (
            _log_to_stderr(logging.WARNING if is_quiet else logging.INFO),
            redirect_stdout(None if is_quiet else sys.stdout),
        ):
            return arguments.run(arguments)
    except InputError as error:
        print(f"error: {_escaped(str(error))}", file=sys.stderr)
    except BrokenPipeError:
        sys.stdout = None  # The reader has left, as `head` does. Without this, the flush at exit fails too.
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(_escaped(f"error: {place}{error.strerror or error}"), file=sys.stderr)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_escaped(message))


class _Once(argparse.Action):
    """Stores a flag's value. Scripts may rely on the last one winning, so a repeat is a warning and no error."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given", set())
        if self.dest in given and (earlier := getattr(namespace, self.dest)) != value:
            print(_escaped(f"warning: {flag} is given twice. Using {value}, and not {earlier}."), file=sys.stderr)
        given.add(self.dest)
        setattr(namespace, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tpu-detection", description="Train and run torchvision's detectors on TPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        # An abbreviation would stop working as soon as a new flag began the same way.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        subparser.register("action", None, _Once)
        return subparser

    doctor = command("doctor", _doctor, "Check the set-up and the chips, and print a report.")
    doctor.add_argument(
        "--device", choices=_DEVICES, help="default: a TPU, else XLA's CPU backend, else a GPU or the CPU"
    )
    doctor.add_argument("--benchmark", action="store_true", help="also time the standard step, beside our estimate")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")

    demo = command("demo", _demo, "Train on generated shapes, with nothing to download.")
    demo.add_argument("--out", type=_path, default="runs/quickstart", metavar="DIR", help="default: %(default)s")
    demo.add_argument("--max-steps", type=_count, metavar="N", help="shorten the run")
    _add_device_flags(demo, "xla, or a TPU if there is one")

    check = command("check-data", _check_data, "Describe a data set, and list every problem in it.")
    check.add_argument("path", type=_place, help=_DATA_HELP)
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.add_argument("--write-coco", type=_path, metavar="FILE", help="write all that was read as COCO JSON")
    check.add_argument("--preview", type=_path, metavar="DIR", help="draw some labelled images")
    _add_reading_flags(check)

    train = command("train", _train, "Train a detector, score it, and write a report. Run it again to resume.")
    _add_data_flag(train)
    train.add_argument("--config", type=_place, metavar="FILE", help=f"{_CONFIG_HELP}; default: chosen from the data")
    train.add_argument("--out", type=_place, metavar="DIR", help="a folder or URL; default: a folder in runs/")
    train.add_argument("--overwrite", action="store_true", help="replace the run in --out, instead of resuming it")
    train.add_argument("--resume-from", type=_place, metavar="DIR", help="go on from another run folder or checkpoint")
    train.add_argument("--max-hours", type=float, metavar="H", help="save and stop after this long")
    train.add_argument("--profile", action="store_true", help="save a trace of a few steady steps, for XProf")
    train.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
    _add_setting_flags(train)
    _add_pixel_range_flag(train)
    _add_device_flags(train)
    _add_reading_flags(train)

    evaluate = command("evaluate", _evaluate, "Score a checkpoint or a results file with COCO's metrics.")
    source = evaluate.add_mutually_exclusive_group(required=True)
    source.add_argument("--checkpoint", type=_place, metavar="DIR", help=_MODEL_HELP)
    source.add_argument("--results", type=_path, metavar="FILE", help="COCO results, or a predictions.json")
    _add_data_flag(evaluate)
    evaluate.add_argument("--tile", type=int, metavar="SIZE", help=_TILE_HELP)
    evaluate.add_argument("--split", metavar="NAME", help="train, val, test or all; default: the validation images")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--save-results", type=_path, metavar="FILE", help="write the checkpoint's detections")
    evaluate.add_argument("--max-detections", type=_count, metavar="N", help="of a class in an image; COCO's is 100")
    _add_pixel_range_flag(evaluate)
    _add_device_flags(evaluate)
    _add_reading_flags(evaluate)

    predict = command("predict", _predict, "Detect objects in images and videos, and write JSON and pictures.")
    predict.add_argument("images", nargs="+", metavar="IMAGES", help="files, folders or globs")
    predict.add_argument("--checkpoint", type=_place, required=True, metavar="DIR", help=_MODEL_HELP)
    predict.add_argument("--out", type=_path, default="predictions", metavar="DIR", help="default: %(default)s")
    predict.add_argument("--score-threshold", type=float, default=0.5, metavar="X", help="default: %(default)s")
    predict.add_argument("--tile", type=int, metavar="SIZE", help=_TILE_HELP)
    predict.add_argument("--save-labels", choices=("coco", "yolo"), help="also make --out a labelled data set")
    text = "with --save-labels, take every Nth frame of a video; default: one frame a second"
    predict.add_argument("--frame-stride", type=_count, metavar="N", help=text)
    _add_pixel_range_flag(predict)
    _add_device_flags(predict)

    export = command("export", _export, "Write a checkpoint for another runtime, and check it there.")
    export.add_argument("--checkpoint", type=_place, required=True, metavar="DIR", help="a run folder, or RUN/best")
    export.add_argument("--format", choices=get_args(ExportFormat), required=True, help="litert is int8")
    export.add_argument("--out", type=_path, required=True, metavar="DIR", help="a new folder")
    export.add_argument("--data", type=_place, metavar="PATH", help="images to check on; litert calibrates on them")
    export.add_argument("--overwrite", action="store_true", help="replace an export that is already in --out")

    offline = command("compile", _compile, "Compile a step for a TPU without one: memory and estimated speed.")
    offline.add_argument("--config", type=_place, required=True, metavar="FILE", help=_CONFIG_HELP)
    offline.add_argument("--tpu", metavar="NAME", help="such as v4-8, v5e-8, v5p-8 or v6e-4; default: the config's")
    offline.add_argument("--mode", choices=("train", "infer"), default="train", help="default: %(default)s")
    offline.add_argument("--images", type=_count, metavar="N", help="to estimate the hours for; default: COCO's 118287")
    offline.add_argument("--json", action="store_true", help="print one JSON object")
    offline.add_argument("--save-hlo", type=_path, metavar="FILE", help="write one chip's step as StableHLO text")
    return parser


def _add_data_flag(parser: argparse.ArgumentParser) -> None:
    text = f"{_DATA_HELP}. Repeat it to merge several by class name"
    parser.add_argument("--data", type=_place, action="append", required=True, metavar="PATH", help=text)


def _add_pixel_range_flag(parser: argparse.ArgumentParser) -> None:
    text = "the values of black and white in images of over 8 bits, as 0 4095; default: from the training images"
    parser.add_argument("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help=text)


def _add_setting_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("settings, which lie over --config and the automatic choices").add_argument
    add(
        "--weights",
        type=_place,
        metavar="PATH",
        help="start from a run, torchvision export, .pth file, save_pretrained folder or hf://NAME",
    )
    add("--model", metavar="NAME", help="such as maskrcnn, retinanet, detr, d_fine or fasterrcnn_resnet50_fpn_v2")
    add("--epochs", type=_count, metavar="N")
    add("--batch-size", type=_count, metavar="N", help="on all chips together")
    add("--lr", type=float, metavar="X", help="the peak learning rate")
    add("--image-size", metavar="SIDE", help="the short side, as 512, or both sides, as 512x768")
    add("--tile", type=int, metavar="SIZE", help="cut large images into overlapping tiles of this side; 0 never does")
    add("--patience", type=_count, metavar="N", help="stop after N evaluations without a higher AP")
    add("--max-steps", type=_count, metavar="N", help="shorten the run")
    add("--seed", type=int, metavar="N", help="of the new weights, data order and augmentation")
    add("--set", type=_pair, action="extend", nargs="+", metavar="KEY=VALUE", help="any key, as optimizer.ema=0.99")


def _add_device_flags(parser: argparse.ArgumentParser, default: str = "a TPU, else a GPU, else the CPU") -> None:
    parser.add_argument(
        "--device",
        choices=_DEVICES,
        help=f"xla runs the TPU's graph on the CPU; default: {default}",
    )
    parser.add_argument("--precision", choices=("fp32", "bf16"), help="default: bf16 on a TPU, else fp32")


def _add_reading_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the labels")
    group.add_argument("--format", choices=get_args(Format), help="which to read where a folder holds several")
    group.add_argument("--encoding", metavar="NAME", help="of label files that are not Unicode, such as cp1252 or gbk")
    group.add_argument("--keypoints", action="store_const", const=True, help="use the keypoint annotations")
    group.add_argument("--crowds-as-objects", action="store_true", help="read crowds as ordinary objects")
    group.add_argument("--boxes-as-masks", action="store_true", help="fill the box of an object without a mask")
    group.add_argument("--skip-bad-images", action="store_true", help="leave out missing and broken images")
    group.add_argument("--allow-losses", action="store_true", help="go on although much of the set is left out")
    group.add_argument("--yolo-rows", choices=get_args(YoloRows), help="what YOLO's long rows hold")
    group.add_argument("--mask-values", choices=get_args(MaskValues), help="what a PNG mask's values stand for")
    text = "keep only these, as cat,dog. Rename or merge with old=new; * stands for the rest"
    group.add_argument("--classes", type=_items, action="extend", metavar="NAMES", help=text)
    text = "a table's columns, as image=file,class=species,xywh=bbox"
    group.add_argument("--columns", type=_items, action="extend", metavar="ROLES", help=text)


def _read_options(arguments: argparse.Namespace) -> ReadOptions:
    given = {name: getattr(arguments, name) for name in vars(ReadOptions())}
    if wrong := [item for item in arguments.columns or () if "=" not in item]:
        raise InputError(f"--columns has {wrong[0]!r}. Write a role and a column's name, as in xywh=bbox.")
    given["columns"] = _once("--columns", map(_pair, arguments.columns or ())) or None
    return ReadOptions(**given)


def _items(text: str) -> list[str]:
    """A name with a comma stands in double quotes."""
    if not (items := [item.strip() for item in next(csv.reader([text], skipinitialspace=True), []) if item.strip()]):
        raise argparse.ArgumentTypeError("the list is empty")
    return items


def _pair(text: str) -> tuple[str, str]:
    key, sign, value = (part.strip() for part in text.partition("="))
    if not (key and sign):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _once(flag: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    values: dict[str, str] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key} twice, as {values[key]} and as {value}. Remove one.")
    return values


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL. Give a local path")
    return Path(_place(text))


def _place(text: str) -> str:
    """A path or a URL."""
    if not text:  # An unset shell variable, which Path would read as the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def _doctor(arguments: argparse.Namespace) -> int:
    from tpu_detection.commands import doctor

    return doctor.run(arguments.device, benchmark=arguments.benchmark, as_json=arguments.json)


def _demo(arguments: argparse.Namespace) -> int:
    from tpu_detection.commands import demo, score_results

    metrics = demo.run(
        arguments.out, device=arguments.device, precision=arguments.precision, max_steps=arguments.max_steps
    )
    print(score_results.table(metrics))
    return 0


def _check_data(arguments: argparse.Namespace) -> int:
    from tpu_detection.commands import check_data

    return check_data.run(
        arguments.path,
        as_json=arguments.json,
        write_coco=arguments.write_coco,
        preview=arguments.preview,
        options=_read_options(arguments),
    )


def _train(arguments: argparse.Namespace) -> int:
    from tpu_detection.commands import score_results
    from tpu_detection.config.files import read_value
    from tpu_detection.training import api

    same_names = ("config", "model", "weights", "device", "precision", "epochs", "batch_size", "lr", "image_size")
    more_names = (
        "tile",
        "patience",
        "max_steps",
        "seed",
        "overwrite",
        "max_hours",
        "resume_from",
        "profile",
        "dry_run",
    )
    overrides = {key: read_value(key, text) for key, text in _once("--set", arguments.set or ()).items()}
    if (
        arguments.pixel_range
        and overrides.setdefault("data.pixel_range", arguments.pixel_range) != arguments.pixel_range
    ):
        raise InputError("--pixel-range and --set data.pixel_range differ. Remove one.")
    metrics = api.train(
        arguments.data,
        arguments.out,
        overrides=overrides,
        options=_read_options(arguments),
        **{name: getattr(arguments, name) for name in (*same_names, *more_names)},
    )
    if arguments.dry_run:
        print(metrics["plan"])
    elif metrics["finished"]:
        print(score_results.table(metrics))
    return 0


def _evaluate(arguments: argparse.Namespace) -> int:
    if arguments.results and arguments.save_results:
        raise InputError("--save-results writes the detections of a --checkpoint. Leave it out with --results.")
    if arguments.results and arguments.tile:
        raise InputError("--tile is how a --checkpoint detects. Leave it out with --results.")
    if arguments.results and arguments.pixel_range:
        raise InputError("--pixel-range is how a --checkpoint reads images. Leave it out with --results.")
    shared = {"split": arguments.split, "options": _read_options(arguments)}
    if arguments.max_detections:
        shared["max_detections"] = arguments.max_detections
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        from tpu_detection.commands import score_results

        if arguments.results:
            metrics = score_results.run(arguments.results, arguments.data, **shared)
        else:
            from tpu_detection.inference.evaluate import evaluate

            metrics = evaluate(
                arguments.checkpoint,
                arguments.data,
                device=arguments.device,
                precision=arguments.precision,
                save_results=arguments.save_results,
                tile=arguments.tile,
                pixel_range=arguments.pixel_range,
                **shared,
            )
    print(json.dumps(metrics) if arguments.json else score_results.table(metrics))
    return 0


def _predict(arguments: argparse.Namespace) -> int:
    from tpu_detection.commands import predict

    return predict.run(
        arguments.checkpoint,
        arguments.images,
        out=arguments.out,
        device=arguments.device,
        precision=arguments.precision,
        score_threshold=arguments.score_threshold,
        tile=arguments.tile,
        save_labels=arguments.save_labels,
        frame_stride=arguments.frame_stride,
        pixel_range=arguments.pixel_range,
    )


def _export(arguments: argparse.Namespace) -> int:
    from tpu_detection.commands import export

    export.run(
        arguments.checkpoint, arguments.format, arguments.out, data=arguments.data, overwrite=arguments.overwrite
    )
    return 0


def _compile(arguments: argparse.Namespace) -> int:
    from tpu_detection.config import load_config
    from tpu_detection.storage.location import Location
    from tpu_detection.storage.ownership import check_replaceable

    if arguments.save_hlo:
        check_replaceable(Location(str(arguments.save_hlo)), _HLO_SIGNATURE, "Give --save-hlo a new file.")
    config = load_config(arguments.config)
    with redirect_stdout(sys.stderr):
        from tpu_detection.commands.compile import describe, estimate

        summary = estimate(config, arguments.tpu, arguments.mode, arguments.save_hlo, arguments.images)
    print(json.dumps(summary) if arguments.json else describe(summary))
    return 0 if summary["fits"] else 1


def _escaped(message: str) -> str:
    """Messages quote class names and paths, which must not steer the terminal, and URLs, which may be signed."""
    return "\n".join(map(printable, without_secrets(message).split("\n")))


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + _escaped(record.getMessage()), file=sys.stderr)


@contextmanager
def _log_to_stderr(least: int) -> Iterator[None]:
    logger, handler = logging.getLogger("tpu_detection"), _AboveProgressBar()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(least)
    logger.propagate = False  # torch_xla gives the root logger a handler, which would repeat each line.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
