"""Neighbour averages beside Gloo, the three diffusion methods, and compressed mixing."""

import itertools
import json

import numpy as np

from bench.plots import new_figure, save_figure
from bench.report import header, row
from tests.support.cluster import torchrun


def time_averages(server):
    printed = torchrun(server, 4, "-m", "bench.neighbors_ranks").succeeds(900).stdout
    print("Milliseconds for an average of float32 values on a ring of four processes:\n")
    header("Size", "gradwire, direct", "gradwire, relayed", "Gloo", "Direct / Gloo")
    for size, (direct, relayed, gloo) in json.loads(printed.splitlines()[-1]).items():
        row(size, f"{direct:.2f}", f"{relayed:.2f}", f"{gloo:.2f}", f"{direct / gloo:.1f}")


def regress(cluster, server, graph, ranks, method):
    """Rank 0's distance from the optimum after each step, and the worst rank's at the end."""
    job = f"{graph}-{ranks}-{method}"
    options = {"task": "regress", "job": job, "graph": graph, "method": method, "rounds": 1000}
    trace = cluster.folder / f"{job}.csv"
    workers = [
        cluster.worker(server, rank, ranks, trace=None if rank else trace, **options)
        for rank in range(ranks)
    ]
    worst = max(worker.summary(900)["distance"] for worker in workers)
    return np.loadtxt(trace, delimiter=",", skiprows=1)[:, 1], worst


def run(cluster):
    server = cluster.server()
    time_averages(server)

    print("\nThe worst rank's distance from the optimum after 1,000 steps of `regress`:\n")
    header("Graph", "Ranks", "Diffusion", "Exact diffusion")
    figure, axes = new_figure(4, height=3, sharey=True)
    for axis, (graph, ranks) in zip(
        axes, itertools.product(("ring", "grid"), (8, 16)), strict=True
    ):
        ends = []
        for method in ("diffusion", "exact-diffusion"):
            distances, worst = regress(cluster, server, graph, ranks, method)
            axis.semilogy(distances, label=method.replace("-", " "))
            ends.append(worst)
        axis.set(title=f"{graph} of {ranks}", xlabel="step")
        row(graph, ranks, *(f"{end:.1e}" for end in ends))
        yield (
            f"only exact diffusion is within 1e-8 on a {graph} of {ranks}",
            ends[1] < 1e-8 < ends[0],
        )
    tracking = regress(cluster, server, "exponential", 16, "gradient-tracking")[1]
    print(f"\nGradient tracking on the exponential graph of 16 ends at {tracking:.1e}.")
    yield "gradient tracking converges on a directed graph", tracking < 1e-8
    axes[0].set(ylabel="distance from the optimum")
    axes[0].legend()
    save_figure(figure, "diffusion.png")

    print("\n`gradwire-worker gossip`: mlp on a ring of four, 2,000 steps:\n")
    header("Mixing", "Test accuracy of the workers", "MB sent by one", "× fewer bytes")
    runs = {}
    for compressor in ("none", "stc"):
        workers = cluster.workers(server, 4, task="gossip", job=compressor, compressor=compressor)
        summaries = [worker.summary(1800) for worker in workers]
        accuracies = [summary["test_accuracy"] for summary in summaries]
        sent = max(summary["bytes_up"] for summary in summaries)
        runs[compressor] = accuracies, sent
        listed = f"{min(accuracies):.4f} to {max(accuracies):.4f}"
        row(compressor, listed, f"{sent / 1e6:,.1f}", f"{runs['none'][1] / sent:.0f}")
    yield "compressed mixing within 1.5 points", min(runs["stc"][0]) >= max(runs["none"][0]) - 0.015
    yield "compressed mixing sends 50× fewer bytes", runs["none"][1] >= 50 * runs["stc"][1]
