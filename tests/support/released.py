"""Where scripts/build_released.sh puts the last release."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = "a8798cb"
BUILD = ROOT / "build" / "released" / RELEASE / "build" / "release"
# Variables under which its programs and its Python package are found.
RELEASED = {
    "PATH": os.pathsep.join([str(BUILD / "bin"), os.environ["PATH"]]),
    "PYTHONPATH": os.pathsep.join([str(BUILD / "python"), str(ROOT)]),
}
