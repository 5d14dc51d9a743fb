"""Check a LiteRT file against the Edge TPU's documented limits, and compile it if Coral's compiler is installed."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from tpu_detection.errors import InputError

CACHE_BYTES = 8 * 2**20
COMPILER = "edgetpu_compiler"
_NEWEST_VERSIONS = {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "FULLY_CONNECTED": 4,
    "RESHAPE": 1,
    "QUANTIZE": 1,
    **dict.fromkeys(["ADD", "SUB", "MUL", "MEAN", "PAD", "CONCATENATION", "MAX_POOL_2D", "AVERAGE_POOL_2D"], 2),
    **dict.fromkeys(["RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR", "LOGISTIC", "RELU", "RELU6", "SOFTMAX"], 2),
}
"""The ops of Coral's list that a convolutional network may hold, each at its first version with int8."""
_OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def check(path: Path) -> dict[str, Any]:
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    (graph,) = model.subgraphs
    # The compiler may not share the weights that several ops read, so each counts.
    sizes = (model.buffers[tensor.buffer].data for tensor in graph.tensors)
    return {
        "file": path.name,
        "ops": sorted(map(_name, model.operatorCodes)),
        "weight_bytes": sum(len(data) for data in sizes if data is not None),
        "problems": list(dict.fromkeys(_problems(model, graph))),
    }


def describe(reports: Sequence[dict[str, Any]], backbones: int) -> list[str]:
    """Format the reports of `check` for the user. `backbones` is how many of the stages are backbones."""
    lines = [
        f"  {each['file']:<28}{each['weight_bytes'] / 2**20:>6.1f} MB  "
        + ("; ".join(each["problems"]) or "ops, versions and ranks suit the Edge TPU")
        for each in reports
    ]
    total = sum(each["weight_bytes"] for each in reports)
    verdict = "They fit" if total <= CACHE_BYTES else "The rest streams from the host at every call, which is slow"
    advice = " One canvas would need one backbone." if backbones > 1 and total > CACHE_BYTES else ""
    return [*lines, f"The stages hold {total / 2**20:.1f} MB, and the chip caches about 8. {verdict}.{advice}"]


def compile_stages(folder: Path, files: Sequence[str]) -> str | None:
    """Return the compiler's output, or None if it is not on the PATH. Stages compiled together share the cache."""
    if shutil.which(COMPILER) is None:
        return None
    result = subprocess.run([COMPILER, *files], cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise InputError(
            f"{COMPILER} failed. Try a smaller canvas or model.\n{(result.stdout + result.stderr)[-2000:]}"
        )
    return result.stdout


def _problems(flatbuffer: Any, graph: Any) -> Iterator[str]:
    for code in flatbuffer.operatorCodes:
        if (newest := _NEWEST_VERSIONS.get(_name(code))) is None:
            yield f"{_name(code)} is not a supported op"
        elif code.version > newest:
            yield f"{_name(code)} has version {code.version}, above {newest}"
    if any(buffer.offset for buffer in flatbuffer.buffers):
        yield "weights lie outside the flatbuffer"
    for tensor in graph.tensors:
        if flatbuffer.buffers[tensor.buffer].data is not None:
            if tensor.type not in (schema.TensorType.INT8, schema.TensorType.INT32):
                yield "a constant is neither int8 nor int32"
            continue
        if tensor.type not in (schema.TensorType.INT8, schema.TensorType.UINT8):
            yield "a tensor is not 8-bit"
        if tensor.shapeSignature is not None and -1 in tensor.shapeSignature:
            yield "a tensor's size is not fixed"
        if any(size > 1 for size in tensor.shape[:-3]):
            yield f"a tensor of {list(map(int, tensor.shape))} exceeds 1 outside its three innermost axes"


def _name(code: Any) -> str:
    return _OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
