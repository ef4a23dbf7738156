import io

import pytest
import torch
from torch.optim import LBFGS, SGD, AdamW
from torch.testing import assert_close

import gradwire
from gradwire import DGC, STC, Dense, DistributedOptimizer, SignSGD
from tests.python.models import flat, loss_on, noise, small_net, train

COMPRESSORS = [Dense(), DGC(0.1, warmup_rounds=2), STC(0.1), SignSGD()]


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def test_all_reduce_gives_the_lossless_mean_and_leaves_its_input_alone(on_ranks):
    def work(group):
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            largest = torch.finfo(dtype).max
            tensor = torch.tensor([[largest, group.rank], [-largest, 3]], dtype=dtype).T
            expected = torch.tensor([[largest, -largest], [0.5, 3]], dtype=dtype)
            assert_same(group.all_reduce(tensor), expected)
            assert_same(group.all_reduce(tensor.contiguous()), expected)
        scalar = torch.tensor(float(group.rank))
        assert (group.all_reduce(scalar), scalar) == (0.5, group.rank)
        assert group.all_reduce(torch.empty(0, 2)).shape == (0, 2)
        with pytest.raises(gradwire.Error, match="shape"):
            group.all_reduce(torch.ones(1 + group.rank))

    on_ranks(2, work)


def test_dense_training_on_four_ranks_matches_one_process_with_groups_and_a_scheduler(on_ranks):
    def run(wrap, rank=0, ranks=1):
        net = small_net(seed=rank)
        sgd = SGD(net[0].parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
        optimizer = wrap(sgd, net)
        optimizer.add_param_group({"params": net[2].parameters(), "lr": 0.03})
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
        hooked = []
        optimizer.register_step_post_hook(lambda *_: hooked.append(1))
        for step in range(20):
            train(net, optimizer, [step], rank, ranks)
            scheduler.step()
        assert isinstance(optimizer, torch.optim.Optimizer)
        assert (len(hooked), sgd.param_groups[0]["lr"]) == (20, 0.1 / 16)
        return flat(net)

    def work(group):
        return run(lambda sgd, net: DistributedOptimizer(sgd, net, group, Dense()), group.rank, 4)

    results = on_ranks(4, work)
    assert_same(results, [results[0]] * 4)
    assert_close(results[0], run(lambda sgd, net: sgd))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_lossless_mode_equals_plain_training_with_odd_parameters(on_ranks, dtype):
    def make():
        net = small_net(dtype=dtype)
        net[0].weight.data = net[0].weight.data.T.contiguous().T
        net[0].bias.requires_grad_(False)
        net[1].tied = net[2].weight
        return net, SGD(net.parameters(), lr=0.1, momentum=0.5)

    def work(group):
        net, sgd = make()
        return train(net, DistributedOptimizer(sgd, net, group, Dense()), range(10))

    assert_close(on_ranks(1, work)[0], train(*make(), range(10)), rtol=0, atol=1e-12)


def test_a_closure_is_evaluated_and_its_loss_returned(on_ranks):
    def work(group):
        net = small_net()
        optimizer = DistributedOptimizer(LBFGS(net.parameters()), net, group, Dense())

        def closure():
            optimizer.zero_grad()
            (loss := loss_on(net, 0)).backward()
            return loss

        assert optimizer.step(closure) == loss_on(small_net(), 0)
        assert loss_on(net, 0) < 0.5 * loss_on(small_net(), 0)

    on_ranks(2, work)


def test_three_backward_passes_clipping_and_one_step_are_one_exchange(on_ranks):
    def work(group):
        net = small_net()
        optimizer = DistributedOptimizer(SGD(net.parameters(), lr=1), net, group, Dense())
        for step in range(3):
            loss_on(net, step).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)
        optimizer.step()
        assert (flat(net) - flat(small_net())).norm() == pytest.approx(0.01, rel=1e-3)
        stats = group.stats()
        assert (stats["rounds"], stats["dense_bits_up"]) == (1, 32 * flat(net).numel())
        assert stats["round_bits_up"] > stats["payload_bits_up"] > stats["dense_bits_up"]
        assert min(stats["codec_seconds"], stats["wait_seconds"]) > 0

    on_ranks(2, work)


