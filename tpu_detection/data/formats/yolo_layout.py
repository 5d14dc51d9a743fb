"""Where a YOLO set keeps its images and labels, also after it has moved since data.yaml was written."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from tpu_detection.data.pixels.images import IMAGE_SUFFIXES
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.discovery import (
    SPLIT_WORDS,
    UNSPLIT,
    Source,
    fold,
    is_image_folder,
    path_parts,
    split_in,
    walk,
    words,
)
from tpu_detection.data.reading.ledger import is_most, is_much
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import DraftImage
from tpu_detection.wording import counted

NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
ROW_SIGNATURE = re.compile(r"^[ \t]*\d[\d.]*([ \t,;]+[-+\d.e]+){4}", re.MULTILINE)
_BACKGROUND_WORDS = {"background", "backgrounds", "bg", "negative", "negatives", "neg", "empty"}


def image_stem(label_stem: str) -> str:
    """Remove the image's suffix, which some scripts keep, as in a.jpg.txt."""
    stem, suffix = os.path.splitext(label_stem)
    return stem if suffix.lower() in IMAGE_SUFFIXES else label_stem


class Layout:
    def __init__(self, source: Source, config_file: Path | None, problems: Problems, early_rules: bool) -> None:
        """Under the early rules, a.jpg.txt does not hold the labels of a.jpg."""
        self._source, self._problems, self._early_rules = source, problems, early_rules
        self._has_lost_split = False
        self._config_file = config_file or source.path
        self._home = config_file.parent if config_file else source.root
        self._label_files: dict[Path, dict[str, Path]] = {}
        self._label_folders: dict[Path, list[Path]] = {}

    def images(self, config: dict) -> list[DraftImage]:
        """Return each image with its label file. An image without one counts as its own label file."""
        images = list(self._images(config))
        self._note_bare_images(images)
        self._note_spare_labels(images)
        return images

    def _note_bare_images(self, images: list[DraftImage]) -> None:
        """Report images without labels, except in a test split or a folder whose name says that it has no objects."""
        paths = [(image.split, image.path, image.path == image.label_file) for image in images if image.path]
        counts = Counter(path.parent for _, path, _ in paths)
        bare = Counter(path.parent for _, path, is_bare in paths if is_bare)
        splits = {path.parent: split for split, path, _ in paths}
        sizes = Counter(split for split, _, _ in paths)
        unexplained = {each for each in bare if splits[each] != "test" and not _BACKGROUND_WORDS & {*words(each.name)}}
        in_split = Counter(splits[folder] for folder in bare.elements() if folder in unexplained)
        for folder, count in bare.items():
            remedy = "If they show objects, check where their labels lie. An empty label file marks a background"
            fault = Fault("Images without a label file were read as background", remedy)
            is_bare, is_mostly_bare = count == counts[folder], is_most(count, counts[folder])
            weighs = is_much(in_split[splits[folder]], sizes[splits[folder]])
            is_lost = (is_bare and is_mostly_bare) or (weighs and (is_bare or is_mostly_bare))
            report = self._problems.lose if is_lost and folder in unexplained else self._problems.warn
            report(fault, folder, f"{count:,} of {counts[folder]:,} images")

    def _note_spare_labels(self, images: list[DraftImage]) -> None:
        """Report label files that match no image, except those of images that data.yaml leaves out."""
        taken = {image.label_file for image in images}
        used = {file.parent for file in taken if file.suffix.lower() == ".txt"}
        bare = {fold(image.path.stem) for image in images if image.path and image.path == image.label_file}

        def is_lost(file: Path) -> bool:
            stem = image_stem(file.stem)
            return self._has_lost_split or fold(stem) in bare or not self._source.images.with_stem(stem)

        spare = {
            folder: [file for file in self._labels_in(folder).values() if file not in taken]
            for folder in self._row_folders
            if folder not in used
        }
        lost = {folder: sum(map(is_lost, files)) for folder, files in spare.items()}
        count = sum(lost.values())
        is_fatal = is_much(count, count + len(taken) - len(bare)) or (self._has_lost_split and count > 0)
        remedy = "Check its place, and train, val and test in data.yaml"
        fault = Fault("A folder of label files belongs to none of the images", remedy)
        for folder, files in spare.items():
            report = self._problems.lose if is_fatal and lost[folder] else self._problems.warn
            if files:
                report(fault, folder, f"{counted(len(files), 'file')}, such as {files[0].name}")

    @cached_property
    def _row_folders(self) -> list[Path]:
        """The folders that hold label files."""
        folders = dict.fromkeys(file.parent for file in self._source.nearby(".txt"))
        heads = {
            each: (parsing.peek(file, 256) for file in islice(self._labels_in(each).values(), 20)) for each in folders
        }
        return [folder for folder in folders if any(map(ROW_SIGNATURE.search, heads[folder]))]

    @cached_property
    def _stems(self) -> dict[Path, set[str]]:
        """The stems of each folder's images."""
        stems = defaultdict(set)
        for file in self._source.images.files:
            stems[file.parent].add(fold(file.stem))
        return stems

    @cached_property
    def _adopted(self) -> dict[Path, Path]:
        """Maps each image folder without labels in the usual places to the nearest unused folder with its names."""

        def has_labels(images: Path, labels: Path) -> bool:
            return not self._stems[images].isdisjoint(self._labels_in(labels))

        usual = {each: [f for f in self._usual_folders(each) if has_labels(each, f)] for each in list(self._stems)}
        taken = {folder for folders in usual.values() for folder in folders}
        pairs = sorted(
            (-len(os.path.commonpath([images, labels])), images.name != labels.name, images, labels)
            for images in usual
            for labels in self._row_folders
            if not usual[images] and labels not in taken and has_labels(images, labels)
            if self._source.split_of(labels / "_") in (UNSPLIT, self._source.split_of(images / "_"))
        )
        adopted: dict[Path, Path] = {}
        for *_, images, labels in pairs:
            rivals = (other for other, own in adopted.items() if own == labels)
            if images not in adopted and all(self._stems[images].isdisjoint(self._stems[other]) for other in rivals):
                adopted[images] = labels
        return adopted

    def _images(self, config: dict) -> Iterator[DraftImage]:
        entries = {SPLIT_WORDS[key]: value for key, value in config.items() if key in SPLIT_WORDS and value}
        entries = entries or {  # Darknet's lists.
            SPLIT_WORDS[fold(file.stem)]: file.name
            for file in self._source.nearby(".txt")
            if file.parent == self._home and fold(file.stem) in SPLIT_WORDS
        }
        if not entries:
            yield from self._in_folders(self._unlisted_images(), None)
        unknown = (value for key, value in config.items() if key not in (*SPLIT_WORDS, "path", "names"))
        places = (path_parts(value) for value in unknown if isinstance(value, str))
        self._has_lost_split = any(parts and _descend(self._home, parts) in self._stems for parts in places)
        seen: dict[Path, str] = {}
        for split in sorted(entries, key=["train", "val", "test"].index):
            for entry in entries[split] if isinstance(entries[split], list) else [entries[split]]:
                if not (location := self._locate(split, entry, config.get("path"))):
                    continue
                if location in seen:
                    fault = Fault("A split repeats another, and was not used", "Give it its own images", str(location))
                    self._problems.warn(fault, self._config_file, f"{split}, as {seen[location]}")
                elif location.is_dir():
                    files = [file for file in walk(location) if file.suffix.lower() in IMAGE_SUFFIXES]
                    yield from self._in_folders(files, split)
                elif location.suffix.lower() in IMAGE_SUFFIXES:
                    yield _image(self._label_of(location) or location, split, location.name, location)
                else:
                    yield from self._listed(location, split)
                seen.setdefault(location, split)

    def _unlisted_images(self) -> list[Path]:
        """Return the images in folders that have labels."""
        images = self._source.images.files
        labelled = {file.parent for file in images if self._label_of(file)}
        return [file for file in images if file.parent in labelled]

    def _locate(self, split: str, entry: object, root: object) -> Path | None:
        if not isinstance(entry, str):
            raise Fault("A split is not a path", parsing.EXPORT_AGAIN, f"{split} is {show(entry)}")
        if entry in ("null", "~", "None"):
            return None
        parts = path_parts(entry)
        stated = self._home / (root if isinstance(root, str) else "").replace("\\", "/") / entry.replace("\\", "/")
        stated = Path(os.path.normpath(stated))
        # The copy beside data.yaml comes first: the stated path may be the original of a copied set.
        tails = [parts]
        if re.match(r"[\\/~]|\.\.|[A-Za-z]:", entry) or len(parts) > 2:
            named = split_in("/".join(parts[-2:]))
            tails = [parts[start:] for start in range(len(parts)) if split_in("/".join(parts[start:][-2:])) == named]
        found = (_descend(self._home, tail) for tail in tails if tail or entry.startswith("."))
        local = next(filter(None, found), None)
        if stated == stated.parent or not os.path.exists(stated):
            if local is None:
                detail = f"{show(entry)} is not in {self._home}, nor at {stated}"
                report = self._problems.error if split == "train" else self._problems.warn
                self._has_lost_split |= split != "test"
                report(Fault("A split's images were not found", "Fix its path", detail), self._config_file, split)
            return local
        if local and not local.samefile(stated):
            fault = Fault("A split was read from beside this file, not from the path in it", "Remove the wrong copy")
            self._problems.warn(fault, self._config_file, f"{local}, not {stated}")
        return local or stated

    def _in_folders(self, files: list[Path], split: str | None) -> Iterator[DraftImage]:
        labels = {file: self._label_of(file) for file in files}
        for file, label in labels.items():
            yield _image(label or file, split or self._source.split_of(file), file.name, file)
        claimed = set(labels.values())
        for folder in dict.fromkeys(other for file in files for other in self._folders_for(file.parent)):
            for stem, label in self._labels_in(folder).items():
                # A folder of labels may serve several of images.
                is_shared = any(self._label_of(each) == label for each in self._source.images.with_stem(stem))
                if label not in claimed and not is_shared and self._holds_rows(label):
                    orphan = _image(label, split or self._source.split_of(label), label.stem, None)
                    orphan.fault = self._source.absent_image(label.stem, "only its label file is there")
                    yield orphan

    def _holds_rows(self, file: Path) -> bool:
        head = parsing.peek(file, 256)
        return bool(re.match(r"\s*\d+\s+[\d.]", head) or (not self._early_rules and ROW_SIGNATURE.search(head)))

    def _listed(self, listing: Path, split: str) -> Iterator[DraftImage]:
        for name in dict.fromkeys(line for _, line in parsing.read_lines(listing)):
            with self._problems.at(listing, name):
                file = self._source.images.find(name, listing, split)
                yield _image((self._label_of(file) or file) if file else listing, split, name, file)

    def _label_of(self, image: Path) -> Path | None:
        candidates = (self._labels_in(folder).get(fold(image.stem)) for folder in self._folders_for(image.parent))
        return next(filter(None, candidates), None)

    def _folders_for(self, folder: Path) -> list[Path]:
        return [self._adopted[folder]] if folder in self._adopted else self._usual_folders(folder)

    def _usual_folders(self, folder: Path) -> list[Path]:
        """Return where a folder's labels may be: under `labels` in place of `images`, or among the images."""
        if folder not in self._label_folders:
            parts = folder.parts
            swaps = (
                _descend(Path(*parts[:index]), [name, *parts[index + 1 :]])
                for index in range(len(parts) - 1, 0, -1)
                if is_image_folder(parts[index]) and Path(*parts[: index + 1]) not in (self._home, *self._home.parents)
                for name in ("labels", "annotations")
            )
            self._label_folders[folder] = [*filter(None, [*swaps, folder, _descend(folder, ["labels"])])]
        return self._label_folders[folder]

    def _labels_in(self, folder: Path) -> dict[str, Path]:
        if folder not in self._label_files:
            names = [name for name in _names_in(folder) if fold(name).endswith(".txt") and fold(name) not in NAME_FILES]
            files = {fold(name[:-4]): folder / name for name in names}
            if not self._early_rules:
                for stem in [stem for stem in files if image_stem(stem) not in files]:
                    if not self._source.images.with_stem(stem):
                        files[image_stem(stem)] = files.pop(stem)
            self._label_files[folder] = files
        return self._label_files[folder]


def _image(label_file: Path, split: str, name: str, path: Path | None) -> DraftImage:
    return DraftImage(label_file, split, (name,), path, in_fractions=True)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def _descend(folder: Path, parts: list[str]) -> Path | None:
    """Follow a path from `folder` as Windows would, ignoring case."""
    for part in parts:
        if part == "..":
            return None
        if not os.path.exists(folder / part):
            part = next((name for name in _names_in(folder) if fold(name) == fold(part)), "")
        if not part:
            return None
        folder /= part
    return folder
