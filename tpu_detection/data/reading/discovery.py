"""The files of a data set: which there are, which split each is in, and which one a label means."""

import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from tpu_detection.data.pixels.images import IMAGE_SUFFIXES, PICTURE_SUFFIX
from tpu_detection.data.reading import limits
from tpu_detection.data.reading.parsing import peek
from tpu_detection.data.reading.predicted import without_saved_labels
from tpu_detection.data.reading.problems import Fault
from tpu_detection.storage.ownership import is_preview

MISSING = "The image is missing"
NEARBY_DEPTH = 4
UNSPLIT = "all"
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SPLIT_VALUES = {
    **SPLIT_WORDS,
    "trainval": "train",
    **dict.fromkeys(["dev", "development", "eval", "evaluation", "validate"], "val"),
    **dict.fromkeys(["holdout", "heldout"], "test"),
}
LABEL_WORDS = {"ann", "anns", "annotation", "annotations", "label", "labels", "json", "jsons", "xml", "xmls"}
PART_WORDS = LABEL_WORDS | {"image", "images", "img", "imgs", "photos", "mask", "masks", "segmentation", "gt"}
"""These words occur in the names of folders that hold a set's images or its labels."""
# What else a split's folder may be called: `obj_train_data` is a split, and `test_tubes` is not.
_FILLER_WORDS = LABEL_WORDS | {"image", "images", "img", "imgs", "mask", "masks", "set", "data", "obj", "coco"}
_UNREAD_IMAGES = (".dcm", ".dicom", ".heic", ".heif", ".npy", ".nii", ".svs", ".exr", ".dng", ".cr2", ".nef", ".jxl")
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "node_modules", "site-packages"}


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str) -> str:
    """Return the split that a name such as `instances_val2017` mentions."""
    splits = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else UNSPLIT


def named_split(name: str) -> str | None:
    """Return the split that a table or a Hugging Face data set means by a word such as `dev` or `val2017`."""
    return _SPLIT_VALUES.get(re.sub(r"[\W\d_]|set$", "", name.casefold()))


@lru_cache(maxsize=4096)
def _split_of_folder(name: str) -> str:
    return split_in(name) if set(words(name)) <= _FILLER_WORDS | SPLIT_WORDS.keys() else UNSPLIT


