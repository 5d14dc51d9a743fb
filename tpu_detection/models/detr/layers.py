"""Replacements for the transformers layers that leave the device or round coordinates. State dicts stay the same."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.backend import front_end_of, is_static, without_autocast
from tpu_detection.backend.host_tables import made_on_host
from tpu_detection.core.canvas import Size
from tpu_detection.core.step_parts import step_part
from tpu_detection.ops.deformable import deformable_attention
from tpu_detection.ops.division import floor_divide
from tpu_detection.ops.replacing import Replacing
from tpu_detection.ops.top_k import top_k


def replace_layers(model: nn.Module, class_suffix: str, make: Callable[[Any], nn.Module]) -> None:
    """Replace each layer whose class name has that suffix. transformers gives each model its own copy of a class."""
    for name, layer in list(model.named_modules()):
        if type(layer).__module__.startswith("transformers.") and type(layer).__name__.endswith(class_suffix):
            model.set_submodule(name, make(layer))


def frozen_norm(stock: Any) -> nn.Module:
    """Return the same norm as torchvision's class, which is folded into its convolution on a TPU."""
    norm = FrozenBatchNorm2d(len(stock.weight))
    norm.load_state_dict(stock.state_dict(), assign=True)
    return norm


class Float32Linear(nn.Module):
    """The last layer of a box head. An output in bf16 would move a box by whole pixels."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features.device):
            return F.linear(features.float(), self.weight, self.bias)


def keep_float32(*heads: Any) -> None:
    for head in heads:
        head.layers[-1] = Float32Linear(head.layers[-1])


class DeformableAttention(nn.Module):
    """Samples around each query's box. points: how many on each map. reach: an offset's unit, in box sizes."""

    def __init__(self, stock: Any, points: Sequence[int], reach: float) -> None:
        super().__init__()
        self.heads, self.points = stock.n_heads, list(points)
        self.steps = [reach / count for count in points for _ in range(count)]
        self.sampling_offsets, self.attention_weights = stock.sampling_offsets, stock.attention_weights
        self.value_proj = getattr(stock, "value_proj", nn.Identity())
        self.output_proj = getattr(stock, "output_proj", nn.Identity())
        for name, buffer in stock.named_buffers():  # Unused, but part of the state dict.
            self.register_buffer(name, buffer)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        encoder_hidden_states: Tensor,
        reference_points: Tensor,
        spatial_shapes_list: Sequence[Size],
        position_embeddings: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Attend around `reference_points`, which are [B, Q, 1, 4] of centres and sizes."""
        queries = hidden_states if position_embeddings is None else hidden_states + position_embeddings
        weights = self.attention_weights(queries).unflatten(2, (self.heads, -1)).float().softmax(3)
        offsets = self.sampling_offsets(queries).unflatten(2, (self.heads, -1, 2)).float()
        centres, sizes = reference_points[:, :, None].chunk(2, 4)
        locations = centres + offsets * offsets.new_tensor(self.steps)[:, None] * sizes
        values = self.value_proj(encoder_hidden_states).unflatten(2, (self.heads, -1))
        with step_part("sampling"):
            mixed = deformable_attention(values, spatial_shapes_list, locations, weights, self.points)
        return self.output_proj(mixed), weights


class HostPositions(nn.Module):
    """RT-DETR's position embedding, made on the host: it works in float64, and caches its result."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, width: int, height: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        return made_on_host(device, _positions, self.stock, width, height)


def _positions(embedding: nn.Module, width: int, height: int) -> Tensor:
    return embedding(width, height, torch.device("cpu"), torch.float32)


def static_calls(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that replaces transformers' calls that would stop the device, sort, or round a quotient."""
    replacements: dict[Any, Any] = {torch.isfinite: _TakenAsFinite, Tensor.topk: _largest, torch.div: _quotient}
    if is_static(device):
        return Replacing(replacements | ({F.layer_norm: _unfused_layer_norm} if _is_simulated(device) else {}))
    return Replacing({torch.isfinite: _TakenAsFinite}) if torch.compiler.is_compiling() else nullcontext()


@torch.compiler.assume_constant_result
def _is_simulated(device: torch.device) -> bool:
    """True if XLA's CPU backend stands in for the chip. torch.compile cannot trace the question to the runtime."""
    return front_end_of(device).runs_on_the_cpu_backend()


def _unfused_layer_norm(input: Tensor, *settings: Any, **options: Any) -> Tensor:
    """Do what `F.layer_norm` does, and make XLA's CPU backend keep the input in memory.

    It copies cheap ops into each kernel that reads them, and the residual path is cheap ops from end to end. Every
    kernel would repeat all earlier norms and dropouts, so the program would grow with the square of the depth. That
    backend drops barriers, but never copies a division, and this one is exact.
    """
    return F.layer_norm(input * 2 / 2, *settings, **options)


def _quotient(dividend: Tensor, divisor: Any, *, rounding_mode: str | None = None) -> Tensor:
    """Do what `torch.div` does, with an exact floor. A TPU's quotient can fall just short of a whole number."""
    if rounding_mode == "floor":
        return floor_divide(dividend, divisor)
    return torch.div(dividend, divisor, rounding_mode=rounding_mode)


class _TakenAsFinite:
    """Answers True to the `isfinite(...).all()` that each encoder layer would read on the host.

    The layer does that to fix float16's overflows. The trainer skips such a step instead.
    """

    def __init__(self, _: Tensor) -> None:
        pass

    def all(self) -> bool:
        return True


def _largest(values: Tensor, k: int, dim: int) -> Sequence[Tensor]:
    rows = values.movedim(dim, -1)
    found = top_k(rows.flatten(0, -2).float(), k)
    return [each.unflatten(0, rows.shape[:-1]).movedim(-1, dim) for each in found]
