"""The last release's programs and files against this tree's. Run it with ./run check-release."""

import signal
import subprocess
import sys

import pytest

from tests.support.cluster import Server, agreed_hash
from tests.support.link import Link
from tests.support.released import BUILD, RELEASED, ROOT


@pytest.mark.parametrize(
    "options",
    [
        {"compressor": "stc"},
        {"compressor": "stc", "overlap": True, "local_steps": 2},
        {"compressor": "dgc", "warmup_rounds": 10, "outer_momentum": 0.5},
        {"compressor": "signsgd"},
        {"compressor": "none"},
    ],
    ids=str,
)
def test_old_new_and_mixed_workers_reach_the_old_weights_on_the_new_server(
    cluster, tmp_path, options
):
    options = options | {"rounds": 150}
    old_server = cluster.server(env=RELEASED)
    expected = agreed_hash(cluster.workers(old_server, 2, env=RELEASED, **options))
    server = cluster.server(state_dir=tmp_path / "state")
    for job, releases in {"old": [RELEASED] * 2, "mixed": [RELEASED, {}], "new": [{}] * 2}.items():
        with Link(server) as link:
            workers = [cluster.worker(link, r, 2, releases[r], job=job, **options) for r in (0, 1)]
            server.await_round(10, job)
            link.cut()
            server.process.kill()
            server.start()
            assert agreed_hash(workers) == expected, job


def test_an_old_worker_gets_golomb_results_beside_one_that_asks_for_contexts(cluster, server):
    options = {"rounds": 100, "density": 0.01}
    expected = agreed_hash(cluster.workers(server, 2, job="golomb", **options))
    old = cluster.worker(server, 0, 2, RELEASED, **options)
    new = cluster.worker(server, 1, 2, coding="context", **options)
    assert agreed_hash([old, new]) == expected
    assert new.summary()["bytes_down"] < 0.95 * old.summary()["bytes_down"]


def test_an_old_worker_stops_at_a_rollback_and_can_be_started_again(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    worker = cluster.worker(server, env=RELEASED, rounds=100_000)
    server.await_round(30)
    server.jobs("rollback", "test", "--round", "10").succeeds()
    worker.fails_with("it is at round 10")
    assert cluster.worker(server, env=RELEASED, rounds=20).summary()["rounds"] == 20


@pytest.mark.parametrize("overlap", [None, True])
def test_a_run_that_the_release_stored_in_a_crash_goes_on(cluster, tmp_path, overlap):
    options = {"rounds": 400, "compressor": "dgc", "warmup_rounds": 20, "overlap": overlap}

    def finish(job, env):
        server = cluster.server(env=RELEASED, state_dir=tmp_path / job)
        own = [options | {"checkpoint": tmp_path / f"{job}-{rank}"} for rank in (0, 1)]
        workers = [cluster.worker(server, rank, 2, RELEASED, **own[rank]) for rank in (0, 1)]
        server.await_round(50)
        for worker in workers:
            worker.signal(signal.SIGTERM)
            worker.fails_with("the checkpoint is saved")
        server.process.kill()
        server.env = env
        server.start()
        return agreed_hash([cluster.worker(server, rank, 2, env, **own[rank]) for rank in (0, 1)])

    resumed = finish("resumed", {})
    # The release did not store that a round was running ahead, so such a run is not exact.
    if not overlap:
        assert resumed == agreed_hash(cluster.workers(cluster.server(), 2, **options))


def test_the_release_refuses_the_new_state_folder_and_its_server_is_named_as_old(cluster, tmp_path):
    cluster.server(state_dir=tmp_path / "state").stop()
    Server(cluster, env=RELEASED, state_dir=tmp_path / "state").launch().fails_with("format 2")
    cluster.worker(cluster.server(env=RELEASED)).fails_with("upgrade the server")


def test_the_releases_own_python_tests_pass_with_its_package_on_the_new_server():
    source = BUILD.parents[1]
    files = ["optimizer", "ddp", "fused", "replay_items", "routing", "neighbors"]
    command = [sys.executable, "-m", "pytest", *(f"tests/python/test_{name}.py" for name in files)]
    subprocess.run(["env", f"PYTHONPATH={BUILD / 'python'}", *command], cwd=source, check=True)


def test_the_releases_own_python_tests_pass_with_this_package():
    files = ["optimizer", "ddp", "fused", "codec", "routing", "timesteps", "topology"]
    command = [sys.executable, "-m", "pytest", *(f"tests/python/test_{name}.py" for name in files)]
    # One expects that a change to a tensor without a gradient is undone, which is a wrong result.
    # Two expect errors: for a token that is masked for every expert, which is now padding, and for
    # an edge list that starts with its targets, which is now read.
    undone = "after_each_sparse_round_the_model_holds_the_published_weights"
    refused = "(bad_input_on_one_rank and odd2-usual2) or (a_bad_edge_list and target)"
    command += ["-k", f"not ({undone} or {refused})"]
    package = ROOT / "build" / "release" / "python"
    subprocess.run(["env", f"PYTHONPATH={package}", *command], cwd=BUILD.parents[1], check=True)
