#!/usr/bin/env bash
# Makes .venv and installs the package into it with the given extras: scripts/setup.sh xla,dev
# PYTHON chooses the interpreter, which must be 3.10 to 3.13.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .venv ] || echo "Installing into .venv, which takes a minute or more." >&2
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
# uv installs torch's several gigabytes in a fraction of pip's time.
[ -x .venv/bin/uv ] || .venv/bin/python -m pip install --quiet uv
.venv/bin/uv pip install --quiet --python .venv/bin/python --editable ".[${1:-xla}]"
