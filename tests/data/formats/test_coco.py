import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from tests.data.exports import (
    HEIGHT,
    LABELS,
    WIDTH,
    assert_mentions,
    coco,
    first_record,
    labels_of,
    paint,
    read,
    refusal,
    save_image,
    save_images,
    warnings_of,
    write,
    write_coco,
)
from tpu_detection.core.rle import from_pixels
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.masks import decode_mask


def with_first(folder, **changes):
    content = coco()
    content["annotations"][0] |= changes
    return write_coco(folder, content=content)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("keypoints", [None, True])
def test_real_coco_reads_as_pycocotools_reads_it(tiny_coco, keypoints):
    dataset = read(tiny_coco, keypoints=keypoints)
    assert (dataset.format, list(dataset.splits), dataset.has_masks) == ("coco", ["train", "val"], True)
    assert dataset.has_keypoints == bool(keypoints)
    split = dataset.splits["val"]
    truth = COCO(tiny_coco / "annotations" / f"{'person_keypoints' if keypoints else 'instances'}_val2017.json")
    assert list(split.category_ids) == sorted(truth.cats)
    assert [record.image_id for record in split.records] == list(truth.imgs)
    for record in split.records:
        for ours, theirs in zip(record.annotations, truth.imgToAnns[record.image_id], strict=True):
            x, y, width, height = theirs["bbox"]
            assert ours.box == (x, y, x + width, y + height)
            assert (ours.area, ours.crowd) == (theirs["area"], theirs["iscrowd"])
            assert split.category_ids[ours.label - 1] == theirs["category_id"]
            assert np.array_equal(decode_mask(ours, record.height, record.width), truth.annToMask(theirs))
            assert not keypoints or ours.keypoints.ravel().tolist() == theirs["keypoints"]
    if keypoints:
        assert split.keypoints.flip_order[:5] == (0, 2, 1, 4, 3)
        assert split.keypoints.sigmas[::8] == (0.026, 0.072, 0.089)


def test_sparse_ids_crowds_several_polygons_and_empty_images(tmp_path):
    labels = LABELS | {"c.jpg": []}
    content = coco(labels, {"cat": 17, "dog": 90})
    content["annotations"][0]["segmentation"] = [[4, 6, 24, 6, 24, 10, 4, 10], [4, 30, 24, 30, 24, 36, 4, 36]]
    content["annotations"][2] |= {"iscrowd": 1, "segmentation": {"size": [48, 64], "counts": [0, 768, 2304]}}
    dataset = read(write_coco(tmp_path, labels, content))
    split = dataset.splits["all"]
    assert labels_of(dataset) == labels
    assert split.category_ids == (17, 90)
    parts, crowd = split.records[0].annotations[0], split.records[1].annotations[0]
    assert np.array_equal(decode_mask(parts, 48, 64), paint([(4, 6, 24, 10), (4, 30, 24, 36)], [1, 1]))
    assert crowd.crowd
    assert np.array_equal(decode_mask(crowd, 48, 64), paint([(0, 0, 16, 48)]))


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_roboflow(tmp_path, parent):
    content = coco()
    content["categories"] = [
        {"id": 0, "name": parent, "supercategory": "none"},
        *(category | {"supercategory": parent} for category in content["categories"]),
    ]
    for image in content["images"]:
        image["id"] -= 1
    for item in content["annotations"]:
        item |= {"image_id": item["image_id"] - 1, "bbox": [str(value) for value in item["bbox"]], "segmentation": []}
    for folder in ("train", "valid", "test"):
        save_images(tmp_path / folder)
        write(tmp_path / folder / "_annotations.coco.json", content)
    dataset = read(tmp_path)
    assert (list(dataset.splits), dataset.has_masks, dataset.problems) == (["train", "val", "test"], False, ())
    val = dataset.splits["val"]
    assert (val.classes, val.category_ids, labels_of(dataset, "val")) == (("cat", "dog"), (1, 2), LABELS)
    assert (val.records[0].image_id, val.records[0].path) == (0, tmp_path / "valid" / "a.jpg")

    (tmp_path / "valid" / "a.jpg").unlink()
    write(tmp_path / "test" / "_annotations.coco.json", "")
    assert_mentions(refusal(tmp_path), "valid/_annotations.coco.json: image a.jpg", "missing", "it is empty")


def test_cvat_brush_masks_look_like_crowds(tmp_path):
    content = coco()
    for item, (_, box) in zip(content["annotations"], LABELS["a.jpg"] + LABELS["b.jpg"], strict=True):
        item |= {"iscrowd": 1, "segmentation": from_pixels(paint([box]))}
    save_images(tmp_path / "images" / "default")
    file = write(tmp_path / "annotations" / "instances_default.json", content)
    assert_mentions(refusal(tmp_path), "All objects are marked as crowds", "--crowds-as-objects")
    for path in (tmp_path, file, file.parent):
        dataset = read(path, crowds_as_objects=True)
        assert (labels_of(dataset), dataset.has_masks) == (LABELS, True)
        assert not first_record(dataset).annotations[0].crowd

    content["annotations"][0]["iscrowd"] = 0
    assert_mentions(warnings_of(read(write(file, content))), "2 of 3", "--crowds-as-objects")


