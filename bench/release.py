"""A step on a shaped link, and what `codec` and `scale` time, in turns with the last release."""

import collections
import json
import math
import statistics

from bench import codec, scale
from bench.link_site import Site
from bench.network import SERVER
from bench.report import header, row
from tests.support import released

NOISE = 1.03
METHODS = {
    "STC": {"density": 0.0025, "fused": True},
    "STC, not fused": {"density": 0.0025},
    "STC, overlap": {"density": 0.0025, "fused": True, "overlap": True},
    "STC 0.03, 32 local steps": {"density": 0.03, "local_steps": 32},
}
# Variables and benchmark programs, of the release and then of this tree.
TREES = list(scale.TREES.values())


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
        yield f"{name} is no slower", ratio <= NOISE and all(map(math.isfinite, old + new))


def cpp_step_seconds(site, rounds=200):
    """Of the second of two gradwire-workers."""
    cluster, job = site.cluster, f"cpp-{next(site.numbers)}"
    summary = cluster.folder / f"{job}-{len(cluster.processes)}.json"
    command = ["gradwire-worker", "train", "--server", f"{SERVER}:7070", "--job", job]
    command += ["--hidden=1024,1024", "--batch-size=64", "--lr=0.2", f"--rounds={rounds}"]
    command += ["--world-size=2"]
    workers = [
        cluster.spawn([*namespace.enter, *command, f"--rank={rank}", *own], site.env)
        for rank, (namespace, own) in enumerate(
            zip(site.network.workers, [[], ["--summary", summary]], strict=True)
        )
    ]
    for worker in workers:
        worker.succeeds()
    return json.loads(summary.read_text())["train_seconds"] / rounds


def steps_on(cluster, round_trip, names):
    label = f"100 Mbit/s, {1000 * round_trip:.0f} ms"
    run = {"kind": "gradwire", "task": "wide", "steps": 128, "seed": 0, "rate": 0.05}
    with (
        Site(cluster, round_trip, TREES[0][0], workers=2) as old,
        Site(cluster, round_trip, workers=2) as new,
    ):

        def measure(tree):
            site = (old, new)[tree]
            seconds = {
                name: site.train(100, step_seconds=0, **run, **METHODS[name]).step_seconds
                for name in names
            }
            if not round_trip:
                seconds["STC, from C++"] = cpp_step_seconds(site)
            return {f"a step at {label}: {name}": 1000 * time for name, time in seconds.items()}

        yield from in_turns(measure, 7)


def run(cluster):
    programs = "gradwire-server", "gradwire-worker", "_native", "codec_bench", "load_bench"
    released.build(released.RELEASE, *programs)
    header("Milliseconds", f"Release {released.RELEASE}", "Now", "Now / release", "Its range")
    yield from steps_on(cluster, 0, METHODS)
    yield from steps_on(cluster, 0.04, ["STC, overlap"])

    def encode(tree):
        times = codec.measure(cluster, "filter=Gradwire", "repetitions=2", programs=TREES[tree][1])
        names = {name: name.split("/") for name in sorted(times)}
        return {f"`codec`: {how}, 1 in {n}": times[name] for name, (_, how, n) in names.items()}

    def load(tree):
        env, programs = TREES[tree]
        return {
            f"`scale`: {workers} workers": scale.measure(
                cluster, workers, 3840 // workers, 5, programs, env=env
            ).milliseconds
            for workers in (16, 64, 256)
        }

    yield from in_turns(encode, 15)
    yield from in_turns(load, 15)