def test_buffers_are_averaged_whole_or_stay_local(on_ranks):
    def work(group):
        net = torch.nn.BatchNorm1d(50)
        net.register_buffer("mask", torch.tensor([0, -torch.inf]))
        net.register_buffer("cache", torch.ones(1 + group.rank), persistent=False)
        net.register_buffer("flag", torch.tensor([False]))
        optimizer = DistributedOptimizer(SGD(net.parameters(), lr=0.1), net, group, STC(0.02))
        net(noise(group.rank, 8, 50)).square().sum().backward()
        net.flag = torch.tensor([True])
        optimizer.step()
        assert_close(net.running_mean, 0.1 * torch.cat([noise(0, 8, 50), noise(1, 8, 50)]).mean(0))
        assert (net.num_batches_tracked, net.flag) == (1, True)

    on_ranks(2, work)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_a_parameter_that_no_rank_used_keeps_its_bits(on_ranks, compressor):
    def work(group):
        net = small_net()
        net.spare = torch.nn.Parameter(noise(1, 30))
        sgd = SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        optimizer = DistributedOptimizer(sgd, net, group, compressor)
        net.spare.square().sum().backward()
        optimizer.step()
        once_used = net.spare.detach().clone()
        train(net, optimizer, range(3))
        assert_same(net.spare.detach(), once_used)
        assert not torch.equal(once_used, noise(1, 30))

    on_ranks(2, work)


def test_sparse_embedding_gradients_give_the_right_mean(on_ranks):
    def work(group):
        table = torch.nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
        optimizer = DistributedOptimizer(SGD(table.parameters(), lr=1), table, group, Dense())
        table(torch.tensor([0, 1 + group.rank])).sum().backward()
        optimizer.step()
        assert table.weight.flatten().tolist() == [-1, -0.5, -0.5]

    on_ranks(2, work)


def test_dgc_applies_momentum_once_with_weight_decay_inside_it(on_ranks):
    slope, expected = noise(1, 40), noise(2, 40)
    u = v = torch.zeros(40)
    for _ in range(20):
        u = 0.9 * u + slope + 0.5 * expected
        v = v + u
        sent = torch.zeros(40).index_fill(0, v.abs().topk(4).indices, 1)
        expected, u, v = expected - 0.01 * v * sent, u * (1 - sent), v * (1 - sent)

    def work(group, in_optimizer, in_compressor):
        model = torch.nn.ParameterList([noise(2, 40)])
        sgd = SGD(model.parameters(), lr=0.01, momentum=in_optimizer, weight_decay=0.5)
        dgc = DGC(0.1, momentum=in_compressor, warmup_rounds=0)
        optimizer = DistributedOptimizer(sgd, model, group, dgc)
        for _ in range(20):
            optimizer.zero_grad()
            (model[0] * slope).sum().backward()
            optimizer.step()
        assert optimizer.param_groups[0]["momentum"] == in_optimizer
        assert_close(flat(model), expected, rtol=0, atol=1e-4)

    on_ranks(1, lambda group: work(group, 0.9, 0))
    on_ranks(1, lambda group: work(group, 0, 0.9))
    with pytest.raises(ValueError, match="applied twice"):
        on_ranks(1, lambda group: work(group, 0.9, 0.9))


def test_a_worker_with_other_shapes_or_another_recipe_is_refused_with_the_field_named(on_ranks):
    def work(group):
        def wrap(net, **options):
            return DistributedOptimizer(SGD(net.parameters()), net, group, **options)

        wrap(small_net(), compressor=STC(0.0025))
        with pytest.raises(gradwire.Error, match=r"shape \[2, 6\], expected \[8, 6\]"):
            wrap(torch.nn.Linear(6, 2), compressor=STC(0.0025))
        with pytest.raises(gradwire.Error, match=r"outer_momentum is 0\.9"):
            wrap(small_net(), outer_momentum=0.9)
        with pytest.raises(ValueError, match="local_steps"):
            wrap(small_net(), local_steps=0)
        with pytest.raises(ValueError, match="inner has a parameter that model does not"):
            DistributedOptimizer(SGD(small_net().parameters()), small_net(), group)

    on_ranks(1, work)


