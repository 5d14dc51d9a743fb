"""The class masks that lie beside instance masks, as in VOC's layout, and the names of their values."""

from pathlib import Path

import numpy as np

from tpu_detection.core.class_names import told_apart
from tpu_detection.core.records import Rle
from tpu_detection.core.rle import crop_of
from tpu_detection.data.pixels.images import open_image, orientation_of, upright
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.discovery import Source, fold, words
from tpu_detection.data.reading.problems import Fault, show_size

_FOLDER_WORDS = {"class", "classes", "semantic", "category"}
_NAME_LISTS = ("class_names.txt", "classes.txt", "labels.txt")
_BACKGROUND = ("background", "_background_", "__ignore__")


def is_class_mask(file: Path, source: Source) -> bool:
    folders = [set(words(part)) for part in file.parts[len(source.root.parts) : -1]]
    return any(each & _FOLDER_WORDS and not each & {"images", "image"} for each in folders)


class ClassMasks:
    def __init__(self, source: Source) -> None:
        self._by_colour: dict[tuple[int, ...], str] = {}
        self._by_index: list[str] = []
        for file in source.nearby(".txt"):
            if fold(file.name) == "labelmap.txt":  # CVAT's: name:r,g,b:parts:actions
                rows = [line.rsplit(":", 3) for _, line in parsing.read_lines(file) if line[0] != "#"]
                for name, colour, *_ in (row for row in rows if len(row) > 1 and row[1]):
                    values = tuple(parsing.whole_number(each, "a colour") for each in colour.split(","))
                    self._by_colour[values] = parsing.class_name(name, "a class")
            elif fold(file.name) in _NAME_LISTS:
                names = [parsing.class_name(line, "a class") for _, line in parsing.read_lines(file)]
                names = parsing.class_names(name for name in names if name.lower() not in _BACKGROUND)
                self._by_index = ["background", *names]  # 0 is the background, whether or not it is listed.
        self._by_colour |= told_apart(
            {key: name for key, name in self._by_colour.items() if name.lower() not in _BACKGROUND}
        )
        self.names = [name for name in self._by_colour.values() or self._by_index if name.lower() not in _BACKGROUND]

    def classes_of(self, file: Path, instances: list[Rle]) -> list[str]:
        """Return the class that covers most of each instance."""
        with open_image(file) as image:
            image = upright(image, orientation_of(image))
            values, colours = np.asarray(image), np.asarray(image.convert("RGB"))
        names = []
        for mask in instances:
            if tuple(mask["size"]) != values.shape[:2]:
                detail = f"{file} is {show_size((values.shape[0], values.shape[1]))}"
                raise Fault("A class mask's size is not its instance mask's", parsing.EXPORT_AGAIN, detail)
            inside, top, left = crop_of(mask)
            window = np.s_[top : top + inside.shape[0], left : left + inside.shape[1]]
            own = (values if values.ndim == 2 else colours)[window][inside]
            _, firsts, counts = np.unique(own, axis=0, return_index=True, return_counts=True)
            most = firsts[counts.argmax()]
            names.append(self._name(own[most], tuple(colours[window][inside][most].tolist())))
        return names

    def _name(self, value: np.ndarray, colour: tuple[int, ...]) -> str:
        if colour in self._by_colour:
            return self._by_colour[colour]
        if value.ndim == 0 or len(set(colour)) == 1:
            index, listed = int(value.flat[0]), self._by_index or list(self._by_colour.values())
            return listed[index] if index < len(listed) else str(index)
        return "#{:02x}{:02x}{:02x}".format(*colour)
