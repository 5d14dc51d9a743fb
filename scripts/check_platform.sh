#!/usr/bin/env bash
# Rebuilds a notebook platform's stack in a temporary folder, installs this package on top, checks that the stack is
# unchanged, and runs the demo on XLA's CPU backend. Further arguments go to the demo.
#   PYTHON=python3.12 scripts/check_platform.sh kaggle
#   PYTHON=python3.13 scripts/check_platform.sh colab
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

case "${1:-}" in
    kaggle) stack=(torch==2.8.0 torchvision==0.23.0 torch_xla==2.8.0 libtpu==0.0.17 jax==0.6.2) ;;
    colab) stack=(torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0 libtpu==0.0.21.1 jax==0.7.2) ;;
    *) echo "Name the platform: kaggle or colab." >&2 && exit 2 ;;
esac
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip install --quiet uv
venv/bin/uv pip install --quiet --python venv/bin/python "${stack[@]}"
versions() { venv/bin/pip list --format freeze | grep -iE '^(torch|torchvision|torch[-_]xla|libtpu|jax|jaxlib)=='; }
versions | tee before
git clone --quiet "$checkout" project
venv/bin/pip install --quiet ./project
versions | diff before -
echo "The install replaced none of them."
PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 venv/bin/tpu-detection demo --device xla "${@:2}"