@pytest.mark.parametrize(
    "spelling",
    [
        "images\\{}",
        "..\\..\\label-studio\\media\\upload\\1\\{}",
        "C:\\Users\\me\\{}",
        "/old/disk/{}",
        "./{}",
        "/data/x%20y/{}?v=2",
    ],
)
def test_label_studio_paths(tmp_path, spelling):
    content = coco(ids={"cat": 0, "dog": 1})
    for image in content["images"]:
        image["file_name"] = spelling.format(image["file_name"])
    dataset = read(write_coco(tmp_path, content=content))
    assert (labels_of(dataset), dataset.splits["all"].category_ids) == (LABELS, (0, 1))


def test_label_studio_huge_image(tmp_path):
    content = coco({"a.png": [("cat", (10, 10, 8000, 8000))]})
    content["images"][0] |= {"width": 8640, "height": 8640}
    save_image(tmp_path / "a.png", Image.new("1", (8640, 8640)))
    assert first_record(read(write(tmp_path / "result.json", content))).width == 8640


def test_via(tmp_path):
    content = coco()
    del content["categories"]
    for item in content["annotations"]:
        del item["category_id"]
        item |= {"image_id": str(item["image_id"]), "segmentation": item["segmentation"][0]}
    dataset = read(write_coco(tmp_path, content=content))
    assert labels_of(dataset)["b.jpg"] == [("object", (0, 0, 16, 48))]
    assert decode_mask(first_record(dataset).annotations[0], HEIGHT, WIDTH).sum() == 600


def test_annotation_ids_may_be_zero_or_repeat(tmp_path):
    content = coco()
    for item in content["annotations"]:
        item["id"] = 0
    assert labels_of(read(write_coco(tmp_path, content=content))) == LABELS


def test_fiftyone_classes_are_matched_by_name(tmp_path):
    only_dogs = {"b.jpg": LABELS["b.jpg"]}
    for name, content in [("train", coco(ids={"cat": 0, "dog": 1})), ("validation", coco(only_dogs, {"dog": 0}))]:
        for item in content["annotations"]:
            del item["iscrowd"], item["area"]
        save_images(tmp_path / name / "data")
        write(tmp_path / name / "labels.json", content)
    dataset = read(tmp_path)
    assert (labels_of(dataset, "train"), labels_of(dataset, "val")) == (LABELS, only_dogs)
    assert [split.category_ids for split in dataset.splits.values()] == [(0, 1), (1, 0)]
    assert first_record(dataset).annotations[0].area == 600


@pytest.mark.parametrize(
    "changes",
    [
        {"bbox": None},
        {"bbox": ["4,0", " 6", "2e1", 30.0], "image_id": 1.0, "category_id": "1", "iscrowd": "false"},
        {"segmentation": [[4, 6], [24, 6], [24, 36], [4, 36]], "bbox": []},
        {"segmentation": [[[4, 6], [24, 6], [24, 36], [4, 36]]], "area": 0},
        {"segmentation": [["4", "6", "24", "6", "24", "36", "4", "36"], []], "area": None},
    ],
)
def test_other_spellings_of_an_object(tmp_path, changes):
    dataset = read(with_first(tmp_path, **changes))
    item = first_record(dataset).annotations[0]
    assert (labels_of(dataset), item.area, item.crowd, dataset.problems) == (LABELS, 600, False, ())
    assert np.array_equal(decode_mask(item, HEIGHT, WIDTH), paint([(4, 6, 24, 36)]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bbox": [4, 6, 0, 30]}, "zero-area"),
        ({"segmentation": [[4, 6, 20, 30]]}, "under three points"),
        ({"segmentation": [[4, 6, 20, 30]], "bbox": None}, "under three points"),
        ({"segmentation": {"size": [48, 64], "counts": [3072]}}, "covers no pixel"),
        ({"bbox": [70, 6, 20, 30]}, "outside its image"),
    ],
)
def test_degenerate_objects_are_dropped_and_reported(tmp_path, changes, cause):
    dataset = read(with_first(tmp_path, **changes))
    assert labels_of(dataset) == LABELS | {"a.jpg": LABELS["a.jpg"][1:]}
    assert dataset.has_masks
    assert_mentions(warnings_of(dataset), cause, "dropped", "annotations.json: annotations[0] (id 1)")


