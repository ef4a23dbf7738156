"""gradwire-jobs set."""

import json

import pytest
import torch

import gradwire
from tests.python.models import Vector, together
from tests.support.cluster import agreed_hash, wait_until


def shown(server):
    return json.loads(server.jobs("show", "test").succeeds().stdout)


def goes_on(server):
    server.await_round(server.round() + 30)


def test_sites_join_and_leave_for_good_while_the_others_go_on(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    options = {"rounds": 10**6, "quiet": True}
    workers = cluster.workers(server, 3, **options)
    goes_on(server)
    assert "added rank 3" in server.jobs("set", "test", "--world-size", "4").succeeds().stdout
    goes_on(server)
    workers.append(cluster.worker(server, 3, 4, **options))
    wait_until(lambda: shown(server)["sites"][3]["steps_per_second"] > 0)

    workers[1].kill()
    wait_until(lambda: "awaiting rank 1 (left)" in server.page("/"))
    assert "removed rank 1" in server.jobs("set", "test", "--world-size", "3").succeeds().stdout
    goes_on(server)
    server.process.kill()
    server.start()
    goes_on(server)
    cluster.worker(server, 1, 3, **options).fails_with("an admin has removed rank 1")
    assert [site["rank"] for site in shown(server)["sites"]] == [0, 2, 3]

    server.jobs("set", "test", "--remove-rank", "0").succeeds()
    workers[0].fails_with("an admin has removed rank 0")
    goes_on(server)
    assert server.metric("gradwire_world_size") == 2
    for worker in workers[2:]:
        assert worker.running
        worker.kill()
    # With the flags that they were first started with.
    wait_until(lambda: server.metric("gradwire_live_workers") == 0)
    end = server.round() + 50
    last = [cluster.worker(server, 2, 3, rounds=end), cluster.worker(server, 3, 4, rounds=end)]
    agreed_hash(last)
    assert all(worker.summary()["pushed_rounds"] > 0 for worker in last)


def test_the_mean_is_over_the_ranks_that_the_job_has(server):
    with gradwire.connect(server.address, "test", 0, 1) as first:
        old = Vector(first, torch.zeros(1)).step(-2.0)
        server.jobs("set", "test", "--world-size", "2").succeeds()
        with gradwire.connect(server.address, "test", None, 2) as second:
            new = Vector(second, torch.ones(1))
            together(lambda: old.step(-2.0), lambda: new.step(-4.0))
            assert old.values.item() == new.values.item() == 5
            server.jobs("set", "test", "--world-size", "1").succeeds()
            assert old.step(-2.0).values.item() == 7
            with pytest.raises(gradwire.Error, match="removed rank 1"):
                new.step()


def test_the_loss_of_a_removed_rank_leaves_the_mean(server):
    with (
        gradwire.connect(server.address, "test", 0, 2) as staying,
        gradwire.connect(server.address, "test", 1, 2) as leaving,
    ):
        staying.report(loss=1.0)
        leaving.report(loss=99.0)
        wait_until(lambda: server.metric("gradwire_loss") == 50)
        server.jobs("set", "test", "--remove-rank", "1").succeeds()
        wait_until(lambda: server.metric("gradwire_loss") == 1, seconds=30)


def test_a_lower_quorum_frees_a_round_that_waits(cluster, server):
    workers = cluster.workers(server, 2, rounds=10**6)
    goes_on(server)
    workers[0].kill()
    wait_until(lambda: "awaiting rank 0 (left)" in server.page("/"))
    server.jobs("set", "test", "--min-workers", "1").succeeds()
    goes_on(server)


def test_a_change_that_cannot_hold_is_refused_and_changes_nothing(cluster, server):
    with gradwire.connect(server.address, "test", 0, 4, min_workers=4):
        before = shown(server)["policy"]
        for flags, cause, status in (
            (["--world-size", "3"], "min_workers is 4", 2),
            (["--world-size", "0"], "at least 1", 2),
            (["--world-size", "5000"], "--max-workers", 1),
            (["--remove-rank", "4"], "no rank 4", 2),
            ([], "give --world-size", 2),
        ):
            server.jobs("set", "test", *flags).fails_with(cause, status)
        assert shown(server)["policy"] == before
    for worker in cluster.workers(server, 2, task="regress", job="graph", rounds=5):
        worker.succeeds()
    server.jobs("set", "graph", "--world-size", "3").fails_with("needs fixed ranks")
