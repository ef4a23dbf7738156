"""A million parameters, stc at 0.0025 both ways, and workers that push ready-made payloads."""

import json
import shutil
import statistics
from typing import NamedTuple

from bench.report import PROGRAMS, header, row
from tests.support import released
from tests.support.cluster import wait_until

TREES = {released.RELEASE: (released.RELEASED, released.BUILD / "bench"), "now": ({}, PROGRAMS)}


class Load(NamedTuple):
    milliseconds: float  # Of a round.
    push_microseconds: float  # Of the server's processor time, after the first report.
    threads: list  # The server's, at each report,
    megabytes: list  # and its resident memory.


def measure(cluster, workers, rounds, reports=10, programs=PROGRAMS, **server_options):
    server = cluster.server(**server_options)
    arguments = [server.address, workers, rounds, rounds // reports]
    load = cluster.spawn([programs / "load_bench", "scale", *arguments])
    threads, megabytes, used = [], [], []
    for report in range(1, reports + 1):
        wait_until(lambda n=report: load.stdout.count("\n") >= n or not load.running, 1800)
        used.append(server.process.processor_seconds())
        threads.append(server.process.status_field("Threads"))
        megabytes.append(server.process.status_field("VmRSS") / 1000)
    seconds = [json.loads(line)["seconds"] for line in load.succeeds().stdout.splitlines()]
    server.stop()
    pushes = workers * (rounds - rounds // reports)
    return Load(
        1000 * statistics.median(seconds), 1e6 * (used[-1] - used[0]) / pushes, threads, megabytes
    )


def in_turns(cluster, workers, turns):
    """By tree: the loads without a state folder, and with one."""
    rounds = max(10, 8_000 // workers // 10 * 10)
    loads = {tree: ([], []) for tree in TREES}
    for _ in range(turns):
        for tree, (env, programs) in TREES.items():
            for stored, own in zip(
                ({}, {"state_dir": cluster.folder / "state"}), loads[tree], strict=True
            ):
                own.append(measure(cluster, workers, rounds, 10, programs, env=env, **stored))
            shutil.rmtree(cluster.folder / "state")
    return loads


def run(cluster):
    released.build(released.RELEASE, "gradwire-server", "load_bench")
    header("Workers", "Tree", "ms a round", "With storing", "Ratio", "Server µs a push", "Threads")
    ratios, pushes, threads = {}, {}, {}
    for workers, turns in ((16, 5), (256, 1), (4096, 1)):
        for tree, both in in_turns(cluster, workers, turns).items():
            plain, stored = (statistics.median(load.milliseconds for load in own) for own in both)
            ratios[workers] = stored / plain
            pushes[workers] = statistics.median(load.push_microseconds for load in both[1])
            threads[workers] = max(both[1][0].threads)
            cells = (
                f"{plain:.1f}",
                f"{stored:.1f}",
                f"{ratios[workers]:.2f}",
                f"{pushes[workers]:.0f}",
            )
            row(f"{workers:,}", tree, *cells, threads[workers])
    yield "storing makes a round under 1.3 times as long", max(ratios.values()) < 1.3
    yield "the server's time for a push does not grow", pushes[4096] <= pushes[16]
    yield "threads stay constant", len(set(threads.values())) == 1

    megabytes = measure(cluster, 16, 10_000).megabytes
    listed = ", ".join(f"{size:.0f}" for size in megabytes)
    print(f"\nResident MB with 16 workers, after each 1,000 of 10,000 rounds: {listed}")
    # The ring of recent results has filled by round 2,000.
    yield "memory is flat", megabytes[-1] <= 1.05 * megabytes[1]
