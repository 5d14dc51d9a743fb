"""Count the matmuls in a traced StableHLO program, which is what the count without XLA has to equal."""

import math
from collections import Counter

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tpu_detection.runtime.offline.tracing import stage_in
from tpu_detection.testing.programs import kind, opened


def multiplications(operation):
    outputs, weights = math.prod(operation.results[0].type.shape), operation.operands[1].type.shape
    if kind(operation) == "dot":
        return outputs * weights[0]
    if kind(operation) == "dot_general":
        axes = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"]).rhs_contracting_dimensions
        return outputs * math.prod(weights[axis] for axis in axes)
    layout = stablehlo.ConvDimensionNumbers(operation.attributes["dimension_numbers"])
    channels = weights[layout.kernel_output_feature_dimension]
    # The gradient of a strided convolution spreads its input out with zeros, which need no work.
    spread = math.prod(operation.attributes["lhs_dilation"]) if "lhs_dilation" in operation.attributes else 1
    return outputs * math.prod(weights) // channels // spread


def trips(loop):
    """Return the limit of a loop that counts up from 0, which is what `Graph.repeat` builds."""
    *_, test, _ = loop.regions[0].blocks[0].operations
    if kind(test.operation) != "compare" or kind(limit := test.operands[1].owner) != "constant":
        raise ValueError(f"The trips of a loop with matmuls depend on the data: {loop.location}")
    return ir.DenseIntElementsAttr(limit.attributes["value"])[0]


def matmuls(parent, functions, outer_stage):
    """Yield the stage and the multiply-adds of each matmul that `parent` runs, through calls and loops."""
    for each in (op.operation for region in parent.regions for block in region.blocks for op in block.operations):
        if kind(each) in ("dot", "dot_general", "convolution"):
            yield stage_in(str(each.location)) or outer_stage, multiplications(each)
        elif each.name == "func.call" or each.regions:
            inner = functions[each.attributes["callee"].value] if each.name == "func.call" else each
            for stage, count in matmuls(inner, functions, stage_in(str(each.location)) or outer_stage):
                yield stage, count * (trips(each) if kind(each) == "while" else 1)


def work_of(bytecode):
    work = Counter()
    with opened(bytecode) as module:
        functions = {each.name.value: each.operation for each in module.body.operations}
        for stage, count in matmuls(functions["main"], functions, "other"):
            work[stage.replace("fpn", "backbone")] += count
    return work
