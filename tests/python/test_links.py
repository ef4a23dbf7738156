"""Links that are slow, deep, cut, or swallow everything."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import gradwire
from gradwire import STC
from tests.python.experience import batch_of, contents
from tests.python.models import Vector, noise
from tests.support.cluster import wait_until
from tests.support.link import Link

MILLION = 1_000_000


def join(where, rank=0, world_size=1, timeout=60, **options):
    return gradwire.connect(where.address, "test", rank, world_size, timeout, **options)


@contextlib.contextmanager
def stepping(vector, gradient):
    """Steps on another thread until the block ends."""
    stop = threading.Event()

    def work():
        while not stop.is_set():
            vector.step(gradient)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        try:
            yield
        finally:
            stop.set()
        running.result()


def test_every_large_transfer_goes_on_where_it_was_cut(server, tmp_path):
    first, gradient = noise(0, MILLION), noise(1, MILLION)
    with Link(server, mbit=40, cut_after_bytes=MILLION) as link:

        def carried(way, work):
            before = link.delivered[way]
            result = work()
            # From byte 0 none would ever end. A cut loses only what its receiver had not yet read.
            assert 4 * MILLION < link.delivered[way] - before < 5 * MILLION
            return result

        with join(link, 0, 2, min_workers=1, straggler_seconds=0) as group:
            vector = carried("up", lambda: Vector(group, first))
            carried("up", lambda: carried("down", lambda: vector.step(gradient)))
            assert group.stats()["reconnects"] >= 10
        torch.testing.assert_close(vector.values, first - gradient)
        with join(link, 1, 2, min_workers=1, straggler_seconds=0) as group:
            late = carried("down", lambda: Vector(group, torch.zeros(MILLION)))
        assert torch.equal(late.values, vector.values)
        export = ["gradwire-jobs", "--server", link.address, "export", "test", tmp_path / "out"]
        carried("down", lambda: server.cluster.spawn(export).succeeds())
    assert torch.equal(safetensors.torch.load_file(tmp_path / "out")["0"], vector.values)


def test_a_push_that_has_arrived_is_not_sent_again_after_a_cut(server):
    with Link(server) as link, join(link, 0, 2) as near, join(server, 1, 2) as far:
        vectors = [Vector(group, torch.zeros(MILLION)) for group in (near, far)]
        before = link.delivered["up"]
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(vectors[0].step, noise(0, MILLION))
            wait_until(lambda: server.metric("gradwire_payload_bits_total", direction="up"))
            link.cut()
            vectors[1].step(noise(1, MILLION))
            waiting.result()
        assert near.stats()["reconnects"] == 1
        assert link.delivered["up"] - before < 4.1 * MILLION
        assert torch.equal(vectors[0].values, vectors[1].values)


def test_any_byte_of_either_rank_is_progress_and_long_waits_say_why(server, caplog):
    # Rank 1 waits for rank 0's upload, and then rank 0 for rank 1's download. Each takes 6 s.
    def work(where, rank):
        with join(where, rank, 2, timeout=2) as group:
            return Vector(group, noise(rank, 150_000), STC(0.001)).step(noise(2, 150_000)).values

    with Link(server, mbit=0.8) as a, Link(server, mbit=0.8) as b, ThreadPoolExecutor(2) as pool:
        assert torch.equal(*pool.map(work, (a, b), range(2)))
    for expected in (
        "sending the weights, ",
        "waiting for the first weights from rank 0 (live); rank 0 has sent ",
        "receiving the weights, ",
        "waiting for rank 1 (live); a transfer is under way",
    ):
        assert any(expected in line for line in caplog.messages), caplog.messages


def test_the_worker_program_shows_a_long_transfer(cluster, server):
    with Link(server, mbit=1.2) as link:
        worker = cluster.worker(link, rounds=1)
        assert 'job "test": round 1: sending the weights, ' in worker.succeeds().stdout


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_queue_deeper_than_the_lease_costs_no_lease(cluster, way):
    server = cluster.server(lease_seconds=1)
    loose = {"world_size": 2, "min_workers": 1}
    if way == "down":
        with join(server, **loose) as group:
            Vector(group, noise(1, 600_000))
    with Link(server, mbit=4, queue_seconds=2.5) as link, ThreadPoolExecutor(1) as thread:
        with join(link, **loose) as group:
            wait_until(lambda: server.metric("gradwire_live_workers") == 1)
            transfer = thread.submit(Vector, group, noise(0, 600_000))
            while not transfer.done():
                assert server.metric("gradwire_live_workers") == 1
                time.sleep(0.05)
            transfer.result()
        assert link.sent[way] < 1.05 * 4 * 600_000


@pytest.mark.parametrize("ways", [("up",), ("down",), ("up", "down")], ids="+".join)
def test_a_link_that_swallows_traffic_is_replaced_within_the_timeout(cluster, ways):
    server = cluster.server(lease_seconds=2)
    with Link(server) as link, join(link, timeout=6) as group:
        vector = Vector(group, torch.zeros(100_000)).step()
        link.swallow(*ways)
        assert vector.step().values.unique().tolist() == [-2]
        assert group.stats()["reconnects"] == 1
        time.sleep(2)
        assert server.metric("gradwire_live_workers") == 1


def test_tables_and_meetings_leave_a_black_hole_too(cluster):
    server = cluster.server(lease_seconds=2)
    with Link(server) as link, join(link, timeout=10) as group:
        table = gradwire.ReplayBuffer(group, "table")
        for number in range(2):
            table.append(batch_of([number]))
            gradwire.log_sinkhorn(torch.zeros(1, 2), group=group)
            link.swallow()
        assert contents(table) == [0, 1]


def test_a_link_that_stays_down_is_named_and_the_round_can_be_finished_later(server):
    with Link(server) as link, join(link, timeout=1.5) as group:
        vector = Vector(group, torch.zeros(1))
        link.down = True
        link.swallow()
        with pytest.raises(gradwire.Timeout, match=f"round 1.*link.*{link.address}") as error:
            vector.step()
        assert "rank" not in str(error.value)
        link.down = False
        vector.optimizer.sync()
        assert vector.values == -1


def test_overlap_moves_a_whole_round_through_a_cut_while_the_caller_does_nothing(server):
    with Link(server, cut_after_bytes=3 * MILLION) as link, join(link) as group:
        vector = Vector(group, torch.zeros(MILLION), overlap=True).step(noise(0, MILLION))
        wait_until(lambda: group.stats()["rounds"] == 1, seconds=60)
        assert vector.optimizer.round == 0, "it is applied only by the next step"
        assert torch.equal(vector.step().values, -noise(0, MILLION))


def test_a_late_joiner_gets_in_step_though_its_snapshot_outlasts_the_ring(cluster):
    server = cluster.server(max_ring_bytes=0)
    loose = {"world_size": 2, "min_workers": 1, "straggler_seconds": 0.2}
    size, gradient = 250_000, noise(1, 250_000)
    with (
        join(server, 0, **loose) as fast,
        stepping(Vector(fast, noise(0, size), STC(0.002)), gradient),
        Link(server, mbit=4, cut_after_bytes=600_000) as link,
        join(link, 1, **loose) as slow,
    ):
        vector = Vector(slow, torch.zeros(size), STC(0.002))
        for _ in range(10):
            vector.step(gradient)
        assert slow.stats()["missed_rounds"] < 5
        assert slow.stats()["snapshot_bits_down"] < 1.05 * 32 * size


def test_a_joiner_whose_link_cannot_carry_the_results_is_told_so(server):
    loose = {"world_size": 2, "min_workers": 1, "straggler_seconds": 0.05}
    with (
        join(server, 0, **loose) as fast,
        stepping(Vector(fast, noise(0, 50_000)), noise(1, 50_000)),
        Link(server, mbit=1.2) as link,
        join(link, 1, **loose) as slow,
        pytest.raises(gradwire.Error, match=r"rank 1 cannot catch up .* link is too slow"),
    ):
        Vector(slow, torch.zeros(50_000))


def test_a_worker_whose_round_trip_outlasts_every_round_is_told_so(server, caplog):
    loose = {"world_size": 2, "min_workers": 1, "straggler_seconds": 0.02}
    with (
        join(server, 0, **loose) as fast,
        stepping(Vector(fast, torch.zeros(4)), 1.0),
        Link(server, round_trip=0.2) as link,
        join(link, 1, timeout=3, **loose) as slow,
    ):
        vector = Vector(slow, torch.zeros(4))
        with pytest.raises(gradwire.Error, match=r"pushes of rank 1 .* link is too slow"):
            any(vector.step() is None for _ in range(100))
    assert "the last 3 pushes of rank 1 came too late" in caplog.text


@pytest.mark.parametrize("wait", ["round", "all_reduce", "meeting", "neighbors"])
def test_the_others_wait_for_a_busy_rank(server, wait):
    def work(rank):
        with join(server, rank, 2, timeout=1.5) as group:
            vector, mine = Vector(group, torch.zeros(1)), torch.tensor(float(rank))
            group.neighbor_allreduce(mine)
            if rank == 0:
                with group.busy(60):
                    time.sleep(4)
            return {
                "round": lambda: -vector.step(mine).values,
                "all_reduce": lambda: group.all_reduce(mine),
                "meeting": lambda: 2 * gradwire.log_sinkhorn(torch.zeros(1, 2), group=group).exp(),
                "neighbors": lambda: group.neighbor_allreduce(mine),
            }[wait]()

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(work, range(2)):
            assert result.mean().item() == pytest.approx(0.5)


def test_being_busy_ends_at_its_limit_and_with_its_worker(server):
    with join(server, 0, 2, timeout=1) as waiter, join(server, 1, 2) as idler:
        with idler.busy(1), pytest.raises(gradwire.Timeout, match=r"rank 1 \(live\)"):
            waiter.all_reduce(torch.ones(1))
        with pytest.raises(ValueError, match="busy"), idler.busy(-1):
            pass
        with idler.busy(600):
            idler.close()
            with pytest.raises(gradwire.Timeout, match=r"rank 1 \(left\)"):
                waiter.all_reduce(torch.ones(1))
