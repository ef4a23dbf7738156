"""Makes an installed tree carry the conda libraries that it needs, or only their licences.

    bundle.py wheel PREFIX FOLDER      copies the libraries into FOLDER/lib, and their licences
    bundle.py programs PREFIX FOLDER   the same for the programs in FOLDER/bin alone
    bundle.py licences PREFIX FOLDER   copies the licences of what is compiled into our own files

A wheel's copies get names and symbols of their own. A Python process may hold other versions of
the C++ library, Abseil, Protobuf, gRPC and OpenSSL, and neither side must ever bind to the other's.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HEADER_ONLY = {"cli11", "cpp-httplib", "indicators", "nlohmann_json", "pybind11", "toml11"}
# A process must have one unwinder.
FROM_THE_SYSTEM = {"libgcc_s.so.1"}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def needed_by(binary: Path) -> list[str]:
    return output_of("patchelf", "--print-needed", binary).split()


def libraries_of(binaries: list[Path], prefix: Path) -> dict[str, Path]:
    """By soname, all that the binaries load from the prefix, directly or not."""
    found: dict[str, Path] = {}
    waiting = list(binaries)
    while waiting:
        for soname in needed_by(waiting.pop()):
            path = prefix / "lib" / soname
            if path.exists() and soname not in found.keys() | FROM_THE_SYSTEM:
                found[soname] = path.resolve()
                waiting.append(path)
    return found


def exported_symbols(library: Path) -> set[str]:
    listing = output_of("nm", "--dynamic", "--defined-only", "--format=posix", library)
    # Kind A names a symbol version, not a symbol.
    return set(re.findall(r"^([^@ ]+)\S* [^A]", listing, re.M))


def private_name(soname: str) -> str:
    return soname.replace("lib", "libgradwire-", 1)


def bundle_libraries(prefix: Path, folder: Path) -> set[Path]:
    binaries = [*folder.glob("*.so"), *folder.glob("bin/*")]
    libraries = libraries_of(binaries, prefix)
    (folder / "lib").mkdir()
    copies = [
        Path(shutil.copy(path, folder / "lib" / private_name(soname)))
        for soname, path in libraries.items()
    ]
    symbols = set().union(*map(exported_symbols, copies))
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{symbol} gradwire_{symbol}\n" for symbol in sorted(symbols))
        renames.flush()
        for binary in binaries + copies:
            edits = ["--set-soname", binary.name] if binary in copies else []
            for soname in filter(libraries.__contains__, needed_by(binary)):
                edits += ["--replace-needed", soname, private_name(soname)]
            search_path = "$ORIGIN/" + os.path.relpath(folder / "lib", binary.parent)
            output_of("strip", "--strip-unneeded", binary)
            output_of("patchelf", "--rename-dynamic-symbols", renames.name, binary)
            output_of("patchelf", *edits, binary)
            output_of("patchelf", "--force-rpath", "--set-rpath", search_path, binary)
    return set(libraries.values())


def bundle_programs(prefix: Path, folder: Path) -> set[Path]:
    """conda's libraries look for each other in their own folder, so plain copies will do."""
    programs = list(folder.glob("bin/*"))
    libraries = libraries_of(programs, prefix)
    # MKL loads its parts, and the kernels for the processor, by name.
    if any(soname.startswith("libmkl") for soname in libraries):
        kernels = re.compile(
            r"libmkl_(vml_)?(core|intel_lp64|intel_thread|def|cmpt|mc3|avx\d+)\.so\.\d+"
        )
        libraries |= {p.name: p for p in prefix.glob("lib/libmkl*") if kernels.fullmatch(p.name)}
    (folder / "lib").mkdir()
    for path in set(libraries.values()):
        output_of("strip", "--strip-debug", shutil.copy(path, folder / "lib"))
    for soname, path in libraries.items():
        if soname != path.name:
            (folder / "lib" / soname).symlink_to(path.name)
    for program in programs:
        output_of("strip", program)
        output_of("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", program)
    return set(libraries.values())


def copy_licences(prefix: Path, libraries: set[Path], folder: Path) -> None:
    files = {str(path.relative_to(prefix.resolve())) for path in libraries}
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if package["name"] not in HEADER_ONLY and files.isdisjoint(package["files"]):
            continue
        target = folder / "licenses" / f"{package['name']}-{package['version']}"
        target.mkdir(parents=True)
        notices = [*Path(package["extracted_package_dir"]).glob("info/licenses/**/*")]
        notices += [
            prefix / name for name in package["files"] if name.startswith("share/licenses/")
        ]
        notices = [notice for notice in notices if notice.is_file()]
        if not notices and package["license"] != "blessing":  # SQLite is in the public domain.
            sys.exit(f"bundle.py: no licence text for {package['name']}; remove .toolchain/env")
        for notice in notices:
            with (target / notice.name).open("ab") as file:
                file.write(notice.read_bytes())
        (target / "SPDX").write_text(package["license"] + "\n")


if __name__ == "__main__":
    mode, prefix, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    modes = {"wheel": bundle_libraries, "programs": bundle_programs}
    copy_licences(prefix, set() if mode == "licences" else modes[mode](prefix, folder), folder)
