import json

import pytest

import tpu_detection
from tests.data.exports import LABELS, assert_mentions, labels_of, noise, read, refusal, save_images, write
from tests.tiny_runs import tiny_config
from tpu_detection.data.reading.hub_datasets import as_files

CLASSES = ["cat", "dog"]


def objects_of(image, numbered=False):
    return {
        "bbox": [[x1, y1, x2 - x1, y2 - y1] for _, (x1, y1, x2, y2) in LABELS[image]],
        "category": [CLASSES.index(name) if numbered else name for name, _ in LABELS[image]],
    }


def write_metadata(folder, rows):
    save_images(folder)
    write(folder / "metadata.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def hub_dataset():
    datasets = pytest.importorskip("datasets")
    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "category": datasets.List(datasets.ClassLabel(names=CLASSES)),
    }
    return datasets.Dataset.from_dict(
        {"image": [noise(1), noise(2)], "objects": [objects_of(image, numbered=True) for image in LABELS]},
        datasets.Features({"image": datasets.Image(), "objects": objects}),
    )


@pytest.mark.parametrize("as_list", [False, True])
def test_metadata_beside_the_images(tmp_path, as_list):
    def objects(image):
        fields = objects_of(image)
        records = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
        return records if as_list else fields

    write_metadata(tmp_path / "train", [{"file_name": image, "objects": objects(image)} for image in LABELS])
    assert labels_of(read(tmp_path), "train") == LABELS


def test_a_row_whose_lists_differ_in_length_is_named(tmp_path):
    write_metadata(tmp_path, [{"file_name": "a.jpg", "objects": objects_of("a.jpg") | {"category": ["cat"]}}])
    assert_mentions(refusal(tmp_path), "metadata.jsonl", "row 1", "differ in length")


def test_parquet_files_keep_their_splits_and_class_names(tmp_path):
    for split in ("train", "validation"):
        hub_dataset().to_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    dataset = read(tmp_path)
    assert [list(labels_of(dataset, split).values()) for split in ("train", "val")] == [list(LABELS.values())] * 2


def test_a_git_lfs_pointer_is_not_taken_for_parquet(tmp_path):
    pytest.importorskip("datasets")
    write(tmp_path / "train.parquet", "version https://git-lfs.github.com/spec/v1\n")
    assert_mentions(refusal(tmp_path), "train.parquet", "git lfs pull")


def test_a_dataset_of_the_library_trains(tmp_path):
    data = hub_dataset()
    config = tiny_config("fasterrcnn", train={"max_steps": 1})
    metrics = tpu_detection.train(data, tmp_path / "run", val_data=data, config=config, device="cpu")
    assert metrics["steps"] == 1
    assert list(tpu_detection.load(tmp_path / "run").class_names[1:]) == CLASSES


def test_an_unknown_field_is_named_and_can_be_the_class(tmp_path):
    rows = [{"file_name": image, "objects": objects_of(image)} for image in LABELS]
    for row in rows:
        row["objects"]["species"] = row["objects"].pop("category")
    write_metadata(tmp_path, rows)
    assert_mentions(refusal(tmp_path), "--columns class=species", "--columns class=none")
    assert labels_of(read(tmp_path, columns={"class": "species"})) == LABELS


def test_a_set_that_was_saved_to_disk_is_not_taken_for_coco(tmp_path):
    hub_dataset().save_to_disk(tmp_path)
    assert "to_parquet" in refusal(tmp_path)


BOX, DOG = [40, 30, 10, 10], ("dog", (40, 30, 50, 40))
ONE_DOG = {"objects": {"bbox": [BOX], "category": ["dog"]}}


@pytest.mark.parametrize(
    "row",
    [
        {"ignore": {"bbox": []}} | ONE_DOG,
        {"predictions": {"bbox": [BOX], "category": ["guess"]}} | ONE_DOG,
        {"bbox": [BOX], "label": "dog"},
        {"bbox": BOX, "label": "dog"},
        {"label": "dog", "objects": {"bbox": [BOX]}},
        {"objects": [{"boxes": None, "bbox": BOX, "category": None, "label": "dog"}]},
        {"objects": [{"name": "dog", "bbox": {"xmin": 40, "ymin": 30, "xmax": 50, "ymax": 40}}]},
    ],
)
def test_a_rows_object_and_class_are_found(tmp_path, row):
    write_metadata(tmp_path, [{"file_name": "a.jpg"} | row])
    assert labels_of(read(tmp_path)) == {"a.jpg": [DOG]}


