"""One job on several servers: the bits of one whatever is killed, and one job to manage."""

import contextlib
import json
import random
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradwire
from tests.python.models import Vector, exported, flat, noise, small_net, together, train
from tests.support.cluster import Shards, agreed_hash, free_address, wait_until
from tests.support.link import Link


@pytest.fixture
def shards(cluster):
    return Shards(cluster, 3, durable=True, history_rounds=10, durability="process")


class Mixed(torch.nn.Module):
    """One tensor is most of it, and it has buffers, other types and a tensor that never trains."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(700, 64)
        self.norm = torch.nn.BatchNorm1d(64)
        self.wide = torch.nn.Linear(64, 90).double()
        self.narrow = torch.nn.Linear(90, 60).bfloat16()
        self.unused = torch.nn.Parameter(torch.ones(5000))

    def forward(self, words):
        return self.narrow(self.wide(self.norm(self.words(words)).double()).bfloat16()).float()


def mixed_weights(address, job, options, steps=36):
    torch.manual_seed(0)
    models = [Mixed() for _ in range(3)]

    def site(rank):
        model, draws = models[rank], torch.Generator().manual_seed(rank)
        with gradwire.connect(address, job, rank, 3, timeout=30) as group:
            inner = torch.optim.SGD(
                model.parameters(), 0.05 * (20 if rank == 2 and "guard" in options else 1)
            )
            optimizer = gradwire.DistributedOptimizer(inner, model, group, **options)
            for _ in range(steps):
                inner.zero_grad()
                words = torch.randint(100 if rank else 700, (16,), generator=draws)
                (model(words) - 0.5).square().mean().backward()
                optimizer.step()
            optimizer.finish()
            assert (group.stats()["clipped_pushes"] > 0) == (rank == 2 and "guard" in options)

    together(*(lambda rank=rank: site(rank) for rank in range(3)))
    return [
        tensor.flatten().view(torch.uint8)
        for model in models
        for tensor in model.state_dict().values()
    ]


RECIPES = {
    "dense": {"compressor": gradwire.Dense()},
    "dense with an outer step": {
        "compressor": gradwire.Dense(),
        "local_steps": 2,
        "outer_rate": 0.7,
        "outer_momentum": 0.9,
    },
    "stc": {"compressor": gradwire.STC(0.01)},
    "stc, half of the entries": {"compressor": gradwire.STC(0.5), "outer_momentum": 0.5},
    "stc with contexts and overlap": {
        "compressor": gradwire.STC(0.02),
        "coding": "context",
        "overlap": True,
    },
    "dgc": {"compressor": gradwire.DGC(0.01, value_bits=2, warmup_rounds=3)},
    "signsgd": {"compressor": gradwire.SignSGD()},
    "auto": {"recipe": gradwire.Auto(ratio=40)},
    "a guard": {"compressor": gradwire.STC(0.05), "guard": 3.0},
    "a guard over votes": {"compressor": gradwire.SignSGD(), "guard": 3.0},
}


def test_shards_give_the_bits_of_one_server(cluster, server, subtests):
    shards = Shards(cluster, 4)
    for number, (name, options) in enumerate(RECIPES.items()):
        with subtests.test(name):
            alone, spread = (
                mixed_weights(s.address, f"job-{number}", options) for s in (server, shards)
            )
            assert all(map(torch.equal, alone, spread))
    assert f"Its leader, {shards[0].address}," in shards[1].page("/")
    received = [
        s.metric("gradwire_payload_bits_total", training_job="job-0", direction="up")
        for s in shards
    ]
    assert max(received) < 1.2 * min(received)
    assert (
        sum(
            s.metric("gradwire_live_workers") + s.metric("gradwire_rounds_total")
            for s in shards[1:]
        )
        == 0
    )


@pytest.mark.parametrize(
    "options", [{}, {"compressor": "none", "hidden": "64"}], ids=["stc", "dense"]
)
def test_any_shard_is_killed_at_any_moment(cluster, server, shards, options):
    workers = cluster.workers(shards, 2, rounds=240, **options)
    draws = random.Random(0)
    for kill in range(6):
        shards[0].await_round(30 * kill + draws.randrange(1, 20))
        shards[kill % 3].process.kill()
        shards[kill % 3].start()
    assert agreed_hash(workers) == agreed_hash(cluster.workers(server, 2, rounds=240, **options))


def test_a_late_joiner_and_a_quorum_end_with_the_same_weights(cluster, shards):
    options = {"world_size": 3, "min_workers": 2, "straggler_seconds": 0.002, "rounds": 500}
    workers = cluster.workers(shards, 2, **options)
    shards[0].await_round(20)
    # Now the quorum needs the joiner.
    workers[0].signal(signal.SIGSTOP)
    workers.append(cluster.worker(shards, 2, **options))
    shards[0].await_round(shards[0].round() + 30)
    workers[0].signal(signal.SIGCONT)
    agreed_hash(workers)
    assert workers[2].summary()["pushed_rounds"] > 0


def test_export_rollback_and_followers_see_one_job(shards):
    with gradwire.connect(shards.address, "test", 0, 1) as group:
        vector = Vector(group, torch.zeros(20_000), gradwire.STC(0.01))
        history = [vector.values] + [vector.step(noise(s, 20_000)).values for s in range(45)]
        assert torch.equal(exported(shards), history[45])
        assert torch.equal(exported(shards[0], "--round", 17), history[17])
        shards.jobs("rollback", "test", "--round", "99").fails_with("99; they have 0 to 45")
        shards.jobs("rollback", "test", "--round", "23").succeeds()
        shards[2].process.kill()
        shards[2].start()
        assert torch.equal(exported(shards), history[23])
        vector.step(noise(0, 20_000)).step(noise(1, 20_000))
        assert torch.equal(exported(shards), vector.values)
        assert (vector.values != history[23]).sum() <= 400

    model, copy = small_net(0), small_net(1)
    with gradwire.connect(shards.address, "followed", 0, 1) as group:
        optimizer = gradwire.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), 0.1), model, group, gradwire.STC(0.1)
        )
        follower = gradwire.Follower(copy, shards.address, job="followed")
        for _ in range(3):
            train(model, optimizer, range(4))
            follower.pull()
            assert torch.equal(flat(copy), flat(model))


def test_a_stopped_job_moves_to_other_shards_and_goes_on_to_the_same_bits(cluster, server, shards):
    options = {"decay_rounds": 0, "outer_momentum": 0.5}
    expected = agreed_hash(cluster.workers(server, 2, rounds=80, **options))
    a, b, c = (shard.address for shard in shards)
    for stage, address in enumerate([a, f"{a},{b},{c}", f"{a},{c}", a]):
        if stage > 0:
            shards[0].jobs("move", "test", "--to", address).succeeds()
        workers = [
            cluster.worker(
                address,
                rank,
                2,
                rounds=20 * (stage + 1),
                checkpoint=cluster.folder / f"{rank}.gw",
                **options,
            )
            for rank in range(2)
        ]
        digest = agreed_hash(workers)
    assert digest == expected
    assert [shard.metric("gradwire_jobs") for shard in shards] == [1, 0, 0]
    shards[0].jobs("move", "test", "--to", f"{b},{a}").fails_with("keeps its leader", 2)
    shards[0].jobs("move", "test", "--to", f"{a},{free_address()}").fails_with("the shard at")


def test_a_shard_that_stays_under_another_address_keeps_the_model(shards):
    a, b, _ = (shard.address for shard in shards)
    with gradwire.connect(shards.address, "test", 0, 1) as group:
        weights = Vector(group, noise(0, 20_000)).step().values
    shards.jobs("move", "test", "--to", f"{a},{b.replace('127.0.0.1', 'localhost')}").succeeds()
    assert torch.equal(exported(shards[0]), weights)
    assert [shard.metric("gradwire_jobs") for shard in shards] == [1, 1, 0]


def test_during_a_move_another_is_refused_and_workers_wait(shards):
    a, b, c = (shard.address for shard in shards)
    with gradwire.connect(f"{a},{b}", "test", 0, 1) as group:
        weights = Vector(group, noise(0, 20_000)).step().values
    with Link(c) as link:
        link.mbit = 0.05
        move = shards[0].jobs("move", "test", "--to", f"{a},{link.address}")
        wait_until(lambda: link.sent["up"] > 0)
        shards[0].jobs("move", "test", "--to", a).fails_with("is being moved already")
        with pytest.raises(gradwire.Timeout, match="is being moved"):
            gradwire.connect(f"{a},{b}", "test", 0, 1, timeout=1)
        link.mbit = 1000
        move.succeeds()
        assert torch.equal(exported(shards[0]), weights)


def test_a_push_does_not_travel_to_a_shard_again_when_only_the_leaders_link_breaks(shards):
    size = 1_000_000
    with Link(shards[0]) as to_leader, Link(shards[1]) as to_shard, ThreadPoolExecutor() as threads:
        address = f"{to_leader.address},{to_shard.address}"
        with (
            gradwire.connect(address, "test", 0, 2) as early,
            gradwire.connect(address, "test", 1, 2) as late,
        ):
            vectors = [Vector(group, torch.zeros(size)) for group in (early, late)]
            before = to_shard.sent["up"]
            first = threads.submit(vectors[0].step, noise(0, size))
            wait_until(lambda: "awaiting rank 1" in shards[0].page("/"))
            to_leader.cut()
            wait_until(lambda: early.stats()["reconnects"] > 0)
            vectors[1].step(noise(1, size))
            first.result()
    # Each of the two ranks has half of its push there.
    assert to_shard.sent["up"] - before < 1.1 * 4 * size


def test_a_round_that_one_shard_cannot_read_is_not_rolled_back_to(shards):
    with gradwire.connect(shards.address, "test", 0, 1) as group:
        vector = Vector(group, noise(0, 20_000), gradwire.STC(0.01))
        for number in range(5):
            vector.step(noise(number, 20_000))
        shards[1].stop()
        (path,) = shards[1].options["state_dir"].glob("*.exchanges.db")
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            query = (
                "UPDATE pieces SET data = zeroblob(length(data)) WHERE exchange = ? AND round > 0"
            )
            assert database.execute(query, [b"#slice-history/0/model"]).rowcount > 0
        shards[1].start()
        vector.step(noise(5, 20_000))
        shards.jobs("rollback", "test", "--round", "2").fails_with(
            f"the shard at {shards[1].address}"
        )
        assert torch.equal(vector.step(noise(6, 20_000)).values, exported(shards))


def test_deleting_a_shards_copy_deletes_its_tokens(cluster, tmp_path):
    (tmp_path / "token").write_text("secret")
    shards = Shards(cluster, 2, durable=True, token_file=tmp_path / "token")
    token = ["--token-file", tmp_path / "token", "token"]
    gradwire.connect(shards.address, "test", 0, 1, token="secret").close()
    shards.jobs(*token, "add", "clinic", "--job", "test", "--role", "worker").succeeds()
    assert "clinic" in shards[1].jobs(*token, "list").succeeds().stdout
    shards[1].jobs(*token[:2], "delete", "test").succeeds()
    assert "clinic" not in shards[1].jobs(*token, "list").succeeds().stdout


def test_other_lists_are_refused_at_join(shards):
    a, b, c = (shard.address for shard in shards)
    with pytest.raises(gradwire.Error, match="the shard at"):
        gradwire.connect(f"{a},{free_address()}", "test", 0, 2, timeout=1)
    wait_until(lambda: not json.loads(shards.jobs("show", "test").succeeds().stdout)["live_ranks"])
    with gradwire.connect(f"{a}, {b}, {c}", "test", 0, 2):
        for other in (a, f"{a},{b}", f"{a},{c},{b}", f"{b},{a},{c}"):
            with pytest.raises(gradwire.Error, match=f"runs on the shards {shards.address}"):
                gradwire.connect(other, "test", 1, 2)
        with pytest.raises(gradwire.Error, match="not the first of them"):
            gradwire.Follower(small_net(), b, "test", timeout=10).pull()
        shards.jobs("move", "test", "--to", a).fails_with("stop the workers first")
    with pytest.raises(ValueError, match="listed twice"):
        gradwire.connect(f"{a},{a}", "other", 0, 1)
    with pytest.raises(gradwire.Error, match="listed twice"):
        gradwire.connect(f"{a},{a.replace('127.0.0.1', 'localhost')}", "other", 0, 1)
    shards.jobs("delete", "test").succeeds()
    assert shards[1].metric("gradwire_jobs") == 0


def test_a_shard_that_has_lost_its_state_is_named(cluster):
    shards = Shards(cluster, 2)
    worker = cluster.worker(shards, rounds=100_000)
    shards[0].await_round(5)
    shards[1].process.kill()
    shards[1].start()
    assert worker.wait() == 1
    assert f"the shard at {shards[1].address}" in worker.stderr
    assert "without its state" in worker.stderr


def test_the_limit_on_elements_is_each_shards(cluster):
    shards = Shards(cluster, 2, max_elements=6000)
    with gradwire.connect(shards.address, "test", 0, 1) as group:
        assert (
            Vector(group, torch.zeros(10_000)).step(torch.ones(10_000)).values.count_nonzero()
            == 10_000
        )
        assert group.all_reduce(torch.ones(3)).tolist() == [1, 1, 1]


def test_sites_tokens_hold_on_every_shard_under_tls(cluster, tmp_path):
    secrets = tmp_path / "secrets"
    script = Path(__file__).parents[2] / "deploy/make-secrets.sh"
    cluster.spawn([script], {"GRADWIRE_SECRETS": str(secrets)}).succeeds()
    files = {
        "tls_cert": "server.pem",
        "tls_key": "server.key",
        "tls_ca": "ca.pem",
        "token_file": "token",
    }
    shards = Shards(cluster, 2, **{flag: secrets / name for flag, name in files.items()})
    admin = ["--tls-ca", secrets / "ca.pem", "--token-file", secrets / "token"]

    def add(servers, name):
        return (
            servers.jobs(*admin, "token", "add", name, "--job", "test", "--role", "worker")
            .succeeds()
            .stdout.strip()
        )

    def as_site(token, **options):
        return cluster.worker(
            shards, env={"GRADWIRE_TOKEN": token}, tls_ca=secrets / "ca.pem", **options
        )

    def shard_refuses(token, head):
        request = json.dumps({"slice": {"job": "test", "exchange": "model"}} | head)
        flags = [
            "-cacert",
            secrets / "ca.pem",
            "-H",
            f"authorization: Bearer {token}",
            "-d",
            request,
        ]
        flags += ["-import-path", script.parents[1] / "proto", "-proto", "gradwire/v1/shards.proto"]
        command = ["grpcurl", *flags, shards[1].address, "gradwire.v1.ShardService.UseShard"]
        return subprocess.run(command, capture_output=True, text=True).stderr

    # A site must not make the leader show its token to a server of the site's choice.
    other = add(shards[0], "other")
    as_site(other).fails_with("its token was made for one server")
    token = add(shards, "clinic")
    worker = as_site(token, rounds=100_000)
    shards[0].await_round(5)
    assert "PermissionDenied" in shard_refuses(other, {"stage": {"rank": 0}})
    assert "PermissionDenied" in shard_refuses(token, {"from_leader": {}})
    shards.jobs(*admin, "token", "revoke", "clinic").succeeds()
    assert worker.wait() == 1
    assert "Unauthenticated" in shard_refuses(token, {"download": {}})


def test_a_shard_from_a_backup_of_another_history_is_refused_by_name(shards, tmp_path):
    def train_to(last):
        with gradwire.connect(shards.address, "test", 0, 1, 10) as group:
            vector = Vector(group, torch.zeros(30_000), gradwire.STC(0.001))
            while vector.optimizer.round < last:
                vector.step(torch.randn(30_000))

    train_to(12)
    shards[1].jobs("backup", tmp_path / "older").succeeds()
    shards.jobs("rollback", "test", "--round", "2").succeeds()
    train_to(8)
    shards[1].process.kill()
    shards[1].options["state_dir"] = tmp_path / "older"
    shards[1].start()
    with pytest.raises(gradwire.Error, match=f"{shards[1].address}: .* another history"):
        train_to(9)


def test_a_timeout_names_the_shard_that_is_silent(shards):
    with gradwire.connect(shards.address, "test", 0, 1, timeout=3) as group:
        vector = Vector(group, torch.zeros(30_000)).step()
        shards[2].process.signal(signal.SIGSTOP)
        with pytest.raises(gradwire.Timeout, match=shards[2].address):
            vector.step()
