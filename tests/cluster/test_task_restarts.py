"""The tasks of gradwire-worker when one of their workers is killed and started again."""

import pytest

from tests.support.cluster import agreed_hash, wait_until


def with_a_restart(cluster, server, count, rank, **options):
    """The workers, of which that rank has been killed in the middle and started again."""
    options = {"timeout": 16} | options
    workers = cluster.workers(server, count, **options)
    wait_until(lambda: workers[rank].stdout.count("loss") >= 5)
    workers[rank].kill()
    assert f"{options['rounds']}/" not in workers[rank].stdout
    workers[rank] = cluster.worker(server, rank, count, **options)
    return workers


def assert_stays_finished(cluster, server, workers, **options):
    again = cluster.worker(server, 1, len(workers), **options)
    assert again.summary()["weights_sha256"] == agreed_hash(workers)
    assert "already finished" in again.stdout


@pytest.mark.parametrize("rank", [0, 2], ids=["actor", "learner"])
def test_rlhf_goes_on(cluster, server, rank):
    options = {"task": "rlhf", "rounds": 150}
    workers = with_a_restart(cluster, server, 3, rank, **options)
    agreed_hash(workers)
    assert workers[1].summary()["reward"] > 0.8
    assert server.metric("gradwire_rounds_total") == 150
    assert_stays_finished(cluster, server, workers, **options)


def test_experts_go_on(cluster, server):
    options = {"task": "experts", "rounds": 200}
    workers = with_a_restart(cluster, server, 2, 1, **options)
    agreed_hash(workers)
    assert workers[1].summary()["test_accuracy"] > 0.55
    assert_stays_finished(cluster, server, workers, **options)


def test_denoising_goes_on(cluster, server):
    options = {"task": "denoise", "rounds": 150, "variance_batches": 20}
    workers = with_a_restart(cluster, server, 2, 0, **options)
    agreed_hash(workers)
    assert workers[0].summary()["loss"] < 0.7
    assert_stays_finished(cluster, server, workers, **options)


def test_gossip_goes_on_from_the_others_weights(cluster, server):
    options = {"task": "gossip", "model": "logistic", "lr": 0.003, "rounds": 1000}
    workers = with_a_restart(cluster, server, 3, 1, **options)
    assert min(worker.summary()["test_accuracy"] for worker in workers) > 0.75
    assert workers[1].summary()["dense_bytes"] < 0.8 * workers[0].summary()["dense_bytes"]


@pytest.mark.parametrize("peer_address", [None, "relay"])
def test_a_regression_still_reaches_its_optimum(cluster, server, peer_address):
    options = {"task": "regress", "rounds": 1500, "graph": "ring", "peer_address": peer_address}
    workers = with_a_restart(cluster, server, 4, 2, **options)
    assert max(worker.summary()["distance"] for worker in workers) < 1e-8
