"""How a config records a model that was passed to `train` in Python. It describes the model, and names no code."""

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
    """A digest of the weights' names and shapes and of which ones train, by which a rerun notices another model."""

    def inputs(self, default: InputSpec, channels: int | None) -> InputSpec:
        shaped = replace(default, fixed_size=self.fixed_size, multiple=self.multiple or default.multiple)
        return super().inputs(shaped, channels)

    def fixed_task(self) -> Task | None:
        return self.task


FAMILY = Family({NAME: ModelType("box", CustomOptions)}, exports=(), optimizer="sgd")