def fold(name: str) -> str:
    """Normalise a file name as Windows and macOS do to compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def path_parts(name: str) -> list[str]:
    """Split a path that was written on any system."""
    return [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")]


class Source:
    """The path that the user gave, and the files around it."""

    def __init__(
        self, path: Path, root: Path | None = None, *, takes_all_labels: bool = False, unrelated: Collection[Path] = ()
    ) -> None:
        """Look at the files around `path`.

        root: the folder of the whole data set, if `path` is only a part of it.
        takes_all_labels: whether to read label files outside `path` too.
        unrelated: the folders in `root` that are not searched.
        """
        self.path = Path(os.path.abspath(path))
        self.is_file = self.path.is_file()
        folder = self.path.parent if self.is_file else self.path
        self.root = root or (folder.parent if _holds_only_labels(folder) else folder)
        self.is_part, self._takes_all_labels, self._unrelated = root is not None, takes_all_labels, unrelated

    @cached_property
    def _by_suffix(self) -> dict[str, list[Path]]:
        groups = defaultdict(list)
        # A root that the user did not name may be as large as a home folder.
        files = walk(self.root, None if self.root == self.path else NEARBY_DEPTH, self._unrelated)
        for file in without_saved_labels(files, self.root):
            groups[file.suffix.lower()].append(file)
        return groups

    def nearby(self, *suffixes: str) -> list[Path]:
        return [file for suffix in suffixes for file in self._by_suffix.get(suffix, ())]

    def given(self, *suffixes: str) -> list[Path]:
        """The files at or under the user's path."""
        if self.is_file:
            return [self.path] if self.path.suffix.lower() in suffixes else []
        if self.root == self.path or self._takes_all_labels:
            return self.nearby(*suffixes)
        return [file for file in walk(self.path) if file.suffix.lower() in suffixes]

    @cached_property
    def images(self) -> "FileIndex":
        return FileIndex(self, self.nearby(*IMAGE_SUFFIXES))

    def absent_image(self, name: str, detail: str) -> Fault:
        """Return the error for a name that fits no image. It says so if the image is there in another format."""
        name = fold("".join(path_parts(name)[-1:]))
        stem = os.path.splitext(name)[0]
        if file := self._unread_images.get(name) or self._unread_images.get(stem):
            return Fault("The image is in a format that is not read", "Convert it to PNG, TIFF or JPEG", str(file))
        if self.root != self.path and (file := self._deep_images.get(name) or self._deep_images.get(stem)):
            cause = f"The image lies more than {NEARBY_DEPTH} folders below the labels"
            return Fault(cause, "Give the folder that holds both", str(file))
        remedy = "Restore it" if name.isascii() else "Restore it, or if its name looks wrong save the labels as UTF-8"
        return Fault(MISSING, remedy, detail)

    @cached_property
    def _unread_images(self) -> dict[str, Path]:
        others = self.nearby(*self._by_suffix.keys() - {"", *IMAGE_SUFFIXES})
        by_name = {fold(file.name): file for file in others}
        return by_name | {fold(file.stem): file for file in self.nearby(*_UNREAD_IMAGES)}

    @cached_property
    def _deep_images(self) -> dict[str, Path]:
        """The images far below the root. They are sought only if none is near, as the root may be a home folder."""
        files = () if self.images.files else walk(self.root, 2 * NEARBY_DEPTH, self._unrelated)
        return {fold(file.stem): file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}

    def split_of(self, file: Path) -> str:
        """Return the split that the nearest folder above the file, within the data set, is named after."""
        splits = map(_split_of_folder, reversed(file.parts[len(self.root.parts) : -1]))
        return next((split for split in splits if split != UNSPLIT), UNSPLIT)

    def split_of_table(self, file: Path) -> str:
        """Return the split of a file that labels many images, from its name or folder. A file given alone has none."""
        if self.is_file:
            return UNSPLIT
        return split if (split := split_in(file.stem)) != UNSPLIT else self.split_of(file)


class FileIndex:
    """Finds files by the names that labels give them, which may be paths on another machine."""

    def __init__(self, source: Source, files: Iterable[Path]) -> None:
        self.source = source
        self.files = list(files)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for file in self.files:
            self._by_stem[fold(file.stem)].append(file)

    @cached_property
    def _by_number(self) -> dict[str, list[Path]]:
        numbered = defaultdict(list)
        for file in (file for file in self.files if file.stem.isdecimal()):
            numbered[file.stem.lstrip("0") or "0"].append(file)
        return numbered

    def with_stem(self, stem: str) -> Sequence[Path]:
        return self._by_stem.get(fold(stem), ())

    def find(self, name: str, label_file: Path, split: str = UNSPLIT) -> Path | None:
        """Return the file that `name` means in `label_file`. Its suffix may be missing, or have changed."""
        for spelling in dict.fromkeys([name, unquote(name), unquote(name.partition("?")[0])]):
            if not (parts := path_parts(spelling)):
                continue
            files = self._named(parts[-1], label_file)
            if len(files) == 1 and fold(files[0].name) == fold(parts[-1]) and len(parts) == 1:
                return files[0]
            for base in (label_file.parent, self.source.root):
                if os.path.isfile(exact := os.path.normpath(base.joinpath(*parts))):
                    return Path(exact)
            if os.path.isabs(spelling) and os.path.isfile(spelling) and not files:
                return Path(spelling)
            if files:
                return self._likeliest(files, parts, label_file, split)
        return None

    def _named(self, name: str, label_file: Path) -> list[Path]:
        files = self.with_stem(os.path.splitext(name)[0])
        files = [file for file in files if fold(file.name) == fold(name)] or [
            *(self.with_stem(name) or (files if name.lower().endswith(IMAGE_SUFFIXES) else ()))
        ]
        # A spreadsheet takes 000001 for a number, and pandas writes that as 1.0.
        is_table = label_file.suffix.lower() in (".csv", ".tsv")
        if is_table and not files and (number := re.fullmatch(r"(0|[1-9]\d*)(\.0)?", name)):
            files = self._by_number.get(number[1], [])
        # valid/1.jpg is no stand-in for a missing train/1.jpg.
        if (home := self.source.split_of(label_file)) == UNSPLIT:
            return files
        return [file for file in files if self.source.split_of(file) in (home, UNSPLIT)]

    def _likeliest(self, files: list[Path], parts: list[str], label_file: Path, split: str) -> Path:
        def likelihood(file: Path) -> tuple[int, ...]:
            return (
                _shared(map(fold, reversed(file.parts[:-1])), map(fold, reversed(parts[:-1]))),
                self.source.split_of(file) == split,
                _shared(file.parts, label_file.parts),
                _shared(reversed(file.parts[:-1]), reversed(label_file.parts[:-1])),
                file.parent == label_file.parent,
                is_image_folder(file.parent.name),
                parts[-1] in (file.name, file.stem),
            )

        best = max(map(likelihood, files))
        tied = [file for file in files if likelihood(file) == best]
        if len(tied) > 1:
            raise Fault("Several files fit one name", "Remove or rename the wrong one", f"{tied[0]} and {tied[1]}")
        return tied[0]


