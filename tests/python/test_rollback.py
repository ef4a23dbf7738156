"""Earlier rounds: keeping, exporting and returning to them; and backups."""

import contextlib
import json
import signal
import sqlite3

import pytest
import torch

import gradwire
from tests.python.models import Vector, exported, flat, noise, small_net, together, train
from tests.support.cluster import agreed_hash, wait_until


@pytest.fixture
def server(cluster, tmp_path):
    return cluster.server(state_dir=tmp_path / "state", history_rounds=10)


def kept_rounds(server, version):
    def shown():
        return json.loads(server.jobs("show", "test").succeeds().stdout)["exchanges"][0]

    wait_until(lambda: shown()["version"] == version)
    return [r for kept in shown()["kept_rounds"] for r in range(kept["first"], kept["last"] + 1)]


def test_every_round_of_a_sparse_job_can_be_exported_also_after_a_crash(server):
    with gradwire.connect(server.address, "test", 0, 1) as group:
        vector = Vector(group, torch.zeros(20_000), gradwire.STC(0.01))
        history = [vector.values] + [vector.step(noise(s, 20_000)).values for s in range(235)]
    server.process.kill()
    server.start()
    assert kept_rounds(server, 235) == list(range(236))
    for number in (0, 1, 99, 100, 101, 200, 233, 235):
        assert torch.equal(exported(server, "--round", number), history[number])
    server.jobs("export", "test", server.cluster.folder / "x", "--round", "236").fails_with(
        "it has 0 to 235"
    )


def test_checkpoints_thin_out_towards_the_past_within_their_budget(cluster, tmp_path):
    server = cluster.server(
        state_dir=tmp_path / "state", history_rounds=10, max_history_bytes="2500kB"
    )
    with gradwire.connect(server.address, "test", 0, 1) as group:
        vector = Vector(group, noise(0, 100_000))
        history = [vector.values] + [vector.step().values for _ in range(400)]
    kept = kept_rounds(server, 400)
    assert len(kept) == 6
    assert (kept[0], kept[-1]) == (0, 400)
    assert kept[2] - kept[1] > kept[-1] - kept[-2]
    for number in kept:
        assert torch.equal(exported(server, "--round", number), history[number])
    server.jobs("rollback", "test", "--round", "395").fails_with(f"it has 0, {kept[1]}, ")
    assert torch.equal(exported(server), history[400])
    server.stop()
    (path,) = (tmp_path / "state").glob("*.exchanges.db")
    with contextlib.closing(sqlite3.connect(path)) as database:
        query = "SELECT sum(length(data)) FROM pieces WHERE exchange = ?"
        assert database.execute(query, [b"#history/model"]).fetchone()[0] <= 2_500_000


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"local_steps": 2}], ids=str)
def test_live_workers_and_a_follower_go_on_from_the_earlier_round(server, options, caplog):
    groups = [gradwire.connect(server.address, "test", rank, 2) for rank in (0, 1)]
    vectors = together(*(lambda g=g: Vector(g, torch.zeros(4), **options) for g in groups))
    steps = options.get("local_steps", 1)

    def advance(rounds, gradient):
        together(*(lambda v=v: [v.step(gradient) for _ in range(rounds * steps)] for v in vectors))

    followed = torch.nn.ParameterList([torch.zeros(4)])
    follower = gradwire.Follower(followed, server.address, job="test")
    advance(12, -1.0)
    advance(5, 1e6)
    together(*(vector.optimizer.finish for vector in vectors))
    follower.pull(17)
    server.jobs("rollback", "test", "--round", "10").succeeds()
    assert follower.pull() == 10
    assert followed[0].tolist() == [10.0 * steps] * 4

    # The first update is from the abandoned weights, and is dropped. With overlap, so is the next.
    advance(4, -1.0)
    together(*(vector.optimizer.finish for vector in vectors))
    assert [v.values.tolist() for v in vectors] == [
        [(12.0 if "overlap" in options else 13.0) * steps] * 4
    ] * 2
    assert "rank 1 goes on from round 10" in caplog.text
    assert [group.stats()["rollbacks"] for group in groups] == [1, 1]
    assert server.metric("gradwire_rollbacks_total") == 1
    for group in groups:
        group.close()


