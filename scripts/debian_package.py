"""Unpacks one of Debian's packages into a folder, without root and without its dependencies."""

import subprocess
import sys
import tempfile
from pathlib import Path


def unpack(name: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "lists", "partial").mkdir(parents=True)
        apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
        if architecture := name.partition(":")[2]:
            apt += ["-o", f"APT::Architectures::={architecture}"]
        for command in ([*apt, "update"], [*apt, "download", name]):
            subprocess.run(command, cwd=scratch, check=True, capture_output=True, timeout=600)
        (package,) = Path(scratch).glob("*.deb")
        subprocess.run(["dpkg-deb", "--extract", package, target], check=True, capture_output=True)


if __name__ == "__main__":
    try:
        unpack(sys.argv[1], Path(sys.argv[2]))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        sys.exit(f"cannot get Debian's package {sys.argv[1]} ({error}); install it yourself")
