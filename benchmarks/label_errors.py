"""Corrupt some training labels, train a narrow model on them, and count how many the report's ranking finds.

    python benchmarks/label_errors.py BCCD --seed 1 --weights-backbone timm/resnet18.a1_in1k

Half of the chosen labels are removed, and half get another class. The list is twice as long as their number.
A real set has errors of its own, so the second figure skips the suspects that the same detections also give against
the original labels. That skips the model's false alarms too, so the truth lies between the two figures.
The data, the run and its detections stay in `--out`, and a rerun only ranks again.
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness import command_line
from pycocotools import mask as coco_mask
from recipes import NARROW

import tpu_detection
from tpu_detection.core.records import Annotation, Split
from tpu_detection.data.for_training import Needs, from_files
from tpu_detection.evaluation.label_errors.ranking import Suspect, rank_label_errors
from tpu_detection.evaluation.metrics import xywh
from tpu_detection.evaluation.overlaps import LEAST_OVERLAP
from tpu_detection.evaluation.results import read_results


class Corruption(NamedTuple):
    kind: str
    image_id: int | str
    original: Annotation


def numbered(split: Split) -> Split:
    """Number the images and classes from 1, as `write_coco` stores them."""
    records = tuple(replace(record, image_id=number) for number, record in enumerate(split.records, 1))
    return replace(split, records=records, category_ids=tuple(range(1, len(split.classes) + 1)))


def corrupt(split: Split, share: float, seed: int) -> tuple[Split, list[Corruption]]:
    draw, labels = random.Random(seed), range(1, len(split.classes) + 1)
    objects = [each for record in split.records for each in record.annotations if not each.crowd]
    changed: dict[int, Annotation | None] = {}
    for number, each in enumerate(draw.sample(objects, max(round(share * len(objects)), 1))):
        others = [label for label in labels if label != each.label]
        changed[id(each)] = replace(each, label=draw.choice(others)) if others and number % 2 else None
    corruptions = [
        Corruption("swapped" if changed[id(each)] else "removed", record.image_id, each)
        for record in split.records
        for each in record.annotations
        if id(each) in changed
    ]
    records = tuple(
        replace(record, annotations=tuple(filter(None, (changed.get(id(each), each) for each in record.annotations))))
        for record in split.records
    )
    return replace(split, records=records), corruptions


def write_coco(split: Split, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for record in split.records:
        if not (link := folder / record.path.name).exists():
            link.symlink_to(record.path.resolve())
        images.append({"id": record.image_id, "file_name": link.name, "height": record.height, "width": record.width})
        for each in record.annotations:
            entry = {"id": len(annotations) + 1, "image_id": record.image_id, "category_id": each.label}
            annotations.append(entry | {"bbox": xywh(each.box), "area": each.area, "iscrowd": int(each.crowd)})
    categories = [{"id": label, "name": name} for label, name in enumerate(split.classes, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document))


def found_by(suspects: Sequence[Suspect], corruptions: Sequence[Corruption]) -> Counter[str]:
    """Count the corruptions of each kind that a suspect points at. One suspect counts for at most one."""

    def points_at(suspect: Suspect, corruption: Corruption) -> bool:
        if suspect.record.image_id != corruption.image_id:
            return False
        if corruption.kind == "swapped":
            return suspect.annotation is not None and suspect.annotation.box == corruption.original.box
        overlap = coco_mask.iou([xywh(suspect.box)], [xywh(corruption.original.box)], [False])[0, 0]
        return suspect.annotation is None and overlap >= LEAST_OVERLAP

    left = list(corruptions)
    for suspect in suspects:
        if corruption := next((each for each in left if points_at(suspect, each)), None):
            left.remove(corruption)
    return Counter(each.kind for each in corruptions) - Counter(each.kind for each in left)


def print_found(name: str, suspects: Sequence[Suspect], corruptions: Sequence[Corruption]) -> None:
    listed = suspects[: 2 * len(corruptions)]
    found, made = found_by(listed, corruptions), Counter(each.kind for each in corruptions)
    kinds = ", ".join(f"{found[kind]} of {count} {kind}" for kind, count in sorted(made.items()))
    print(f"{name}: {found.total() / made.total():.0%} found in {len(listed)} of {len(suspects)} suspects ({kinds})")


def main(
    data: Path,
    *,
    seed: int = 0,
    share: float = 0.05,
    image_size: int = 256,
    max_steps: int | None = None,
    weights_backbone: str | None = None,
    out: Path = Path("label_errors"),
) -> None:
    """`--seed` chooses the corrupted labels and seeds the training."""
    read, folder = from_files(data, Needs(task="box")), out / f"{data.name}-{share}-{seed}"
    original = numbered(read.train)
    corrupted, corruptions = corrupt(original, share, seed)
    write_coco(corrupted, folder / "data" / "train")
    write_coco(numbered(read.val), folder / "data" / "val")

    model = NARROW | ({"weights_backbone": weights_backbone} if weights_backbone else {})
    settings: dict[str, Any] = {
        "config": {"model": model},
        "image_size": image_size,
        "max_steps": max_steps,
        "seed": seed,
    }
    metrics = tpu_detection.train(folder / "data", folder / "run", device="cpu", **settings)
    if not (results := folder / "train_results.json").exists():
        tpu_detection.evaluate(folder / "run", folder / "data", split="train", device="cpu", save_results=results)
    detections = read_results(results, corrupted)

    def place(suspect: Suspect) -> tuple:
        return suspect.record.image_id, suspect.kind, suspect.box

    suspects, own = rank_label_errors(corrupted, detections), set(map(place, rank_label_errors(original, detections)))
    print(f"{len(corruptions)} labels are corrupted. The model's validation AP50 is {metrics['box_ap50']:.1f}.")
    print_found("The list as it is", suspects, corruptions)
    print_found("Without the set's own suspects", [each for each in suspects if place(each) not in own], corruptions)


if __name__ == "__main__":
    command_line(main)
