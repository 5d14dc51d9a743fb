"""Score a run, or torchvision's pretrained Mask R-CNN, on COCO. Copy this file, and change the model.

python scripts/evaluate_coco.py coco/annotations/instances_val2017.json
"""

import argparse

from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

import tpu_detection

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", help="COCO's folder, or one annotation file")
parser.add_argument("--checkpoint", help="a run folder; default: torchvision's COCO weights")
parser.add_argument("--device", help="tpu, xla, cpu or cuda")
parser.add_argument("--save-results", help="a file for the detections, in COCO's results format")
arguments = parser.parse_args()

if arguments.checkpoint:
    model, classes = arguments.checkpoint, None
else:
    weights = MaskRCNN_ResNet50_FPN_Weights.COCO_V1
    model = tpu_detection.maskrcnn_resnet50_fpn(weights=weights)
    classes = weights.meta["categories"][1:]  # The first category is the background.

metrics = tpu_detection.evaluate(
    model, arguments.data, classes=classes, device=arguments.device, save_results=arguments.save_results
)
for name, value in metrics.items():
    print(f"{name:<20}{value:5.1f}")
