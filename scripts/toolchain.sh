# shellcheck shell=bash
# Installs and enters the conda-forge environment of environment.yml. Sourced by ./run, which sets
# $root and defines fail.

toolchain=${root:?}/.toolchain
prefix=$toolchain/env

# Prints the path of a program that can create the environment, fetching one if there is none.
find_installer() {
  local name platform
  for name in micromamba mamba conda "$toolchain/micromamba"; do
    command -v "$name" && return
  done
  case $(uname -sm) in
    "Linux x86_64") platform=linux-64 ;;
    *) fail "the toolchain is for x86-64 Linux, and this is $(uname -sm)" ;;
  esac
  curl --fail --silent --show-error --location --output "$toolchain/micromamba.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform" ||
    fail "cannot download micromamba; install micromamba, mamba or conda and try again"
  chmod +x "$toolchain/micromamba.part"
  mv "$toolchain/micromamba.part" "$toolchain/micromamba"
  echo "$toolchain/micromamba"
}

# install_toolchain [wheel]: everything, or at least what the wheel needs.
install_toolchain() {
  local full wanted installer
  # An environment cannot be moved, so its stamp includes its place.
  full="# $prefix"$'\n'$(<"$root/environment.yml")
  wanted=$full
  [[ ${1:-} != wheel ]] || wanted=${full%%# Building only the wheel*}
  [[ -f $prefix/stamp && $(<"$prefix/stamp") == "$wanted"* ]] && return
  echo "Installing the toolchain into .toolchain/ (up to 6 GB)" >&2
  mkdir -p "$toolchain"
  installer=$(find_installer)
  rm -rf "$prefix" "$root/build"
  echo "$wanted" >"$toolchain/wanted.yml"
  CONDA_PKGS_DIRS=${CONDA_PKGS_DIRS:-$toolchain/packages} MAMBA_ROOT_PREFIX=$toolchain/mamba \
    "$installer" env create --yes --quiet --prefix "$prefix" --file "$toolchain/wanted.yml" >&2 ||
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
  export CCACHE_DIR=${CCACHE_DIR:-$toolchain/ccache}
  export GRADWIRE_FASHION_MNIST=${GRADWIRE_FASHION_MNIST:-$root/data/fashion-mnist}
}
