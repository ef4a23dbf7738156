# shellcheck shell=bash
# Installs and enters the conda-forge environment of environment.yml. Sourced by ./run, which sets
# $root and defines fail.

toolchain=${root:?}/.toolchain
prefix=$toolchain/env

# Prints the path of a program that can create the environment, fetching one if there is none.
find_installer() {
  local name platform sha256
  for name in micromamba mamba conda "$toolchain/micromamba"; do
    command -v "$name" && return
  done
  case $(uname -sm) in
    "Linux x86_64")
      platform=linux-64 sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3
      ;;
    "Linux aarch64")
      platform=linux-aarch64 sha256=9f93b974adcb4d166996af969b6cd371287d1a3e52733704727884d9b74cb7a7
      ;;
    *) fail "the toolchain is for Linux on x86-64 or 64-bit Arm, and this is $(uname -sm)" ;;
  esac
  curl --fail --silent --show-error --location --output "$toolchain/micromamba.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-$platform" ||
    fail "cannot download micromamba; install micromamba, mamba or conda and try again"
  sha256sum --check --status <<<"$sha256  $toolchain/micromamba.part" ||
    fail "the micromamba that was downloaded has the wrong checksum; install it yourself"
  chmod +x "$toolchain/micromamba.part"
  mv "$toolchain/micromamba.part" "$toolchain/micromamba"
  echo "$toolchain/micromamba"
}

with_installer() {
  local installer
  installer=$(find_installer) || exit
  CONDA_PKGS_DIRS=${CONDA_PKGS_DIRS:-$toolchain/packages} MAMBA_ROOT_PREFIX=$toolchain/mamba \
    "$installer" "$@" --yes --quiet >&2
}

# One for each core, but a compiler takes up to 1.5 GB.
count_compilers() {
  local bytes limit count
  bytes=$(($(getconf _PHYS_PAGES) * $(getconf PAGE_SIZE)))
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null) || true
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  count=$((bytes / 1500000000))
  echo $((count < 1 ? 1 : count < $(nproc) ? count : $(nproc)))
}

# install_toolchain [wheel]: everything, or at least what the wheel needs.
install_toolchain() {
  local full wanted
  # An environment cannot be moved, so its stamp includes its place.
  full="# $prefix"$'\n'$(<"$root/environment.yml")
  wanted=$full
  [[ ${1:-} != wheel ]] || wanted=${full%%# Building only the wheel*}
  [[ -f $prefix/stamp && $(<"$prefix/stamp") == "$wanted"* ]] && return
  echo "Installing the toolchain into .toolchain/ (up to 6 GB)" >&2
  mkdir -p "$toolchain"
  find_installer >/dev/null
  rm -rf "$prefix" "$root/build"
  echo "$wanted" >"$toolchain/wanted.yml"
  with_installer env create --prefix "$prefix" --file "$toolchain/wanted.yml" ||
    fail "cannot install the packages of environment.yml"
  echo "$wanted." >"$prefix/stamp"
}

# Sets only paths. conda's activation scripts would also set compiler flags, which the presets own.
enter_toolchain() {
  [[ -f $prefix/stamp ]] || fail "the toolchain is not installed; run ./run build first"
  export CONDA_PREFIX=$prefix
  export PATH=$root/build/release/bin:$prefix/bin:$PATH:$toolchain/debian/usr/bin:$toolchain/debian/usr/sbin
  export PYTHONPATH=$root/build/release/python${PYTHONPATH:+:$PYTHONPATH}
  export CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(count_compilers)}
  export CCACHE_DIR=${CCACHE_DIR:-$toolchain/ccache}
  export GRADWIRE_FASHION_MNIST=${GRADWIRE_FASHION_MNIST:-$root/data/fashion-mnist}
}
