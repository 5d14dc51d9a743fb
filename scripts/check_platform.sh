#!/usr/bin/env bash
# Rebuilds a notebook platform's stack in a temporary folder, installs this package on top, checks that the stack is
# unchanged, and runs the demo through the platform's front end on XLA's CPU backend. Further arguments go to the demo.
#   PYTHON=python3.12 scripts/check_platform.sh kaggle
#   PYTHON=python3.13 scripts/check_platform.sh colab
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

case "${1:-}" in
    kaggle)
        stack=(torch==2.8.0 torchvision==0.23.0 jax==0.7.2)
        front_end=torch_xla==2.8.0 libtpu=0.0.17 demo=(venv/bin/tpu-detection demo --device xla) ;;
    colab)
        # After transformers come what TorchTPU needs, and the stand-in for its chip.
        stack=(torch==2.14.1 torchvision==0.29.1 jax==0.11.2 "transformers==5.21.*")
        stack+=(absl-py frozendict immutabledict portpicker pyzmq tensorboard xla-cpu-pjrt)
        front_end=torch-tpu==0.2.0 libtpu=0.0.50 demo=("$checkout/scripts/on_cpu_plugin.sh" venv tpu-detection demo) ;;
    *) echo "Name the platform: kaggle or colab." >&2 && exit 2 ;;
esac
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip install --quiet uv
install() { venv/bin/uv pip install --quiet --python venv/bin/python "$@"; }
install "${stack[@]}" absl-py requests
install --no-deps "$front_end"
install --no-deps "libtpu==$libtpu" 2>/dev/null || echo "NOT CHECKED: the package index offers no libtpu $libtpu." >&2
versions() {
    venv/bin/pip list --format freeze | grep -iE '^(torch|torchvision|torch[-_](xla|tpu)|libtpu|jax|jaxlib|numpy)=='
}
versions | tee before
git clone --quiet "$checkout" project
venv/bin/pip install --quiet ./project
versions | diff before -
echo "The install replaced none of them."
PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 "${demo[@]}" "${@:2}"
