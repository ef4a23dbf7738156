"""Without options, the sites' speeds neither change the model nor hang a program."""

import threading
import time

import pytest
import torch
from torch import nn

import gradwire
from gradwire import Auto, DistributedOptimizer
from tests.python.models import classifier, examples, flat, loss_on, small_net, together
from tests.support.cluster import Shards


def learn(group, classes, steps, after_step):
    net = classifier()
    optimizer = DistributedOptimizer(torch.optim.AdamW(net.parameters(), 0.01), net, group)
    for step in range(steps):
        inputs, labels = examples(classes, 32, 2 * step + group.rank)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
        after_step(step)
    optimizer.finish()
    return net


@pytest.mark.parametrize("servers", [1, 2])
def test_a_slow_site_with_other_classes_does_not_overwrite_the_model(cluster, servers):
    address = (cluster.server() if servers == 1 else Shards(cluster, servers)).address
    classes = [range(5), range(5, 10)]

    def site(rank):
        with gradwire.connect(address, "classes", rank, 2) as group:
            group.all_reduce(torch.zeros(1))
            return learn(group, classes[rank], 400, lambda _: time.sleep(0.008 * rank))

    net, _ = together(lambda: site(0), lambda: site(1))
    for own in classes:
        inputs, labels = examples(own, 1000, 10**6)
        assert (net(inputs).argmax(1) == labels).float().mean() > 0.6


def test_a_barrier_of_the_users_own_is_reached_by_a_site_that_is_to_wait(on_ranks):
    barrier = threading.Barrier(2, timeout=30)

    def work(group):
        epoch = (60, 10)[group.rank]
        classes = range(5 * group.rank, 5 * group.rank + 5)
        return flat(learn(group, classes, 12 * epoch, lambda n: (n + 1) % epoch or barrier.wait()))

    assert torch.equal(*on_ranks(2, work))


def late_rank_steps(group, net, optimizers):
    """Rank 1 takes more steps than the lag allows, when rank 0 has taken its few."""
    for step in range((3, 40)[group.rank]):
        time.sleep(0.01 * group.rank)
        loss_on(net, step).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_site_that_waits_in_an_average_holds_up_no_step(on_ranks):
    def work(group):
        inner = torch.optim.SGD((net := small_net()).parameters(), 0.1)
        optimizer = DistributedOptimizer(inner, net, group, recipe=Auto(max_lag_steps=8))
        late_rank_steps(group, net, [optimizer])
        mean = group.all_reduce(torch.tensor([float(group.rank)])).item()
        optimizer.finish()
        return mean, flat(net).tolist()

    first, second = on_ranks(2, work)
    assert first == second
    assert first[0] == 0.5


def test_a_site_that_finishes_one_optimizer_holds_up_no_step_of_another(on_ranks):
    def work(group):
        net = small_net()
        optimizers = [
            DistributedOptimizer(
                torch.optim.SGD(layer.parameters(), 0.1),
                layer,
                group,
                recipe=Auto(max_lag_steps=8),
                name=name,
            )
            for name, layer in (("first", net[0]), ("last", net[2]))
        ]
        late_rank_steps(group, net, optimizers)
        for optimizer in optimizers:
            optimizer.finish()
        return flat(net)

    first, second = on_ranks(2, work)
    assert torch.equal(first, second)
    assert not torch.equal(first, flat(small_net()))
