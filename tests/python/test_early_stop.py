"""A site may stop before the others, and none that is still there is left behind."""

import time

import pytest
import torch

import gradwire
from gradwire import Auto, Dense, DistributedOptimizer
from tests.python.models import flat, small_net, together, train

each_way = pytest.mark.parametrize(
    "options", [{}, {"recipe": Auto(ratio=1)}, {"compressor": Dense()}], ids=str
)


def wrapped(group, options):
    net = small_net()
    return net, DistributedOptimizer(torch.optim.SGD(net.parameters(), 0.1), net, group, **options)


def mean_rank(group):
    return group.all_reduce(torch.tensor(float(group.rank))).item()


@each_way
def test_the_others_train_and_average_on_when_a_site_has_finished_and_left(on_ranks, options):
    def work(group):
        net, optimizer = wrapped(group, options)
        means, weights = [], []
        for epoch in range((1, 3, 3)[group.rank]):
            train(net, optimizer, range(10 * epoch, 10 * epoch + 10))
            optimizer.finish()
            means.append(mean_rank(group))
            weights.append(flat(net))
        return means, weights

    (first_means, [early]), (means, weights), (_, others) = on_ranks(3, work)
    assert (first_means, means) == ([1], [1, 1.5, 1.5])
    assert torch.equal(early, weights[0])
    assert torch.equal(weights[2], others[2])
    assert not torch.equal(weights[1], weights[2])


@each_way
def test_averages_go_without_a_site_that_waits_in_finish_and_then_with_it(on_ranks, options):
    def work(group):
        net, optimizer = wrapped(group, options)
        means = []
        for _ in range((1, 3, 3)[group.rank]):
            train(net, optimizer, range(10))
            means.append(mean_rank(group))
        optimizer.finish()
        return [*means, group.all_reduce(torch.tensor(10.0 * group.rank)).item()]

    assert on_ranks(3, work) == [[1, 10], [1, 1.5, 1.5, 10], [1, 1.5, 1.5, 10]]


@each_way
def test_finishing_waits_for_a_live_site_that_the_quorum_does_not_need(on_ranks, options):
    def work(group):
        net, optimizer = wrapped(group, options)
        train(net, optimizer, range(10))
        time.sleep(0.8 * (group.rank == 2))
        optimizer.finish()
        return flat(net)

    first, *others = on_ranks(3, work, min_workers=2, straggler_seconds=0.1)
    assert all(torch.equal(first, other) for other in others)


def test_a_site_that_has_left_is_not_awaited_after_the_server_crashes(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")

    def site(rank):
        with gradwire.connect(server.address, "test", rank, 2, timeout=8) as group:
            net, optimizer = wrapped(group, {"compressor": Dense()})
            for epoch in range((1, 3)[rank]):
                if epoch == 2:
                    time.sleep(0.5)  # The server notes who has retired as it ticks.
                    server.process.kill()
                    server.start()
                train(net, optimizer, range(20))
                optimizer.finish()
            return optimizer.round

    early, late = together(lambda: site(0), lambda: site(1))
    assert late >= early + 40
