#!/usr/bin/env bash
# Installs the package and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh compile,onnx,stablehlo,litert,timm,transformers,dev
# Compiling uses one core, so processes gain more than threads. Each needs up to 6 GB.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 2 --dist loadfile "$@"
