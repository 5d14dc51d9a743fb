"""Record in a config a model that was passed to `train` in Python. The record describes it, and names no code."""

from dataclasses import replace

from tpu_detection.config.families.family import Family, ModelType, ResizeOptions
from tpu_detection.config.section import Count
from tpu_detection.core.specs import InputSpec, Task

NAME = "custom"


class CustomOptions(ResizeOptions):
    task: Task | None = None
    fixed_size: tuple[Count, Count] | None = None
    multiple: Count | None = None
    layers: str | None = None
    """A digest of the weights' names, shapes and `requires_grad`. A rerun compares it to notice another model."""

    def inputs(self, default: InputSpec, channels: int | None) -> InputSpec:
        shaped = replace(default, fixed_size=self.fixed_size, multiple=self.multiple or default.multiple)
        return super().inputs(shaped, channels)

    def fixed_task(self) -> Task | None:
        return self.task


FAMILY = Family({NAME: ModelType("box", CustomOptions)}, exports=(), optimizer="sgd")
