"""Auto with a ratio: its arithmetic, its bytes, and the same bits through every kind of stop."""

import copy
import io
import logging

import pytest
import torch

import gradwire
from gradwire import Auto
from tests.python.models import AutoRank, flat, noise, together, wide_net
from tests.support.cluster import patiently, wait_until

RATIO = Auto(ratio=200)


def calm_weights(on_ranks, steps=40, **options):
    return on_ranks(2, lambda group: AutoRank(group, RATIO, **options).train(steps).finish())[0]


@pytest.mark.parametrize("steps", [48, 50, 51])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_a_ratio_holds_each_way_and_is_used_up(on_ranks, optimizer, steps):
    def work(group):
        weights = AutoRank(group, RATIO, optimizer=optimizer).train(steps).finish()
        return weights, group.stats()

    (first, stats), (second, _) = on_ranks(2, work)
    assert torch.equal(first, second)
    for way in ("up", "down"):
        assert 200 <= 32 * len(first) * steps / stats[f"round_bits_{way}"] < 230


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("recipe", [RATIO, Auto(max_lag_steps=8)])
def test_each_rank_learns_what_only_the_other_has_seen(on_ranks, recipe, optimizer):
    def work(group):
        rank = AutoRank(group, recipe, optimizer=optimizer, own_inputs=True)
        before = rank.loss_of_rank(1 - group.rank)
        rank.train(300).finish()
        return rank.loss_of_rank(1 - group.rank) / before

    assert max(on_ranks(2, work)) < 0.3
    assert on_ranks(1, work)[0] > 0.6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_with_sgd_and_enough_bytes_the_weights_move_by_the_mean_of_all_steps(on_ranks, dtype):
    def work(group):
        model = torch.nn.ParameterList([torch.zeros(3000, dtype=dtype)])
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = gradwire.DistributedOptimizer(sgd, model, group, recipe=Auto(1), local_steps=3)
        for _ in range(10):
            model[0].grad = (torch.arange(3000) % 3 - 2.0 * group.rank).to(dtype)
            optimizer.step(examples=1 + 2 * group.rank)
        optimizer.finish()
        return flat(model)

    expected = -10 * (torch.arange(3000) % 3 - 1.5)
    for weights in on_ranks(2, work):
        assert torch.equal(weights, expected.to(dtype))


def test_the_choice_follows_the_optimizer_and_is_logged(on_ranks, caplog):
    def plan(optimizer, **options):
        def work(group):
            return AutoRank(group, Auto(1000), optimizer=optimizer, **options).train(40)

        return on_ranks(1, work)[0].optimizer.plan

    with caplog.at_level(logging.INFO, "gradwire"):
        sgd, adamw = plan(torch.optim.SGD), plan(torch.optim.AdamW)
    assert sgd.steps < adamw.steps
    assert sgd.density < adamw.density
    assert adamw.residual_decay < sgd.residual_decay == 1
    assert f"Auto chose {adamw.steps} steps a round" in caplog.text
    assert plan(torch.optim.AdamW, local_steps=7).steps == 7


@pytest.mark.parametrize("saved_at", [0, 9, 10, 40])
def test_a_rank_that_resumes_from_an_older_checkpoint_reaches_the_same_bits(
    on_ranks, server, saved_at
):
    with gradwire.connect(server.address, "test", 0, 2) as steady:

        def crash_and_resume():
            with gradwire.connect(server.address, "test", 1, 2) as group:
                rank = AutoRank(group, RATIO).train(saved_at)
                torch.save(rank.optimizer.state_dict(), saved := io.BytesIO())
                rank.train(min(40, saved_at + 17))
            with gradwire.connect(server.address, "test", 1, 2) as group:
                rank = AutoRank(group, RATIO)
                rank.optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
                rank.done = saved_at
                return rank.train(40).finish(), group.stats()["missed_rounds"]

        other, (resumed, missed) = together(
            lambda: AutoRank(steady, RATIO).train(40).finish(), crash_and_resume
        )
    assert missed == 0
    assert torch.equal(resumed, other)
    assert torch.equal(resumed, calm_weights(on_ranks))


