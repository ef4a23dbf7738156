"""A job on one server and on four shards. Needs root, for its network namespaces."""

import itertools
import json
import os
from pathlib import Path

from bench.network import WORKERS, Network
from bench.report import PROGRAMS, header, row
from tests.support.cluster import Shards

MEGABITS = 50


def round_seconds(cluster, address, workers, elements, rounds, density=0, enter=()):
    """The median. A density of 0 stands for dense rounds."""
    arguments = ["rounds", address, workers, elements, rounds, density]
    return json.loads(
        cluster.spawn([*enter, PROGRAMS / "load_bench", *arguments]).succeeds(900).stdout
    )["seconds"]


def on_shaped_links(cluster, count):
    """The servers sit where a Network has its workers, each behind a link of its own."""
    network = Network(cluster)
    network.shape(MEGABITS)
    servers = [
        cluster.server(wrapper=place.enter, listen=f"{address}:0", insecure=True)
        for place, address in zip(network.workers[:count], WORKERS, strict=False)
    ]
    address = ",".join(server.address for server in servers)
    return round_seconds(cluster, address, 4, 1_000_000, 5, enter=network.server.enter)


def processor_seconds(server):
    fields = Path(f"/proc/{server.process.popen.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def on_loopback(cluster, count, elements, density, rounds):
    """The busiest server's MB above idle and processor seconds, and kB a round between them."""
    shards = Shards(cluster, count)
    idle = shards[0].process.status_field("VmRSS")
    round_seconds(cluster, shards.address, 2, elements, rounds, density)
    megabytes = max(shard.process.status_field("VmHWM") - idle for shard in shards) / 1000
    figures = (
        megabytes,
        max(map(processor_seconds, shards)),
        shards[0].metric("gradwire_shard_bits_total") / 8000 / rounds,
    )
    for shard in shards:
        shard.stop()
    return figures


def run(cluster):
    one, four = (on_shaped_links(cluster, count) for count in (1, 4))
    print(f"A dense round of 4 workers and 1M parameters, with {MEGABITS} Mbit/s at each server:")
    print(f"{one:.2f} s on one server and {four:.2f} s on four, {one / four:.2f} times as fast.\n")
    yield "four shards are 3.2 times as fast", one / four >= 3.2

    header(
        "2 workers, one tensor",
        "Peak MB, one server",
        "Largest of four",
        "Share",
        "Processor ms a round, one server",
        "Busiest of four",
        "kB a round between shards",
    )
    kinds = (("dense", 0, 4), ("stc at 0.0025", 0.0025, 30))
    for millions, (kind, density, rounds) in itertools.product((32, 256), kinds):
        name = f"{millions}M, {kind}"
        one, four = (
            on_loopback(cluster, count, 10**6 * millions, density, rounds) for count in (1, 4)
        )
        times = (f"{1000 * figures[1] / rounds:.0f}" for figures in (one, four))
        row(
            name,
            f"{one[0]:.0f}",
            f"{four[0]:.0f}",
            f"{four[0] / one[0]:.0%}",
            *times,
            f"{four[2]:.0f}",
        )
        yield f"{name}: a shard holds at most 30% of the memory", four[0] <= 0.3 * one[0]
