"""Auto on slow links and among unequal ranks, and its quick start."""

import contextlib
import time

import pytest
import safetensors.torch
import torch

import gradwire
from gradwire import Auto
from tests.python.models import AutoRank, flat, together
from tests.support.cluster import wait_until
from tests.support.link import Link

WIDTH = 4096  # A megabyte of weights.


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as groups:
        yield lambda rank, ranks, where=server, **options: groups.enter_context(
            gradwire.connect(where.address, "test", rank, ranks, **options)
        )


def exported(server, path):
    server.jobs("export", "test", path).succeeds()
    saved = safetensors.torch.load_file(path)
    return torch.cat(
        [saved[f"{n}.{kind}"].flatten() for n in (0, 2) for kind in ("weight", "bias")]
    )


def test_steps_go_on_without_a_result_until_the_bound_and_no_further(connect):
    rank = AutoRank(connect(0, 2, timeout=1), Auto(max_lag_steps=30))
    AutoRank(connect(1, 2), Auto())
    rank.train(30)
    with pytest.raises(gradwire.Timeout, match="rank 1"):
        rank.train(100)
    assert rank.done == 31


def test_a_slow_rank_holds_nobody_up_and_each_example_counts_the_same(connect):
    def rank(group, gradient):
        model = torch.nn.ParameterList([torch.zeros(2)])
        model[0].grad = -torch.tensor(gradient)
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        return model, gradwire.DistributedOptimizer(sgd, model, group, recipe=Auto())

    (model, fast), (other, slow) = rank(connect(0, 2), [1.0, 0]), rank(connect(1, 2), [0, 1.0])
    # One thread takes the steps of both, so a step that waited for the other rank would never end.
    for _ in range(20):
        for _ in range(5):
            fast.step(examples=8)
        slow.step(examples=8)
        time.sleep(0.005)
    # A rank that has finished leaves the mean, so these steps are shared while both still train.
    model[0].grad.zero_()
    other[0].grad.zero_()
    shared_by = fast.round + 4
    while fast.round < shared_by:
        fast.step(examples=8)
        slow.step(examples=8)
        time.sleep(0.005)
    together(fast.finish, slow.finish)
    assert model[0].tolist() == pytest.approx([50, 10], abs=1)


def plans_while_training(rank, seconds):
    plans, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.01)
        plans.append(rank.train(rank.done + 1).optimizer.plan)
    return plans


def bits_a_round(plan):
    return plan.density * (plan.value_bits + 5)


def test_the_bytes_follow_a_link_that_changes(connect, server):
    with Link(server, mbit=1000) as link:
        rank = AutoRank(connect(0, 1, link), Auto(), width=WIDTH)

        def settles(condition):
            wait_until(
                lambda: all(
                    p and condition(bits_a_round(p)) for p in plans_while_training(rank, 0.3)
                )
            )

        settles(lambda bits: bits > 0.25)
        link.mbit = 1
        settles(lambda bits: bits < 0.1)
        link.mbit = 1000
        settles(lambda bits: bits > 0.25)
        rank.finish()


def test_a_rank_on_a_narrow_link_sends_less_and_still_counts(connect, server):
    with Link(server, mbit=2) as link:
        groups = connect(0, 2), connect(1, 2, link)
        ranks = [AutoRank(group, Auto(), width=WIDTH) for group in groups]

        def work(rank):
            while rank.optimizer.round < 40:
                plans_while_training(rank, 0.1)
            return rank.finish()

        weights = together(*(lambda rank=rank: work(rank) for rank in ranks))
    wide, narrow = (group.stats() for group in groups)
    assert torch.equal(*weights)
    assert narrow["rounds"] == wide["rounds"]
    assert narrow["missed_rounds"] == 0
    assert narrow["round_bits_up"] < wide["round_bits_up"] / 2


def test_rounds_run_before_the_server_has_the_weights_and_nobody_downloads_them(
    connect, server, tmp_path
):
    with Link(server, mbit=0.5) as link:
        groups = [connect(rank, 2, link) for rank in range(2)]
        ranks = [AutoRank(group, Auto(1000), width=WIDTH) for group in groups]
        together(*(lambda rank=rank: rank.train(12) for rank in ranks))
        weights_bits = 32 * len(flat(ranks[0].net))
        assert ranks[0].optimizer.round > 0
        assert sum(group.stats()["snapshot_bits_up"] for group in groups) < weights_bits
        link.mbit = 1000
        weights = together(*(lambda rank=rank: rank.train(40).finish() for rank in ranks))
    assert torch.equal(*weights)
    assert torch.equal(weights[0], exported(server, tmp_path / "out"))
    assert [group.stats()["snapshot_bits_down"] for group in groups] == [0, 0]
    uploaded = sum(group.stats()["snapshot_bits_up"] for group in groups)
    assert uploaded >= weights_bits
    wait_until(
        lambda: (
            server.metric("gradwire_wire_bits_total", kind="snapshot", direction="up")
            >= weights_bits
        )
    )


def test_the_upload_outlasts_cuts_a_killed_server_and_the_rank_that_promised_it(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    quorum = {"min_workers": 1, "straggler_seconds": 30}
    with (
        Link(server, mbit=0.5) as link,
        gradwire.connect(link.address, "test", 1, 2, **quorum) as group,
    ):
        with gradwire.connect(link.address, "test", 0, 2, **quorum) as promiser:
            first, second = (AutoRank(g, Auto(1000), width=WIDTH) for g in (promiser, group))
            together(lambda: first.train(12), lambda: second.train(12))
        link.cut()
        second.train(20)
        assert group.stats()["snapshot_bits_up"] < 16 * len(flat(second.net))
        server.process.kill()
        server.start()
        link.mbit = 1000
        weights = second.train(30).finish()
    assert torch.equal(weights, exported(server, tmp_path / "out"))


def test_a_rank_with_other_first_weights_gets_those_of_rank_0(connect):
    first = AutoRank(connect(0, 2), Auto(), seed=1)
    other = connect(1, 2)
    assert torch.equal(flat(AutoRank(other, Auto(), seed=2).net), flat(first.net))
    assert other.stats()["snapshot_bits_down"] > 32 * len(flat(first.net))


def test_rank_0_may_come_back_with_other_weights_than_it_promised(connect, server):
    with Link(server, mbit=0.5) as link, gradwire.connect(link.address, "test", 0, 2) as group:
        AutoRank(group, Auto(), seed=1, width=WIDTH)
    again = AutoRank(connect(0, 2), Auto(), seed=2, width=WIDTH)
    assert torch.equal(
        flat(AutoRank(connect(1, 2), Auto(), seed=3, width=WIDTH).net), flat(again.net)
    )


def test_weights_that_no_rank_holds_any_more_are_named_as_the_cause(cluster):
    server = cluster.server(lease_seconds=1)
    with Link(server, mbit=0.5) as link, gradwire.connect(link.address, "test", 0, 1) as group:
        AutoRank(group, Auto(1000), seed=1, width=WIDTH).train(12)
    with (
        gradwire.connect(server.address, "test", 0, 1, timeout=3) as group,
        pytest.raises(gradwire.Timeout, match=r"first weights.*another job name"),
    ):
        AutoRank(group, Auto(1000), seed=2, width=WIDTH)
