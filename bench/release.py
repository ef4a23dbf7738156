"""What `link`, `codec` and `scale` time of gradwire, in turns with the last release."""

import collections
import statistics
import subprocess

from bench import codec, link, scale
from bench.link_site import Site
from bench.report import PROGRAMS, header, row
from tests.support import released

NOISE = 1.03
# Variables and benchmark programs, of the release and then of this tree.
TREES = [(released.RELEASED, released.BUILD / "tests"), ({}, PROGRAMS)]


def in_turns(measure, turns):
    """`measure(tree)` gives milliseconds by name. The tree that goes first alternates."""
    times = collections.defaultdict(lambda: ([], []))
    for turn in range(turns):
        for tree in (turn % 2, 1 - turn % 2):
            for name, milliseconds in measure(tree).items():
                times[name][tree].append(milliseconds)
    for name, (old, new) in times.items():
        ratios = sorted(ours / theirs for ours, theirs in zip(new, old, strict=True))
        medians = (f"{statistics.median(each):.1f}" for each in (old, new))
        ratio = statistics.median(ratios)
        row(name, *medians, f"{ratio:.2f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}")
        yield f"{name} is no slower", ratio <= NOISE


def steps_on(cluster, round_trip, names):
    label = f"100 Mbit/s, {1000 * round_trip:.0f} ms"
    with Site(cluster, round_trip, TREES[0][0]) as old, Site(cluster, round_trip) as new:

        def measure(tree):
            site = (old, new)[tree]
            seconds = {
                name: site.time_steps(link.METHODS[name], 0.05, [100])[0][0] for name in names
            }
            if not round_trip:
                seconds[link.CPP] = site.time_cpp(100, 200)[0]
            return {f"`link`, {label}: {name}": 1000 * time for name, time in seconds.items()}

        yield from in_turns(measure, 7)


def run(cluster):
    subprocess.run(["bash", released.ROOT / "scripts" / "build_released.sh"], check=True)
    header("Milliseconds", f"Release {released.RELEASE}", "Now", "Now / release", "Its range")
    ours = [name for name in link.METHODS if name.startswith("gradwire")]
    yield from steps_on(cluster, 0, ours)
    yield from steps_on(cluster, 0.04, ["gradwire STC, overlap"])

    def encode(tree):
        times = codec.measure(cluster, "filter=Gradwire", "repetitions=2", programs=TREES[tree][1])
        names = {name: name.split("/") for name in sorted(times)}
        return {f"`codec`: {how}, 1 in {n}": times[name] for name, (_, how, n) in names.items()}

    def load(tree):
        env, programs = TREES[tree]
        return {
            f"`scale`: {workers} workers": scale.measure(
                cluster, workers, 3840 // workers, 5, programs, env=env
            )[0]
            for workers in (16, 64, 256)
        }

    yield from in_turns(encode, 15)
    yield from in_turns(load, 15)
