"""Makes what users store, with whichever tpu_detection is on the path: `python store.py FOLDER`.

`.ci/releases` runs it on each release's code, with generated images in FOLDER/data.
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch
import torchvision
from PIL import Image
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tpu_detection.cli import main

FORMATS = ("torchvision", "pt2", "onnx", "stablehlo", "litert")
CONFIG = """
model:
  name: maskrcnn
  backbone: resnet18
  channels: 16
  options: {min_size: 64, max_size: 96, rpn_pre_nms_top_n_train: 64, rpn_post_nms_top_n_train: 32,
            rpn_pre_nms_top_n_test: 64, rpn_post_nms_top_n_test: 16, box_batch_size_per_image: 16,
            box_detections_per_img: 5}
data: {val_every: 4, canvases: [[64, 96]]}
train: {batch_size: 4, epochs: 20, eval_every: 20}
optimizer: {lr: 0.02, clip_norm: 10, ema: 0.5}
schedule: {warmup_steps: 10}
"""
AT_ONCE = 1e-9
HAS_ALL_FAMILIES = "from_transformers" in tpu_detection.__all__


def photo(folder):
    return to_tensor(Image.open(folder / "data" / "shapes_0001.png"))


def dataset(folder):
    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1]), "masks": torch.ones(1, 64, 96)}
    return [(photo(folder), target)] * 8


def outputs_of(model, folder):
    with torch.no_grad():
        return model.eval()(photo(folder)[None])


def whole_models(folder):
    torch.manual_seed(0)
    small = {"weights": None, "weights_backbone": None, "min_size": 64, "max_size": 96, "box_score_thresh": 0.0}
    trained = tpu_detection.load(folder / "finished")
    trained.roi_heads.box_roi_pool = tpu_detection.ops.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    segmenter = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    models = {
        "mask": trained,
        "box": tpu_detection.fasterrcnn_mobilenet_v3_large_fpn(**small),
        "keypoint": tpu_detection.keypointrcnn_resnet50_fpn(**small, box_detections_per_img=2),
        "segmentation": tpu_detection.from_torchvision(segmenter),
    }
    if HAS_ALL_FAMILIES:
        from tests.detrs import ARCHITECTURES, stock_detr, stock_processor  # Those of the release.

        dense = {"weights_backbone": None, "num_classes": 3, "score_thresh": 0.0, "detections_per_img": 5}
        for builder in (tpu_detection.retinanet_resnet50_fpn, tpu_detection.fcos_resnet50_fpn):
            models[builder.__name__] = builder(**dense, min_size=64, max_size=96)
        models["ssd"] = tpu_detection.ssdlite320_mobilenet_v3_large(**dense)
        for name in ARCHITECTURES:
            models[name] = tpu_detection.from_transformers(stock_detr(name), stock_processor(name))
    return models


def other_objects(folder):
    """Pickles hold the names of modules, so each kind of object that a user may have pickled is tried."""
    configs = ["fcos_resnet50_fpn", "retinanet_resnet50_fpn", "ssd300_vgg16", "pennfudan_detr"]
    found = tpu_detection.predict(folder / "finished", folder / "data" / "shapes_0001.png", device="cpu")
    return [
        found,
        tpu_detection.ReadOptions(format="coco"),
        {name: tpu_detection.load_config(name) for name in configs},
    ]


def pixels_of(model, folder):
    return model.normalize(model.eval().pad([photo(folder)])[0])


def pretrained_runs(folder):
    """Return `train`'s arguments for the models whose published weights state a preprocessing. The images shrink."""
    on_timm = {"name": "fcos", "backbone": "timm/test_resnet.r160_in1k", "channels": 32}
    on_timm["weights_backbone"] = str(folder / "timm.safetensors")
    shared = {"device": "cpu", "max_steps": 3, "batch_size": 2}
    return {
        "timm": shared | {"config": {"model": on_timm}, "image_size": 64},
        "detr": shared | {"weights": folder / "published", "image_size": "48x56"},
        "passed": shared | {"model": tpu_detection.load(folder / "published")},
    }


def store_pretrained(folder):
    import timm

    from tests.detrs import stock_detr, stock_processor  # Those of the release.

    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), folder / "timm.safetensors")
    stock_detr("detr", ("circle", "square", "triangle")).save_pretrained(folder / "published")
    stock_processor("detr", size={"shortest_edge": 48, "longest_edge": 56}).save_pretrained(folder / "published")
    for state, hours in (("stopped", AT_ONCE), ("finished", None)):
        for name, arguments in pretrained_runs(folder).items():
            tpu_detection.train(folder / "data", folder / f"{name}-{state}", max_hours=hours, **arguments)
    flags = ["--checkpoint", folder / "detr-finished", "--format", "transformers", "--out", folder / "detr-export"]
    assert main(["export", *map(str, flags)]) == 0
    pixels = {name: pixels_of(tpu_detection.load(folder / f"{name}-finished"), folder) for name in ("timm", "detr")}
    torch.save(pixels, folder / "pixels.pickle")


def store(folder):
    data, config = folder / "data", folder / "config.yaml"
    config.write_text(CONFIG)
    tpu_detection.train(data, folder / "finished", config=config, device="cpu")
    tpu_detection.train(data, folder / "stopped", config=config, device="cpu", max_hours=AT_ONCE)
    tpu_detection.train(dataset(folder), folder / "dataset", config=config, device="cpu", max_hours=AT_ONCE)
    for name in FORMATS:
        flags = ["--checkpoint", folder / "finished", "--format", name, "--out", folder / name, "--data", data]
        assert main(["export", *map(str, flags)]) == 0
    scores = {name: tpu_detection.evaluate(folder / name, data, device="cpu") for name in ("finished", *FORMATS)}
    (folder / "scores.json").write_text(json.dumps(scores))
    for name, model in whole_models(folder).items():
        torch.save({"model": model, "outputs": outputs_of(model, folder)}, folder / f"{name}.model")
    if HAS_ALL_FAMILIES:
        torch.save(other_objects(folder), folder / "others.pickle")
        store_pretrained(folder)
    batch = tpu_detection.load(folder / "finished").pad(*zip(*dataset(folder), strict=True))
    torch.save([batch, tpu_detection.load_config(config), tpu_detection.ops.RoIAlign(7, 1, 2)], folder / "rest.pickle")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