def label_files(source: Source, suffix: str, signature: re.Pattern[str]) -> list[Path]:
    """List the label files of a format with one for each image, including any too damaged to show its signature."""
    candidates = source.given(suffix)
    found = {file for file in candidates if signature.search(peek(file))}
    folders = {file.parent for file in found}
    return [
        file for file in candidates if file in found or (file.parent in folders and source.images.with_stem(file.stem))
    ]


def is_image_folder(name: str) -> bool:
    return not {"image", "images", "img", "imgs", "data"}.isdisjoint(words(name))


def _shared(first: Iterable[str], second: Iterable[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _holds_only_labels(folder: Path) -> bool:
    """True if the images must be looked for beside the folder. A PNG in it may be a mask."""
    if not words(folder.name) or not set(words(folder.name)) <= LABEL_WORDS | {"mask", "masks"}:
        return False
    images = (file for file in walk(folder, NEARBY_DEPTH) if file.suffix.lower() in IMAGE_SUFFIXES)
    return all(file.suffix.lower() == ".png" and not is_image_folder(file.parent.name) for file in images)


def walk(root: Path, depth: int | None = None, skipped: Collection[Path] = (), *, odd_ones: bool = False) -> list[Path]:
    """List the visible files under `root` in a fixed order. Follow links, except those that lead back up.

    odd_ones: whether to list broken links, pipes and devices too.
    """
    files: list[Path] = []
    pending: deque[tuple[Path, tuple[str, ...]]] = deque([(root, ())])
    visited = 0
    while pending:
        folder, above = pending.popleft()
        real = os.path.join(os.path.realpath(folder), "")
        if folder in skipped or len(above) - 1 == depth or any(ancestor.startswith(real) for ancestor in above):
            continue
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError:
            continue  # Such as lost+found. An image that it hides is reported as missing.
        visited += len(entries)
        if len(above) > limits.FOLDER_DEPTH or visited > limits.FILES:
            cause = f"The folder is over the limit of {limits.FOLDER_DEPTH} levels or {limits.FILES:,} files"
            raise Fault(cause, "Give the data set's own folder", f"at {folder}")
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _CLUTTER or entry.name.endswith(PICTURE_SUFFIX):
                continue
            if is_preview(folder, entry.name):
                continue
            is_link = entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():
                pending.append((folder / entry.name, (*above, real)))
            elif odd_ones or (os.path.isfile(entry) if is_link else entry.is_file()):
                files.append(folder / entry.name)
    return files
