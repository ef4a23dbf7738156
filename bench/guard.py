"""`mlp` on Fashion-MNIST for 1,000 steps on four sites, of which the last may be bad."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from torch.nn.functional import cross_entropy

import gradwire
from bench import tasks
from bench.report import header, row
from examples.language_model import rate_share

STEPS = 1000
DIVERGED = 50  # Two runs below this accuracy say nothing about the guard.
GUARDS = (False, None, 3.0)  # Off, the default, and a strict one.
# The options, the rate, and SGD's momentum or None for AdamW.
METHODS = {
    "dense": ({"compressor": gradwire.Dense()}, 0.05, 0.9),
    "stc": ({"compressor": gradwire.STC(0.0025)}, 0.2, 0),
    "dgc": ({"compressor": gradwire.DGC(0.001)}, 0.05, 0.9),
    "signsgd": ({"compressor": gradwire.SignSGD(momentum=0.9)}, 0.001, 0),
    "Auto(ratio=100), AdamW": ({"recipe": gradwire.Auto(ratio=100)}, 0.002, None),
    "no options, AdamW": ({}, 0.002, None),
}
FAULTS = ("noise", "scaling", "flipped signs", "shuffled labels")


def corrupt(fault, model, optimizer, draws):
    """Noise has the norm of 20 gradients. Scaling goes through the rate, which Adam cannot undo."""
    if fault == "scaling":
        optimizer.param_groups[0]["lr"] *= 1000
    for parameter in model.parameters():
        gradient = parameter.grad
        if fault == "noise":
            size = gradient.square().mean().sqrt().nan_to_num().item()
            gradient.normal_(0, 20 * size + 1e-12, generator=draws)
        elif fault == "flipped signs":
            gradient.neg_()


def train(address, job, method, guard, fault=None, sites=4):
    """The test accuracy in percent, and the clipped pushes."""
    torch.set_num_threads(1)
    options, rate, momentum = METHODS[method]
    images, labels = tasks.clothes()[0]
    shards = torch.arange(len(labels)).chunk(4)
    torch.manual_seed(0)
    models = [tasks.CLOTHES.model() for _ in range(sites)]

    def site(rank):
        model, draws = models[rank], torch.Generator().manual_seed(rank)
        task = tasks.Clothes(momentum=momentum or 0, adamw=momentum is None)
        with gradwire.connect(address, job, rank, sites, timeout=20) as group:
            inner = task.optimizer(model, rate)
            optimizer = gradwire.DistributedOptimizer(inner, model, group, guard=guard, **options)
            for step in range(STEPS):
                rows = shards[rank][torch.randint(len(shards[rank]), (32,), generator=draws)]
                shuffled = rank == 3 and fault == "shuffled labels"
                inner.param_groups[0]["lr"] = rate * rate_share(step, STEPS)
                inner.zero_grad()
                cross_entropy(
                    model(images[rows]), labels[rows.roll(1) if shuffled else rows]
                ).backward()
                corrupt(fault if rank == 3 else None, model, inner, draws)
                try:
                    optimizer.step()
                except ValueError:  # Its update is not finite, and has been dropped.
                    inner.state.clear()
            optimizer.finish()
            return group.stats()["clipped_pushes"]

    with ThreadPoolExecutor(sites) as threads:
        clipped = list(threads.map(site, range(sites)))
    return 100 * (1 - tasks.CLOTHES.score(models[0])), clipped


def run(cluster):
    server = cluster.server()
    cases = {"3 sites": {"guard": False, "sites": 3}}
    for guard in GUARDS:
        cases |= {("none", guard): {"guard": guard}}
        cases |= {(fault, guard): {"guard": guard, "fault": fault} for fault in FAULTS}
    columns = ("none", *FAULTS)
    print("Test accuracy without a guard, by default and with guard=3.0; and the pushes that the")
    print("last two clipped at good + bad sites.\n")
    header("Method", "Without the site", "No fault", *map(str.capitalize, FAULTS))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for number, method in enumerate(METHODS):
            runs = {
                case: pool.submit(train, server.address, f"job-{number}-{i}", method, **settings)
                for i, (case, settings) in enumerate(cases.items())
            }
            score = {case: result.result()[0] for case, result in runs.items()}
            cells = []
            for column in columns:
                counts = [runs[column, guard].result()[1] for guard in GUARDS[1:]]
                clipped = ", ".join(f"{sum(good)} + {last}" for *good, last in counts)
                cells.append(", ".join(f"{score[column, g]:.1f}" for g in GUARDS) + f" ({clipped})")
            row(method, f"{score['3 sites']:.1f}", *cells)
            for fault, guard in (("noise", 3.0), ("scaling", 3.0), ("scaling", None)):
                yield (
                    f"{method} with {fault} and guard={guard} within a point",
                    score[fault, guard] > score["3 sites"] - 1,
                )
            yield (
                f"{method} costs under 0.2 points",
                score["none", 3.0] > score["none", False] - 0.2 > DIVERGED,
            )