@pytest.mark.parametrize(
    "objects",
    [[{"category": "dog"}], [None], {"bbox": [None], "category": ["dog"]}, {"bbox": None, "category": ["dog"]}],
)
def test_an_object_without_a_box_is_counted(tmp_path, objects):
    rows = [{"file_name": "a.jpg"} | ONE_DOG, {"file_name": "b.jpg", "license": None, "objects": objects}]
    write_metadata(tmp_path, rows)
    assert read(tmp_path).entries.dropped == {"An object without a box was dropped": 1}


@pytest.mark.parametrize(
    ("row", "way_out"),
    [
        ({"faces": ONE_DOG["objects"]} | ONE_DOG, "--columns objects=faces or --columns objects=objects"),
        ({"objects": [{"bbox": BOX}]}, "Some objects have no class"),
        ({"license": None, "things": [BOX]}, "A row has no boxes"),
        ({"objects": [{"bbox": BOX, "category": "pet", "label": "dog"}]}, "class=category or --columns class=label"),
        ({"split": "fold2"} | ONE_DOG, "--columns split=none"),
    ],
)
def test_a_row_with_two_readings_is_refused(tmp_path, row, way_out):
    write_metadata(tmp_path, [{"file_name": "a.jpg", "split": "train"} | ONE_DOG, {"file_name": "b.jpg"} | row])
    assert way_out in refusal(tmp_path)


def test_a_few_wrong_sizes_are_slips_unless_the_boxes_show_otherwise(tmp_path):
    right, wrong = {"file_name": "a.jpg", "width": 64, "height": 48}, {"file_name": "b.jpg", "width": 99, "height": 80}
    write_metadata(tmp_path, [right | ONE_DOG, wrong | ONE_DOG])
    assert labels_of(read(tmp_path)) == {"a.jpg": [DOG], "b.jpg": [DOG]}

    write_metadata(tmp_path, [right | ONE_DOG, wrong | {"objects": {"bbox": [[70, 50, 9, 9]], "category": ["dog"]}}])
    assert_mentions(refusal(tmp_path), "b.jpg", "99x80", "--skip-bad-images")

    write_metadata(tmp_path, [wrong | ONE_DOG])
    assert_mentions(refusal(tmp_path), "99x80", "--columns image_width=none")
    assert labels_of(read(tmp_path, columns={"image_width": "none"})) == {"b.jpg": [DOG]}


def test_a_transform_is_refused_and_the_way_out_applies_it():
    def only_dogs(batch):
        return {"objects": [each | {"category": [1] * len(each["bbox"])} for each in batch["objects"]]}

    data = hub_dataset().with_transform(only_dogs)
    with pytest.raises(tpu_detection.InputError, match=r"with_format\(None\).map\(transform, batched=True\)"):
        as_files(data, None)
    (folder,) = as_files(data.with_format(None).map(only_dogs, batched=True), None)
    assert {name for objects in labels_of(read(folder)).values() for name, _ in objects} == {"dog"}


def test_columns_that_a_format_hides_are_not_read():
    data = hub_dataset().add_column("faces", [objects_of(image) for image in LABELS])
    (folder,) = as_files(data.with_format("numpy", columns=["image", "objects"]), None)
    assert list(labels_of(read(folder)).values()) == list(LABELS.values())


def test_an_images_own_classes_do_not_name_its_objects():
    data = hub_dataset().add_column("category", [0, 1])
    scenes = pytest.importorskip("datasets").ClassLabel(names=["indoors", "outdoors"])
    (folder,) = as_files(data.cast_column("category", scenes), None)
    assert list(labels_of(read(folder)).values()) == list(LABELS.values())
