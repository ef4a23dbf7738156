"""A million parameters, stc at 0.0025 both ways, and workers that push ready-made payloads."""

import json
import statistics

from bench.report import PROGRAMS, header, row
from tests.support.cluster import wait_until


def measure(cluster, workers, rounds, reports=10, programs=PROGRAMS, **server_options):
    """The median ms a round, and the server's threads and resident MB at each report."""
    server = cluster.server(**server_options)
    arguments = [server.address, workers, rounds, rounds // reports]
    load = cluster.spawn([programs / "load_bench", "scale", *arguments])
    threads, megabytes = [], []
    for report in range(1, reports + 1):
        wait_until(lambda n=report: load.stdout.count("\n") >= n or not load.running, 1800)
        threads.append(server.process.status_field("Threads"))
        megabytes.append(server.process.status_field("VmRSS") / 1000)
    seconds = [json.loads(line)["seconds"] for line in load.succeeds().stdout.splitlines()]
    server.stop()
    return 1000 * statistics.median(seconds), threads, megabytes


def run(cluster):
    header("Workers", "ms a round", "ms a worker", "Threads", "`--durability process`", "`power`")
    each, most_threads = {}, {}
    for workers in (16, 64, 256, 1024, 4096):
        rounds = max(10, 16_000 // workers // 10 * 10)
        plain, threads, _ = measure(cluster, workers, rounds)
        durable = [
            measure(
                cluster,
                workers,
                rounds,
                state_dir=cluster.folder / f"{level}-{workers}",
                durability=level,
            )[0]
            for level in ("process", "power")
        ]
        each[workers], most_threads[workers] = plain / workers, max(threads)
        costs = (f"{milliseconds - plain:+.1f} ms" for milliseconds in durable)
        row(workers, f"{plain:.1f}", f"{each[workers]:.3f}", most_threads[workers], *costs)
    yield "time a round grows no faster than the workers", max(each.values()) == each[16]
    yield "threads stay constant", len(set(most_threads.values())) == 1

    _, _, megabytes = measure(cluster, 16, 10_000)
    listed = ", ".join(f"{size:.0f}" for size in megabytes)
    print(f"\nResident MB with 16 workers, after each 1,000 of 10,000 rounds: {listed}")
    # The ring of recent results has filled by round 2,000.
    yield "memory is flat", megabytes[-1] <= 1.05 * megabytes[1]
