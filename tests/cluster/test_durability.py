"""Crashes of the server and of workers, and state that cannot be used."""

import contextlib
import hashlib
import json
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.cluster import Server, agreed_hash, wait_until

FORMAT_1 = Path(__file__).parents[1] / "data" / "state-1"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.mark.parametrize(
    "options",
    [
        {"compressor": "stc"},
        {"compressor": "signsgd", "model": "logistic", "rounds": 2000},
        {"compressor": "dgc", "down_density": 0.01, "outer_momentum": 0.5, "warmup_rounds": 10},
    ],
    ids=lambda options: options["compressor"],
)
def test_killing_the_server_changes_nothing_in_the_final_weights(cluster, state, options):
    server = cluster.server(state_dir=state)
    options = {"rounds": 400} | options
    undisturbed = agreed_hash(cluster.workers(server, 2, job="undisturbed", **options))
    workers = cluster.workers(server, 2, **options)
    chance = random.Random(0)
    for _ in range(4):
        server.await_round(server.round() + 1)
        time.sleep(chance.random() / 100)
        server.process.kill()
        server.start()
    assert agreed_hash(workers) == undisturbed
    assert workers[0].summary()["reconnects"] >= 4


def test_workers_notice_a_server_that_comes_back_without_its_state(cluster, server, tmp_path):
    options = {"rounds": 10**6, "checkpoint": tmp_path / "checkpoint"}
    worker = cluster.worker(server, **options)
    server.await_round(5)
    server.process.kill()
    server.start()
    worker.fails_with("came back without its state")
    cluster.worker(server, **options).fails_with("came back without its state")


def test_workers_notice_a_server_that_comes_back_with_older_state(cluster, state, tmp_path):
    server = cluster.server(state_dir=state)
    cluster.worker(server, rounds=5).succeeds()
    server.stop()
    shutil.copytree(state, tmp_path / "backup")
    worker = cluster.worker(server.start(), rounds=10**6)
    server.await_round(10)
    server.process.kill()
    server.options["state_dir"] = tmp_path / "backup"
    server.start()
    worker.fails_with("the server has lost rounds: it is at round 5")


@pytest.mark.parametrize("compressor", ["stc", "dgc", "signsgd"])
def test_ten_rounds_and_ten_more_in_new_processes_equal_twenty(
    cluster, state, tmp_path, compressor
):
    server = cluster.server(state_dir=state)
    options = {"compressor": compressor, "decay_rounds": 20}
    options |= {"warmup_rounds": 6} if compressor == "dgc" else {}
    straight = cluster.workers(server, 2, job="straight", rounds=20, **options)
    for rounds in (10, 20):
        workers = [
            cluster.worker(
                server, rank, 2, rounds=rounds, checkpoint=tmp_path / str(rank), **options
            )
            for rank in range(2)
        ]
        agreed_hash(straight)
        resumed = agreed_hash(workers)
        server.stop()
        server.start()
    assert resumed == agreed_hash(straight)
    assert workers[0].summary()["bytes_up"] == straight[0].summary()["bytes_up"]


@pytest.mark.parametrize("overlap", [None, True])
def test_a_worker_stopped_with_sigterm_resumes_to_the_same_weights(
    cluster, server, tmp_path, overlap
):
    options = {"rounds": 400, "compressor": "dgc", "warmup_rounds": 20, "overlap": overlap}
    undisturbed = agreed_hash(cluster.workers(server, 2, job="undisturbed", **options))

    def start(rank):
        return cluster.worker(server, rank, 2, checkpoint=tmp_path / str(rank), **options)

    workers = [start(0), start(1)]
    # First while it trains, then while its push awaits a rank that is stopped too.
    for stopped in ([1], [1, 0]):
        server.await_round(server.round() + 10)
        for rank in stopped:
            workers[rank].signal(signal.SIGTERM)
            workers[rank].fails_with("the checkpoint is saved")
        for rank in stopped:
            workers[rank] = start(rank)
    assert agreed_hash(workers) == undisturbed


def test_a_checkpoint_that_does_not_fit_is_refused_and_left_alone(cluster, server, tmp_path):
    path = tmp_path / "checkpoint"
    cluster.worker(server, rounds=3, checkpoint=path).succeeds()
    good = path.read_bytes()
    cluster.worker(server, 1, 2, checkpoint=path).fails_with("belongs to rank 0")
    cluster.worker(server, checkpoint=path, density=0.5).fails_with("uplink density is 0.5")
    assert path.read_bytes() == good
    for bad, cause in ((good[:-9], "truncated"), (b"GWC\x02" + good[4:], "newer release")):
        path.write_bytes(bad)
        cluster.worker(server, checkpoint=path).fails_with(cause)
        assert path.read_bytes() == bad


def test_disk_use_levels_off(cluster, state):
    server = cluster.server(state_dir=state, durability="process")
    sizes = []
    for rounds in (1000, 3000):
        cluster.worker(server, model="logistic", compressor="none", rounds=rounds).succeeds()
        sizes.append(sum(file.stat().st_size for file in state.iterdir()))
    # The rounds of the second run alone are 63 MB.
    assert sizes[1] < sizes[0] + 1_000_000 < 10_000_000


def test_a_second_server_on_the_same_folder_is_refused(cluster, state):
    first = cluster.server(state_dir=state)
    Server(cluster, state_dir=state).launch().fails_with("another server is using it")
    cluster.worker(first, rounds=2).succeeds()


