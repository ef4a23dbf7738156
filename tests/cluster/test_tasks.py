"""The commands of gradwire-worker other than train, as real processes."""

import signal

import numpy as np
import pytest

from tests.support.cluster import agreed_hash, wait_until
from tests.support.reference import reference


def test_ppo_through_the_replay_table_raises_the_reward_well_above_chance(cluster, server):
    workers = cluster.workers(server, 4, task="rlhf", rounds=120)
    agreed_hash(workers)
    actor, learner = workers[0].summary(), workers[3].summary()
    assert (actor["role"], learner["role"]) == ("actor", "learner")
    assert actor["rewards"][0] < 2 * actor["chance"] < 0.8 < actor["reward"]
    assert learner["dense_bytes"] > 30 * learner["bytes_up"] > 30 * actor["bytes_up"]
    appended = server.metric("gradwire_replay_appended_items_total")
    assert appended == server.metric("gradwire_replay_sampled_items_total") == 60 * 128


def test_routing_over_the_group_evens_the_load_of_by_class_shards(cluster, server):
    runs = [
        cluster.workers(server, 2, task="experts", job=job, rounds=200, no_balance=off)
        for job, off in (("balanced", None), ("plain", True))
    ]
    agreed_hash(runs[0])
    balanced, plain = (workers[0].summary() for workers in runs)
    assert balanced["load_imbalance"] == 1 < 1.5 < plain["load_imbalance"]
    assert balanced["test_accuracy"] > 0.55


def test_stratified_timesteps_lower_the_variance_of_the_loss_and_keep_its_mean(cluster, server):
    workers = cluster.workers(server, 2, task="denoise", rounds=150, variance_batches=300)
    agreed_hash(workers)
    summary = workers[0].summary()
    assert summary["loss_stratified"] == pytest.approx(summary["loss"], rel=0.02)
    assert summary["loss"] < 0.7
    assert summary["loss_variance_stratified"] < 0.9 * summary["loss_variance"]


def test_compressed_gossip_shares_what_each_worker_learns(cluster, server):
    for worker in cluster.workers(server, 2, task="gossip", rounds=400, split="by-class"):
        summary = worker.summary()
        # Alone, a worker would know half the classes.
        assert summary["test_accuracy"] > 0.6
        assert summary["dense_bytes"] > 50 * summary["bytes_up"]
    assert server.metric("gradwire_wire_bits_total", kind="round") == 0


@pytest.mark.parametrize("case", reference("diffusion")[::3], ids=lambda case: case["loss"])
def test_regression_on_the_users_files_gives_the_reference_weights(cluster, server, tmp_path, case):
    files = {name: tmp_path / f"{name}.npy" for name in ("features", "targets")}
    for name, path in files.items():
        np.save(path, np.concatenate(case[name]))
    options = {"graph": case["graph"], "loss": case["loss"].split("_")[0], "rounds": 25} | files
    for method in ("diffusion", "exact_diffusion"):
        chosen = {"job": method, "method": method.replace("_", "-")}
        workers = cluster.workers(server, case["size"], task="regress", **chosen, **options)
        weights = [worker.summary()["weights"] for worker in workers]
        np.testing.assert_allclose(weights, case[method], rtol=0, atol=1e-10)


def test_the_trace_has_each_steps_distance_on_a_graph_from_a_file(cluster, server, tmp_path):
    (tmp_path / "edges.csv").write_text("a,b\n0,1\n1,2\n")
    graph = {"edges": tmp_path / "edges.csv", "undirected": True, "rounds": 500}
    workers = cluster.workers(server, 3, task="regress", trace=tmp_path / "trace.csv", **graph)
    assert max(worker.summary()["distance"] for worker in workers) < 1e-8
    steps, distances = np.loadtxt(tmp_path / "trace.csv", delimiter=",", skiprows=1).T
    assert steps.tolist() == list(range(1, 501))
    assert distances[0] > 1 > 1e-8 > distances[-1]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_neighbour_is_named_within_the_timeout(cluster, stop):
    server = cluster.server(lease_seconds=1)
    workers = cluster.workers(server, 3, task="regress", graph="ring", rounds=10**8, timeout=4)
    wait_until(lambda: server.metric("gradwire_wire_bits_total", kind="neighbor") > 0)
    workers[2].signal(stop)
    for worker in workers[:2]:
        worker.fails_with("rank 2 is gone")
    wait_until(lambda: server.metric("gradwire_lost_workers") == 1)


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("rlhf", {"actors": 2, "world_size": 2}, "leaves none"),
        ("experts", {"top_k": 9}, "k must be from 1"),
        ("gossip", {"mix_rate": 2}, "rate must be in (0, 1]"),
        ("regress", {"features": "x.npy"}, "--targets"),
        ("regress", {"peer_address": "nowhere"}, "HOST:PORT"),
    ],
)
def test_bad_usage_exits_2_with_one_line(cluster, server, task, options, cause):
    cluster.worker(server, task=task, **options).fails_with(cause, status=2)
