#!/usr/bin/env bash
# Installs the package and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh onnx,stablehlo,litert,timm,transformers,video,datasets,dev
if ! scripts/setup.sh compile; then
    # Some package mirrors do not carry libtpu. Where it is on offer, the failure is ours.
    if .venv/bin/python -m pip index versions libtpu >/dev/null 2>&1; then exit 1; fi
    echo "NOT CHECKED: the package index offers no libtpu, so the tests that run the TPU compiler will skip." >&2
fi
# Compiling uses one core, so processes gain more than threads. Each needs up to 6 GB.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 2 --dist loadfile "$@"
