"""Clients for replay.py: `gradwire ADDRESS` or `reverb ADDRESS`, or `reverb-server PORT`.

They print the items a second of each case. Reverb's environment lacks the rest of this project.
"""

import itertools
import json
import multiprocessing
import sys
import time

import numpy as np

SECONDS = 3
# A batch's items, and the table's limit.
CASES = {"text": (64, 20_000), "image": (8, 256)}


def make_batch(case):
    """Items of 2 kB; with an image, of 1 MB."""
    count, random = CASES[case][0], np.random.default_rng(0)
    batch = {
        "sequences": random.integers(1, 50_000, (count, 128)),
        "attention_mask": np.ones((count, 128), bool),
        "action_mask": np.ones((count, 64), bool),
    }
    for name in ("action_log_probs", "returns", "advantages"):
        batch[name] = random.standard_normal((count, 64), np.float32)
    if case == "image":
        batch["pixel_values"] = random.standard_normal((count, 256, 1024), np.float32)
        batch["image_grid_thws"] = np.tile([1, 16, 16], (count, 1))
    return batch


def gradwire_calls(address, case):
    import torch

    import gradwire

    torch.set_num_threads(1)
    batch = {name: torch.from_numpy(array) for name, array in make_batch(case).items()}
    if case == "image":
        batch["pixel_values"] = batch["pixel_values"].flatten(0, 1)
    group = gradwire.connect(address, "bench", world_size=64)
    buffer = gradwire.ReplayBuffer(group, case, *CASES[case])
    return {"append": lambda: buffer.append(batch), "sample": buffer.sample}


def reverb_calls(address, case):
    """One long-lived writer and a TrajectoryDataset, which is its fast way to sample."""
    import reverb
    import tensorflow as tf

    client, batch, count = reverb.Client(address), make_batch(case), CASES[case][0]
    writer = client.trajectory_writer(num_keep_alive_refs=1)
    dataset = reverb.TrajectoryDataset(
        address,
        case,
        dtypes={name: tf.as_dtype(array.dtype) for name, array in batch.items()},
        shapes={name: tf.TensorShape(array.shape[1:]) for name, array in batch.items()},
        max_in_flight_samples_per_worker=3 * count,
    )
    batches = dataset.batch(count).as_numpy_iterator()

    def append():
        for item in range(count):
            writer.append({name: array[item] for name, array in batch.items()})
            writer.create_item(case, 1, {name: writer.history[name][-1] for name in batch})
        writer.end_episode()

    return {"append": append, "sample": lambda: next(batches).data}


def client_main(system, address, case, together, results):
    calls = {"gradwire": gradwire_calls, "reverb": reverb_calls}[system](address, case)
    for name, call in calls.items():
        for _ in range(3):
            call()
        together.wait()
        start, batches = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < SECONDS:
            call()
            batches += 1
        results.put((name, batches * CASES[case][0] / seconds))
        together.wait()


def serve_reverb(port):
    import reverb

    choose, limit = reverb.selectors, reverb.rate_limiters.MinSize
    tables = [
        reverb.Table(n, choose.Uniform(), choose.Fifo(), s, limit(1)) for n, (_, s) in CASES.items()
    ]
    server = reverb.Server(tables, port)
    print("ready", flush=True)
    server.wait()


def main(system, address):
    __import__(system)
    processes = multiprocessing.get_context("fork")
    rates = {}
    for case, clients in itertools.product(CASES, (1, 8)):
        shared = processes.Barrier(clients, timeout=300), processes.Queue()
        running = [
            processes.Process(target=client_main, args=(system, address, case, *shared))
            for _ in range(clients)
        ]
        for process in running:
            process.start()
        for _ in range(2 * clients):
            call, rate = shared[1].get(timeout=120)
            key = f"{case} {call} {clients}"
            rates[key] = rates.get(key, 0) + rate
        for process in running:
            process.join(1)
            process.kill()
    print(json.dumps(rates))


if __name__ == "__main__":
    if sys.argv[1] == "reverb-server":
        serve_reverb(int(sys.argv[2]))
    else:
        main(*sys.argv[1:])
