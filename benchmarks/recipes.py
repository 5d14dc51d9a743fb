"""Compare the automatic plan with an earlier release's, and with torchvision's reference recipe, on a narrow model.

    python benchmarks/recipes.py PennFudanPed BCCD raccoon_dataset --release OLD/.venv/bin/python

`--release` is an interpreter that has the earlier release installed. It only plans: today's trainer runs its config.
All three plans see equally many images. Each score is added to `--results` at once, and a rerun goes on from there.
"""

import functools
import itertools
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from harness import command_line, in_own_process
from stock_training import train_and_score

import tpu_detection
from tpu_detection.config import parse_config
from tpu_detection.config.nested import merged

NARROW = {"backbone": "resnet18", "channels": 32, "stages": 3}
PLANS = ("automatic", "release", "stock")
_PRINT_CONFIG = """import json, sys, tpu_detection
print(json.dumps(tpu_detection.train(**json.loads(sys.argv[1]), dry_run=True)["config"]))"""

Row = dict[str, Any]


@functools.cache
def release_config(python: str, arguments: str) -> dict[str, Any]:
    """Return the config that the release plans for these arguments of `train`, which are in JSON."""
    with tempfile.TemporaryDirectory() as elsewhere:  # In a checkout, it would import today's code.
        printed = subprocess.check_output([python, "-c", _PRINT_CONFIG, arguments], cwd=elsewhere)
    return json.loads(printed.splitlines()[-1])


def with_reference_recipe(config: dict[str, Any]) -> dict[str, Any]:
    """Use the settings of torchvision's references/detection, scaled from its 16 images a step and its 26 epochs."""
    epochs, batch = config["train"]["epochs"], config["train"]["batch_size"]
    milestones = [max(round(epochs * each / 26), 1) for each in (16, 22)]
    optimizer = {"name": "sgd", "lr": 0.02 * batch / 16, "weight_decay": 1e-4, "clip_norm": 0}
    return merged(config, {"optimizer": optimizer, "schedule": {"decay": "step", "milestones": milestones}})


def scores(plan: str, arguments: dict[str, Any], config: dict[str, Any], seed: int) -> dict[str, Any]:
    config = merged(config, {"train": {"seed": seed}})
    if plan == "stock":
        return train_and_score(parse_config(with_reference_recipe(config), "The release's plan"), arguments["data"])
    with tempfile.TemporaryDirectory() as out:
        return tpu_detection.train(out=out, **arguments | {"config": config})


def print_table(rows: list[Row]) -> None:
    """Print each seed's box AP, and the mean over the seeds and sets."""
    for (length, plan), group in itertools.groupby(rows, key=lambda row: (row["length"], row["plan"])):
        by_set: dict[str, list[float]] = {}
        for row in group:
            by_set.setdefault(row["set"], []).append(row["box_ap"])
        cells = "  ".join(f"{name} {', '.join(f'{ap:.1f}' for ap in aps)}" for name, aps in by_set.items())
        print(f"{length}x {plan:<9}  {cells}  mean {statistics.fmean(map(statistics.fmean, by_set.values())):.1f}")


def main(
    folders: tuple[Path, ...],
    *,
    release: str,
    lengths: tuple[int, ...] = (1, 4),
    seeds: tuple[int, ...] = (0, 1),
    plans: tuple[str, ...] = PLANS,
    image_size: int | None = None,
    max_steps: int | None = None,
    weights_backbone: str | None = None,
    results: Path = Path("recipes.jsonl"),
) -> None:
    """`--lengths` are multiples of the release's default length. `--image-size` overrides every plan's."""
    if unknown := set(plans) - set(PLANS):
        raise SystemExit(f"There is no plan {unknown.pop()!r}. Choose from {', '.join(PLANS)}.")
    results.touch()
    model = NARROW | ({"weights_backbone": weights_backbone} if weights_backbone else {})
    rows = []
    for length, plan, folder, seed in itertools.product(lengths, plans, folders, seeds):
        key = {"length": length, "plan": plan, "set": folder.name, "seed": seed, "image_size": image_size}
        stored = map(json.loads, results.read_text().splitlines())
        if (row := next((each for each in stored if key.items() <= each.items()), None)) is None:
            arguments: dict[str, Any] = {"data": str(folder.resolve()), "config": {"model": model}, "device": "cpu"}
            arguments |= {"image_size": image_size, "max_steps": max_steps}
            epochs = length * release_config(release, json.dumps(arguments))["train"]["epochs"]
            arguments |= {"epochs": epochs, "overrides": {"train.eval_every": epochs}}
            config = {"model": model} if plan == "automatic" else release_config(release, json.dumps(arguments))
            found = in_own_process(scores, plan, arguments, config, seed, method="fork")
            row = key | {name: value for name, value in found.items() if name.startswith(("box_", "mask_"))}
            with results.open("a") as file:
                print(json.dumps(row), file=file)
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    command_line(main)
