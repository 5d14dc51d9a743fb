"""The process that runs the TPU compiler: `python worker.py TOPOLOGY FOLDER`.

It stands alone, since jax and torch_xla each bring their own XLA and must not share a process. It reads
FOLDER/step.mlirbc and writes FOLDER/step.hlo, the optimised program, and FOLDER/stats.json.
"""

import json
import sys
from pathlib import Path
from typing import Any

# PJRT runs a v4's two cores as one device. Newer chips with two cores default to that.
_CHIP_CONFIGS: dict[str, Any] = {"v4": {"chip_config_name": "megacore"}}


def main(topology: str, folder: Path) -> None:
    import numpy as np
    from jax._src.compiler import get_compile_options
    from jax._src.lib import xla_client
    from jax.experimental.topologies import get_topology_desc

    chip: Any = get_topology_desc(
        platform="tpu", topology_name=topology, **_CHIP_CONFIGS.get(topology[:2], {})
    ).devices[0]
    options = get_compile_options(1, 1, np.array([[chip.id]]))
    program = chip.client.compile((folder / "step.mlirbc").read_bytes(), xla_client.DeviceList((chip,)), options)
    memory = program.get_compiled_memory_stats()
    stats = {
        "bytes": memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.generated_code_size_in_bytes,
        "flops": program.cost_analysis().get("flops", 0.0),
    }
    (folder / "step.hlo").write_text(program.hlo_modules()[0].to_string())
    (folder / "stats.json").write_text(json.dumps(stats))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
