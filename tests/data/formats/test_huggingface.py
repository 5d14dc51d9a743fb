import json

import pytest

import tpu_detection
from tests.data.exports import LABELS, assert_mentions, labels_of, noise, read, refusal, save_images, write
from tests.tiny_runs import tiny_config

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
        return (
            [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)] if as_list else fields
        )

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
    assert_mentions(str(read(tmp_path).problems[0]), "species", "--columns class=")
    assert labels_of(read(tmp_path, columns={"class": "species"})) == LABELS


def test_a_set_that_was_saved_to_disk_is_not_taken_for_coco(tmp_path):
    hub_dataset().save_to_disk(tmp_path)
    assert "to_parquet" in refusal(tmp_path)
