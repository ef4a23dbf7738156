"""scikit-build-core's build backend, run inside the toolchain, which it installs if need be."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from scikit_build_core import build

build_sdist = build.build_sdist

ROOT = Path(__file__).resolve().parent.parent


def build_wheel(*arguments: Any, **options: Any) -> str:
    subprocess.run([ROOT / "run", "wheel-toolchain"], check=True)
    listing = subprocess.run([ROOT / "run", "exec", "env", "-0"], check=True, capture_output=True)
    toolchain = dict(
        entry.split("=", 1) for entry in os.fsdecode(listing.stdout).split("\0") if entry
    )
    for name in (
        "PATH",
        "CONDA_PREFIX",
        "CMAKE_PREFIX_PATH",
        "CMAKE_BUILD_PARALLEL_LEVEL",
        "CCACHE_DIR",
    ):
        os.environ[name] = toolchain[name]
    # The folder may be configured for another Python. Keeping its name lets ccache refill it.
    shutil.rmtree(ROOT / "build" / "wheel", ignore_errors=True)
    os.environ["CXX"] = "g++"
    return build.build_wheel(*arguments, **options)
