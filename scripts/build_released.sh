#!/usr/bin/env bash
# Builds the last release into build/released/, for `./run check-release` and `./run bench release`.
# Expects the toolchain on its paths.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=a8798cb
source=build/released/$commit
if [[ ! -f $source/build/release/build.ninja ]]; then
  rm -rf "$source"
  mkdir -p "$source"
  git archive "$commit" | tar -x -C "$source"
  cmake -S "$source" --preset release --log-level=WARNING -Wno-author >&2
fi
cmake --build "$source/build/release" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target gradwire-jobs gradwire-server gradwire-worker _native codec_bench load_bench >&2
