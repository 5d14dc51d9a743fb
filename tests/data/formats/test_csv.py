import math

import pytest
from PIL import Image

from tests.data.exports import LABELS, assert_mentions, labels_of, read, refusal, save_images, warnings_of, write
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.reading.early_reading import EarlyReading

CORNERS = "image,class,x1,y1,x2,y2"
OBJECTS = [(image, name, *box) for image, objects in LABELS.items() for name, box in objects]


def lines(folder, *rows, name="labels.csv", images=LABELS):
    save_images(folder / "images", images)
    return write(folder / name, "\n".join(rows) + "\n")


def table(folder, header, row, objects=OBJECTS, name="labels.csv"):
    save_images(folder / "images")
    return write(folder / name, "\n".join([header, *(row(*each) for each in objects)]).lstrip() + "\n")


def with_corners(image, name, x1, y1, x2, y2):
    return f"{image},{name},{x1},{y1},{x2},{y2}"


def with_list(image, name, x1, y1, x2, y2):
    return f'{image},{name},"[{x1}, {y1}, {x2 - x1}, {y2 - y1}]"'


TABLES = {
    "Roboflow": (
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        lambda i, n, *b: ",".join(map(str, (i, 64, 48, n, *b))),
    ),
    "VinBigData, without suffixes": (
        "image_id,class_name,class_id,x_min,y_min,x_max,y_max",
        lambda i, n, *b: ",".join(map(str, (i[0], n, 7, *b))),
    ),
    "sizes": ("image,label,x,y,width,height", lambda i, n, a, b, c, d: f"{i},{n},{a},{b},{c - a},{d - b}"),
    "centres": (
        "image,label,cx,cy,w,h",
        lambda i, n, a, b, c, d: f"{i},{n},{(a + c) / 2},{(b + d) / 2},{c - a},{d - b}",
    ),
    "Open Images, in fractions": (
        "ImageID,LabelName,XMin,XMax,YMin,YMax",
        lambda i, n, a, b, c, d: f"{i[0]},{n},{a / 64},{c / 64},{b / 48},{d / 48}",
    ),
    "corners from 0": ("Name,width,height,class,x0,y0,x1,y1", lambda i, n, *b: ",".join(map(str, (i, 64, 48, n, *b)))),
    "keras-retinanet": ("", lambda i, n, *b: ",".join(map(str, (i, *b, n)))),
    "one list": ("image_id,class,bbox", with_list),
    "a European spreadsheet": (
        "sep=;\nFile;Class;xmin;ymin;xmax;ymax",
        lambda i, n, *b: ";".join([i, n, *(f"{value},0" for value in b)]),
    ),
}


@pytest.mark.parametrize("layout", TABLES)
@pytest.mark.parametrize("give_file", [False, True])
def test_the_usual_tables_give_the_same_labels(tmp_path, layout, give_file):
    file = table(tmp_path, *TABLES[layout])
    assert labels_of(read(file if give_file else tmp_path)) == LABELS


def test_a_row_without_a_box_is_an_image_without_objects(tmp_path):
    table(tmp_path, CORNERS, with_corners, [*OBJECTS[:2], ("b.jpg", "No finding", "", "", "", "")])
    assert labels_of(read(tmp_path)) == LABELS | {"b.jpg": []}


def test_columns_are_named_where_they_are_unknown_or_ambiguous(tmp_path):
    file = table(tmp_path, "photo,kind,a,b,c,d", with_corners)
    assert_mentions(refusal(file), "labels.csv", "--columns")
    columns = {"image": "photo", "class": "kind", "xmin": "a", "ymin": "b", "xmax": "c", "ymax": "d"}
    assert labels_of(read(tmp_path, columns=columns)) == LABELS

    table(tmp_path, "image,class,x1,y1,x2,y2,label", lambda *row: with_corners(*row) + ",pet")
    assert_mentions(refusal(tmp_path), "--columns class=class")
    assert labels_of(read(tmp_path, columns={"class": "class"})) == LABELS


