"""Workers that come late, go missing and come back."""

import signal
import time

import pytest

from tests.support.cluster import agreed_hash, free_address, wait_until
from tests.support.relay import Relay

LOOSE = {"world_size": 3, "min_workers": 2, "decay_rounds": 0, "lr": 0.1}


def test_workers_that_start_5_seconds_before_the_server_connect(cluster):
    address = free_address()
    workers = cluster.workers(address, 2, rounds=5)
    time.sleep(5)
    cluster.server(listen=address)
    assert [worker.summary()["rounds"] for worker in workers] == [5, 5]


def test_too_few_workers_fail_naming_the_rank(cluster, server):
    cluster.worker(server, 0, 2, timeout=1).fails_with("waiting for rank 1 (not joined)")
    cluster.worker(server, 1, 2, job="b", timeout=1).fails_with("waiting for rank 0 (not joined)")


def test_the_status_page_names_the_rank_that_a_new_run_waits_for(cluster, server):
    first = cluster.worker(server, 0, 2, rounds=1)
    wait_until(lambda: "census: awaiting rank 1" in server.page("/"))
    agreed_hash([first, cluster.worker(server, 1, 2, rounds=1)])
    assert "census" not in server.page("/")


def test_when_one_runs_out_of_batches_the_rest_fail_naming_it(cluster, server):
    short = cluster.worker(server, 1, 2, rounds=5)
    wait_until(lambda: server.metric("gradwire_live_workers") == 1)
    long = cluster.worker(server, 0, 2, rounds=10, timeout=3)
    long.fails_with('round 6 of job "test", waiting for rank 1 (left)')
    short.succeeds()


def test_with_min_workers_the_rest_go_on_with_the_right_divisor(cluster):
    server = cluster.server(lease_seconds=1)
    options = {"split": "none", "rounds": 20, "compressor": "none"}
    pair = cluster.workers(server, 2, job="pair", **options)
    two_of_three = cluster.workers(server, 2, world_size=3, min_workers=2, **options)
    assert agreed_hash(two_of_three) == agreed_hash(pair)
    assert server.metric("gradwire_round_closes_total", reason="rest_are_gone") == 20


def all_three_training(cluster, server, **options):
    workers = cluster.workers(server, 3, **LOOSE | options)
    wait_until(lambda: server.metric("gradwire_round_closes_total", reason="all_pushed") >= 20)
    return workers


def test_the_others_outlive_a_killed_worker_and_it_can_rejoin(cluster, server):
    workers = all_three_training(cluster, server, rounds=800)
    workers[1].kill()
    wait_until(lambda: server.metric("gradwire_round_closes_total", reason="rest_are_gone") > 0)
    workers[1] = cluster.worker(server, 1, **LOOSE, rounds=800)
    agreed_hash(workers)
    assert workers[1].summary()["catch_up_bytes"] > 0


@pytest.mark.parametrize(
    ("lease_seconds", "straggler_seconds", "reason"),
    [(1, 600, "rest_are_gone"), (600, 0.2, "deadline_passed")],
)
def test_a_frozen_workers_late_push_is_never_applied_to_a_later_round(
    cluster, lease_seconds, straggler_seconds, reason
):
    server = cluster.server(lease_seconds=lease_seconds)
    workers = all_three_training(cluster, server, rounds=600, straggler_seconds=straggler_seconds)
    workers[2].signal(signal.SIGSTOP)
    before = server.metric("gradwire_round_closes_total", reason=reason)
    wait_until(lambda: server.metric("gradwire_round_closes_total", reason=reason) >= before + 5)
    workers[2].signal(signal.SIGCONT)
    agreed_hash(workers)
    summaries = [worker.summary() for worker in workers]
    assert summaries[2]["missed_rounds"] >= 1
    assert server.metric("gradwire_late_pushes_total") == sum(s["missed_rounds"] for s in summaries)


def test_a_frozen_worker_is_named_and_once_replaced_cannot_come_back(cluster):
    server = cluster.server(lease_seconds=1)
    frozen = cluster.worker(server, 1, 2, rounds=10**6)
    waiting = cluster.worker(server, 0, 2, rounds=10**6, timeout=3)
    server.await_round(5)
    frozen.signal(signal.SIGSTOP)
    waiting.fails_with("waiting for rank 1 (silent)")
    wait_until(lambda: server.metric("gradwire_live_workers") == 0)
    cluster.worker(server, 1, 2, rounds=10**6)
    wait_until(lambda: server.metric("gradwire_live_workers") == 1)
    frozen.signal(signal.SIGCONT)
    frozen.fails_with("another worker has taken over rank 1")
    cluster.worker(server, 1, 2).fails_with("another live worker holds rank 1")


def test_a_push_whose_reply_is_lost_is_sent_again_and_applied_once(cluster, server):
    undisturbed = cluster.workers(server, 2, job="undisturbed", rounds=100)
    with Relay(server.address, cut_at=range(10_000, 80_000, 10_000)) as relay:
        workers = [
            cluster.worker(server, 0, 2, rounds=100),
            cluster.worker(relay, 1, 2, rounds=100),
        ]
        assert agreed_hash(workers) == agreed_hash(undisturbed)
    summaries = [worker.summary() for worker in workers]
    assert summaries[1]["reconnects"] == 7
    resent = server.metric(
        "gradwire_wire_bits_total", training_job="test", direction="up", kind="round"
    )
    assert resent == 8 * sum(summary["bytes_up"] for summary in summaries)


def test_a_newcomer_with_other_initial_weights_ends_bit_identical(cluster):
    server = cluster.server(lease_seconds=1)
    first = cluster.worker(server, 0, **LOOSE, rounds=80)
    cluster.worker(server, 1, **LOOSE, rounds=50).succeeds()
    newcomer = cluster.worker(server, 2, **LOOSE, rounds=80, seed=99)
    agreed_hash([first, newcomer])
    assert newcomer.summary()["pushed_rounds"] == 30
    assert newcomer.summary()["down"]["snapshot_bytes"] > 4 * 235146


def test_each_round_samples_a_share_and_the_others_catch_up_when_chosen(cluster, server):
    options = {"participation": 0.3, "rounds": 150, "lr": 0.1}
    workers = cluster.workers(server, 6, **options)
    first = agreed_hash(workers)
    summaries = [worker.summary() for worker in workers]
    pushes = [summary["pushed_rounds"] for summary in summaries]
    assert sum(pushes) == 2 * 150
    assert min(pushes) > 25
    assert summaries[0]["test_accuracy"] > 0.6
    caught_up = [summary["catch_up_bytes"] for summary in summaries]
    assert min(caught_up) > 0
    assert server.metric("gradwire_catch_up_bits_total") == 8 * sum(caught_up)
    assert agreed_hash(cluster.workers(server, 6, job="again", **options)) == first
