#!/usr/bin/env bash
# Makes .venv and installs the package into it with the given extras: scripts/setup.sh xla,dev
# PYTHON chooses the interpreter, which must be 3.10 to 3.13, and VENV another folder.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

[ -d "$venv" ] || echo "Installing into $venv, which takes a minute or more." >&2
if [ ! -x "$venv/bin/uv" ]; then
    # A failed attempt leaves a folder without pip, which running venv again completes.
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1 && ! "${PYTHON:-python3}" -m venv "$venv"; then
        echo "Cannot make $venv. On Debian and Ubuntu, run: sudo apt install python3-venv" >&2 && exit 1
    fi
    # uv installs torch's several gigabytes in a fraction of pip's time.
    "$venv/bin/python" -m pip install --quiet uv
fi
"$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --editable ".[${1:-xla}]"
