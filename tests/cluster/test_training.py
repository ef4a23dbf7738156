import hashlib
import os
import pty
import subprocess

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from tests.support.cluster import agreed_hash, as_flags, clean_environment
from tests.support.datasets import write_npy_folder
from tests.support.relay import Relay
from tests.support.targets import TARGETS, meets, reached

LAYERS = ("fc1", "fc2", "fc3")


def mlp_logits(weights, images, saved):
    with safetensors.safe_open(saved, "pt") as file:
        mean, deviation = (float(file.metadata()[f"input_{key}"]) for key in ("mean", "deviation"))
    x = (torch.from_numpy(images).float().flatten(1) - mean) / deviation
    for layer in LAYERS:
        x = x if layer == "fc1" else x.relu()
        x = x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
    return x


@pytest.mark.parametrize("compressor", ["stc", "dgc", "signsgd"])
def test_default_settings_reach_their_accuracy_and_bytes(cluster, server, compressor):
    workers = cluster.workers(server, 4, compressor=compressor, data=None)
    agreed_hash(workers)
    figures = reached([worker.summary() for worker in workers])
    assert meets(figures, TARGETS[compressor]), figures


def test_the_same_seed_gives_the_same_weights_and_another_seed_others(cluster, server):
    runs = [
        cluster.workers(server, 2, job=job, seed=seed, rounds=30, sample_fraction=0.01)
        for job, seed in (("a", 1), ("b", 1), ("c", 2))
    ]
    first, again, other = map(agreed_hash, runs)
    assert first == again != other


def test_without_compression_four_workers_match_pytorch_on_the_joined_batches(
    cluster, server, small_arrays, tmp_path
):
    arrays = {name: array[:128] for name, array in small_arrays.items()}
    options = {"compressor": "none", "data": write_npy_folder(tmp_path / "one-batch", arrays)}
    start, end = tmp_path / "start.safetensors", tmp_path / "end.safetensors"
    cluster.worker(server, job="start", rounds=0, save=start, **options).succeeds()
    agreed_hash(cluster.workers(server, 4, rounds=10, decay_rounds=0, save=end, **options))

    weights = {k: v.requires_grad_() for k, v in safetensors.torch.load_file(start).items()}
    sgd = torch.optim.SGD(weights.values(), lr=0.05, momentum=0.9)
    labels = torch.from_numpy(arrays["train-labels"]).long()
    for _ in range(10):
        sgd.zero_grad()
        logits = mlp_logits(weights, arrays["train-images"], start)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        sgd.step()
    torch.testing.assert_close(safetensors.torch.load_file(end), weights, rtol=0, atol=1e-5)


def test_the_saved_weights_are_those_that_the_summary_describes(
    cluster, server, small_arrays, tmp_path
):
    saved = tmp_path / "weights.safetensors"
    summary = cluster.worker(server, rounds=100, save=saved).summary()
    weights = safetensors.torch.load_file(saved)
    assert [tuple(weights[f"{layer}.weight"].shape) for layer in LAYERS] == [
        (256, 784),
        (128, 256),
        (10, 128),
    ]
    ordered = [weights[f"{layer}.{part}"] for layer in LAYERS for part in ("weight", "bias")]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in ordered))
    assert summary["weights_sha256"] == digest.hexdigest()
    guesses = mlp_logits(weights, small_arrays["test-images"], saved).argmax(1).numpy()
    assert summary["test_accuracy"] == np.mean(guesses == small_arrays["test-labels"])
    assert summary["dense_bytes"] == 4 * 235146 * 100


