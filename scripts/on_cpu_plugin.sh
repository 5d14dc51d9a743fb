#!/usr/bin/env bash
# Runs a command in the given environment, with TorchTPU's device `tpu` on XLA's CPU backend. It needs a C compiler.
#   scripts/on_cpu_plugin.sh .venv-torchtpu tpu-detection demo
set -euo pipefail
stand_in=$(cd "$(dirname "$0")/../tests/torchtpu/on_cpu" && pwd)
venv=$(cd "$1" && pwd)
plugin=$venv/lib/tpu_on_cpu.so

if [ ! "$plugin" -nt "$stand_in/plugin.c" ]; then
    wheel=$(echo "$venv"/lib/python*/site-packages/xla_plugins/xla_cpu_pjrt)
    cc -shared -fPIC -I "$wheel/include" -DCPU_PLUGIN="\"$wheel/xla_cpu_pjrt.so\"" "$stand_in/plugin.c" -o "$plugin"
fi
export PATH=$venv/bin:$PATH PYTHONPATH=$stand_in${PYTHONPATH:+:$PYTHONPATH} TPU_LIBRARY_PATH=$plugin
export PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu GLOO_SOCKET_IFNAME=lo
# As the command does for the device xla: the CPU backend would otherwise fault its scratch memory in at every step.
export GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1:glibc.malloc.trim_threshold=68719476736
exec "${@:2}"
