"""Write the data, configs and models that .ci/benchmarks needs into the current folder."""

import json
from pathlib import Path

import safetensors.torch
from torchvision.models import resnet18

from tests.families import small_config
from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import train
from tpu_detection.cli import main
from tpu_detection.data.synthetic import write_shapes


def as_one_class(document):
    document["categories"] = document["categories"][:1]
    for each in document["annotations"]:
        each["category_id"] = 1


def write_coco(folder):
    """Write COCO's folder layout, with objects that are large enough for benchmarks/overfit.py."""
    write_shapes(folder / "train2017", 5, size=(400, 400))
    document = json.loads((folder / "train2017" / "annotations.json").read_text())
    for each in document["annotations"]:
        each["area"] = each["bbox"][2] * each["bbox"][3]
    (folder / "annotations").mkdir()
    (folder / "annotations" / "instances_train2017.json").write_text(json.dumps(document))


if __name__ == "__main__":
    shapes = tiny_shapes(Path("shapes"), 3)
    tiny_shapes(Path("people"), 3, as_one_class)
    write_coco(Path("coco"))
    safetensors.torch.save_file(resnet18().state_dict(), "resnet18.safetensors")
    frozen = {"weights_backbone": "resnet18.safetensors", "trainable_backbone_layers": 0}
    Path("boxes.yaml").write_text(tiny_config("fasterrcnn", model=frozen).to_yaml())
    Path("masks.yaml").write_text(tiny_config().to_yaml())
    train(shapes, "run", config="masks.yaml", device="cpu")
    train(shapes, "detr_run", config=small_config("detr"), device="cpu")
    raise SystemExit(main(["export", "--checkpoint", "run", "--format", "torchvision", "--out", "export"]))