def test_a_server_that_is_killed_changes_no_bit(on_ranks, cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")

    def work(number):
        with gradwire.connect(server.address, "test", number, 2) as group:
            rank = AutoRank(group, RATIO)
            for until in (1, 13, 30):
                rank.train(until)
                if number == 0:
                    server.process.kill()
                    server.start()
            return rank.train(40).finish()

    for weights in together(lambda: work(0), lambda: work(1)):
        assert torch.equal(weights, calm_weights(on_ranks))


def test_a_checkpoint_goes_on_in_a_new_job_and_loses_no_step(on_ranks):
    def optimizer_for(group):
        model = torch.nn.ParameterList([torch.zeros(100)])
        model[0].grad = -torch.ones(100)
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        return model, gradwire.DistributedOptimizer(
            sgd, model, group, recipe=Auto(1), local_steps=4
        )

    def first(group):
        _, optimizer = optimizer_for(group)
        for _ in range(10):
            optimizer.step()
        return copy.deepcopy(optimizer.state_dict())

    def second(group):
        model, optimizer = optimizer_for(group)
        optimizer.load_state_dict(saved)
        optimizer.finish()
        return flat(model)

    (saved,) = on_ranks(1, first)
    assert torch.equal(on_ranks(1, second)[0], torch.full((100,), 10.0))


def test_a_rank_without_a_checkpoint_joins_a_running_job(server):
    with gradwire.connect(server.address, "test", 0, 2, min_workers=1, straggler_seconds=30) as a:
        early = AutoRank(a, RATIO).train(20)
        with gradwire.connect(
            server.address, "test", 1, 2, min_workers=1, straggler_seconds=30
        ) as b:
            late = AutoRank(b, RATIO, seed=1)
            weights = together(lambda: early.train(40).finish(), lambda: late.train(7).finish())
            assert b.stats()["rounds"] > b.stats()["missed_rounds"]
    assert torch.equal(*weights)


def test_buffers_are_averaged_and_frozen_weights_cost_nothing(on_ranks):
    def work(group):
        net = torch.nn.Sequential(torch.nn.BatchNorm1d(32), wide_net(), wide_net())
        frozen = flat(net[2].requires_grad_(False)).clone()
        adamw = torch.optim.AdamW(net.parameters(), 0.01)
        optimizer = gradwire.DistributedOptimizer(adamw, net, group, recipe=RATIO)
        for step in range(200):
            optimizer.zero_grad()
            net(noise(step, 16, 32) + 4 * group.rank).square().mean().backward()
            optimizer.step()
        optimizer.finish()
        assert torch.equal(flat(net[2]), frozen)
        assert 32 * len(frozen) * 200 / group.stats()["round_bits_up"] >= 199
        return net[0].running_mean, net[0].num_batches_tracked

    (mean, batches), (other_mean, _) = on_ranks(2, work)
    assert torch.equal(mean, other_mean)
    assert batches == 200
    torch.testing.assert_close(mean, torch.full((32,), 2.0), atol=0.3, rtol=0)


def test_a_parameter_that_only_another_rank_trains_follows_it(on_ranks):
    def work(group):
        model = torch.nn.ParameterList([torch.zeros(4), torch.zeros(4)])
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = gradwire.DistributedOptimizer(sgd, model, group, recipe=Auto(1), local_steps=50)
        model[group.rank].grad = -torch.ones(4)
        for _ in range(100):
            optimizer.step()
        return model[1 - group.rank].tolist()

    assert on_ranks(2, work) == [[25.0] * 4] * 2


def test_a_step_that_is_not_finite_is_named_and_harms_no_other_rank(on_ranks):
    def work(group):
        rank = AutoRank(group, RATIO, optimizer=torch.optim.SGD, local_steps=2).train(5)
        if group.rank == 1:
            rank.net[0].weight.grad[0, 0] = float("nan")
            with pytest.raises(ValueError, match=r"0\.weight.*not finite"):
                rank.optimizer.step()
            assert flat(rank.net).isfinite().all()
        return rank.train(20).finish()

    first, second = on_ranks(2, work)
    assert first.isfinite().all()
    assert torch.equal(first, second)


def test_a_grad_scaler_skips_only_the_step_of_the_rank_that_overflowed(on_ranks):
    def work(group):
        rank, scaler = AutoRank(group, RATIO), torch.amp.GradScaler("cpu")
        for step in range(12):
            rank.optimizer.zero_grad()
            factor = float("inf") if (step, group.rank) == (5, 1) else 1
            scaler.scale(factor * rank.loss(step)).backward()
            scaler.step(rank.optimizer)
            scaler.update()
        return rank.finish(), int(rank.optimizer.state[rank.net[0].bias]["step"])

    (first, steps), (second, fewer) = on_ranks(2, work)
    assert (steps, fewer) == (12, 11)
    assert torch.equal(first, second)
    assert first.isfinite().all()


def test_a_timeout_loses_no_step(server):
    def rank(group):
        model = torch.nn.ParameterList([torch.zeros(100)])
        model[0].grad = -torch.ones(100)
        sgd = torch.optim.SGD(model.parameters(), lr=1)
        return model, gradwire.DistributedOptimizer(
            sgd, model, group, recipe=Auto(1), local_steps=4
        )

    with (
        gradwire.connect(server.address, "test", 0, 2, timeout=1) as a,
        gradwire.connect(server.address, "test", 1, 2) as b,
    ):
        (model, hasty), (_, slow) = rank(a), rank(b)
        for _ in range(7):
            hasty.step()
        with pytest.raises(gradwire.Timeout, match="rank 1"):
            hasty.step()
        for _ in range(4):
            slow.step()
        together(lambda: patiently(hasty.finish), slow.finish)
    wait_until(lambda: server.metric("gradwire_rounds_total") == 2)
    assert model[0].tolist() == [6.0] * 100


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"compressor": gradwire.STC(0.0025)}, "compressor cannot be set together with Auto"),
        ({"downlink": gradwire.Dense()}, "downlink cannot be set"),
        ({"aggregation": "mean"}, "aggregation cannot be set"),
        ({"outer_momentum": 0.9}, "outer_momentum cannot be set"),
        ({"fused": True}, "fused cannot be set"),
        ({"local_steps": 0}, "local_steps must be at least 1"),
        ({"recipe": "auto"}, "recipe"),
        ({"recipe": Auto(100_000), "local_steps": 2}, "smallest round takes"),
    ],
)
def test_settings_that_contradict_auto_are_refused(group, options, cause):
    with pytest.raises(ValueError, match=cause):
        AutoRank(group, **{"recipe": RATIO} | options).train(2)


@pytest.mark.parametrize("ratio", [0, 0.5, -1, float("nan"), float("inf"), 1e7, "1000"])
def test_a_ratio_out_of_range_is_refused(ratio):
    with pytest.raises(ValueError, match="ratio"):
        Auto(ratio=ratio)


def test_a_rank_with_another_kind_of_optimizer_is_refused(server):
    with (
        gradwire.connect(server.address, "test", 0, 2) as a,
        gradwire.connect(server.address, "test", 1, 2) as b,
    ):
        AutoRank(a, RATIO)
        with pytest.raises(gradwire.Error, match="recipe is Auto for SGD, expected Auto for an"):
            AutoRank(b, RATIO, optimizer=torch.optim.SGD)
