#!/usr/bin/env bash
# usage: build_released.sh COMMIT TARGET...
# Builds those targets of a release into build/released/, for `./run check-release` and the
# benchmarks. Expects the toolchain on its paths.
set -euo pipefail
cd "$(dirname "$0")/.."

source=build/released/$1
if [[ ! -f $source/build/release/build.ninja ]]; then
  rm -rf "$source"
  mkdir -p "$source"
  git archive "$1" | tar -x -C "$source"
  cmake -S "$source" --preset release --log-level=WARNING -Wno-author >&2
fi
cmake --build "$source/build/release" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target "${@:2}" >&2
