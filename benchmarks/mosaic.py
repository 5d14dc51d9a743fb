"""Score the demo's model on new shapes: image by image, and joined into mosaics with and without tiles.

python benchmarks/mosaic.py runs/quickstart
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from harness import command_line
from PIL import Image

import tpu_detection
from tpu_detection.data.synthetic import write_shapes

SIDE, MOSAICS = 128, 2


def write_mosaics(plain: Path, out: Path, across: int) -> None:
    document, side = json.loads((plain / "annotations.json").read_text()), SIDE * across
    pictures, places = [Image.new("RGB", (side, side)) for _ in range(MOSAICS)], {}
    for image, (mosaic, row, column) in zip(document["images"], np.ndindex(MOSAICS, across, across), strict=True):
        places[image["id"]] = mosaic, (column * SIDE, row * SIDE)
        pictures[mosaic].paste(Image.open(plain / image["file_name"]), places[image["id"]][1])
    for each in document["annotations"]:
        each["image_id"], corner = places[each["image_id"]]
        each["bbox"] = np.add(each["bbox"], (*corner, 0, 0)).tolist()
        each["segmentation"] = [(np.reshape(flat, (-1, 2)) + corner).ravel().tolist() for flat in each["segmentation"]]
    document["images"] = [{"id": number, "file_name": f"{number}.png"} for number in range(MOSAICS)]
    out.mkdir()
    for number, picture in enumerate(pictures):
        picture.save(out / f"{number}.png")
    (out / "annotations.json").write_text(json.dumps(document))


def main(run: str, *, across: int = 8) -> None:
    """`across` is the number of images along each side of a mosaic."""
    with tempfile.TemporaryDirectory() as folder:
        plain, mosaics = Path(folder, "plain"), Path(folder, "mosaics")
        write_shapes(plain, MOSAICS * across**2, size=(SIDE, SIDE), seed=1)
        write_mosaics(plain, mosaics, across)
        for name, data, tile in [("Plain", plain, 0), ("Mosaic, whole", mosaics, 0), ("Mosaic, tiled", mosaics, SIDE)]:
            scores = tpu_detection.evaluate(run, data, split="all", tile=tile, device="cpu")
            print(f"{name}:", ", ".join(f"{key} {scores[key]:.1f}" for key in ("box_ap50", "mask_ap50", "mask_ap")))


if __name__ == "__main__":
    command_line(main)
