#!/usr/bin/env bash
# `./run check-install`. Installs this checkout with pip in an environment outside it, which has the
# toolchain's PyTorch, and trains with nothing but what pip has installed.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

python -m venv --system-site-packages venv
# This wheel is thrown away, and optimising it would double the time. check-wheel tests the real one.
venv/bin/python -m pip install --quiet --no-build-isolation \
  --config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0 "$root"
venv/bin/python -m pip install --quiet grpcio protobuf transformers accelerate
for program in train_installed train_with_trainer; do
  PATH=$scratch/venv/bin:/usr/bin:/bin timeout 600 python "$root/tests/package/$program.py"
done
