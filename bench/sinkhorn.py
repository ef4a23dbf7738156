"""Gaussian float32 logits, one thread, tolerance 1e-4; and the tasks that balance over ranks."""

import itertools
import math
import warnings

import torch

import gradwire
from bench.peers import python_with
from bench.report import header, median_milliseconds, row

TOLERANCE = 1e-4


def with_logsumexp(logits):
    tokens, experts = logits.shape
    rows = torch.zeros(tokens, 1)
    while True:
        columns = torch.logsumexp(logits - rows, 0) + math.log(experts)
        rows = torch.logsumexp(logits - columns, 1, keepdim=True) + math.log(tokens)
        log_plan = logits - columns - rows
        if (log_plan.exp().sum(0) - 1 / experts).abs().sum() <= TOLERANCE:
            return log_plan


def error_of(plan):
    return (torch.as_tensor(plan).double().sum(0) - 1 / plan.shape[1]).abs().sum().item()


def with_pot(costs):
    """POT, given the fewest iterations that reach the tolerance, and spared its own checks."""
    import ot

    marginals = [costs[:, 0] * 0 + 1 / costs.shape[0], costs[0] * 0 + 1 / costs.shape[1]]

    def solve(iterations):
        return ot.sinkhorn(*marginals, costs, 1, numItermax=iterations, stopThr=0, warn=False)

    fewest = next(n for n in itertools.count(1) if error_of(solve(n)) <= TOLERANCE)
    return lambda: solve(fewest)


def compare(logits, repeats):
    assert error_of(gradwire.log_sinkhorn(logits).exp()) <= TOLERANCE
    contestants = [lambda: gradwire.log_sinkhorn(logits), lambda: with_logsumexp(logits)]
    ours, plain, *pot = median_milliseconds(
        [*contestants, with_pot(-logits), with_pot(-logits.numpy())], repeats
    )
    return ours, plain, min(pot)


def run_tasks(cluster):
    server = cluster.server()
    print("\n`gradwire-worker experts`, four workers with by-class shards:\n")
    header("Routing", "Heaviest load / mean", "Test accuracy", "Routing bytes a round")
    for name, off in (("Sinkhorn", None), ("largest logit", True)):
        workers = cluster.workers(server, 4, task="experts", job=name[0], no_balance=off)
        result, *_ = (worker.summary(1800) for worker in workers)
        figures = f"{result['load_imbalance']:.2f}", f"{result['test_accuracy']:.4f}"
        row(name, *figures, f"{result['routing_bytes'] / result['rounds']:,.0f}")
    result = cluster.workers(server, 4, task="denoise", job="denoise")[0].summary(1800)
    print("\n`gradwire-worker denoise`, four workers, on 500 global batches after training:\n")
    header("Timesteps", "Mean loss", "Variance of the loss")
    for name, key in (("independent", ""), ("stratified", "_stratified")):
        row(name, f"{result['loss' + key]:.4f}", f"{result['loss_variance' + key]:.2e}")


def run(cluster):
    python_with("pot", "threadpoolctl")
    import threadpoolctl

    torch.set_num_threads(1)
    torch.manual_seed(0)
    header("Matrix", "gradwire, ms", "logsumexp, ms", "× faster", "POT, ms", "× faster")
    with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="error"):
        for shape, repeats in (((16_384, 64), 31), ((65_536, 256), 7)):
            ours, plain, pot = compare(torch.randn(shape), repeats)
            peers = f"{plain:.1f}", f"{plain / ours:.1f}", f"{pot:.1f}", f"{pot / ours:.1f}"
            row(f"{shape[0]:,} × {shape[1]}", f"{ours:.2f}", *peers)
            yield f"{shape} 8× faster than logsumexp", plain >= 8 * ours
            yield f"{shape} faster than POT", pot > ours
    run_tasks(cluster)
