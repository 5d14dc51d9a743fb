"""A short tour of the commands, for `.ci/lowest`: `python tour.py FOLDER [EXTRA ...]`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from tpu_detection.cli import main
from tpu_detection.data.synthetic import write_shapes

CONFIG = """
model:
  name: maskrcnn
  backbone: resnet18
  channels: 16
  options: {min_size: 64, max_size: 96, rpn_post_nms_top_n_train: 32, rpn_post_nms_top_n_test: 16,
            box_batch_size_per_image: 16, box_detections_per_img: 5}
data: {canvases: [[64, 96]], workers: 1}
train: {batch_size: 4, epochs: 20, eval_every: 20}
optimizer: {lr: 0.02, clip_norm: 10}
"""


def run(command):
    print(f"tpu-detection {command}", flush=True)
    assert main(command.split()) == 0


def core():
    write_shapes(Path("data"), 20, size=(64, 96))
    Path("tiny.yaml").write_text(CONFIG)
    run("check-data data --preview previews --write-coco clean.json")
    run("train --data data --config tiny.yaml --device cpu --out memory://run --max-steps 1")
    run("train --data data --config tiny.yaml --device cpu --out run")
    assert json.loads(Path("run/metrics.json").read_text())["box_ap50"] > 0
    run("evaluate --checkpoint run --data data --device cpu --save-results found.json")
    run("evaluate --results found.json --data data")
    tifffile.imwrite("pages.tif", np.zeros((2, 64, 96, 3), np.uint8), photometric="rgb", compression="lzw")
    run("predict --checkpoint run data pages.tif --device cpu --tile 64 --score-threshold 0.1 --save-labels yolo")
    run("check-data predictions")
    export("torchvision")


def export(name, checkpoint="run"):
    run(f"export --checkpoint {checkpoint} --format {name} --data data --out as-{name}")
    run(f"evaluate --checkpoint as-{name} --data data")


def video():
    import av

    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=96, height=64)
        for path in sorted(Path("data").glob("*.png"))[:3]:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(path))))
        container.mux(stream.encode())
    run("predict --checkpoint run clip.mp4 --device cpu --out annotated")
    assert len(Path("annotated/clip.pred.jsonl").read_text().splitlines()) == 3


def parquet():
    import datasets

    objects = {"bbox": [[40.0, 30, 20, 20]], "category": [0]}
    rows = {"image": [str(path.resolve()) for path in sorted(Path("data").glob("*.png"))[:2]], "objects": [objects] * 2}
    datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).to_parquet("table/train.parquet")
    run("check-data table")


def detr():
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[4])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 10}
    transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **sizes)).save_pretrained(
        "detr"
    )
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}).save_pretrained("detr")
    assert transformers.RfDetrForObjectDetection  # The newest of the models that we take.
    run("train --data data --weights detr --device cpu --out detr-run --max-steps 1")
    export("transformers", "detr-run")


STOPS = {"video": video, "datasets": parquet, "transformers": detr}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    core()
    for extra in sys.argv[2:]:
        STOPS[extra]() if extra in STOPS else export(extra)
