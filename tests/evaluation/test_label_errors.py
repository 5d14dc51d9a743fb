import csv
import io
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.evaluation.scenes import HEIGHT, WIDTH, found, split_of, thing
from tpu_detection.data.formats.csv_table import is_table
from tpu_detection.data.options import ReadOptions
from tpu_detection.errors import InputError
from tpu_detection.evaluation.label_errors.csv_file import is_unedited, label_errors_csv, write_label_errors
from tpu_detection.evaluation.label_errors.ranking import rank_label_errors
from tpu_detection.evaluation.label_errors.review import close_up, review_labels
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.pages import write_page
from tpu_detection.storage.location import Location

CAT, DOG, BIRD = 1, 2, 3
CLASSES = ("cat", "dog", "bird")


@cache
def good_images(dog_score):
    """Return 30 images in which the model finds a cat and a dog, and has a faint false alarm of each."""
    labels, results = {}, {}
    for image, share in enumerate(np.linspace(0.9, 1.1, 30).tolist(), 1):
        labels[image] = [thing(CAT, 0, 0), thing(DOG, 20, 0)]
        results[image] = [found(CAT, 0, 0, score=0.9 * share), found(DOG, 20, 0, score=dog_score * share)]
        results[image] += [found(CAT, 0, 40, score=0.3 * share), found(DOG, 20, 40, score=dog_score / 3 * share)]
    return labels, results


def among_good_labels(objects, detections, dog_score=0.9, classes=CLASSES):
    labels, results = good_images(dog_score)
    return split_of({0: objects} | labels, classes, (1, 2, 3)), {0: detections} | results


def kinds(objects, detections, **options):
    return [each.kind for each in rank_label_errors(*among_good_labels(objects, detections, **options))]


