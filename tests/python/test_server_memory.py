"""One memory budget, and jobs that do not hold each other up."""

import fcntl
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradwire
from tests.python.experience import batch_of
from tests.python.models import Vector, noise
from tests.support.cluster import Server, wait_until

MILLION = 1_000_000


def join(server, job):
    return gradwire.connect(server.address, job, 0, 1)


def fill_table(group):
    """With 10 MB."""
    table = gradwire.ReplayBuffer(group, "table")
    table.append(batch_of(range(50), tokens=12_600))
    return table[49]["sequences"]


@pytest.mark.parametrize("durable", [False, True])
def test_finished_jobs_and_tables_make_room_and_come_back_whole(cluster, tmp_path, durable):
    server = cluster.server(max_memory_bytes="30MB", state_dir=tmp_path / "s" if durable else None)
    with join(server, "table") as group:
        item = fill_table(group)
    kept = {}
    for job in "ab":
        with join(server, job) as group:
            kept[job] = Vector(group, noise(ord(job), MILLION)).step(noise(0, MILLION))
    with join(server, "table") as group:
        table = gradwire.ReplayBuffer(group, "table")
        assert len(table) == 50
        assert torch.equal(table[49]["sequences"], item)
    for job in "ab":
        with join(server, job) as group:
            assert torch.equal(Vector(group, torch.zeros(MILLION)).values, kept[job].values)


def test_a_job_that_does_not_fit_beside_live_ones_is_refused_and_they_go_on(cluster):
    server = cluster.server(max_memory_bytes="36MB")
    with join(server, "table") as a, join(server, "fits") as b, join(server, "more") as c:
        fill_table(a)
        vector = Vector(b, noise(0, MILLION))
        with pytest.raises(gradwire.Error, match="--max-memory-bytes is 36000000"):
            Vector(c, noise(0, MILLION))
        assert vector.step().optimizer.round == 1


def test_a_job_whose_workers_were_killed_makes_room_once_their_leases_have_run_out(cluster):
    server = cluster.server(max_memory_bytes="25MB", lease_seconds=2)
    worker = cluster.worker(server, rounds=10**6, hidden="1024")
    server.await_round(2)
    worker.kill()
    wait_until(lambda: server.metric("gradwire_live_workers") == 0)
    with join(server, "next") as group:
        assert Vector(group, noise(0, MILLION)).step().optimizer.round == 1
    assert '"in_memory": false' in server.jobs("show", "test").succeeds().stdout


@pytest.mark.parametrize("limit", ["-v", "-d"])
def test_the_budget_stays_within_a_ulimit(cluster, limit):
    wrapper = ["bash", "-c", f'ulimit {limit} 700000 && exec "$@"', "-"]
    server = cluster.server(wrapper=wrapper, threads=2)
    with join(server, "small") as small:
        vector, fitted = Vector(small, torch.zeros(2)), 0
        with pytest.raises(gradwire.Error, match="--max-memory-bytes"):  # noqa: PT012
            for fitted in range(100):
                with join(server, f"big-{fitted}") as big:
                    values = noise(0, int(3 * MILLION * 1.4**fitted))
                    Vector(big, values).step(values)
        assert fitted > 1
        assert vector.step().values.tolist() == [-1, -1]
    over = Server(cluster, wrapper=wrapper, max_memory_bytes="1GB")
    over.launch().fails_with("this process may use only", status=2)


def test_a_server_that_restarts_with_less_memory_refuses_only_the_job_that_no_longer_fits(
    cluster, tmp_path
):
    server = cluster.server(state_dir=tmp_path / "state")
    for job, size in (("big", MILLION), ("small", 2)):
        with join(server, job) as group:
            Vector(group, noise(0, size)).step()
    server.stop()
    server.options["max_memory_bytes"] = "10MB"
    server.start()
    assert 'job "big"' in server.process.stderr
    with join(server, "big") as group, pytest.raises(gradwire.Error, match="--max-memory-bytes"):
        Vector(group, torch.zeros(MILLION))
    with join(server, "small") as group:
        assert Vector(group, torch.zeros(2)).optimizer.round == 1


def test_an_idle_table_leaves_memory(cluster):
    server = cluster.server(idle_seconds=0.2)
    with join(server, "test") as group:
        item = fill_table(group)
        full = server.metric("gradwire_memory_bytes")
    wait_until(lambda: server.metric("gradwire_memory_bytes") == 0, seconds=30)
    assert full > 10 * MILLION
    with join(server, "test") as group:
        assert torch.equal(gradwire.ReplayBuffer(group, "table")[49]["sequences"], item)


def test_jobs_whose_disk_writes_hang_hold_up_no_other_job(cluster, tmp_path):
    """A lease on a file makes the server's opening of it wait, for as long as the test likes."""
    state = tmp_path / "state"
    server = cluster.server(state_dir=state, threads=2, idle_seconds=0)
    for job in "ab":
        with join(server, job) as group:
            Vector(group, torch.zeros(2))
    wait_until(lambda: not list(state.glob("*.exchanges.db-wal")))
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)
    files = [path.open() for path in state.glob("*.exchanges.db")]
    with join(server, "a") as a, join(server, "b") as b, ThreadPoolExecutor(2) as pool:
        try:
            for file in files:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            stuck = [pool.submit(Vector, group, torch.zeros(2)) for group in (a, b)]
            wait_until(
                lambda: all(fcntl.fcntl(f, fcntl.F_GETLEASE) == fcntl.F_UNLCK for f in files)
            )
            with join(server, "other") as group:
                assert Vector(group, torch.zeros(2)).step().optimizer.round == 1
            server.jobs("delete", "other").succeeds()
            assert not any(future.done() for future in stuck)
        finally:
            for file in files:
                file.close()
        assert [future.result().step().optimizer.round for future in stuck] == [1, 1]
    signal.signal(signal.SIGIO, previous)
