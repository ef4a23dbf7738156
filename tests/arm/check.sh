#!/usr/bin/env bash
# `./run check-arm`: the codec's and the rounds' tests and golden files, on an emulated Graviton.
# It needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user-static. Arguments go to
# the test program. All it makes is in build/arm.
set -euo pipefail
cd "$(dirname "$0")/../.."
libraries=$PWD/build/arm/libraries

fetch_libraries() {
  rm -rf "$libraries"
  micromamba create --yes --quiet --prefix "$libraries/conda" --platform linux-aarch64 \
    --channel conda-forge libabseil=20260107 libhwy=1.3 openssl
  ln -s "$CONDA_PREFIX/include/nlohmann" "$libraries/conda/include/"
  for package in libgtest-dev libgmock-dev librapidcheck-dev; do
    python scripts/debian_package.py "$package:arm64" "$libraries/debian"
  done
  touch "$libraries/complete"
}

[[ -f $libraries/complete ]] || fetch_libraries
cmake -S tests/arm -B build/arm -G Ninja --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build build/arm --parallel "$CMAKE_BUILD_PARALLEL_LEVEL"
qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu build/arm/common_test "$@"