CROWD = thing(CAT, 0, 0, 50, crowd=True)
CASES = {
    "a right label": ([thing(CAT, 0, 0)], [found(CAT, 0, 0)], []),
    "a missing label": ([], [found(CAT, 0, 0)], ["no label"]),
    "a label on nothing": ([thing(CAT, 0, 0)], [], ["never found"]),
    "a label with a trace of a detection": ([thing(CAT, 0, 0)], [found(CAT, 0, 0, score=0.001)], ["never found"]),
    "a swapped label": ([thing(CAT, 0, 0)], [found(DOG, 0, 0)], ["disputed class"]),
    "a swap that is half learnt": (
        [thing(CAT, 0, 0)],
        [found(DOG, 0, 0), found(CAT, 0, 0, score=0.4)],
        ["disputed class"],
    ),
    "a swap with a weak rival": ([thing(CAT, 0, 0)], [found(DOG, 0, 0, score=0.48)], ["disputed class"]),
    "a weak detection": ([], [found(DOG, 0, 0, score=0.48)], []),
    "a second guess": ([thing(CAT, 0, 0)], [found(CAT, 0, 0, score=0.99), found(DOG, 0, 0, score=0.8)], []),
    "two classes on one object": ([thing(CAT, 0, 0), thing(DOG, 0, 0)], [found(DOG, 0, 0)], ["never found"]),
    "a shifted box": ([thing(CAT, 0, 0)], [found(CAT, 5, 0)], ["disputed box"]),
    "the neighbour of a right label": ([thing(CAT, 0, 0)], [found(CAT, 0, 0), found(CAT, 5, 0)], ["no label"]),
    "a duplicate": ([thing(CAT, 0, 0)], [found(CAT, 0, 0), found(CAT, 1, 0)], []),
    "a part": ([thing(CAT, 0, 0, 30)], [found(CAT, 0, 0, 30, score=0.95), found(CAT, 5, 5)], []),
    "one object found thrice": ([], [found(CAT, 0, 0), found(CAT, 1, 0), found(DOG, 0, 1)], ["no label"]),
    "a crowd": ([CROWD], [found(CAT, 5, 5)], []),
    "another class in a crowd": ([CROWD], [found(DOG, 5, 5)], ["no label"]),
    "a class that nobody labelled": ([], [found(BIRD, 12 * n, 0) for n in range(6)], ["no label"] * 6),
    "a class that the model lacks": ([thing(BIRD, 12 * n, 0) for n in range(6)], [], []),
    "objects too small for the model": ([thing(CAT, 3 * n, 0, 2) for n in range(20)], [], []),
    "an empty box": ([thing(CAT, 0, 0, 0)], [found(CAT, 0, 0, 0, score=0.1)], ["never found"]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_object_gives_at_most_one_suspect_of_its_kind(case):
    objects, detections, expected = CASES[case]
    assert kinds(objects, detections) == expected


def test_a_score_is_judged_against_those_of_its_class():
    detections = [found(CAT, 0, 0, score=0.3), found(DOG, 20, 0, score=0.3)]
    (suspect,) = rank_label_errors(*among_good_labels([], detections, dog_score=0.25))
    assert suspect.detection is detections[1]


def test_stronger_evidence_ranks_higher():
    objects = [thing(CAT, 0, 0)]
    detections = [found(CAT, 20, 0, score=0.8), found(CAT, 40, 0, score=0.99), found(DOG, 0, 0, score=0.99)]
    suspects = rank_label_errors(*among_good_labels(objects, detections))
    assert [each.detection for each in suspects] == detections[::-1]
    assert suspects[0].annotation is objects[0] and 1 > suspects[0].suspicion > suspects[2].suspicion > 0


def test_a_model_that_is_never_right_suspects_nothing():
    split = split_of({image: [thing(CAT, 0, 0)] for image in range(20)})
    assert rank_label_errors(split, {image: [found(CAT, 30, 30)] for image in range(20)}) == []
    assert rank_label_errors(split, {}) == rank_label_errors(split_of({}), {}) == []


def blank(record):
    return Image.new("RGB", (WIDTH, HEIGHT))


def review(load_image=blank, pictures=9, classes=CLASSES):
    objects, detections = [thing(CAT, 0, 0), thing(CAT, 60, 40)], [found(DOG, 0, 1), found(CAT, 30, 0, score=0.95)]
    outcome = Outcome(*among_good_labels(objects, detections, classes=classes), ["box"], load_image)
    return review_labels("training", outcome, pictures)


def test_an_image_is_read_once_for_its_pictures_and_may_be_gone():
    def gone(record):
        raise InputError("It is gone.")

    read = []
    drawn = review(lambda record: read.append(record.image_id) or blank(record), pictures=2)
    assert (len(drawn.suspects), len(set(drawn.pictures)), read) == (3, 2, [0])
    assert review(gone).pictures == [None] * 3


@pytest.mark.parametrize("scale", [1, 3])
def test_a_picture_frames_its_object(scale):
    (suspect,) = rank_label_errors(*among_good_labels([], [found(CAT, 68, 45)]))
    image = Image.new("RGB", (scale * WIDTH, scale * HEIGHT))
    image.paste((0, 255, 0), tuple(scale * edge for edge in suspect.box))
    pixels = np.asarray(close_up(suspect, image))
    inside, outline = (np.argwhere((pixels == colour).all(axis=2)) for colour in ((0, 255, 0), (255, 60, 255)))
    assert inside.mean(axis=0) == pytest.approx(outline.mean(axis=0), abs=1) and len(inside) > 30**2


def test_users_text_stays_text_on_the_page(tmp_path):
    text, page = '<img onerror="x">', tmp_path / "page.html"
    write_page(page, "label_errors.html", reviews=[review(classes=(text, text, ""))], label_list=text, box_colours={})
    assert text not in page.read_text() and page.read_text().count("&lt;img onerror") == 5


def rows_of(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_the_list_holds_both_sides_of_each_suspect():
    rows = rows_of(label_errors_csv([review()]))
    assert [(row["rank"], row["split"], row["image"]) for row in rows] == [
        (n, "training", "photo_0.jpg") for n in "123"
    ]
    sides = {row["kind"]: (row["label_class"], row["label_y2"], row["model_class"], row["model_y2"]) for row in rows}
    assert sides == {
        "disputed class": ("cat", "10.0", "dog", "11.0"),
        "never found": ("cat", "50.0", "", ""),
        "no label": ("", "", "cat", "10.0"),
    }


def test_images_of_one_name_are_told_apart_without_their_common_folder():
    one = review()
    first, second = (replace(one.split.records[0], path=Path(f"/home/me/{name}/1.jpg")) for name in "ab")
    assert replace(one, split=replace(one.split, records=(first, second))).image_name(second) == "b/1.jpg"


def test_names_stay_text_in_a_spreadsheet():
    content = label_errors_csv([review(classes=('=HYPERLINK("x"),猫', "a;@b\n-c", "bird"))])
    assert content.startswith(b"\xef\xbb\xbf")
    row = rows_of(content)[0]
    assert (row["label_class"], row["model_class"]) == ('\'=HYPERLINK("x"),猫', "a;'@b\n'-c")


EDITS = {
    "a changed cell": lambda text: text.replace(b"dog", b"cat"),
    "a removed row": lambda text: b"".join(line for line in text.splitlines(True) if b"disputed class" not in line),
    "an added note": lambda text: text + b"checked\n",
    "another file": lambda text: b"my own",
    "an empty file": lambda text: b"",
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_an_unedited_list_may_be_replaced(edit, tmp_path):
    folder, content = Location.of(tmp_path), label_errors_csv([review()])
    (folder / "list.csv").write(content)
    assert write_label_errors(folder, "list", []) == "list.csv" and rows_of((folder / "list.csv").read()) == []
    (folder / "list.csv").write(EDITS[edit](content))
    assert write_label_errors(folder, "list", []) == "list-2.csv"
    assert (folder / "list.csv").read() == EDITS[edit](content)


def test_a_list_is_known_as_ours_when_empty_and_is_never_read_as_labels(tmp_path):
    for reviews in ([], [review(classes=("猫", "犬", "鳥"))]):
        (file := tmp_path / "label_errors.csv").write_bytes(label_errors_csv(reviews))
        assert is_unedited(Location.of(file)) and not is_table(file, ReadOptions())
