"""Run a traced program on the CPU with a TPU's arithmetic.

The machine code that libtpu emits for a v5e and a v6e shows what differs:

- A matmul at default precision rounds its float32 operands to bf16.
- A division is a product with an approximate reciprocal, which only a v5e refines, by one Newton step. torch_xla
  turns `//` on integers into such a division. XLA's own integer division is exact.
- exp and log are an approximate power or logarithm of 2 and a product. rsqrt, sqrt and sigmoid are approximate too.
- There are no subnormal numbers. XLA's CPU backend flushes them as well.

The listings do not tell how large the errors are, so `error` sets them.
"""

from collections.abc import Callable
from typing import Any

import jax
import ml_dtypes
import numpy as np
import torch
from jax._src.config import enable_x64
from jax._src.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.testing.programs import element_type, kind, opened, operations, trace_call

ERRORS = (-2, 2)
"""The relative errors to try, one low and one high, in units of 2**-23."""
_MATMULS = ("dot", "dot_general", "convolution")
_APPROXIMATE = ("exponential", "log", "rsqrt", "sqrt", "logistic", "tanh", "power")


def with_tpu_arithmetic(function: Callable[[], Any], errors: tuple[int, ...] = ERRORS) -> list[Any]:
    """Run `function`, which returns XLA tensors, once for each of `errors`, and return the results on the host."""
    call = trace_call(function)
    with opened(call.bytecode) as module:
        for each in module.body.operations:
            _change_arithmetic(each)
        bytecode = mlir.module_to_bytecode(module)
    device = jax.devices("cpu")[0]
    client = device.client
    program = client.compile_and_load(bytecode, xla_client.DeviceList((device,)), xla_client.CompileOptions())

    def run(error: int) -> Any:
        arguments = [*map(_to_numpy, call.arguments), np.array(1 + error * 2.0**-23, np.float32)]
        with enable_x64(True):
            buffers = [jax.device_put(each, device) for each in arguments]
        outputs = map(_to_torch, program.execute(buffers))
        return pytree.tree_map(lambda leaf: next(outputs) if leaf is Tensor else leaf, call.result)

    return [run(error) for error in errors]


def _change_arithmetic(function: Any) -> None:
    """Rewrite an MLIR function to compute as a TPU does. A new last argument scales each approximate result."""
    scalar = ir.RankedTensorType.get([], ir.F32Type.get())
    factor = function.entry_block.add_argument(scalar, ir.Location.unknown())
    signature = ir.FunctionType.get([*function.type.inputs, scalar], function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)

    def inexact(value: Any) -> Any:
        return stablehlo.multiply(value, stablehlo.broadcast_in_dim(value.type, factor, []))

    for operation in list(operations(function)):
        name, operands = kind(operation), list(operation.operands)
        with ir.InsertionPoint(operation):
            if name == "func.call":
                types = [each.type for each in operation.results]
                _replace(operation, *func.CallOp(types, operation.attributes["callee"], [*operands, factor]).results)
            elif name not in (*_MATMULS, "divide", *_APPROXIMATE) or element_type(operands[0]) != "f32":
                continue
            elif name == "divide":
                one = stablehlo.broadcast_in_dim(operands[1].type, mlir.ir_constant(np.float32(1)), [])
                _replace(operation, stablehlo.multiply(operands[0], inexact(stablehlo.divide(one, operands[1]))))
            elif name in _APPROXIMATE:
                _replace(operation, inexact(operation.clone().result))
            elif "HIGHEST" not in str(_precision_of(operation)):
                for number, operand in enumerate(operands):
                    operation.operands[number] = stablehlo.reduce_precision(operand, 8, 7)


def _precision_of(operation: Any) -> Any:
    return operation.attributes["precision_config"] if "precision_config" in operation.attributes else None  # noqa: SIM401


def _replace(operation: Any, *values: Any) -> None:
    for result, value in zip(operation.results, values, strict=True):
        result.replace_all_uses_with(value)
    operation.erase()


def _to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def _to_torch(buffer: Any) -> Tensor:
    array = np.array(buffer)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)
