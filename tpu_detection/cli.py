"""The `tpu-detection` command. Each command imports its own code, so `--help` does not wait for torch."""

import argparse
import csv
import importlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn, get_args

from tqdm import tqdm

from tpu_detection import __version__
from tpu_detection.credentials import without_secrets
from tpu_detection.data.options import Format, MaskValues, ReadOptions, YoloRows
from tpu_detection.data.reading.problems import printable
from tpu_detection.errors import InputError
from tpu_detection.exports.formats import FORMATS
from tpu_detection.machine.allocator import keep_freed_memory
from tpu_detection.machine.pci import count_tpu_chips

_DEVICES = ("tpu", "xla", "cpu", "cuda")
_CONFIG_HELP = "a YAML file or URL, or the name of a shipped one such as maskrcnn_resnet50_fpn"
_DATA_HELP = "a folder, annotation file or data.yaml, or its URL: COCO, YOLO, VOC, labelme, masks, CSV or Parquet"
_MODEL_HELP = "a run folder, RUN/best, a checkpoint, an export, or transformers' hf://NAME or saved folder"
_THRESHOLD_HELP = "a number, auto (each class's stored threshold), or a file of evaluate's --save-thresholds"
_TILE_HELP = "detect in overlapping tiles of this side; default: as in training; 0 takes each image whole"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # With arguments of its own this is a call from another program, whose allocator is not ours to change.
    if argv is None and (
        getattr(arguments, "device", None) == "xla" or (arguments.command == "demo" and not count_tpu_chips())
    ):
        keep_freed_memory()
    # Of the processes that torchrun starts on a host, only the first prints.
    is_quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    try:
        with (
            _log_to_stderr(logging.WARNING if is_quiet else logging.INFO),
            redirect_stdout(None if is_quiet else sys.stdout),
        ):
            return _run_command(vars(arguments))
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
    """This stores a flag's value, and only warns of a repeat, since scripts may rely on the last one winning."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given", set())
        if self.dest in given and (earlier := getattr(namespace, self.dest)) != value:
            print(_escaped(f"warning: {flag} is given twice. Using {value}, and not {earlier}."), file=sys.stderr)
        given.add(self.dest)
        setattr(namespace, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tpu-detection", description="Train and run object detectors on TPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation would stop working as soon as a new flag began the same way.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=name.replace("-", "_"))
        subparser.register("action", None, _Once)
        return subparser

    doctor = command("doctor", "Check the set-up and the chips, and print a report.")
    doctor.add_argument(
        "--device", choices=_DEVICES, help="default: a TPU, else XLA's CPU backend, else a GPU or the CPU"
    )
    doctor.add_argument("--benchmark", action="store_true", help="also time the standard step, and show our estimate")
    _add_json_flag(doctor)

    demo = command("demo", "Train on generated shapes, with nothing to download.")
    demo.add_argument("--out", type=_path, default="runs/quickstart", metavar="DIR", help="default: %(default)s")
    demo.add_argument("--max-steps", type=_count, metavar="N", help="end the run after N steps")
    _add_device_flags(demo, "xla, or a TPU if there is one")

    check = command("check-data", "Describe a data set, and list every problem in it.")
    check.add_argument("path", type=_place, help=_DATA_HELP)
    _add_json_flag(check)
    check.add_argument("--write-coco", type=_path, metavar="FILE", help="write all that was read as COCO JSON")
    check.add_argument("--preview", type=_path, metavar="DIR", help="draw some labelled images")
    _add_reading_flags(check)

    train = command("train", "Train a detector, score it, and write a report. Run it again to resume.")
    _add_data_flag(train)
    train.add_argument("--config", type=_place, metavar="FILE", help=f"{_CONFIG_HELP}; default: chosen from the data")
    train.add_argument("--out", type=_place, metavar="DIR", help="a folder or URL; default: a folder in runs/")
    train.add_argument("--overwrite", action="store_true", help="replace the run in --out, instead of resuming it")
    train.add_argument("--resume-from", type=_place, metavar="DIR", help="continue another run folder or checkpoint")
    train.add_argument("--max-hours", type=float, metavar="H", help="save and stop after this long")
    train.add_argument("--profile", action="store_true", help="save a trace of a few steps after warm-up, for XProf")
    train.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
    text = "the slice, as v6e-8. With --dry-run, plan for it on any machine"
    train.add_argument("--tpu", metavar="NAME", help=text)
    _add_setting_flags(train)
    _add_pixel_range_flag(train)
    _add_device_flags(train)
    _add_reading_flags(train)

    evaluate = command("evaluate", "Score a checkpoint or a results file, overall and for each class.")
    scored = evaluate.add_mutually_exclusive_group(required=True)
    scored.add_argument("--checkpoint", type=_place, metavar="DIR", help=_MODEL_HELP)
    scored.add_argument("--results", type=_path, metavar="FILE", help="COCO results, or a predictions.json")
    _add_data_flag(evaluate)
    evaluate.add_argument("--tile", type=int, metavar="SIZE", help=_TILE_HELP)
    evaluate.add_argument("--split", metavar="NAME", help="train, val, test or all; default: the validation images")
    _add_json_flag(evaluate)
    evaluate.add_argument("--save-results", type=_path, metavar="FILE", help="write the checkpoint's detections")
    evaluate.add_argument("--report", type=_path, metavar="FILE", help="write the report, as one HTML page")
    text = "how many likely label errors the report shows; default: 500; the CSV beside it has them all"
    evaluate.add_argument("--label-pictures", type=int, metavar="N", help=text)
    counted = evaluate.add_mutually_exclusive_group()
    text = f"count precision and recall at {_THRESHOLD_HELP}; default: the stored ones, else 0.5"
    counted.add_argument("--score-threshold", type=_threshold, metavar="X", help=text)
    text = "find the lowest thresholds that reach this precision, such as 0.9, overall and for each class"
    counted.add_argument("--target-precision", type=float, metavar="P", help=text)
    text = "write the thresholds with the best F1, or with that precision, for predict's --score-threshold"
    evaluate.add_argument("--save-thresholds", type=_path, metavar="FILE", help=text)
    _add_max_detections_flag(evaluate)
    _add_pixel_range_flag(evaluate)
    _add_device_flags(evaluate)
    _add_reading_flags(evaluate)

    compare = command("compare", "Score several models on the same images, and say which differences are real.")
    text = "two or more runs, checkpoints, exports or results files. The others are compared with the first"
    compare.add_argument("models", nargs="+", type=_place, metavar="MODEL", help=text)
    _add_data_flag(compare)
    compare.add_argument("--split", metavar="NAME", help="train, val, test or all; default: the validation images")
    compare.add_argument("--report", type=_path, metavar="FILE", help="also write the comparison as an HTML page")
    _add_json_flag(compare)
    _add_max_detections_flag(compare)
    _add_device_flags(compare)
    _add_reading_flags(compare)

    predict = command("predict", "Detect objects in images and videos, and write JSON and pictures.")
    predict.add_argument("images", nargs="+", metavar="IMAGES", help="files, folders or globs")
    predict.add_argument("--checkpoint", type=_place, required=True, metavar="DIR", help=_MODEL_HELP)
    predict.add_argument("--out", type=_path, default="predictions", metavar="DIR", help="default: %(default)s")
    text = f"keep the detections above {_THRESHOLD_HELP}; default: %(default)s"
    predict.add_argument("--score-threshold", type=_threshold, default=0.5, metavar="X", help=text)
    predict.add_argument("--tile", type=int, metavar="SIZE", help=_TILE_HELP)
    predict.add_argument("--save-labels", choices=("coco", "yolo"), help="also make --out a labelled data set")
    text = "with --save-labels, take every Nth frame of a video; default: one frame a second"
    predict.add_argument("--frame-stride", type=_count, metavar="N", help=text)
    _add_pixel_range_flag(predict)
    _add_device_flags(predict)

    export = command("export", "Write a checkpoint for another runtime, and check it there.")
    export.add_argument(
        "--checkpoint", type=_place, required=True, metavar="DIR", help="a run folder, RUN/best or hf://NAME"
    )
    export.add_argument("--format", choices=list(FORMATS), required=True, help="the runtime; litert is int8")
    export.add_argument("--out", type=_path, required=True, metavar="DIR", help="a new folder for the export")
    export.add_argument("--data", type=_place, metavar="PATH", help="images to check on; litert calibrates on them")
    export.add_argument("--overwrite", action="store_true", help="replace an export that is already in --out")

    offline = command("compile", "Estimate a step's memory and speed on a TPU, without needing one.")
    offline.add_argument("--config", type=_place, required=True, metavar="FILE", help=_CONFIG_HELP)
    offline.add_argument("--tpu", metavar="NAME", help="such as v4-8, v5e-8, v5p-8 or v6e-4; default: from the config")
    offline.add_argument("--mode", choices=("train", "infer"), default="train", help="default: %(default)s")
    offline.add_argument(
        "--images", type=_count, metavar="N", help="the data set's size, for the hours; default: COCO's"
    )
    _add_json_flag(offline)
    offline.add_argument("--save-hlo", type=_path, metavar="FILE", help="write one chip's step as StableHLO text")
    return parser


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")


def _add_data_flag(parser: argparse.ArgumentParser) -> None:
    text = f"{_DATA_HELP}. Repeat it to merge several by class name"
    parser.add_argument("--data", type=_place, action="append", required=True, metavar="PATH", help=text)


def _add_max_detections_flag(parser: argparse.ArgumentParser) -> None:
    text = "the most to score of one class in an image; COCO's is 100"
    parser.add_argument("--max-detections", type=_count, metavar="N", help=text)


def _add_pixel_range_flag(parser: argparse.ArgumentParser) -> None:
    text = "the values of black and white in images of over 8 bits, as 0 4095; default: from the training images"
    parser.add_argument("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help=text)


def _add_setting_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("settings, which override --config and the automatic choices").add_argument
    add(
        "--weights",
        type=_place,
        metavar="PATH",
        help="start from a run, torchvision export, .pth file, save_pretrained folder or hf://NAME",
    )
    add("--model", metavar="NAME", help="such as maskrcnn, d_fine_small or rf_detr_medium; see docs/models.md")
    add("--epochs", type=_count, metavar="N", help="the number of passes over the training images")
    add("--batch-size", type=_count, metavar="N", help="images in a step, on all chips together")
    add("--lr", type=float, metavar="X", help="the peak learning rate")
    add("--image-size", metavar="SIDE", help="the short side, as 512, or both sides, as 512x768")
    add("--tile", type=int, metavar="SIZE", help="cut large images into overlapping tiles of this side; 0 never does")
    add("--patience", type=_count, metavar="N", help="stop after N evaluations without a higher AP")
    add("--max-steps", type=_count, metavar="N", help="shorten the run to at most N steps")
    add("--seed", type=int, metavar="N", help="seeds the new weights, the data order and the augmentation")
    add("--set", type=_pair, action="extend", nargs="+", metavar="KEY=VALUE", help="set any key, as optimizer.ema=0.99")


def _add_device_flags(parser: argparse.ArgumentParser, default: str = "a TPU, else a GPU, else the CPU") -> None:
    parser.add_argument("--device", choices=_DEVICES, help=f"xla runs the TPU's graph on the CPU; default: {default}")
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), help="default: bf16 on a TPU, and to train on hardware that has it"
    )


def _add_reading_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the labels")
    group.add_argument("--format", choices=get_args(Format), help="the label format to read, if a folder holds several")
    group.add_argument("--encoding", metavar="NAME", help="the encoding of non-Unicode labels, such as cp1252 or gbk")
    group.add_argument("--keypoints", action="store_const", const=True, help="use the keypoint annotations")
    group.add_argument("--crowds-as-objects", action="store_true", help="read crowds as ordinary objects")
    group.add_argument("--boxes-as-masks", action="store_true", help="fill the box of an object without a mask")
    group.add_argument("--skip-bad-images", action="store_true", help="leave out missing and broken images")
    group.add_argument("--allow-losses", action="store_true", help="continue even if many labels cannot be read")
    group.add_argument("--yolo-rows", choices=get_args(YoloRows), help="what YOLO rows of more than five numbers hold")
    group.add_argument("--mask-values", choices=get_args(MaskValues), help="what a PNG mask's values stand for")
    text = "keep only these classes, as cat,dog. Rename or merge with old=new; * stands for the rest"
    group.add_argument("--classes", type=_items, action="extend", metavar="NAMES", help=text)
    text = "name a table's columns, as image=file,class=species,xywh=bbox"
    group.add_argument("--columns", type=_items, action="extend", metavar="ROLES", help=text)


def _run_command(flags: dict[str, Any]) -> int:
    """Call `run` in the command's module with its flags. Those that say how to read labels become `options`."""
    flags.pop("given", None)
    if "set" in flags:
        flags["settings"] = _unique("--set", flags.pop("set") or ())
    if "columns" in flags:
        if wrong := [item for item in flags["columns"] or () if "=" not in item]:
            raise InputError(f"--columns has {wrong[0]!r}. Write a role and a column's name, as in xywh=bbox.")
        flags["columns"] = _unique("--columns", map(_pair, flags["columns"] or ())) or None
        flags["options"] = ReadOptions(**{name: flags.pop(name) for name in vars(ReadOptions())})
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in a command's JSON.
        module = importlib.import_module(f"tpu_detection.commands.{flags.pop('command')}")
    return module.run(**flags)


def _items(text: str) -> list[str]:
    """Split a list at its commas. An item that holds a comma goes in double quotes."""
    if not (items := [item.strip() for item in next(csv.reader([text], skipinitialspace=True), []) if item.strip()]):
        raise argparse.ArgumentTypeError("the list is empty")
    return items


def _pair(text: str) -> tuple[str, str]:
    key, sign, value = (part.strip() for part in text.partition("="))
    if not (key and sign):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _unique(flag: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    values: dict[str, str] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key} twice, as {values[key]} and as {value}. Remove one.")
    return values


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _threshold(text: str) -> float | str:
    """Accept a number. Any other text is `auto` or a file."""
    try:
        return float(text)
    except ValueError:
        return _place(text)


def _path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL. Give a local path")
    return Path(_place(text))


def _place(text: str) -> str:
    """Accept a path or a URL."""
    if not text:  # An unset shell variable, which Path would read as the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def _escaped(message: str) -> str:
    """Escape control characters in a message, which could steer the terminal, and remove the secrets of its URLs."""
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
