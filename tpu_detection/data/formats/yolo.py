"""YOLO: a text file for each image, with a row for each object: a box, a polygon, or a box and keypoints."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tpu_detection.core.class_names import told_apart
from tpu_detection.core.records import KeypointSchema
from tpu_detection.data.formats import yolo_early
from tpu_detection.data.formats.yolo_layout import NAME_FILES, ROW_SIGNATURE, Layout, image_stem
from tpu_detection.data.formats.yolo_polygons import LongRow, check_polygons
from tpu_detection.data.formats.yolo_rows import fields_of, may_end_in_track, set_geometry, without_track
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.discovery import Source, fold
from tpu_detection.data.reading.keypoints import PERSON_SIGMAS, check_keypoint_count, keypoint_schema
from tpu_detection.data.reading.limits import CLASSES
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import Draft, DraftImage, DraftObject

_CONFIG_SIGNATURE = re.compile(r"""(^|[{,\r])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_YAML = (".yaml", ".yml")


def find(source: Source, options: ReadOptions) -> list[Path]:
    """Return the data.yaml, or some of the label files if there is none."""
    above = [] if source.is_file else [file for file in source.nearby(*_YAML) if file.parent == source.root]
    configs = [
        file
        for file in source.given(*_YAML) or above
        if fold(file.stem) == "data" or _CONFIG_SIGNATURE.search(parsing.peek(file))
    ]
    if configs or source.is_file:
        return configs
    texts = (file for file in source.given(".txt") if source.images.with_stem(image_stem(file.stem)))
    heads = ((file, head) for file in texts if (head := parsing.peek(file, 1024).strip()))
    return [file for file, head in itertools.islice(heads, 20) if ROW_SIGNATURE.search(head)]


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    draft = Draft()
    config_file = _only_config(files) if files[0].suffix.lower() in _YAML else None
    with problems.at(config_file or source.path):
        config = parsing.as_dict(parsing.read_yaml(config_file), "the file") if config_file else {}
        names = _names(config, source)
        draft.keypoints, values_a_keypoint = _keypoints(config)
        keypoint_shape = (len(draft.keypoints.names), values_a_keypoint) if draft.keypoints else None
        rows = _Rows(names, keypoint_shape, options, problems)
        for image in Layout(source, config_file, problems, options.early_rules).images(config):
            draft.images.append(image)
            if image.path not in (None, image.label_file):
                with problems.at(image.label_file):
                    rows.read(image)
        rows.review()
        if not names:
            names, draft.lacks_names = {index: str(index) for index in sorted(rows.used)}, True
            fault = Fault("The classes have no names, so their numbers are used", "List them in classes.txt")
            problems.warn(fault, source.path)
        draft.classes = list(names.values())
        ids = {name: index for index, name in names.items()}
        draft.category_ids = {image.split: ids for image in draft.images}
    return draft


def _only_config(files: list[Path]) -> Path:
    def rank(file: Path) -> tuple[int, bool]:
        return len(file.parts), fold(file.stem) not in ("data", "dataset")

    first, *others = sorted(files, key=rank)
    if others and rank(others[0]) == rank(first):
        raise Fault("Several YAML files describe a data set", "Give the path of one", f"{first} and {others[0]}")
    return first


def _names(config: dict, source: Source) -> dict[int, str]:
    """Return the class names by index, or nothing if no file lists them."""
    count = parsing.whole_number(config["nc"], "nc") if config.get("nc") else None
    listed = config.get("names") or _listed_names(source)
    if not listed and count and count <= CLASSES:
        listed = [str(index) for index in range(count)]
    pairs = listed.items() if isinstance(listed, dict) else enumerate(parsing.as_list(listed, "names"))
    names = {parsing.whole_number(key, "a class's index"): parsing.class_name(name, "a class") for key, name in pairs}
    if count is not None and count != len(names):
        raise Fault("nc is not the number of names", "Fix one of the two", f"nc is {count}, with {len(names)} names")
    return told_apart(dict(sorted(names.items())))


def _listed_names(source: Source) -> list[str]:
    texts = source.nearby(".txt", ".labels")
    files = source.nearby(".names") + [file for file in texts if fold(file.name) in NAME_FILES]
    lists = {tuple(line for _, line in parsing.read_lines(file)): file for file in files}
    longest = max(lists, key=len, default=())
    # labelImg leaves a classes.txt in each folder, and appends to it as classes appear.
    for names, file in lists.items():
        if names != longest[: len(names)]:
            raise Fault("Two lists of classes disagree", "Remove the wrong one", f"{file} and {lists[longest]}")
    return list(longest)


def _keypoints(config: dict) -> tuple[KeypointSchema | None, int]:
    if not config.get("kpt_shape"):
        return None, 0
    shape = [parsing.whole_number(side, "kpt_shape") for side in parsing.as_list(config["kpt_shape"], "kpt_shape")]
    if len(shape) != 2 or shape[1] not in (2, 3):
        raise Fault("kpt_shape is not [keypoints, 2] or [keypoints, 3]", EXPORT_AGAIN, show(shape))
    check_keypoint_count(shape[0])
    stated = {"flip_order": config.get("flip_idx"), "sigmas": config.get("kpt_oks_sigmas")}
    names = config.get("kpt_names")
    if names := next(iter(names.values()), None) if isinstance(names, dict) else names:
        names = [parsing.class_name(name, "a keypoint's name") for name in parsing.as_list(names, "kpt_names")]
        if len(names) != shape[0]:
            raise Fault("kpt_names does not fit kpt_shape", EXPORT_AGAIN, f"{len(names)} names for {shape[0]}")
    schema = keypoint_schema(names or [str(number) for number in range(1, shape[0] + 1)], **stated)
    if not names and schema.flip_order == keypoint_schema([*PERSON_SIGMAS]).flip_order:
        schema = keypoint_schema([*PERSON_SIGMAS], **stated)
    return schema, shape[1]


@dataclass
class _Rows:
    """Reads the label files, and gathers what only all their rows together show."""

    names: dict[int, str]
    keypoint_shape: tuple[int, int] | None
    options: ReadOptions
    problems: Problems
    used: set[int] = field(default_factory=set)
    long_rows: list[LongRow] = field(default_factory=list)
    has_tracks: bool = False

    def read(self, image: DraftImage) -> None:
        file, ledger = image.label_file, self.problems.ledger
        lines = parsing.read_lines(file)
        ledger.see(file, len(lines))
        for number, line in lines:
            record = f"line {number}"
            if row := line.partition("#")[0].strip():
                with self.problems.at(file, record):
                    image.objects.append(self._object(row, file, record))
            elif ROW_SIGNATURE.match(line.lstrip("# ")):
                self.problems.drop(Fault("A row behind a # was left out", "Remove the # or the row"), file, record)
            else:
                ledger.pass_over(file)

    def review(self) -> None:
        if self.options.early_rules and not self.options.yolo_rows:
            yolo_early.drop_first_tracks(self.long_rows, self.has_tracks)
        elif self.options.yolo_rows in (None, "tracked"):
            check_polygons(self.long_rows, self.options.yolo_rows == "tracked", self.problems)

    def _object(self, row: str, file: Path, record: str) -> DraftObject:
        first, *fields = fields_of(row)
        index, names = parsing.whole_number(first, "the class"), self.names
        if index not in names and (names or index < 0):
            detail = f"{index}, where they are {min(names)} to {max(names)}" if names else str(index)
            remedy = "Add it to the names in data.yaml, or without those to classes.txt. They count from 0"
            raise Fault("A class is not among the names", remedy, detail)
        own: Sequence[str] = fields
        if self.options.yolo_rows in ("tracked", "tracked-polygons"):
            own = without_track(fields, self.keypoint_shape)
        elif self.options.early_rules:
            own = yolo_early.without_track(fields, self.keypoint_shape)
        item, values = DraftObject(record, names.get(index, str(index))), parsing.numbers(list(own), "the row")
        set_geometry(item, values, self.keypoint_shape)
        self.used.add(index)
        self.has_tracks |= len(own) < len(fields)
        if item.segmentation and (len(own) == len(fields) or not self.options.early_rules):
            self.long_rows.append(LongRow(file, item, values, may_end_in_track(own)))
        return item
