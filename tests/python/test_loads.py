"""Weights that the user loads or edits at every site are the weights afterwards."""

import copy
import time

import pytest
import torch

from gradwire import DGC, STC, Auto, DistributedOptimizer, SignSGD
from tests.python.models import flat, noise, wide_net

WAYS = {
    "default": {},
    "ratio": {"recipe": Auto(100)},
    "stc": {"compressor": STC(0.01)},
    "overlap": {"compressor": STC(0.01), "overlap": True, "local_steps": 2},
    "dgc": {"compressor": DGC(0.01)},
    "signs": {"compressor": SignSGD()},
}
INNER = {"SGD": torch.optim.SGD, "AdamW": torch.optim.AdamW}


class Site:
    def __init__(self, group, way, inner="SGD"):
        self.group, self.net = group, wide_net(width=128)
        optimizer = INNER[inner](self.net.parameters(), lr=1e-4)
        self.optimizer = DistributedOptimizer(optimizer, self.net, group, **WAYS[way])

    def train(self, steps):
        for step in range(steps):
            self.optimizer.zero_grad()
            self.net(noise(2 * step + self.group.rank, 8, 32)).square().mean().backward()
            self.optimizer.step()
        return self

    def finish(self):
        self.optimizer.finish()
        return flat(self.net)


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("way", WAYS)
def test_weights_that_are_loaded_before_finish_are_exact(on_ranks, way, inner):
    best = wide_net(5, 128)

    def work(group):
        site = Site(group, way, inner).train(7 + 2 * group.rank)
        site.net.load_state_dict(best.state_dict())
        return site.finish(), group.stats()["clipped_pushes"]

    for weights, clipped in on_ranks(2, work):
        assert torch.equal(weights, flat(best))
        assert not clipped


@pytest.mark.parametrize("way", WAYS)
def test_a_pruning_of_few_weights_outlasts_finish(on_ranks, way):
    def work(group):
        site = Site(group, way).train(6)
        torch.nn.init.zeros_(site.net[0].weight[1, 2:5])
        site.finish()
        return site.net[0].weight[1, 2:5].tolist()

    assert on_ranks(2, work) == [[0, 0, 0]] * 2


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("way", WAYS)
def test_training_goes_on_from_weights_that_are_loaded_on_the_way(on_ranks, way, inner):
    other = wide_net(5, 128)

    def work(group):
        site = Site(group, way, inner).train(20)
        site.net.load_state_dict(other.state_dict())
        on_the_way = [(flat(site.train(1).net) - flat(other)).norm() for _ in range(30)]
        return max(*on_the_way, (site.finish() - flat(other)).norm())

    assert max(on_ranks(2, work)) < 0.03 * (flat(wide_net(width=128)) - flat(other)).norm()


@pytest.mark.parametrize("way", ["default", "stc"])
def test_a_load_at_one_site_is_shared_like_a_step_and_holds_nobody_up(on_ranks, way):
    def work(group):
        site = Site(group, way).train(6)
        if group.rank == 1:
            site.net[2].bias.data += 0.01
        return site.train(6).finish()

    first, second = on_ranks(2, work)
    assert torch.equal(first, second)
    assert 0 < (first - flat(wide_net(width=128)))[-32:].mean() < 0.01


@pytest.mark.parametrize("steps_between", [1, 2, 3, 4])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_later_of_two_loads_wins(on_ranks, ranks, steps_between):
    best = wide_net(5, 128)

    def work(group):
        site = Site(group, "default").train(3)
        for weights, steps in ((wide_net(7, 128), steps_between), (best, 2)):
            site.net.load_state_dict(weights.state_dict())
            for _ in range(steps):
                time.sleep(0.02 * (group.rank == 0))
                site.train(1)
        return site.finish()

    for weights in on_ranks(ranks, work):
        assert (weights - flat(best)).abs().max() < 1e-3


@pytest.mark.parametrize("way", WAYS)
def test_ranks_agree_when_they_finish_one_step_after_a_load(on_ranks, way):
    def work(group):
        site = Site(group, way).train(4)
        site.net.load_state_dict(wide_net(5, 128).state_dict())
        return site.train(1).finish()

    assert torch.equal(*on_ranks(2, work))


@pytest.mark.parametrize("later_steps", range(1, 9))
def test_a_load_at_the_last_site_to_finish_is_shared(on_ranks, later_steps):
    def work(group):
        site = Site(group, "default").train(6)
        if group.rank == 1:
            site.net[2].bias.data += 0.01
            for _ in range(later_steps):
                time.sleep(0.03)  # So that the other site has finished, and each round has landed.
                site.train(1)
        return site.finish()

    first, second = on_ranks(2, work)
    assert torch.equal(first, second)
    assert 0.004 < (first - flat(wide_net(width=128)))[-32:].mean() < 0.011


@pytest.mark.parametrize("way", ["default", "ratio", "stc"])
def test_a_rate_finder_can_restore_model_and_optimizer(on_ranks, way):
    def work(group):
        site = Site(group, way, "AdamW")
        saved = copy.deepcopy((site.net.state_dict(), site.optimizer.state_dict()))
        for rate in torch.logspace(-4, 1, 20).tolist():
            site.optimizer.param_groups[0]["lr"] = rate
            site.train(1)
        site.net.load_state_dict(saved[0])
        site.optimizer.load_state_dict(saved[1])
        return (site.train(20).finish() - flat(wide_net(width=128))).abs().max()

    assert max(on_ranks(2, work)) < 0.02
