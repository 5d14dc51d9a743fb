#!/usr/bin/env bash
# Installs the package into .venv, and trains a small Mask R-CNN on generated shapes through XLA.
set -euo pipefail
cd "$(dirname "$0")/.."

# Chips need libtpu. Their driver shows as /dev/accel0 up to v4, and as /dev/vfio/0 from v5e on.
if [ -e /dev/accel0 ] || [ -e /dev/vfio/0 ]; then extra=tpu; else extra=xla; fi
scripts/setup.sh "$extra"
exec .venv/bin/tpu-detection demo "$@"
