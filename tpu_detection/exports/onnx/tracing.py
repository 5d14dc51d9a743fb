"""Trace the detector into ONNX. Every file of an export is built around the result."""

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import sympy
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from tpu_detection.core.canvas import Size
from tpu_detection.core.structures import ImageBatch
from tpu_detection.exports.graph import output_names
from tpu_detection.exports.onnx.builder import OPSET
from tpu_detection.exports.onnx.pooling import OnnxPyramid
from tpu_detection.exports.onnx.translations import TRANSLATIONS
from tpu_detection.models.chosen_slots import detect_in_slots
from tpu_detection.models.detector import Detector
from tpu_detection.process.garbage import collector_paused

logger = logging.getLogger(__name__)

_LEAST_EXAMPLE = (352, 416)
"""torch.export takes a size of 1 for a constant, and on this canvas no feature map has one."""
_EXAMPLE_SLOTS = 5


class Network(NamedTuple):
    """A traced detector. Its inputs are `blocks`, `sizes` and `slots`, and its outputs those of `detect_in_slots`.

    `blocks` is the canvas as [1, C, rows, step, columns, step]. That tells the tracer that the strides divide it.
    """

    graph: onnx.GraphProto
    step: int

    def shapes(self, canvas: Size) -> dict[str, list[int]]:
        """Return the shapes that the weights and the feature maps have on a canvas, with a few slots chosen."""
        blocks, _, slots = (each.type.tensor_type.shape.dim for each in self.graph.input)
        free = (blocks[2], canvas[0] // self.step), (blocks[4], canvas[1] // self.step), (slots[0], _EXAMPLE_SLOTS)
        known = {dim.dim_param: count for dim, count in free if dim.dim_param}
        shapes = {each.name: list(each.dims) for each in self.graph.initializer}
        maps = {node.input[0] for node in self.graph.node if node.op_type == "Conv"}
        for each in (each for each in self.graph.value_info if each.name in maps):
            with contextlib.suppress(TypeError, sympy.SympifyError):  # The exporter does not know every size.
                dims = each.type.tensor_type.shape.dim
                shapes[each.name] = [int(sympy.sympify(dim.dim_param or dim.dim_value, known)) for dim in dims]
        return shapes


class _Traced(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, blocks: Tensor, sizes: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        images = ImageBatch(blocks.flatten(4, 5).flatten(2, 3), sizes)
        found = detect_in_slots(self.model, images, slots, OnnxPyramid.of)
        return tuple(getattr(found, name) for name in output_names(self.model))


def trace(model: Detector, canvases: Sequence[Size]) -> dict[Size, Network]:
    """Return the network of each canvas. They share one, unless the model's code depends on the canvas's size."""
    step = math.gcd(model.inputs.multiple, *(side for canvas in canvases for side in canvas))
    if len(canvases) > 1 and (shared := _for_any_canvas(model, step)):
        return dict.fromkeys(canvases, shared)
    networks = {}
    for height, width in canvases:
        logger.info("Tracing the model at %dx%d.", height, width)
        networks[height, width] = _network(_export(model, height // step, width // step, step, is_fixed=True), step)
    return networks


def _for_any_canvas(model: Detector, step: int) -> Network | None:
    logger.info("Tracing the model.")
    rows, columns = (math.ceil(side / step) for side in _LEAST_EXAMPLE)
    try:
        program = _export(model, rows, columns, step, is_fixed=False)
    except torch.onnx.OnnxExporterError as error:
        logger.debug("The model cannot be traced for any canvas: %s", error)
        return None
    # The other canvas is as odd or even as the example, since torch's formula for pooled sizes asks that needlessly.
    return _network(program, step) if _holds_for(program.exported_program, rows + 16, columns + 4) else None


def _holds_for(program: torch.export.ExportedProgram, rows: int, columns: int) -> bool:
    """True if all that the tracer assumed of its example also holds for another canvas. ONNX would not check that."""
    (blocks,) = program.graph.find_nodes(op="placeholder", target="blocks")
    sides = blocks.meta["val"].shape[2::2]
    if not all(isinstance(side, torch.SymInt) and side.node.expr.is_Symbol for side in sides):
        return False
    other = {side.node.expr: count for side, count in zip(sides, (rows, columns), strict=True)}
    guards = (guard.expr for guard in sides[0].node.shape_env.guards)
    return all(guard.subs(other) for guard in guards if guard.free_symbols <= other.keys())


def _export(model: Detector, rows: int, columns: int, step: int, *, is_fixed: bool) -> Any:
    blocks = torch.zeros(1, model.inputs.channels, rows, step, columns, step)
    sizes, slots = (
        torch.tensor([[rows * step, columns * step]], dtype=torch.int32),
        torch.zeros(_EXAMPLE_SLOTS, dtype=torch.int64),
    )
    free = torch.export.Dim.AUTO
    with torch.no_grad(), quiet():
        return torch.onnx.export(
            _Traced(model),
            (blocks, sizes, slots),
            dynamic_shapes=(None if is_fixed else {2: free, 4: free}, None, {0: free}),
            input_names=("blocks", "sizes", "slots"),
            output_names=output_names(model),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # Its rewrites take seconds, and runtimes make them too.
            custom_translation_table=TRANSLATIONS,
        )


def _network(program: Any, step: int) -> Network:
    with quiet():
        optimizer.inline(program.model)
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold this machine's paths.
    return Network(program.model_proto.graph, step)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter, which prints its progress and warns of its own internals."""
    level, unseen = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(unseen), contextlib.redirect_stderr(unseen):
            warnings.simplefilter("ignore")
            with collector_paused():
                yield
    finally:
        logging.disable(level)