def test_a_list_of_corners_is_not_taken_for_sizes(tmp_path):
    def corners(image, name, *box):
        return f'{image},{name},"{list(box)}"'

    table(tmp_path, "image,class,bbox", corners)
    assert labels_of(read(tmp_path)) == LABELS

    small = [("a.jpg", "cat", 1, index % 9, 12 + index // 9, 20) for index in range(2)]
    table(tmp_path, "image,class,bbox", corners, small)
    assert_mentions(refusal(tmp_path), "--columns xyxy=bbox", "--columns xywh=bbox")
    assert labels_of(read(tmp_path, columns={"xyxy": "bbox"}))["a.jpg"][0] == ("cat", (1, 0, 12, 20))


def test_a_confidence_and_a_bad_row_are_named(tmp_path):
    table(tmp_path, "image,class,x1,y1,x2,y2,confidence", lambda *row: with_corners(*row) + ",0.4")
    assert labels_of(dataset := read(tmp_path)) == LABELS
    assert "confidence" in warnings_of(dataset)

    table(tmp_path, CORNERS, with_corners, [*OBJECTS, ("b.jpg", "dog", 1, "two", 3, 4)])
    assert_mentions(refusal(tmp_path), "labels.csv", "line 5", "two")


def test_tables_named_after_splits_are_those_splits(tmp_path):
    table(tmp_path, CORNERS, with_corners, OBJECTS[:2], "train.csv")
    table(tmp_path, CORNERS, with_corners, OBJECTS[2:], "valid.csv")
    write(tmp_path / "sample_submission.csv", "image_id,PredictionString\nc,1.0 0 0 50 50\n")
    dataset = read(tmp_path)
    assert (list(labels_of(dataset, "train")), list(labels_of(dataset, "val"))) == (["a.jpg"], ["b.jpg"])


@pytest.mark.parametrize(
    ("header", "values", "way_out"),
    [
        ("x,y,w,h", "0.5,0.5,0.2,0.2", "--columns cx=x,cy=y"),
        ("x,y,width,height,wide,high", "9,9,64,48,5,5", "--columns w="),
        ("x1,y1,x2,y2,x3,y3,x4,y4", "1,1,9,2,9,9,1,8", "polygons"),
        ("x,y,w,h", "50,40,24,14", "--columns cx=x,cy=y"),
        ("bbox", "50 40 24 14", "--columns cxcywh=bbox"),
        ("boxes", "1 2 9 9 0;3 4 8 8 1", "classes, confidences or an outline"),
        ("boxes,labels", "1 2 9 9;3 4 8 8,cat;dog;cat", "not as many as its boxes"),
        ("boxes,label", "9 9 2 2;8 8 3 3,traffic light", "one class, or a class for each box"),
        ("x1,y1,x2,y2,class", "1,2,9,9,NaN", "class is null"),
        ("x1,y1,x2,y2,kind", "1,2,9,9,cat", "--columns class=kind or --columns class=none"),
        ("EncodedPixels", "0 3 48 3", "first pixel, which is 1"),
        ("EncodedPixels", "500 9 39 9 39 9", "from the run before"),
        ("EncodedPixels", "3070 9", "go past its image"),
        ("EncodedPixels", "1 3 49", "pairs of a start and a length"),
    ],
)
def test_columns_that_mean_something_else_are_not_read_as_a_box(tmp_path, header, values, way_out):
    table(tmp_path, f"image,{header}", lambda image, *_: f"{image},{values}")
    assert way_out in refusal(tmp_path)


def test_groups_and_classes_as_pandas_writes_them(tmp_path):
    rows = [("a.jpg,1,0",), ("a.jpg,1.0,1",)]
    table(tmp_path, "image,class,IsGroupOf,x1,y1,x2,y2,angle", lambda start: f"{start},1,2,30,40,0", rows)
    (split,) = read(tmp_path).splits.values()
    assert split.classes == ("1",) and [each.crowd for each in split.records[0].annotations] == [False, True]


def test_two_tables_of_the_same_images_ask_for_one(tmp_path):
    for name in ("train.csv", "train_folds.csv"):
        table(tmp_path, CORNERS, with_corners, name=name)
    assert_mentions(refusal(tmp_path), "train.csv", "train_folds.csv", "Give the path of one")


@pytest.mark.parametrize("last", ["", '5"', '"dark"'])
def test_an_open_quote_is_refused_wherever_it_ends(tmp_path, last):
    lines(tmp_path, f"{CORNERS},note", 'a.jpg,cat,1,2,9,9,"blurry', f"b.jpg,dog,1,2,9,9,{last}")
    assert_mentions(refusal(tmp_path), "labels.csv", "quote", "line 2 takes in line 3")


def test_a_note_may_have_several_lines(tmp_path):
    lines(tmp_path, f"{CORNERS},note", 'a.jpg,cat,1,2,9,9,"blurry,\nand dark"', "b.jpg,dog,1,2,9,9,")
    assert read(tmp_path).entries.read == 2


def test_a_hash_may_begin_a_name_a_comment_or_a_row_that_is_counted(tmp_path):
    rows = ["#1.jpg,cat,1,2,9,9", "# checked, twice", "#a.jpg,dog,1,2,9,9", "a.jpg,cat,3,4,9,9"]
    lines(tmp_path, "a.jpg,cat,5,6,9,9", CORNERS, *rows, images=["a.jpg", "#1.jpg"])
    dataset = read(tmp_path)
    assert {name: len(objects) for name, objects in labels_of(dataset).items()} == {"a.jpg": 2, "#1.jpg": 1}
    assert dataset.entries.dropped == {"A row behind a # was left out": 1}


def test_a_row_that_has_lost_its_box_is_counted(tmp_path):
    lines(tmp_path, CORNERS, "a.jpg,cat,1,2,9,9", "b.jpg,cat,null,null,null,null")
    assert read(tmp_path).entries.dropped == {"An object without a box was dropped": 1}


@pytest.mark.parametrize("column", ["split", "usage"])
@pytest.mark.parametrize(("word", "split"), [("dev", "val"), ("Val2017", "val"), ("hold-out", "test")])
def test_other_words_for_splits(tmp_path, column, word, split):
    lines(tmp_path, f"{CORNERS},{column}", "a.jpg,cat,1,2,9,9,train", f"b.jpg,cat,1,2,9,9,{word}")
    assert list(labels_of(read(tmp_path), split)) == ["b.jpg"]


def test_a_flag_for_the_split(tmp_path):
    lines(tmp_path, f"{CORNERS},is_valid", "a.jpg,cat,1,2,9,9,False", "b.jpg,cat,1,2,9,9,True")
    assert list(labels_of(read(tmp_path), "val")) == ["b.jpg"]


@pytest.mark.parametrize("word", ["fold2", ""])
def test_an_unknown_split_is_not_trained_on(tmp_path, word):
    lines(tmp_path, f"{CORNERS},split", "a.jpg,cat,1,2,9,9,train", f"b.jpg,cat,1,2,9,9,{word}")
    assert_mentions(refusal(tmp_path), "line 3", "--columns split=none")
    assert list(read(tmp_path, columns={"split": "none"}).splits) == ["all"]


def test_a_held_out_table_is_neither_trained_on_nor_passed_over(tmp_path):
    lines(tmp_path, CORNERS, "a.jpg,cat,1,2,9,9", name="train.csv")
    lines(tmp_path, CORNERS, "b.jpg,cat,1,2,9,9", name="dev.csv")
    assert list(labels_of(read(tmp_path), "val")) == ["b.jpg"]
    lines(tmp_path, "photo,kind,a,b,c,d", "b.jpg,cat,1,2,9,9", name="dev.csv")
    assert_mentions(refusal(tmp_path), "dev.csv", "same header")


@pytest.mark.parametrize(
    ("role", "values", "box"),
    [
        ("degrees", "32,24,40,10,90", (27, 4, 37, 44)),
        ("radians", f"0.5,0.5,0.625,0.25,{math.pi / 2}", (26, 4, 38, 44)),
        ("degrees", "32,24,20,20,-45", (17.858, 9.858, 46.142, 38.142)),
    ],
)
def test_an_angle_needs_its_unit(tmp_path, role, values, box):
    lines(tmp_path, "image,class,cx,cy,w,h,angle", f"a.jpg,ship,{values}")
    assert_mentions(refusal(tmp_path), "--columns degrees=angle", "--columns radians=angle", "--columns angle=none")
    assert labels_of(read(tmp_path, columns={role: "angle"})) == {"a.jpg": [("ship", box)]}


def test_one_stray_row_does_not_turn_corners_into_sizes(tmp_path):
    lines(tmp_path, "image,class,bbox", *(f"a.jpg,cat,{n} 2 {n + 9} 20" for n in range(12)), "b.jpg,cat,9 9 3 3")
    assert "--columns xyxy=bbox" in refusal(tmp_path)


def test_the_tables_of_a_set_share_one_order_of_numbers(tmp_path):
    lines(tmp_path, "image,class,bbox", "a.jpg,cat,30 30 9 9", name="train.csv")
    lines(tmp_path, "image,class,bbox", "b.jpg,cat,1 2 9 9", name="val.csv")
    assert labels_of(read(tmp_path), "val") == {"b.jpg": [("cat", (1, 2, 10, 11))]}


def test_a_stored_run_keeps_the_reading_that_it_began_with(tmp_path):
    rows = ["a.jpg,1 2 9 9,45,cat,train", "b.jpg,1 2 9 9,45,dog,dev", "#b.jpg,1 2 9 9,0,dog,dev"]
    lines(tmp_path, "image,bbox,angle,labels,split", *rows)
    lines(tmp_path, "ImageId,EncodedPixels", "a.jpg,1 3", name="masks.csv")
    dataset = read_dataset(tmp_path, options=EarlyReading())
    assert labels_of(dataset, "train") == {name: [("object", (1, 2, 10, 11))] for name in LABELS}


def test_masks_with_the_class_in_the_images_name_beside_a_sample_submission(tmp_path):
    lines(tmp_path, "ImageId_ClassId,EncodedPixels", "a.jpg_1,", "a.jpg_2,1 3 49 3", "b.jpg_2,", name="train.csv")
    write(tmp_path / "sample_submission.csv", "ImageId_ClassId,EncodedPixels\nc.jpg_1,1 1\n")
    dataset = read(tmp_path)
    assert labels_of(dataset) == {"a.jpg": [("2", (0, 0, 2, 3))], "b.jpg": []}
    assert dataset.has_masks and not dataset.problems


def test_a_long_mask_on_a_square_image_needs_its_order(tmp_path):
    Image.new("L", (400, 400)).save(tmp_path / "a.png")
    write(tmp_path / "train.csv", "id,annotation\na," + " ".join(f"{start} 1" for start in range(1, 80_000, 2)))
    assert_mentions(refusal(tmp_path), "--columns runs_down=annotation", "--columns runs_across=annotation")
    assert labels_of(read(tmp_path, columns={"runs_across": "annotation"})) == {"a.png": [("object", (0, 0, 399, 200))]}
