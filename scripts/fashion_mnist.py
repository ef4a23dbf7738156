"""Puts Fashion-MNIST (Zalando SE, MIT licence) into a folder, from the nearest source."""

import gzip
import hashlib
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import zlib
from collections.abc import Callable
from pathlib import Path

import debian_package

# Of the unpacked bytes, because Debian recompressed the files.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
FILES = [f"{name}.gz" for name in SHA256]
DEBIAN_FOLDER = "usr/share/datasets/fashion-mnist"
AUTHORS_URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"


def is_intact(folder: Path) -> bool:
    try:
        return all(
            hashlib.sha256(gzip.decompress((folder / f"{name}.gz").read_bytes())).hexdigest()
            == digest
            for name, digest in SHA256.items()
        )
    except (OSError, EOFError, zlib.error):
        return False


def installed_package(scratch: Path) -> Path:
    return Path("/", DEBIAN_FOLDER)


def downloaded_package(scratch: Path) -> Path:
    debian_package.unpack("dataset-fashion-mnist", scratch)
    return scratch / DEBIAN_FOLDER


def authors_repository(scratch: Path) -> Path:
    for name in FILES:
        with urllib.request.urlopen(f"{AUTHORS_URL}/{name}", timeout=60) as response:
            (scratch / name).write_bytes(response.read())
    return scratch


def main(target: Path) -> int:
    if is_intact(target):
        return 0
    sources: list[Callable[[Path], Path]] = [
        installed_package,
        downloaded_package,
        authors_repository,
    ]
    failures = []
    for source in sources:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                folder = source(Path(scratch))
                if not is_intact(folder):
                    raise OSError("missing or damaged files")
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                failures.append(f"{source.__name__.replace('_', ' ')}: {error}")
                continue
            target.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                shutil.copyfile(folder / name, target / name)
            return 0
    print(
        f"cannot get Fashion-MNIST ({'; '.join(failures)}); put its four .gz files in {target}",
        file=sys.stderr,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