def test_a_short_polygon_does_not_take_the_others_with_it(tmp_path):
    dataset = read(with_first(tmp_path, segmentation=[[0, 0, 60, 40], [4, 6, 24, 6, 24, 36, 4, 36]]))
    assert decode_mask(first_record(dataset).annotations[0], HEIGHT, WIDTH).sum() == 600
    assert "under three points" in warnings_of(dataset)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"category_id": 7}, ["category_id", "7, of [1, 2]"]),
        ({"category_id": None}, ["category_id is None"]),
        ({"image_id": 99}, ["image_id", "99"]),
        ({"bbox": [4, float("nan"), 20, 30]}, ["bbox is nan"]),
        ({"bbox": [4, "1,234", 20, 30]}, ["'1,234'"]),
        ({"bbox": [24, 6, -20, 30]}, ["negative width"]),
        ({"bbox": [4, 6, 20]}, ["[x, y, width, height]"]),
        ({"bbox": None, "segmentation": None}, ["no box"]),
        ({"segmentation": [[4, 6, 24, 6, 24, 36, 4]]}, ["x without a y"]),
        ({"segmentation": [[4, 6, 24, 6, 1e9, 36]]}, ["far outside"]),
        ({"segmentation": [[4, 6, 24, 6, float("inf"), 36]]}, ["is inf"]),
        ({"segmentation": [[4, 6, 1e300, 6, -1e300, 36]]}, []),
        ({"segmentation": {"size": [10, 20], "counts": [50, 150]}}, ["the mask is 20x10, the image 64x48"]),
        ({"segmentation": {"size": [48, 64], "counts": [50, 150]}}, ["do not add up"]),
        ({"segmentation": {"size": [48, 64], "counts": "52"}}, ["do not add up"]),
        ({"segmentation": {"size": [48, 64], "counts": "é!"}}, ["run-length text"]),
        ({"keypoints": [1, 2, 2, 4]}, ["triples"]),
        ({"keypoints": [1, 2, 0.9]}, ["visibility", "0.9"]),
    ],
)
def test_broken_objects_are_named(tmp_path, changes, parts):
    assert_mentions(refusal(with_first(tmp_path, **changes)), "annotations.json: annotations[0] (id 1)", *parts)


@pytest.mark.parametrize(("key", "cause"), [("images", "Two images have one id"), ("categories", "'cat' and 'dog'")])
def test_repeated_ids_are_refused(tmp_path, key, cause):
    content = coco()
    content[key][1]["id"] = 1
    assert_mentions(refusal(write_coco(tmp_path, content=content)), f"{key}[1]", cause)


@pytest.mark.parametrize(
    ("box", "cause"), [([30, 20, 60, 40], "[x1, y1, x2, y2]"), ([0.1, 0.2, 0.5, 0.5], "fractions")]
)
def test_boxes_in_another_convention_are_refused(tmp_path, box, cause):
    content = coco()
    for item in content["annotations"]:
        item["bbox"] = box
    assert cause in refusal(write_coco(tmp_path, content=content))


def test_several_files_for_a_split(tmp_path):
    file = write_coco(tmp_path)
    write(tmp_path / "results.json", [{"image_id": 1, "bbox": [0, 0, 1, 1], "score": 1}])
    write(tmp_path / "captions_val.json", coco() | {"annotations": [{"image_id": 1, "caption": "A cat"}]})
    assert labels_of(read(tmp_path)) == LABELS
    write(tmp_path / "older.json", coco())
    assert_mentions(refusal(tmp_path), "annotations.json", "older.json", "Give the path of one")
    assert labels_of(read(file)) == LABELS


def test_annotations_alone_are_enough_for_scoring(tmp_path):
    assert labels_of(read_dataset(write(tmp_path / "val.json", coco()), need_images=False)) == LABELS


@pytest.mark.parametrize(
    ("names", "flip_order"),
    [(["nose", "LeftPaw", "RightPaw"], (0, 2, 1)), (["l-fin", "tail", "r-fin"], (2, 1, 0)), (["a", "b", "left"], None)],
)
def test_keypoints_of_another_animal(tmp_path, names, flip_order):
    content = coco()
    content["categories"][0] |= {"keypoints": names, "skeleton": [[1, 2], [1, 3]], "sigmas": [0.1, 0.2, 0.3]}
    content["annotations"][0]["keypoints"] = [5, 7, 2, 0, 0, 0, 20, 30, 1]
    dataset = read(write_coco(tmp_path, content=content))
    schema = dataset.splits["all"].keypoints
    assert (schema.flip_order, schema.sigmas, schema.skeleton) == (flip_order, (0.1, 0.2, 0.3), ((0, 1), (0, 2)))
    assert ("flips are off" in warnings_of(dataset)) == (flip_order is None)
    cat, dog = first_record(dataset).annotations
    assert (cat.keypoints[2].tolist(), dog.keypoints.tolist()) == ([20, 30, 1], [[0, 0, 0]] * 3)
    assert not read(tmp_path, keypoints=False).has_keypoints

    content["categories"][1]["keypoints"] = ["tail"]
    dataset = read(write_coco(tmp_path, content=content))
    assert not dataset.has_keypoints
    assert "differ in their keypoints" in warnings_of(dataset)
    assert "differ in their keypoints" in refusal(tmp_path, keypoints=True)
