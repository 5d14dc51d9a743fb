#!/usr/bin/env bash
# Installs the package and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh compile,onnx,stablehlo,litert,dev
exec .venv/bin/python -m pytest "$@"
