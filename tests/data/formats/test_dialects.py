"""What other tools and spreadsheets add to a format, or do to it."""

import numpy as np
import pytest
from PIL import Image

from tests.data.exports import assert_mentions, coco, first_record, noise, read, refusal, save_image, save_images, write

BAR = {"a.jpg": [("cat", (12, 20, 52, 28))]}
TURNED = (28, 4, 36, 44)


def box_of(folder, **options):
    return first_record(read(folder, **options)).annotations[0].box


def table(folder, *lines, name="labels.csv"):
    save_images(folder, BAR)
    write(folder / name, "\n".join(lines) + "\n")
    return folder


@pytest.mark.parametrize(
    ("stated", "box"),
    [
        ({"attributes": {"occluded": False, "rotation": 90}}, TURNED),
        ({"bbox": [12, 20, 52, 28], "bbox_mode": 0}, (12, 20, 52, 28)),
    ],
)
def test_what_a_coco_entry_says_of_its_box(tmp_path, stated, box):
    save_images(tmp_path, BAR)
    content = coco(BAR)
    content["annotations"][0] |= stated | {"segmentation": []}
    write(tmp_path / "labels.json", content)
    assert box_of(tmp_path) == pytest.approx(box)


def test_cvats_turned_rectangle_in_voc(tmp_path):
    save_images(tmp_path, BAR)
    box = "<bndbox><xmin>12</xmin><ymin>20</ymin><xmax>52</xmax><ymax>28</ymax></bndbox>"
    turn = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    write(tmp_path / "a.xml", f"<annotation><object><name>cat</name>{box}{turn}</object></annotation>")
    assert box_of(tmp_path) == pytest.approx(TURNED)


def test_areas_show_that_cocos_boxes_are_corners(tmp_path):
    save_images(tmp_path, BAR)
    content = coco({"a.jpg": BAR["a.jpg"] * 3})
    content["annotations"] = [each | {"bbox": [4, 6, 24, 36], "area": 600} for each in content["annotations"]]
    write(tmp_path / "labels.json", content)
    assert "look like [x1, y1, x2, y2]" in refusal(tmp_path)


@pytest.mark.parametrize("header", ["xmin,ymin,xmax,ymax,xmin.1,ymin.1,xmax.1,ymax.1", "x1,y1,w1,h1,x2,y2,w2,h2"])
def test_a_second_box_in_a_row_is_not_lost(tmp_path, header):
    assert "several boxes" in refusal(table(tmp_path, f"image,class,{header}", "a.jpg,cat,4,6,20,30,30,8,40,20"))


def test_a_list_with_y_first(tmp_path):
    assert box_of(table(tmp_path, "image,bbox_yxyx", 'a.jpg,"[20,12,28,52]"')) == (12, 20, 52, 28)
    assert "yxyx=box_2d" in refusal(table(tmp_path, "image,box_2d", 'a.jpg,"[2,4,20,30]"'), columns={"box": "box_2d"})


def test_other_cells_show_that_a_comma_marks_decimals(tmp_path):
    assert box_of(table(tmp_path, "image;xmin;ymin;xmax;ymax", "a.jpg;4,5;6;20,125;30")) == (4.5, 6, 20.125, 30)
    assert "decimals or thousands" in refusal(table(tmp_path, "image;xmin;ymin;xmax;ymax", "a.jpg;4;6;20,125;30"))


@pytest.mark.parametrize("name", ["7", "7.0"])
def test_an_id_that_lost_its_zeros(tmp_path, name):
    save_image(tmp_path / "000007.jpg")
    write(tmp_path / "labels.csv", f"image_id,xmin,ymin,xmax,ymax\n{name},4,6,20,30\n")
    assert first_record(read(tmp_path)).path.name == "000007.jpg"


def test_a_table_that_is_named_as_text(tmp_path):
    folder = table(tmp_path, "image\txmin\tymin\txmax\tymax", "a.jpg\t4\t6\t20\t30", name="boxes.txt")
    assert_mentions(refusal(folder), "boxes.txt", ".tsv")


@pytest.mark.parametrize(
    ("mask", "cause"), [("mask_{}.png", "named like image_0.png"), ("image_{}.tif", "only as PNG")]
)
def test_masks_that_cannot_be_paired_or_read(tmp_path, mask, cause):
    for number in range(2):
        save_image(tmp_path / f"images/image_{number}.png", noise(number))
        save_image(tmp_path / "masks" / mask.format(number), Image.fromarray(np.tri(48, 64, dtype=np.uint8)))
    assert cause in refusal(tmp_path) and "is missing" not in refusal(tmp_path)
