import pytest

from tests.data.exports import LABELS, assert_mentions, labels_of, read, refusal, save_images, warnings_of, write

OBJECTS = [(image, name, *box) for image, objects in LABELS.items() for name, box in objects]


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
    table(tmp_path, "image,class,x1,y1,x2,y2", with_corners, [*OBJECTS[:2], ("b.jpg", "No finding", "", "", "", "")])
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
    assert labels_of(dataset := read(tmp_path)) == LABELS
    assert "only as corners" in warnings_of(dataset)

    small = [("a.jpg", "cat", 1, index % 9, 12 + index // 9, 20) for index in range(30)]
    table(tmp_path, "image,class,bbox", corners, small)
    assert_mentions(refusal(tmp_path), "--columns xyxy=bbox", "--columns xywh=bbox")
    assert labels_of(read(tmp_path, columns={"xyxy": "bbox"}))["a.jpg"][0] == ("cat", (1, 0, 12, 20))


def test_a_confidence_and_a_bad_row_are_named(tmp_path):
    table(tmp_path, "image,class,x1,y1,x2,y2,confidence", lambda *row: with_corners(*row) + ",0.4")
    assert labels_of(dataset := read(tmp_path)) == LABELS
    assert "confidence" in warnings_of(dataset)

    table(tmp_path, "image,class,x1,y1,x2,y2", with_corners, [*OBJECTS, ("b.jpg", "dog", 1, "two", 3, 4)])
    assert_mentions(refusal(tmp_path), "labels.csv", "line 5", "two")


def test_tables_named_after_splits_are_those_splits(tmp_path):
    table(tmp_path, "image,class,x1,y1,x2,y2", with_corners, OBJECTS[:2], "train.csv")
    table(tmp_path, "image,class,x1,y1,x2,y2", with_corners, OBJECTS[2:], "valid.csv")
    write(tmp_path / "sample_submission.csv", "image_id,PredictionString\nc,1.0 0 0 50 50\n")
    dataset = read(tmp_path)
    assert (list(labels_of(dataset, "train")), list(labels_of(dataset, "val"))) == (["a.jpg"], ["b.jpg"])


@pytest.mark.parametrize(
    ("header", "values", "way_out"),
    [
        ("x,y,w,h", "0.5,0.5,0.2,0.2", "--columns cx=x,cy=y"),
        ("x,y,width,height,wide,high", "9,9,64,48,5,5", "--columns w="),
        ("x1,y1,x2,y2,x3,y3,x4,y4", "1,1,9,2,9,9,1,8", "polygons"),
        ("boxes", "\"[{'x': 1, 'y': 2, 'width': 4, 'height': 5}]\"", "a row for each box"),
    ],
)
def test_columns_that_mean_something_else_are_not_read_as_a_box(tmp_path, header, values, way_out):
    table(tmp_path, f"image,{header}", lambda image, *_: f"{image},{values}")
    assert way_out in refusal(tmp_path)


def test_groups_angles_and_classes_as_pandas_writes_them(tmp_path):
    rows = [("a.jpg,1,0",), ("a.jpg,1.0,1",)]
    table(tmp_path, "image,class,IsGroupOf,x1,y1,x2,y2,angle", lambda start: f"{start},1,2,30,40,45", rows)
    (split,) = (dataset := read(tmp_path)).splits.values()
    assert split.classes == ("1",) and [each.crowd for each in split.records[0].annotations] == [False, True]
    assert "angle" in warnings_of(dataset)


def test_two_tables_of_the_same_images_ask_for_one(tmp_path):
    for name in ("train.csv", "train_folds.csv"):
        table(tmp_path, "image,class,x1,y1,x2,y2", with_corners, name=name)
    assert_mentions(refusal(tmp_path), "train.csv", "train_folds.csv", "Give the path of one")
