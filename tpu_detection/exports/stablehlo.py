"""StableHLO's portable bytecode, with the weights inside. It is the graph that a TPU runs, and XLA runs it here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.exports.graph import Graph, WholeDetector, example_inputs
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.offline.isolation import in_tracing_process
from tpu_detection.runtime.offline.tracing import trace
from tpu_detection.runtime.program import move_model

SUFFIX = "mlirbc"
_OLDEST_READER = "1.8.0"


def write(model: Detector, canvas: Size, path: Path) -> None:
    in_tracing_process(_write, model, canvas, path)


def _write(model: Detector, canvas: Size, path: Path) -> None:
    device = open_device("xla", "fp32")
    detector = move_model(WholeDetector(model), device.torch)
    inputs = [each.to(device.torch) for each in example_inputs(model, canvas)]
    with torch.no_grad(), device.matmul_precision():
        traced = trace(lambda: detector(*inputs), [], {}, inputs)
    path.write_bytes(_with_constants(traced.bytecode, traced.arguments, traced.batched))


def load(path: Path) -> Graph:
    # jaxlib's CPU client alone: jax itself would look for a TPU.
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client()
    device = client.devices()[0]
    program = client.compile_and_load(path.read_bytes(), xla_client.DeviceList((device,)), xla_client.CompileOptions())

    def run(*inputs: Tensor) -> list[Tensor]:
        outputs = program.execute([client.buffer_from_pyval(each.numpy(), device) for each in inputs])
        return [torch.from_numpy(np.array(each)) for each in outputs]

    return run


def _with_constants(bytecode: bytes, arguments: Sequence[Tensor], inputs: Sequence[int]) -> bytes:
    """Wrap the traced function in one that takes only the arguments numbered `inputs`."""
    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import func, stablehlo

    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, bytecode)
        traced = ir.SymbolTable(module.operation)["main"]
        traced.attributes["sym_name"] = ir.StringAttr.get("detector")
        traced.attributes["sym_visibility"] = ir.StringAttr.get("private")
        with ir.InsertionPoint(module.body):
            main = func.FuncOp("main", ([traced.type.inputs[number] for number in inputs], traced.type.results))
        with ir.InsertionPoint(main.add_entry_block()):
            given = dict(zip(inputs, main.arguments, strict=True))
            operands = [
                given[number] if number in given else mlir.ir_constant(value.cpu().numpy())
                for number, value in enumerate(arguments)
            ]
            func.ReturnOp(func.CallOp(traced, operands).results)
        # The locations hold this machine's paths.
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        return stablehlo.serialize_portable_artifact(module, _OLDEST_READER)
