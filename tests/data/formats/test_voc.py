import pytest

from tests.data.exports import (
    LABELS,
    assert_mentions,
    first_record,
    labels_of,
    read,
    read_early,
    refusal,
    voc,
    warnings_of,
    write,
    write_voc,
)


def edited(folder, old, new):
    write_voc(folder)
    text = voc("a.jpg", LABELS["a.jpg"])
    assert old in text
    write(folder / "Annotations" / "a.xml", text.replace(old, new, 1))
    return folder


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<difficult>0</difficult>", "<difficult/>"),
        ("<difficult>0</difficult>", ""),
        ("<width>64</width><height>48</height>", "<width>0</width><height>0</height>"),
        ("<size><width>64</width><height>48</height></size>", ""),
        ("a.jpg", "IMG_0001.JPG"),
        ("a.jpg", "b.jpg"),
        ("<xmin>5<", "<xmin>\n 5.0 <"),
        ("<annotation>", '\n<?xml version="1.0" encoding="utf-8"?>\n<annotation xmlns="urn:voc" verified="yes">'),
        ("<name>cat", "<part><name>head</name><bndbox><xmin>9</xmin></bndbox></part><name>cat"),
    ],
)
def test_quirks_read_like_a_clean_file(tmp_path, old, new):
    dataset = read(edited(tmp_path, old, new))
    assert (dataset.format, labels_of(dataset), dataset.problems) == ("voc", LABELS, ())
    assert (first_record(dataset).width, first_record(dataset).annotations[0].crowd) == (64, False)


@pytest.mark.parametrize(("xmin", "x1"), [("1", 0), ("0", 0), ("5.25", 4.25)])
def test_corners_count_from_one(tmp_path, xmin, x1):
    assert labels_of(read(edited(tmp_path, "<xmin>5<", f"<xmin>{xmin}<")))["a.jpg"][0] == ("cat", (x1, 6, 24, 36))


def test_difficult_objects_are_crowds(tmp_path):
    dataset = read(edited(tmp_path, "<difficult>0", "<difficult>1"))
    assert [item.crowd for item in first_record(dataset).annotations] == [True, False]


def test_a_declared_encoding(tmp_path):
    write_voc(tmp_path)
    text = '<?xml version="1.0" encoding="GBK"?>' + voc("a.jpg", [("猫", (1, 2, 30, 40))])
    write(tmp_path / "Annotations" / "a.xml", text.encode("gbk"))
    assert labels_of(read(tmp_path))["a.jpg"] == [("猫", (1, 2, 30, 40))]


def test_image_sets(tmp_path):
    write_voc(tmp_path / "VOC2007", dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "d.jpg"], LABELS["a.jpg"]))
    for name, text in {"trainval": "a\nb\nc\ngone\n", "val": "b.jpg\r\n", "cat_val": "a  1\n"}.items():
        write(tmp_path / "VOC2007" / "ImageSets" / "Main" / f"{name}.txt", text)
    dataset = read(tmp_path)
    images = {name: list(labels_of(dataset, name)) for name in dataset.splits}
    assert images == {"train": ["a.jpg", "c.jpg"], "val": ["b.jpg"]}
    assert_mentions(warnings_of(dataset), "trainval.txt: line 4: gone", "none of the splits", "d.xml")


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("<xmin>5<", "<xmin>50<", ["object 1", "negative width"]),
        ("<xmin>5</xmin>", "", ["object 1", "<xmin>"]),
        ("<name>dog<", "<name><", ["object 2", "<name>"]),
        ("</annotation>", "", ["not valid XML", "line"]),
        ("<width>64<", "<width>128<", ["it is 64x48, and the labels are for 128x48"]),
    ],
)
def test_broken_files_are_named(tmp_path, old, new, parts):
    assert_mentions(refusal(edited(tmp_path, old, new)), "a.xml", *parts)


def test_cvats_corners_count_from_zero(tmp_path):
    source = "<source><database>Unknown</database><annotation>Unknown</annotation></source>"
    assert labels_of(read(edited(tmp_path, "<size>", source + "<size>")))["a.jpg"][0] == ("cat", (5, 7, 24, 36))


def test_objects_in_a_list_and_further_boxes_are_read(tmp_path):
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    edited(tmp_path, "<object>", f"<objects><object><name>cat</name>{box}{box}</object></objects><object>")
    assert labels_of(read(tmp_path))["a.jpg"] == [("cat", (1, 1, 9, 9))] * 2 + LABELS["a.jpg"]
    assert labels_of(read_early(tmp_path)) == LABELS
