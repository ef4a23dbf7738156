"""The replay table beside DeepMind's Reverb: Python client processes, and tables in memory."""

import json
import statistics
import sys
import threading
import time
from pathlib import Path

import torch

import gradwire
from bench.network import Namespace
from bench.peers import python_with_reverb
from bench.replay_clients import make_batch
from bench.report import header, row
from tests.support.cluster import wait_until

CLIENTS = Path(__file__).with_name("replay_clients.py")


def throughputs(cluster):
    """In a network namespace, because Reverb listens on every address."""
    python, inside = python_with_reverb(), Namespace(cluster).enter
    server = cluster.server(wrapper=inside)
    ours = cluster.spawn([*inside, sys.executable, CLIENTS, "gradwire", server.address]).succeeds()
    server.stop()
    env = {"LD_LIBRARY_PATH": str(python.parents[1] / "lib"), "PYTHONSAFEPATH": "1"}
    reverb = cluster.spawn([*inside, python, CLIENTS, "reverb-server", 8000], env)
    wait_until(lambda: reverb.stdout or not reverb.running)
    theirs = cluster.spawn([*inside, python, CLIENTS, "reverb", "127.0.0.1:8000"], env).succeeds(
        600
    )
    reverb.kill()
    return [json.loads(process.stdout.splitlines()[-1]) for process in (ours, theirs)]


def milliseconds_of(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return times


def tensors_of(case, repeats=1):
    batch = {k: torch.cat([torch.from_numpy(v)] * repeats) for k, v in make_batch(case).items()}
    return batch | (
        {"pixel_values": batch["pixel_values"].flatten(0, 1)} if case == "image" else {}
    )


def sample_times(group):
    buffers = [gradwire.ReplayBuffer(group, f"t{n}", 64, limit=n) for n in (10_000, 1_000_000)]
    batch = tensors_of("text", repeats=64)
    for buffer in buffers:
        while not buffer.stats()["evicted"]:
            buffer.append(batch)
    pairs = [[milliseconds_of(buffer.sample, 1)[0] for buffer in buffers] for _ in range(1000)]
    return buffers[1], [statistics.median(times) for times in zip(*pairs, strict=True)]


def round_times_while(server, work):
    """Another job's rounds, while `work` runs again and again."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    busy = threading.Thread(target=repeat)
    busy.start()
    with gradwire.connect(server.address, "other", 0, 1) as other:
        times = milliseconds_of(lambda: other.all_reduce(torch.ones(1000)), 5000)
    done.set()
    busy.join()
    return statistics.median(times), max(times)


def run(cluster):
    ours, theirs = throughputs(cluster)
    header("Items", "Call", "Clients", "Items/s", "MB/s", "Reverb, items/s", "× Reverb")
    for key, rate in sorted(ours.items(), reverse=True):
        size = sum(array[0].nbytes for array in make_batch(key.split()[0]).values())
        figures = f"{rate:,.0f}", f"{rate * size / 1e6:,.0f}", f"{theirs[key]:,.0f}"
        row(*key.split(), *figures, f"{rate / theirs[key]:.1f}")
        yield f"{key} 2× Reverb", rate >= 2 * theirs[key]

    torch.set_num_threads(1)
    server = cluster.server()
    with gradwire.connect(server.address, "sizes", 0, 1) as group:
        images, batch = gradwire.ReplayBuffer(group, "images", limit=1000), tensors_of("image")
        for _ in range(500):
            images.append(batch)
            images.sample()
        memory = 1024 * server.process.status_field("VmHWM") / images.stats()["bytes"]
        print(f"\nWith 1 MB items, the server's peak memory is {memory:.2f}× the stored bytes.")
        yield "memory within 1.25× the stored bytes", memory <= 1.25

        large, (small_ms, large_ms) = sample_times(group)
        print(f"A sample of 64 takes {small_ms:.3f} ms of 10^4 items, and {large_ms:.3f} of 10^6.")
        yield "sample time does not grow, within 15%", large_ms <= 1.15 * small_ms

        print("\nAnother job's all-reduce, in ms:\n")
        header("Meanwhile", "Median", "Slowest of 5,000")
        normalising = milliseconds_of(large.normalize, 1)[0]
        for what, work in {
            "nothing": lambda: time.sleep(0.1),
            "appending images": lambda: images.append(batch),
            f"normalising a million items, {normalising:,.0f} ms each time": large.normalize,
        }.items():
            median, slowest = round_times_while(server, work)
            row(what, f"{median:.2f}", f"{slowest:.1f}")
            yield f"no round waits for {what}", slowest < 50