@pytest.mark.parametrize("recipe", [None, gradwire.Auto(), gradwire.Auto(ratio=3)], ids=str)
def test_nothing_of_the_abandoned_rounds_is_left_in_a_residual_or_a_checkpoint(cluster, recipe):
    server = cluster.server(state_dir=cluster.folder / "state", history_rounds=1)

    def wrap(group, net):
        inner = torch.optim.SGD(net.parameters(), lr=0.05)
        return gradwire.DistributedOptimizer(inner, net, group, recipe=recipe)

    net = small_net()
    with gradwire.connect(server.address, "test", 0, 1) as group:
        optimizer = wrap(group, net)
        train(net, optimizer, range(30))
        optimizer.finish()
        good_round, good = optimizer.round, flat(net)
        for _ in range(30):
            for parameter in net.parameters():
                parameter.grad = torch.full_like(parameter, 1e4)
            optimizer.step()
        optimizer.finish()
        saved = optimizer.state_dict(), {k: v.clone() for k, v in net.state_dict().items()}
        server.jobs("rollback", "test", "--round", str(good_round)).succeeds()
        optimizer.param_groups[0]["lr"] = 0
        train(net, optimizer, range(30))
        optimizer.finish()
        assert torch.equal(flat(net), good)

    with gradwire.connect(server.address, "test", 0, 1) as group:
        optimizer = wrap(group, net)
        net.load_state_dict(saved[1])
        optimizer.load_state_dict(saved[0])
        optimizer.param_groups[0]["lr"] = 0
        train(net, optimizer, range(30))
        optimizer.finish()
        assert torch.equal(flat(net), good)


def test_running_and_stopped_workers_train_the_lost_rounds_again(cluster, server, tmp_path):
    def worker(rank):
        return cluster.worker(server, rank, 2, rounds=600, checkpoint=tmp_path / f"{rank}.state")

    workers = [worker(0), worker(1)]
    server.await_round(60)
    workers[1].signal(signal.SIGTERM)
    workers[1].fails_with("the checkpoint is saved")
    at_twenty = exported(server, "--round", 20)
    server.jobs("rollback", "test", "--round", "20").succeeds()
    server.process.kill()
    server.start()
    assert torch.equal(exported(server), at_twenty)
    workers[1] = worker(1)
    agreed_hash(workers)
    for summary in (worker.summary() for worker in workers):
        assert (summary["rounds"], summary["rollbacks"]) == (600, 1)
        assert summary["test_accuracy"] > 0.7


def test_without_a_state_folder_the_refusals_say_so(cluster, tmp_path):
    server = cluster.server()
    cluster.worker(server, rounds=3).succeeds()
    server.jobs("rollback", "test", "--round", "0").fails_with("--no-state")
    server.jobs("export", "test", tmp_path / "x", "--round", "0").fails_with("--no-state")
    server.jobs("backup", tmp_path / "copy").fails_with("--no-state")
    assert server.round() == 3


def test_a_backup_made_during_training_is_a_state_folder_of_one_round(cluster, server, tmp_path):
    workers = cluster.workers(server, 2, rounds=10**6, compressor="none")
    with gradwire.connect(server.address, "tables", 0, 1) as group:
        gradwire.ReplayBuffer(group, "table").append({"sequences": torch.ones(3, 2)})
    server.await_round(50)
    server.jobs("backup", tmp_path / "copy").succeeds()
    server.jobs("backup", tmp_path / "copy").fails_with("exists already")
    server.jobs("backup", tmp_path / "missing" / "copy").fails_with("cannot write")
    server.await_round(server.round() + 10)
    assert all(worker.running for worker in workers)
    for worker in workers:
        worker.kill()

    restored = cluster.server(state_dir=tmp_path / "copy")
    assert restored.round() >= 50
    assert torch.equal(exported(restored, "--round", 0), exported(server, "--round", 0))
    with gradwire.connect(restored.address, "tables", 0, 1) as group:
        assert len(gradwire.ReplayBuffer(group, "table")) == 3
    agreed_hash(cluster.workers(restored, 2, rounds=restored.round() + 5, compressor="none"))


@pytest.mark.parametrize(
    "options", [{"recipe": gradwire.Auto(1)}, {"compressor": gradwire.Dense()}]
)
def test_a_rollback_reaches_the_first_weights_and_clears_the_moments(server, options):
    with gradwire.connect(server.address, "test", 0, 1) as group:
        net = small_net()
        inner = torch.optim.AdamW(net.parameters())
        optimizer = gradwire.DistributedOptimizer(inner, net, group, **options)
        for _ in range(12):
            (1e6 * net(noise(0, 4, 6))).square().sum().backward()
            optimizer.step()
        optimizer.sync()
        server.jobs("rollback", "test", "--round", "0").succeeds()
        optimizer.sync()
        assert torch.equal(flat(net), flat(small_net()))
        train(net, optimizer, [0])
        assert max(state["exp_avg_sq"].max() for state in inner.state.values()) < 1


def test_a_rollback_keeps_the_rounds_before_it(server):
    with gradwire.connect(server.address, "test", 0, 1) as group:
        vector = Vector(group, torch.zeros(20_000), gradwire.STC(0.001))
        seen = [vector.values, *(vector.step(noise(n, 20_000)).values for n in range(8))]
        server.jobs("rollback", "test", "--round", "6").succeeds()
        assert kept_rounds(server, 6) == list(range(7))
        assert torch.equal(exported(server, "--round", 3), seen[3])
