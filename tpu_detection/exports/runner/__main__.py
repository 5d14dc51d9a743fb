"""In an export's folder, `python -m runner IMAGE ...` prints a line of JSON for each image."""

import argparse
import json
import sys

from PIL import Image, ImageOps

from .detector import Detector


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m runner", description=__doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--score-threshold", type=float, default=0.5, metavar="X", help="default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="do not load the Edge TPU's library")
    parser.add_argument("--whole", action="store_true", help="shrink an image that exceeds the tiles of training")
    arguments = parser.parse_args()
    detector, status = Detector(edge_tpu=not arguments.cpu), 0
    if arguments.whole:
        detector.tile = None
    print(f"Running on the {'Edge TPU' if detector.uses_edge_tpu else 'CPU'}.", file=sys.stderr)
    for path in arguments.images:
        try:
            found = detector.detect(ImageOps.exif_transpose(Image.open(path)), arguments.score_threshold)
        except (OSError, ValueError) as error:
            fault = f"{path}: {error}"
            unread = f"Cannot read {fault}. Check the path and the file."
            print(f"error: {unread if isinstance(error, OSError) else fault}", file=sys.stderr)
            status = 1
            continue
        detections = [
            {"class": each.name, "score": round(each.score, 4), "box": [round(edge, 1) for edge in each.box]}
            | ({} if each.keypoints is None else {"keypoints": each.keypoints.astype(float).round(1).tolist()})
            for each in found
        ]
        print(json.dumps({"path": path, "detections": detections}))
    return status


if __name__ == "__main__":
    sys.exit(main())