def test_a_full_disk_refuses_the_round_and_training_goes_on_once_there_is_room(
    cluster, state, tmp_path
):
    state.mkdir()
    mount = f'mount -t tmpfs -o size=32m tmpfs "{state}" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    server = cluster.server(wrapper=wrapper, state_dir=state)
    options = {"rounds": 200, "decay_rounds": 0, "checkpoint": tmp_path / "checkpoint"}
    cluster.worker(server, **options | {"rounds": 10}).succeeds()
    ballast = Path(f"/proc/{server.process.popen.pid}/root{state}/ballast")
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(32 << 20))
    cluster.worker(server, **options).fails_with("cannot store the round: the disk is full")
    cluster.worker(server, job="new").fails_with("the disk is full")
    assert server.metric("gradwire_errors_total", cause="storage") == 2
    ballast.unlink()
    undisturbed = cluster.worker(cluster.server(), rounds=200, decay_rounds=0)
    agreed_hash([cluster.worker(server, **options), undisturbed])


def run_sql(statement):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            assert database.execute(statement).rowcount != 0

    return damage


def flip_a_bit_of_the_weights(path):
    data = bytearray(path.read_bytes())
    data[data.rindex(b"GWS\x01") + 20] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"junk" * 2000), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (lambda path: path.rename(f"{path}-wal"), "database is missing"),
        (flip_a_bit_of_the_weights, "checksum is wrong"),
        (run_sql("DELETE FROM pieces WHERE round = 3"), "round 3 is missing"),
        (run_sql("DELETE FROM pieces WHERE round = 0"), "checkpoint is missing"),
        (run_sql("DELETE FROM jobs"), "a job that it does not list"),
        (run_sql("PRAGMA user_version = 3"), "format 3"),
    ],
)
def test_damaged_or_newer_state_is_refused_and_never_replaced(cluster, state, damage, cause):
    shutil.copytree(FORMAT_1 / "server", state)
    damage(state / "state.db")
    assert_refused_and_untouched(cluster, state, cause)


def assert_refused_and_untouched(cluster, state, cause):
    before = {file.name: file.read_bytes() for file in state.iterdir()}
    Server(cluster, state_dir=state).launch().fails_with(cause)
    assert {file.name: file.read_bytes() for file in state.iterdir()} == before


def in_a_crash(statement):
    """Leaves the change in the file's write-ahead log."""
    script = "import os, sqlite3, sys; d = sqlite3.connect(sys.argv[1]); "
    script += "d.execute('PRAGMA locking_mode = EXCLUSIVE'); d.execute(sys.argv[2]); d.commit(); "
    script += "os._exit(0)"
    return lambda path: subprocess.run([sys.executable, "-c", script, path, statement], check=True)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("*.exchanges.db", in_a_crash("DELETE FROM pieces WHERE round = 3"), "round 3 is missing"),
        ("*.exchanges.db", Path.unlink, "exchanges.db is missing"),
        ("state.db", in_a_crash("DELETE FROM jobs"), "a job that it does not list"),
        ("state.db", in_a_crash("PRAGMA user_version = 3"), "format 3"),
        ("state.db", Path.unlink, "database is missing"),
    ],
)
def test_a_folder_that_a_crash_left_is_untouched_when_it_is_refused(
    cluster, state, file, damage, cause
):
    server = cluster.server(state_dir=state)
    cluster.worker(server, rounds=5, model="logistic").succeeds()
    server.process.kill()
    assert len(list(state.glob("*-wal"))) == 2
    damage(*state.glob(file))
    assert_refused_and_untouched(cluster, state, cause)


def test_deleting_a_job_removes_its_files(cluster, state):
    server = cluster.server(state_dir=state)
    cluster.worker(server, rounds=5).succeeds()
    server.jobs("delete", "test").succeeds()
    server.stop()
    assert {file.name for file in state.iterdir()} == {"state.db", "audit.log"}
    assert server.start().metric("gradwire_jobs") == 0


@pytest.mark.parametrize("stored", ["state-1/server", "state-2"])
def test_state_of_every_format_opens_whole(cluster, state, tmp_path, stored):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    shutil.copytree(FORMAT_1.parent / stored, state)
    checkpoint = shutil.copy(FORMAT_1 / "checkpoint", tmp_path)
    cluster.server(state_dir=state).process.kill()  # It has brought the folder to format 2.
    server = cluster.server(state_dir=state)
    exported = tmp_path / "exported"
    server.jobs("export", "test", exported).succeeds()
    weights = exported.read_bytes()[-4 * expected["parameters"] :]
    assert hashlib.sha256(weights).hexdigest() == expected["weights_sha256"]
    # Going on needs every residual and momentum, at both ends.
    options = expected["options"] | {"data": FORMAT_1 / "data", "rounds": 20}
    resumed = cluster.worker(server, checkpoint=checkpoint, **options).summary()
    assert resumed["pushed_rounds"] == 10
    assert resumed["test_loss"] == pytest.approx(expected["test_loss_at_20"], rel=1e-4)


@pytest.mark.parametrize("durable", [True, False])
def test_an_idle_job_frees_its_memory_and_can_go_on(cluster, state, durable):
    server = cluster.server(state_dir=state if durable else None, idle_seconds=0.2)
    options = {"decay_rounds": 0, "checkpoint": cluster.folder / "checkpoint"}
    cluster.worker(server, rounds=10, **options).succeeds()
    wait_until(lambda: server.metric("gradwire_buffered_bytes") == 0, seconds=30)
    wait_until(lambda: '"in_memory": false' in server.jobs("show", "test").succeeds().stdout)
    (exchange,) = json.loads(server.jobs("show", "test").succeeds().stdout)["exchanges"]
    assert (exchange["version"], exchange["in_memory"]) == (10, False)
    straight = cluster.worker(server, job="straight", rounds=20, decay_rounds=0)
    agreed_hash([cluster.worker(server, rounds=20, **options), straight])
