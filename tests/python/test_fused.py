"""Steps that gradwire takes itself, and the weights that it puts back while it compresses."""

import pytest
import torch
from torch.optim import SGD, AdamW
from torch.testing import assert_close

import gradwire
from gradwire import DGC, STC, Dense, DistributedOptimizer, SignSGD
from tests.python.models import flat, loss_on, small_net, train


def counting_steps(optimizer):
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    return steps


@pytest.mark.parametrize(
    ("compressor", "momentum", "overlap"),
    [
        (Dense(), 0, False),
        (STC(0.1), 0, False),
        (STC(0.1), 0, True),
        (DGC(0.1, warmup_rounds=2, clip_norm=1), 0.9, False),
        (SignSGD(), 0, False),
    ],
)
@pytest.mark.filterwarnings("error")
def test_fused_steps_train_as_the_optimizers_own_do(on_ranks, compressor, momentum, overlap):
    def run(group, fused):
        net = small_net()
        net[2].bias.requires_grad_(False)
        groups = [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.03}]
        sgd = SGD(groups, 0.1, momentum)
        scheduler, steps = torch.optim.lr_scheduler.StepLR(sgd, 4, 0.5), counting_steps(sgd)
        optimizer = DistributedOptimizer(
            sgd, net, group, compressor, name=f"fused-{fused}", overlap=overlap, fused=fused
        )
        for step in range(10):
            train(net, optimizer, [step], group.rank, 2)
            scheduler.step()
        assert len(steps) == (0 if fused else 10)
        before_sync = flat(net)
        optimizer.sync()
        assert overlap or torch.equal(flat(net), before_sync)
        return before_sync

    first, second = on_ranks(2, lambda group: (run(group, True), run(group, False)))
    assert torch.equal(first[0], second[0])
    assert_close(first[0], first[1])
    assert not torch.allclose(first[0], flat(small_net()))


@pytest.mark.parametrize(
    ("make", "dtype", "local_steps"),
    [
        (lambda p: SGD(p, 0.1, weight_decay=0.1), torch.float32, 1),
        (lambda p: SGD(p, 0.1, momentum=0.9), torch.float32, 1),
        (lambda p: SGD(p, 0.01, maximize=True), torch.float32, 1),
        (lambda p: AdamW(p, 0.1), torch.float32, 1),
        (lambda p: SGD(p, 0.1), torch.bfloat16, 1),
        (lambda p: SGD(p, 0.1), torch.float32, 2),
    ],
)
def test_any_other_step_is_left_to_the_optimizer(group, make, dtype, local_steps):
    def run(fused):
        net = small_net(dtype=dtype)
        optimizer = DistributedOptimizer(
            make(net.parameters()), net, group, STC(0.1), local_steps, name=f"{fused}", fused=fused
        )
        return train(net, optimizer, range(6))

    assert torch.equal(run(True), run(False))


def test_a_change_made_behind_a_fused_optimizers_back_is_found_and_shared(on_ranks):
    def work(group):
        net = torch.nn.ParameterList([torch.zeros(1_000_003)])
        net[0].grad = torch.zeros_like(net[0])
        sgd = SGD(net.parameters(), 0.1)
        optimizer = DistributedOptimizer(sgd, net, group, DGC(1e-5, warmup_rounds=0), fused=True)
        steps = counting_steps(sgd)
        for place in (0, 500_000, -1):
            net[0].data[place] += 2 * group.rank
            for _ in range(64):
                optimizer.step()
            assert net[0][place] == 1
        assert len(steps) == 3 * group.rank

    on_ranks(2, work)


@pytest.mark.parametrize("fused", [False, True])
def test_a_bad_gradient_in_the_last_tensor_leaves_weights_and_residuals_alone(group, fused):
    net = small_net()
    optimizer = DistributedOptimizer(SGD(net.parameters(), 0.1), net, group, STC(0.1), fused=fused)
    weights, residuals = train(net, optimizer, range(3)), optimizer.residuals()
    loss_on(net, 3).backward()
    net[2].bias.grad[-1] = torch.nan
    with pytest.raises(gradwire.Error, match=r"2\.bias.*not finite"):
        optimizer.step()
    assert_close((flat(net), optimizer.residuals()), (weights, residuals), rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_parameters_that_share_their_memory_each_see_the_whole_step(group, fused):
    net = torch.nn.ParameterList([torch.zeros(4), torch.zeros(4)])
    net[1].data = net[0].data
    net[0].grad, net[1].grad = torch.tensor([1.0, 0, 0, 0]), torch.tensor([0, 2.0, 0, 0])
    exact = DGC(0.5, warmup_rounds=0)
    optimizer = DistributedOptimizer(SGD(net.parameters(), 1), net, group, exact, fused=fused)
    for _ in range(3):
        optimizer.step()
    assert net[0].tolist() == [-3, -6, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_after_each_sparse_round_the_model_holds_the_published_weights_and_its_edits(group, dtype):
    net = torch.nn.ParameterList([torch.ones(size, dtype=dtype) for size in (5000, 7, 3)])
    optimizer = DistributedOptimizer(SGD(net.parameters(), 0.1), net, group, STC(0.01))
    for step in range(3):
        for parameter in net[:2]:
            parameter.grad = (torch.arange(len(parameter)) + step).sin().to(dtype)
        net[2].data += 1  # An edit, which stays although no round has room for it.
        optimizer.step()
        stepped = flat(net)
        optimizer.sync()
        assert torch.equal(stepped, flat(net))
    assert net[2].tolist() == [4, 4, 4]
    assert 50 <= (net[0] != 1).sum() <= 150


def test_a_grad_scaler_unscales_before_a_fused_step_and_an_overflow_skips_it(group):
    def run(fused):
        net = small_net()
        sgd, scaler = SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu")
        steps = counting_steps(sgd)
        optimizer = DistributedOptimizer(sgd, net, group, STC(0.1), name=f"{fused}", fused=fused)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_on(net, step)).backward()
            if step == 2:
                net[0].bias.grad[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        assert len(steps) == (0 if fused else 5)
        return flat(net)

    assert_close(run(True), run(False))
