"""Where the benchmark programs are, and how results are printed."""

import os
import re
from pathlib import Path

BUILD = Path(__file__).parents[2] / "build"
PROGRAMS = BUILD / "release" / "tests"


def describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{processor[1] if processor else 'Unknown processor'}, {os.cpu_count()} cores"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))
