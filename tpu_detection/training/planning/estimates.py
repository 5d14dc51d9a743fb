"""What a plan would cost a slice that is not here: its matmul work, the least hours for that, and its memory."""

import logging
import math
import tempfile
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tpu_detection.core.canvas import Size
from tpu_detection.credentials import without_secrets
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.extras import install_command, require_extra
from tpu_detection.machine.environment import version_of
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.batch_layout import images_per_chip
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.offline.isolation import in_tracing_process
from tpu_detection.training.blank_step import BlankStep
from tpu_detection.training.planning.plan import Plan
from tpu_detection.training.planning.printed_plan import as_row
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)


class Estimates:
    """Makes the estimates for a described slice. `figures` holds them as numbers, and None for one that is missing."""

    def __init__(self, plan: Plan, data: TrainingData, device: Device, passed_model: Detector | None) -> None:
        assert device.described is not None
        config, self._chip = plan.record.config, device.described
        keypoints = len(data.keypoints.names) if data.keypoints else None
        self._step = BlankStep(config, device, images_per_chip(config, device.chips), keypoints, passed_model)
        self._plan, self._steps, self._slots = plan, steps_by_canvas(plan, data), data.slot_counts(config)
        self.figures: dict[str, Any] = {
            "tpu": self._chip.slice_name(device.chips),
            "chips": device.chips,
            "batch_per_chip": self._step.per_chip,
            "steps": plan.total_steps,
            "training_programs": len(plan.canvases) * len(self._slots),
            "peak_tflops": self._chip.peak_flops / 1e12,
            "hbm_available_gib": self._chip.hbm_gib,
            **dict.fromkeys(["matmul_gmac_per_step", "least_hours", "cpu_compiler_memory_gib"]),
        }

    def rows(self) -> Iterator[str]:
        """Yield each part of the text as soon as it is known. An estimate that fails says why, and raises nothing."""
        chips, peak, hbm = (self.figures[key] for key in ("chips", "peak_tflops", "hbm_available_gib"))
        yield _row(
            "Slice",
            f"{self.figures['tpu']}: {counted(chips, 'chip')}{', each' if chips > 1 else ''} with {hbm:g} GiB of HBM "
            f"and a published peak of {peak:g} TFLOP/s in bf16",
        )
        yield _attempt("Matmuls", "Not counted.", self._work)
        yield _attempt("Memory", "Not estimated.", self._memory)

    def _work(self) -> str:
        # A step has the fewest slots unless it holds a crowded image, so the count stays a lower bound.
        works = in_tracing_process(self._step.training_work, list(self._steps), self._slots[0])
        parts, steps = self._step.config.train.micro_batches, self._plan.total_steps
        total = parts * sum(work.total() * count for work, count in zip(works, self._steps.values(), strict=True))
        gmac, hours = total / steps / 1e9, 2 * total / self._chip.peak_flops / 3600
        self.figures |= {"matmul_gmac_per_step": gmac, "least_hours": hours}
        mean = f", on average over {len(works)} canvases" if len(works) > 1 else ""
        work = (
            f"{_digits(gmac)} billion multiply-adds a step on each chip, for its "
            f"{counted(parts * self._step.per_chip, 'image')}{mean}. This is a count, not a timing."
        )
        time = (
            f"At least {_duration(hours)} for {counted(steps, 'step')}: that work at the published peak. This is a "
            "lower bound, not a forecast: no step reaches the peak, and compiling and evaluating come on top."
        )
        return f"{_row('Matmuls', work)}\n{_row('Time', time)}"

    def _memory(self) -> str:
        if version_of("torch_tpu"):  # Installing torch_xla here would replace TorchTPU's torch.
            raise InputError(f"It needs torch_xla. In an environment without TorchTPU, run: {install_command('xla')}")
        require_extra("xla", "XLA's CPU compiler, which runs on Linux x86-64,", "torch_xla")
        logger.info("Compiling the step for this CPU to learn its memory, which can take minutes. It is not run.")
        canvas = height, width = max(self._plan.canvases, key=math.prod)
        with tempfile.TemporaryDirectory(prefix="tpu-detection-") as folder:
            gib = in_tracing_process(self._step.training_memory, canvas, self._slots[-1], Path(folder)) / 2**30
        self.figures["cpu_compiler_memory_gib"] = gib
        images = counted(self._step.per_chip, "image")
        return _row(
            "Memory",
            f"{_digits(gib)} GiB by XLA's CPU compiler, for one chip's step on {images} at {height}x{width}. A chip "
            f"has {self._chip.hbm_gib:g} GiB. This is not the TPU's figure: for three ResNet-50 R-CNNs in bf16 the TPU "
            "compiler, which `tpu-detection compile` runs, needed less than half as much.",
        )


def steps_by_canvas(plan: Plan, data: TrainingData) -> dict[Size, float]:
    """Return how many of the run's steps have each canvas. Canvases that are drawn at random get equal shares."""
    order, steps = plan.order, plan.total_steps
    augmenter = data.augmenter(plan.record.config, order.steps_per_epoch, steps)
    drawn = int(min(augmenter.plain_from, steps)) if augmenter.step_canvases else 0

    def before(step: int) -> Counter[Size]:
        epochs, rest = divmod(step, order.steps_per_epoch)
        whole = {canvas: epochs * math.ceil(len(group) / order.batch_size) for canvas, group in order.groups.items()}
        return Counter(whole) + Counter(order.batch(each).canvas for each in range(step - rest, step))

    counts: dict[Size, float] = dict(before(steps) - before(drawn))
    for canvas in augmenter.step_canvases:
        counts[canvas] = counts.get(canvas, 0) + drawn / len(augmenter.step_canvases)
    return counts


def _attempt(name: str, failure: str, estimate: Callable[[], str]) -> str:
    try:
        return estimate()
    except Exception as error:  # A user's model, torch and XLA raise many types, and none may cost the plan.
        cause = without_secrets(str(error)).strip().partition("\n")[0]
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return as_row(name, f"{failure} {kind}{cause}")


def _row(name: str, text: str) -> str:
    lines = textwrap.wrap(text, 100, break_on_hyphens=False)
    return "\n".join(as_row("" if number else name, line) for number, line in enumerate(lines))


def _digits(value: float) -> str:
    """Write three significant digits, or all that come before the point."""
    return f"{value:,.{max(2 - math.floor(math.log10(value or 1)), 0)}f}"


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{_digits(hours)} hours"
    shorter = f"{_digits(hours * 60)} minutes" if hours * 60 >= 1 else f"{_digits(hours * 3600)} seconds"
    return f"{shorter} ({_digits(hours)} hours)"
