"""The Fashion-MNIST experiment of Sattler et al.: an LSTM, 100 clients, 10 a round, batch 20."""

import json
import sys

from bench.paper_clients import CLIENTS, MOST_ROUNDS, SAMPLED, TARGET
from bench.report import header, row
from tests.support.cluster import wait_until

PROCESSES = 2
# The compressor, its momentum, and the upload in MB that the paper's Figure 10 shows.
RUNS = [
    ("stc", 0, "8 to 11"),
    ("none", 0.9, "2,400"),
    ("signsgd", 0.9, "120"),
    ("stc", 0.9, "8 to 11"),
]


def train(cluster, compressor, momentum):
    """The last evaluation, and megabytes for one of a round's clients up to that round."""
    server = cluster.server(lease_seconds=3600)
    command = [sys.executable, "-m", "bench.paper_clients", server.address]
    hosts = [
        cluster.spawn([*command, compressor, momentum, process, PROCESSES])
        for process in range(PROCESSES)
    ]
    wait_until(lambda: "final" in hosts[0].stdout or not all(h.running for h in hosts), 6 * 3600)
    assert "final" in hosts[0].stdout, [host.stderr for host in hosts]
    for host in hosts:
        host.kill()
    result = json.loads(hosts[0].stdout.splitlines()[-1])
    # Training goes on during an evaluation, so the totals are scaled back to its round.
    scale = result["round"] / server.metric("gradwire_rounds_total") / SAMPLED / 8e6
    catch_up = server.metric("gradwire_catch_up_bits_total")
    down = sum(
        server.metric("gradwire_wire_bits_total", direction="down", kind=kind)
        for kind in ("round", "snapshot")
    )
    bits = {
        "up": server.metric("gradwire_wire_bits_total", direction="up", kind="round"),
        "nominal": server.metric("gradwire_nominal_bits_total", direction="up"),
        "down": down - catch_up,
        "catch_up": catch_up,
    }
    server.stop()
    return result | {name: scale * count for name, count in bits.items()}


def run(cluster):
    print(f"Until accuracy {TARGET} or {MOST_ROUNDS:,} rounds, {SAMPLED} of {CLIENTS} clients.\n")
    megabytes = "MB up", "By the paper's count", "MB down", "MB of catch-up"
    header("Compressor", "Momentum", "Rounds", "Best accuracy", "Paper, MB up", *megabytes)
    reached = set()
    for compressor, momentum, published in RUNS:
        result = train(cluster, compressor, momentum)
        amounts = (f"{result[name]:,.1f}" for name in ("up", "nominal", "down", "catch_up"))
        best = f"{result['best']:.4f}"
        row(compressor, momentum, f"{result['round']:,}", best, published, *amounts)
        if result["best"] >= TARGET:
            reached.add(compressor)
    for compressor in ("none", "signsgd", "stc"):
        yield f"{compressor} reaches {TARGET}", compressor in reached
