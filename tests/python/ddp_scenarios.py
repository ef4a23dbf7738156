"""Run by test_ddp.py under torchrun, with three ranks. Prints each scenario that it passed."""

import io
import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD
from torch.testing import assert_close

import gradwire
from gradwire import DGC, STC, Dense, SignSGD
from tests.python.models import flat, loss_on, noise, small_net, train
from tests.python.programs import OPTIMIZERS

SCENARIOS = []
RANKS = 3


def scenario(function):
    SCENARIOS.append(function)
    return function


def hooked(net, group, compressor, ddp=None, **options):
    # Buckets so small that DDP regroups the parameters after the first step.
    model = DistributedDataParallel(net, bucket_cap_mb=0.00005, **ddp or {})
    state, hook = gradwire.ddp_hook(group, compressor, **options)
    model.register_comm_hook(state, hook)
    return model, state


def trained(model, rank, steps=range(10)):
    return train(model, SGD(model.parameters(), lr=0.1, momentum=0.9), steps, rank, RANKS)


def mean_over_ranks(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor / RANKS


@scenario
def dense_matches_plain_ddp(group):
    for views in (False, True):
        ddp = {"gradient_as_bucket_view": views}
        model, _ = hooked(small_net(), group, Dense(), ddp, name=f"views-{views}")
        plain = DistributedDataParallel(small_net())
        assert_close(trained(model, group.rank), trained(plain, group.rank))


@scenario
def per_parameter_sent_plus_residual_is_the_sum_of_gradients(group):
    model = DistributedDataParallel(small_net(), bucket_cap_mb=0.00005)
    state, hook = gradwire.ddp_hook(group, DGC(0.1, warmup_rounds=0))
    buckets = []
    model.register_comm_hook(
        state, lambda s, bucket: (buckets.append(bucket.index()), hook(s, bucket))[1]
    )
    local = small_net()
    for step in range(6):
        loss_on(local, step, group.rank, RANKS).backward()
        accumulated = [p.grad for p in model.parameters()]
        model.zero_grad()
        loss_on(model, step, group.rank, RANKS).backward()
        for parameter, before in zip(model.parameters(), accumulated, strict=True):
            parameter.grad += 0 if before is None else before
    assert buckets[:2] == [0, 0], "the first step has one bucket"
    assert max(buckets) > 0, "DDP regrouped"
    assert group.stats()["rounds"] == 6
    for ours, own in zip(model.parameters(), local.parameters(), strict=True):
        assert state.residual(ours).any()
        assert_close(ours.grad + mean_over_ranks(state.residual(ours)), mean_over_ranks(own.grad))


@scenario
def an_overflow_and_a_changing_scale_leave_no_trace(group):
    def run(scaled):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scaled)
        net = small_net()
        sgd = SGD(net.parameters(), lr=0.1)
        dgc = DGC(0.1, momentum=0.9, warmup_rounds=0)
        model, state = hooked(net, group, dgc, scaler=scaler, optimizer=sgd, name=str(scaled))
        for step in [0, 1, 2, *[99] * scaled, 3, 4, 5]:
            factor = torch.inf if (step, group.rank) == (99, 1) else 1
            sgd.zero_grad()
            scaler.scale(loss_on(model, step, group.rank, RANKS) * factor).backward()
            scaler.step(sgd)
            scaler.update()
        return flat(net), [state.residual(parameter) for parameter in net.parameters()]

    assert_close(run(True), run(False), rtol=0, atol=0)
    assert group.stats()["skipped_rounds"] == 1


@scenario
def an_overflow_without_the_scaler_is_refused_where_a_residual_would_keep_its_scale(group):
    def overflow(name, compressor, **options):
        model, _ = hooked(net := small_net(), group, compressor, name=name, **options)
        (loss_on(model, 0) * (torch.inf if group.rank == 1 else 1)).backward()
        return net[0].weight.grad

    with pytest.raises((ValueError, RuntimeError), match="give ddp_hook the scaler"):
        overflow("forgotten", DGC(0.1))
    assert not overflow("none", DGC(0.1), scaler=False).isfinite().any()
    assert not overflow("lossless", Dense()).isfinite().any()


@scenario
def momentum_is_applied_once_and_weight_decay_enters_before_it(group):
    net = small_net()
    for settings, cause in (({"momentum": 0.9}, "twice"), ({"weight_decay": 0.1}, "weight_decay")):
        with pytest.raises(ValueError, match=cause):
            gradwire.ddp_hook(group, DGC(momentum=0.9), optimizer=SGD(net.parameters(), **settings))
    with pytest.raises(ValueError, match="optimizer must be given"):
        gradwire.ddp_hook(group, DGC(momentum=0.9))
    conv = torch.nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    model, _ = hooked(conv, group, Dense(), weight_decay=0.5)
    (0 * model(noise(0, 1, 3, 4, 4))).sum().backward()
    assert_close(conv.weight.grad, 0.5 * conv.weight.detach())


@scenario
def an_unused_parameter_gets_no_gradient(group):
    net = small_net()
    net.spare = torch.nn.Parameter(noise(1, 5))
    model, _ = hooked(net, group, SignSGD(), {"find_unused_parameters": True})
    trained(model, group.rank, range(3))
    assert net.spare.grad is None
    assert set(net[0].weight.grad.abs().flatten().tolist()) == {1}


