import pytest

from tests.data.exports import assert_mentions, refusal, save_images, write, write_voc

EXPORTS = {
    "VIA": ("via.json", {"a.jpg1": {"filename": "a.jpg", "regions": [{"shape_attributes": {"name": "rect"}}]}}),
    "CVAT": ("annotations.xml", '<annotations><version>1.1</version><image name="a.jpg"/></annotations>'),
    "Label Studio": ("project.json", [{"annotations": [{"result": [{"from_name": "label"}]}], "data": {}}]),
    "Cityscapes": ("gtFine/a_gtFine_polygons.json", {"imgHeight": 48, "imgWidth": 64, "objects": []}),
    "DOTA": ("labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n1 2 9 2 9 8 1 8 small-vehicle 0\n"),
    "KITTI": ("label_2/a.txt", "Car 0.00 0 1.85 3.6 18.5 42.8 20.1 1.67 1.87 3.69 -16.53 2.39 58.49 1.57\n"),
    "VisDrone": ("annotations/a.txt", "6,8,27,11,0,0,0,0\n"),
    "Keras": ("_annotations.txt", "a.jpg 10,20,50,40,0\n"),
    "OIDv4": ("Label/a.txt", "Cat 10.0 20.0 50.0 40.0\n"),
    "class masks": ("labelmap.txt", "background:0,0,0::\n"),
    "results": ("found.json", [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}]),
    "captions": ("texts.json", {"images": [], "annotations": [{"image_id": 1, "caption": "A cat"}]}),
    "roLabelImg": ("a.xml", "<annotation><object><name>a</name><robndbox><cx>5</cx></robndbox></object></annotation>"),
    "LabelMe": (
        "a.xml",
        "<annotation><object><name>a</name><polygon><pt><x>5</x></pt></polygon></object></annotation>",
    ),
    "ICDAR": ("gt_a.txt", "1,2,9,2,9,8,1,8,STOP\n"),
    "SageMaker": ("output.manifest", '{"source-ref": "a.jpg"}'),
    "Create ML": ("labels.json", [{"image": "a.jpg", "annotations": [{"label": "a", "coordinates": {"x": 1}}]}]),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_the_format_is_named_with_the_export_to_choose(tmp_path, tool):
    name, content = EXPORTS[tool]
    save_images(tmp_path / "images")
    file = write(tmp_path / name, content)
    assert_mentions(refusal(tmp_path), tool, file.name, "COCO")


def test_another_tools_file_among_the_sets_own_is_not_blamed_for_a_value(tmp_path):
    write_voc(tmp_path)
    write(tmp_path / "Annotations" / "a.xml", EXPORTS["roLabelImg"][1])
    message = refusal(tmp_path)
    assert_mentions(message, "roLabelImg", "a.xml")
    assert "number" not in message
