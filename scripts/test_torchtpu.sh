#!/usr/bin/env bash
# Installs the newest torch and TorchTPU into .venv-torchtpu, and runs the conformance suite and the other tests of
# the front ends on it, with XLA's CPU backend in place of a chip. Arguments go to pytest.
# It needs a C compiler. PYTHON chooses the interpreter, which must be 3.11 or newer.
set -euo pipefail
cd "$(dirname "$0")/.."

export VENV=.venv-torchtpu
scripts/setup.sh transformers,torchtpu-tests
# It declares libtpu, which only a chip needs.
"$VENV/bin/uv" pip install --quiet --python "$VENV/bin/python" --no-deps "torch-tpu==0.2.*"

# Nearly all of the time goes on compiling small models, so LLVM does not optimise them. XLA's own passes all run.
export OMP_NUM_THREADS=1 XLA_FLAGS=--xla_backend_optimization_level=0
exec scripts/on_cpu_plugin.sh "$VENV" python -m pytest \
    --numprocesses auto --maxprocesses 2 --dist worksteal -m "(torchtpu and not large) or (newest_torch and not torchtpu)" "$@"
