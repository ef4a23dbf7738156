"""`mlp` on Fashion-MNIST for 1,000 steps on four sites, whose data is alike or split by class."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn.functional import cross_entropy

from bench import guard, tasks
from bench.report import header, row
from examples.language_model import rate_share

SLOW_SITES_PAUSE = 0.05


def without_gradwire(method, pooled, by_class=False):
    """The test accuracy in percent of the first site alone, or of one worker with all the data."""
    torch.set_num_threads(1)
    _, rate, momentum = guard.METHODS[method]
    # The rate of signsgd is for steps along signs, so its peers take that of plain SGD.
    rate, momentum = guard.METHODS["dense"][1:] if method == "signsgd" else (rate, momentum)
    images, labels = tasks.clothes()[0]
    own = labels.argsort(stable=True) if by_class else torch.arange(len(labels))
    own, batch = (own, 4 * 32) if pooled else (own.chunk(4)[0], 32)
    torch.manual_seed(0)
    model = tasks.CLOTHES.model()
    optimizer = tasks.Clothes(momentum=momentum or 0, adamw=momentum is None).optimizer(model, rate)
    for step in range(guard.STEPS):
        rows = own[torch.randint(len(own), (batch,))]
        optimizer.param_groups[0]["lr"] = rate * rate_share(step, guard.STEPS)
        optimizer.zero_grad()
        cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return 100 * (1 - tasks.CLOTHES.score(model))


def run(cluster):
    address = cluster.server().address
    print("Test accuracy, and in brackets the pushes that the default guard clipped.\n")
    header("Method", "Pooled", "Alike", "Alike, one alone", "By class", "By class, one alone")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for number, method in enumerate(guard.METHODS):
            pooled, cells = pool.submit(without_gradwire, method, True), []
            for by_class in (False, True):
                job = f"job-{number}-{by_class}"
                alone = pool.submit(without_gradwire, method, False, by_class)
                shared = pool.submit(guard.train, address, job, method, None, by_class=by_class)
                score, clipped = shared.result()
                cells += [f"{score:.1f} ({sum(clipped)})", f"{alone.result():.1f}"]
                yield f"{method} has no push clipped, by_class={by_class}", not any(clipped)
            row(method, f"{pooled.result():.1f}", *cells)
    # The rounds of the other methods have fixed numbers of steps, so speed changes no bit.
    slowed, _ = guard.train(address, "slow", method, None, by_class=True, pause=SLOW_SITES_PAUSE)
    print(f"\n{method}, by class, with one slow site: {slowed:.1f}")
    yield "a slow site costs under 2 points", slowed > score - 2
