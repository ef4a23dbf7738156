"""The server's time for a round of stc both ways, by model size, density and workers."""

from concurrent.futures import ThreadPoolExecutor

import torch

import gradwire
from bench.report import header, row

ROUNDS = 8


def measure(cluster, parameters, density, workers):
    """Milliseconds a round for aggregating and for all its work, and its peak memory in MB."""
    server = cluster.server(lease_seconds=120)

    def work(rank):
        model = torch.nn.ParameterList([torch.zeros(parameters)])
        model[0].grad = torch.randn(parameters, generator=torch.Generator().manual_seed(rank))
        with gradwire.connect(server.address, "sizes", rank, workers, 600) as group:
            sgd = torch.optim.SGD(model.parameters(), 0.1)
            optimizer = gradwire.DistributedOptimizer(sgd, model, group, gradwire.STC(density))
            optimizer.step()
            before = seconds()
            for _ in range(ROUNDS):
                optimizer.step()
            return [1000 * (b - a) / ROUNDS for a, b in zip(before, seconds(), strict=True)]

    def seconds():
        name = "gradwire_codec_duration_seconds_sum"
        return server.metric(name, stage="aggregate"), server.metric(name)

    with ThreadPoolExecutor(workers) as threads:
        aggregate, whole = min(threads.map(work, range(workers)))
    megabytes = server.process.status_field("VmHWM") / 1000
    server.stop()
    cells = f"{aggregate:.2f}", f"{whole:.1f}", f"{megabytes:,.0f}"
    row(f"{parameters:,}", density, workers, f"{parameters * density * workers:,.0f}", *cells)
    return aggregate, whole, megabytes


def run(cluster):
    torch.set_num_threads(1)
    header(
        "Parameters", "Density", "Workers", "Non-zeros", "Aggregating, ms", "Round, ms", "Peak MB"
    )
    small, _, large = (measure(cluster, n * 10**7, 0.001, 2) for n in (1, 3, 10))
    sparser = measure(cluster, 10**8, 0.0001, 2)
    more_workers = measure(cluster, 10**7, 0.001, 20)
    yield "time grows linearly, within 30%", large[1] <= 13 * small[1]
    yield "memory grows linearly", large[2] <= 10 * small[2]
    yield "aggregating follows the non-zeros, not the size", sparser[0] <= large[0] / 4
    yield "aggregating does not grow with the workers", more_workers[0] <= 1.5 * large[0]
