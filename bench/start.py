"""A 100 MB model starts and trains at 10 Mbit/s, with 300 ms of round trip and a cut every 20 s."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import gradwire
from bench.report import header, row
from tests.support.link import Link

WIDTH, STEPS = 5000, 20
MODEL_BYTES = 4 * WIDTH * WIDTH


def train(link, rank):
    """With default settings. The ranks start differently, so rank 1 must download the weights."""
    begin = time.monotonic()
    model = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    with gradwire.connect(link.address, "start", rank, 2) as group:
        optimizer = gradwire.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), lr=10), model, group, gradwire.STC(0.0025)
        )
        started, way = time.monotonic() - begin, "down" if rank else "up"
        on_link, counted = link.sent[way], group.stats()[f"snapshot_bits_{way}"] / 8
        inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        cells = f"{started:.0f}", f"{on_link / MODEL_BYTES:.3f}", f"{counted / MODEL_BYTES:.3f}"
        cells += group.stats()["reconnects"], f"{time.monotonic() - begin:.0f}"
    return (f"{rank}, {way}", *cells), max(on_link, counted), model.weight


def run(cluster):
    logging.getLogger("gradwire").setLevel(logging.ERROR)
    server, finished = cluster.server(), threading.Event()
    header(
        "Rank",
        "Seconds to start",
        "× the model on the link",
        "× the model as counted",
        "Reconnections",
        f"Seconds to step {STEPS}",
    )
    settings = {"mbit": 10, "round_trip": 0.3, "queue_seconds": 0.3}
    with Link(server, **settings) as a, Link(server, **settings) as b, ThreadPoolExecutor() as pool:

        def cut():
            while not finished.wait(20):
                a.cut()
                b.cut()

        pool.submit(cut)
        try:
            rows, moved, weights = zip(*pool.map(train, (a, b), range(2)), strict=True)
        finally:
            finished.set()
    for cells in rows:
        row(*cells)
    yield "at most 1.1× the model each way", max(moved) <= 1.1 * MODEL_BYTES
    yield "the ranks agree", torch.equal(*weights)
