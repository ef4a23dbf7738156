"""Where the benchmark programs are, and how results are timed and printed."""

import os
import re
import statistics
import time
from pathlib import Path

BUILD = Path(__file__).parents[1] / "build"
PROGRAMS = BUILD / "release" / "bench"


def describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{processor[1] if processor else 'Unknown processor'}, {os.cpu_count()} cores"


def median_milliseconds(contestants, repeats):
    """They take turns, so that a busy moment of the machine falls on all alike."""
    times = [[] for _ in contestants]
    for _ in range(repeats):
        for own, contestant in zip(times, contestants, strict=True):
            start = time.perf_counter()
            contestant()
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def climb(score, choices, start):
    """Walks from `start` through neighbouring choices for as long as their score falls."""
    place = choices.index(start)
    for direction in (1, -1):
        while 0 <= place + direction < len(choices) and (
            score(choices[place + direction]) < score(choices[place])
        ):
            place += direction
    return choices[place]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))