@scenario
def sparse_embedding_gradients_give_the_right_mean(group):
    table = torch.nn.Embedding(5, 1, sparse=True)
    model, _ = hooked(table, group, Dense())
    (3 * model(torch.tensor([0, 1 + group.rank]))).sum().backward()
    assert table.weight.grad.to_dense().flatten().tolist() == [3, 1, 1, 1, 0]


@scenario
def backward_passes_without_sync_make_one_exchange(group):
    model, _ = hooked(small_net(), group, STC(0.1))
    with model.no_sync():
        loss_on(model, 0).backward()
        loss_on(model, 1).backward()
    loss_on(model, 2).backward()
    assert group.stats()["rounds"] == 1


@scenario
def saved_state_goes_on_where_it_stopped(group):
    def run(net, steps, name, saved=None):
        model, state = hooked(net, group, STC(0.1), name=name)
        state.load_state_dict(torch.load(io.BytesIO(saved)) if saved else {})
        train(model, SGD(net.parameters(), lr=0.1), steps, group.rank, RANKS)
        torch.save(state.state_dict(), file := io.BytesIO())
        return file.getvalue()

    straight, first, second = small_net(), small_net(), small_net()
    run(straight, range(10), "straight")
    saved = run(first, range(5), "resumed")
    second.load_state_dict(first.state_dict())
    run(second, range(5, 10), "resumed", saved)
    assert torch.equal(flat(second), flat(straight))


@scenario
def two_sites_of_unequal_size_match_plain_ddp_and_share_a_failure(group):
    rank = group.rank
    site, speaker = join_sites(rank, "sites")
    model, _ = hooked(small_net(), speaker, Dense(), {"process_group": site}, site=site)
    assert_close(trained(model, rank), trained(DistributedDataParallel(small_net()), rank))
    if speaker:
        speaker.close()
    with pytest.raises(gradwire.Error, match="is closed"):
        loss_on(model, 0).backward()


@scenario
def all_processes_of_a_site_get_the_type_of_its_error(group):
    site, speaker = join_sites(group.rank, "site-errors")
    net = small_net()
    sgd = SGD(net.parameters(), lr=0.1)
    optimizer = gradwire.DistributedOptimizer(sgd, net, speaker, Dense(), site=site)
    (loss_on(net, 0) * torch.nan).backward()
    with pytest.raises(gradwire.ArgumentError, match="not finite"):
        optimizer.step()
    if speaker:
        speaker.close()


@scenario
def steps_in_which_no_bucket_is_marked_as_the_last_match_plain_ddp(group):
    def make():
        net = small_net()
        net.spare = torch.nn.Parameter(noise(1, 50))
        return net

    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    expected = trained(DistributedDataParallel(make(), find_unused_parameters=True), group.rank)
    for name, ddp in {
        "skipping": skipping,
        "static": {"static_graph": True, "find_unused_parameters": True},
    }.items():
        model, _ = hooked(make(), group, Dense(), ddp, name=name)
        assert_close(trained(model, group.rank), expected)


def join_sites(rank, job):
    """Two sites, of two processes and of one."""
    site = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
    return site, None if rank == 1 else gradwire.connect(job=job, rank=rank // 2, world_size=2)


@scenario
def an_optimizer_on_two_sites_matches_plain_ddp_and_shares_a_failure(group):
    site, speaker = join_sites(group.rank, "optimizer-sites")
    for name in ("SGD", "master weights", "schedule-free"):
        model, plain = (
            DistributedDataParallel(small_net(), process_group=site),
            DistributedDataParallel(small_net()),
        )
        inner, alone = (OPTIMIZERS[name](net.parameters()) for net in (model, plain))
        optimizer = gradwire.DistributedOptimizer(
            inner, model, speaker, Dense(), name=name.split()[0], site=site
        )
        assert_close(
            *(
                train(*pair, range(8), group.rank, RANKS)
                for pair in ((model, optimizer), (plain, alone))
            )
        )
        assert optimizer.round == 8
    if speaker:
        speaker.close()
    with pytest.raises(gradwire.Error, match="is closed"):
        optimizer.step()


@scenario
def a_site_resumes_exactly_under_auto(group):
    def run(name, steps, saved=None):
        model = DistributedDataParallel(small_net(), process_group=site)
        options = {"recipe": gradwire.Auto(ratio=1), "local_steps": 4, "name": name, "site": site}
        optimizer = gradwire.DistributedOptimizer(
            SGD(model.parameters(), 0.1), model, speaker, **options
        )
        if saved:
            optimizer.load_state_dict(saved)
        train(model, optimizer, steps, group.rank, RANKS)
        if steps.stop < 20:
            return optimizer.state_dict()
        optimizer.finish()
        return flat(model)

    site, speaker = join_sites(group.rank, "auto-sites")
    whole = run("whole", range(20))
    assert torch.equal(run("resumed", range(10, 20), run("resumed", range(10))), whole)
    assert_close(mean_over_ranks(whole), whole)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for function in SCENARIOS:
        with gradwire.connect(job=function.__name__) as joined:
            function(joined)
        os.write(1, f"passed {function.__name__}\n".encode())
    dist.destroy_process_group()