def scaled_step(optimizer, scaler, loss, unscale_first=False):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("make_inner", [lambda p: SGD(p, lr=0.1, momentum=0.9), AdamW])
@pytest.mark.parametrize("compressor", [STC(0.1), DGC(0.1, warmup_rounds=0)])
def test_an_overflow_on_one_rank_and_a_changing_scale_leave_no_trace(
    on_ranks, make_inner, compressor
):
    def work(group, scaled):
        net = small_net()
        optimizer = DistributedOptimizer(make_inner(net.parameters()), net, group, compressor)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scaled)
        for step in range(8):
            if scaled and step == 3:
                spoiled = loss_on(net, 99) * (torch.inf if group.rank == 1 else 1)
                scaled_step(optimizer, scaler, spoiled)
            scaled_step(optimizer, scaler, loss_on(net, step, group.rank, 2), step % 2 == 0)
        assert group.stats()["skipped_rounds"] == scaled
        return flat(net), optimizer.residuals()

    assert_same(on_ranks(2, lambda g: work(g, True)), on_ranks(2, lambda g: work(g, False)))


def test_an_overflow_among_local_steps_keeps_the_ranks_in_step(on_ranks):
    def work(group):
        net = small_net()
        optimizer = DistributedOptimizer(AdamW(net.parameters()), net, group, local_steps=2)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            spoils = group.rank == 1 and step in (0, 3)
            scaled_step(optimizer, scaler, loss_on(net, step) * (torch.inf if spoils else 1))
        assert optimizer.round == 3
        return flat(net)

    assert_same(*on_ranks(2, work))


def test_local_steps_with_outer_momentum_are_diloco(on_ranks):
    shared = small_net()
    outer = SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    nets = [small_net(), small_net()]
    inners = [AdamW(net.parameters(), lr=0.01) for net in nets]
    for start in range(0, 20, 5):
        for rank in range(2):
            nets[rank].load_state_dict(shared.state_dict())
            train(nets[rank], inners[rank], range(start, start + 5), rank, 2)
        for weight, *local in zip(*(net.parameters() for net in [shared, *nets]), strict=True):
            weight.grad = (weight - sum(local) / 2).detach()
        outer.step()

    def work(group):
        net = small_net()
        optimizer = DistributedOptimizer(
            AdamW(net.parameters(), lr=0.01),
            net,
            group,
            Dense(),
            5,
            outer_rate=0.7,
            outer_momentum=0.9,
        )
        return train(net, optimizer, range(20), group.rank, 2)

    assert_close(on_ranks(2, work)[1], flat(shared))


def test_a_weighted_mean_is_federated_averaging(on_ranks):
    def work(group):
        model = torch.nn.ParameterList([torch.zeros(1)])
        sgd = SGD(model.parameters(), lr=1)
        optimizer = DistributedOptimizer(sgd, model, group, Dense(), aggregation="weighted_mean")
        (model[0] * 8 * group.rank).sum().backward()
        optimizer.step(examples=[30, 10][group.rank])
        return model[0].item()

    assert on_ranks(2, work) == [-2, -2]


def test_with_partial_participation_a_worker_trains_only_on_its_turns(on_ranks):
    def work(group):
        net = small_net()
        optimizer = DistributedOptimizer(SGD(net.parameters(), lr=0.1), net, group)
        while True:
            optimizer.await_turn(20)
            if optimizer.round >= 20:
                return flat(net), group.stats()["rounds"]
            train(net, optimizer, [optimizer.round])

    weights, pushes = zip(*on_ranks(4, work, participation=0.5), strict=True)
    assert sum(pushes) == 40
    assert_same(weights, [weights[0]] * 4)


@pytest.mark.parametrize(
    ("compressor", "local_steps", "same_job"),
    [(c, 1, True) for c in COMPRESSORS] + [(STC(0.1), 4, True), (COMPRESSORS[1], 1, False)],
)
def test_ten_steps_a_checkpoint_and_ten_more_equal_twenty(
    on_ranks, request, compressor, local_steps, same_job
):
    files = [io.BytesIO(), io.BytesIO()]

    def work(group, steps):
        net = small_net(seed=steps.start)
        sgd = SGD(net.parameters(), lr=0.05, momentum=0.9)
        optimizer = DistributedOptimizer(sgd, net, group, compressor, local_steps)
        if steps.start:
            saved = torch.load(io.BytesIO(files[group.rank].getvalue()), weights_only=True)
            net.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        weights = train(net, optimizer, steps, group.rank, 2)
        if steps.stop == 10:
            torch.save(
                {"model": net.state_dict(), "optimizer": optimizer.state_dict()}, files[group.rank]
            )
        return weights

    job = "".join(filter(str.isalnum, request.node.name))
    on_ranks(2, lambda group: work(group, range(10)), job)
    resumed = on_ranks(2, lambda group: work(group, range(10, 20)), job if same_job else None)
    assert_same(resumed, on_ranks(2, lambda group: work(group, range(20))))