@pytest.mark.parametrize("compressor", ["none", "stc", "dgc", "signsgd"])
def test_metrics_equal_the_workers_counts_and_a_relay_sees_little_more(cluster, compressor):
    # A heartbeat still under way as its worker leaves would be counted at one end only.
    server = cluster.server(lease_seconds=600)
    with Relay(server.address) as relay:
        workers = cluster.workers(relay, 2, compressor=compressor, rounds=200, warmup_rounds=0)
        summaries = [worker.summary() for worker in workers]
    assert server.metric("gradwire_rounds_total", training_job="test") == 200
    for direction in ("up", "down"):
        own = {key: sum(s[direction][key] for s in summaries) for key in summaries[0][direction]}
        labels = {"training_job": "test", "direction": direction}
        assert own["round_bytes"] == sum(s[f"bytes_{direction}"] for s in summaries)
        for kind in ("round", "snapshot", "control"):
            metric = server.metric("gradwire_wire_bits_total", kind=kind, **labels)
            assert metric == 8 * own[f"{kind}_bytes"]
        for count in ("payload", "dense", "nominal", "entropy"):
            metric = server.metric(f"gradwire_{count}_bits_total", **labels)
            assert metric == pytest.approx(own[f"{count}_bits"], abs=1)
        assert own["dense_bits"] == 8 * sum(s["dense_bytes"] for s in summaries)
        assert 0 < own["payload_bits"] < 8 * own["round_bytes"]
        # The entropy is that of positions at random, and the zeros among signs come in runs.
        least, most = (0.9, 1.1) if compressor == "signsgd" else (1, 1.2)
        assert least < own["payload_bits"] / own["entropy_bits"] < most
        counted = server.metric("gradwire_wire_bits_total", **labels) / 8
        assert counted <= relay.bytes[direction] <= 1.01 * counted + 100 * own["messages"]
    assert server.metric("gradwire_round_duration_seconds_count") == 200
    assert server.metric("gradwire_codec_duration_seconds_count", stage="decode") == 400


@pytest.mark.parametrize(
    "options",
    [
        {"model": "logistic"},
        {"model": "cnn"},
        {"model": "lstm", "rounds": 300},
        {"split": "by-class"},
        {"split": "dirichlet:0.5"},
        {"split": "classes:6", "rounds": 400},
        {"overlap": True, "hidden": "64,32,32", "lr": 0.1, "rounds": 400},
        {"compressor": "dgc", "value_bits": 16, "clip_norm": 2, "weight_decay": 1e-4},
        {"compressor": "none", "local_steps": 10, "rounds": 15, "aggregation": "weighted-mean"},
        {
            "compressor": "dgc",
            "density": 0.03,
            "value_bits": 2,
            "warmup_rounds": 0,
            "local_steps": 10,
            "rounds": 20,
            "outer_rate": 0.7,
            "outer_momentum": 0.5,
        },
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_model_and_recipe_learns(cluster, server, options):
    workers = cluster.workers(server, 2, **{"rounds": 150} | options)
    agreed_hash(workers)
    assert workers[0].summary()["test_accuracy"] > (0.45 if "lstm" in options.values() else 0.65)


def test_a_finished_job_says_so_and_a_longer_one_goes_on(cluster, server):
    finished = agreed_hash(cluster.workers(server, 2, rounds=10))
    again = cluster.worker(server, 1, 2, rounds=10)
    assert again.summary()["weights_sha256"] == finished
    assert "already finished 10 rounds" in again.stdout
    assert agreed_hash(cluster.workers(server, 2, rounds=15)) != finished
    assert server.metric("gradwire_rounds_total") == 15


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(cluster, server, small_data):
    plain = cluster.worker(server, rounds=40).succeeds().stdout
    assert "round 20/40  loss" in plain
    assert "\r" not in plain
    reader, terminal = pty.openpty()
    options = {"server": server.address, "job": "bar", "world_size": 1, "data": small_data}
    command = ["gradwire-worker", "train", "--rounds", "40", *as_flags(options)]
    subprocess.run(command, stdout=terminal, env=clean_environment(), check=True, timeout=60)
    assert "[" + "=" * 24 + "] round 40/40" in os.read(reader, 1 << 16).decode()


def test_divergence_is_an_error_that_says_what_to_do(cluster, server):
    cluster.worker(server, lr=1e6, compressor="none").fails_with("lower --learning-rate")


def test_divergence_leaves_the_last_checkpoint_to_go_on_from(cluster, server, tmp_path):
    options = {"compressor": "none", "checkpoint": tmp_path / "checkpoint"}
    cluster.worker(server, rounds=5, **options).succeeds()
    saved = options["checkpoint"].read_bytes()
    cluster.worker(server, rounds=9, lr=1e30, **options).fails_with("training diverged")
    assert options["checkpoint"].read_bytes() == saved


def test_a_file_keeps_its_permissions_when_it_is_saved_again(cluster, server, tmp_path):
    (path := tmp_path / "weights").touch(mode=0o600)
    cluster.worker(server, rounds=1, save=path).succeeds()
    assert path.stat().st_size > 0
    assert path.stat().st_mode & 0o777 == 0o600
