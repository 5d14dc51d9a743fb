"""The process that runs the TPU compiler: `python worker.py TOPOLOGY CHIPS FOLDER [ARGUMENT ...]`.

It stands alone, since jax and torch_xla each bring their own XLA and must not share a process. It reads
FOLDER/step.mlirbc and writes FOLDER/step.hlo, one chip's optimised program, and FOLDER/stats.json. Each ARGUMENT is
the index of a program argument whose rows are split among the chips.
"""

import json
import sys
from pathlib import Path
from typing import Any

# PJRT runs a v4's two cores as one device. Newer chips with two cores default to that.
_CHIP_CONFIGS: dict[str, Any] = {"v4": {"chip_config_name": "megacore"}}


def main(topology: str, count: int, folder: Path, batched: set[int]) -> None:
    import numpy as np
    from jax._src.compiler import get_compile_options
    from jax._src.lib import xla_client
    from jax.experimental.topologies import get_topology_desc

    whole = get_topology_desc(platform="tpu", topology_name=topology, **_CHIP_CONFIGS.get(topology[:2], {}))
    chips: Any = tuple(whole.devices[:count])
    options = get_compile_options(1, count, np.array([[chip.id for chip in chips]]))
    options.executable_build_options.debug_options.xla_dump_to = str(folder / "dump")
    options.executable_build_options.debug_options.xla_dump_hlo_as_text = True
    bytecode = (folder / "step.mlirbc").read_bytes()
    if count > 1:
        partition_as_torch_xla(options)
        bytecode = sharded(bytecode, count, batched)
    program = chips[0].client.compile(bytecode, xla_client.DeviceList(chips), options)
    memory = program.get_compiled_memory_stats()
    stats = {
        "bytes": memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.generated_code_size_in_bytes,
        "flops": program.cost_analysis().get("flops", 0.0),
    }
    # Read the dump, since `hlo_modules()` runs out of memory on a program of the standard model's size.
    (dumped,) = (folder / "dump").glob("*.after_codegen.txt")
    dumped.replace(folder / "step.hlo")
    (folder / "stats.json").write_text(json.dumps(stats))


def partition_as_torch_xla(options: Any) -> None:
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = False
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]


def sharded(bytecode: bytes, count: int, batched: set[int]) -> bytes:
    """Annotate the arguments as `backend/xla/sharding.py` does on a real slice."""
    from jax._src.interpreters import mlir
    from jax._src.lib.mlir import ir
    from jax._src.lib.mlir.dialects import hlo as stablehlo

    def annotation(number: int, argument: Any) -> Any:
        tiles = ",".join([str(count), *["1"] * (argument.type.rank - 1)])
        sharding = f"{{devices=[{tiles}]<=[{count}]}}" if number in batched else "{replicated}"
        return ir.DictAttr.get({"mhlo.sharding": ir.StringAttr.get(sharding)})

    with mlir.make_ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, bytecode)
        entry = ir.SymbolTable(module.operation)["main"]
        annotations = [annotation(*each) for each in enumerate(entry.regions[0].blocks[0].arguments)]
        entry.attributes["arg_attrs"] = ir.ArrayAttr.get(annotations)
        return mlir.module_to_bytecode(module)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), set(map(int, sys.argv[4:])))
