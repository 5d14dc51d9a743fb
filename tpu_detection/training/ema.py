"""The exponential moving average of a model's weights."""

import copy
from collections.abc import Container, Mapping

from torch import Tensor

from tpu_detection.backend import runs_eagerly
from tpu_detection.models.detector import Detector
from tpu_detection.training.optimizer import assign_if, for_each_shape


class WeightEma:
    """An exponential moving average of a model's weights and statistics, held in a copy of the model."""

    def __init__(self, model: Detector, decay: float) -> None:
        self.model = copy.deepcopy(model)
        self._decay = decay

    def update(self, latest: Mapping[str, Tensor], averaged: Container[str], updates: Tensor, allowed: Tensor) -> None:
        """Move the average towards `latest`, which holds the tensors that training may change, by name.

        Tensors not in `averaged` are copied, since the mean of a counter, a queue or a mask is meaningless.
        """
        # The decay warms up, or the average of a short run would stay near the initial weights.
        share = 1 - (updates / (updates + 9)).clamp(max=self._decay)
        conditions = for_each_shape(allowed, latest.values())
        for key, value in latest.items():
            path, _, name = key.rpartition(".")
            own = getattr(self.model.get_submodule(path), name)
            if key in averaged and runs_eagerly(own.device):  # A skipped step has left `value` finite.
                own.lerp_(value, share * allowed)
            else:
                assign_if(conditions[value.shape], own, own + share * (value - own) if key in averaged else value)
