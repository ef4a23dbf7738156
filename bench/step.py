"""STC steps that are not fused, of two workers on loopback, in short turns with the releases."""

import contextlib
import statistics
import subprocess
import sys
import time

import torch

import gradwire
from bench.link_site import ONE_THREAD
from bench.report import header, row
from tests.support import released
from tests.support.cluster import clean_environment

TURNS, STEPS = 61, 20
NOISE = 1.03


def work(address, rank):
    """For each line that it reads, it trains and prints the milliseconds of a step."""
    torch.manual_seed(int(rank))
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    net = torch.nn.Sequential(
        linear(784, 1024), relu(), linear(1024, 1024), relu(), linear(1024, 10)
    )
    group = gradwire.connect(address, "step", int(rank), 2)
    sgd = torch.optim.SGD(net.parameters(), 0.05)
    optimizer = gradwire.DistributedOptimizer(sgd, net, group, gradwire.STC(0.0025), fused=False)
    for _ in sys.stdin:
        batches = torch.randn(STEPS, 64, 784), torch.randint(10, (STEPS, 64))
        start = time.perf_counter()
        for inputs, labels in zip(*batches, strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()
        print(1000 * (time.perf_counter() - start) / STEPS, flush=True)


@contextlib.contextmanager
def workers_of(cluster, env, **options):
    """Gives a function that takes a turn."""
    address = cluster.server(env=env, **options).address
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "bench.step", address]
    workers = [
        subprocess.Popen([*command, rank], env=clean_environment(**ONE_THREAD, **env), **pipes)
        for rank in "01"
    ]

    def turn():
        for worker in workers:
            print(file=worker.stdin, flush=True)
        return max(float(worker.stdout.readline()) for worker in workers)

    try:
        yield turn
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def run(cluster):
    trees = {}
    for commit in (released.FIRST_RELEASE, released.RELEASE):
        released.build(commit, "gradwire-server", "_native")
        trees[commit] = workers_of(cluster, released.variables_of(commit))
    trees["now"] = workers_of(cluster, {})
    trees["now, storing"] = workers_of(cluster, {}, state_dir=cluster.folder / "state")
    times = {name: [] for name in trees}
    with contextlib.ExitStack() as stack:
        turns = [(name, stack.enter_context(tree)) for name, tree in trees.items()]
        for number in range(TURNS):
            for name, turn in turns[:: 1 if number % 2 else -1]:
                times[name].append(turn())
    first = times[released.FIRST_RELEASE][1:]
    header("Tree", "ms a step", f"Ratio to {released.FIRST_RELEASE}", "Its quartiles")
    for name, (_, *own) in times.items():
        ratios = [ours / theirs for ours, theirs in zip(own, first, strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        row(name, f"{statistics.median(own):.1f}", f"{ratio:.2f}", f"{low:.2f} to {high:.2f}")
        if name == "now":
            yield f"a step is no slower than in {released.FIRST_RELEASE}", ratio <= NOISE


if __name__ == "__main__":
    work(*sys.argv[1:])
