"""The builds of earlier releases, which scripts/build_released.sh makes."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASES = ROOT / "build" / "released"
RELEASE = "a8798cb"
FIRST_RELEASE = "8e4869e"


def build(commit, *targets):
    subprocess.run(["bash", ROOT / "scripts" / "build_released.sh", commit, *targets], check=True)


def folder_of(commit):
    return RELEASES / commit / "build" / "release"


def variables_of(commit):
    """Under which its programs and its Python package are found."""
    return {
        "PATH": os.pathsep.join([str(folder_of(commit) / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(folder_of(commit) / "python"), str(ROOT)]),
    }


BUILD = folder_of(RELEASE)
RELEASED = variables_of(RELEASE)
