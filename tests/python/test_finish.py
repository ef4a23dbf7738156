"""finish(). Each step of a Vector subtracts its gradient."""

import pytest
import torch

import gradwire
from tests.python.models import AutoRank, Vector, flat, small_net, together, train
from tests.support.cluster import patiently


def finish_after(group, steps, **options):
    vector = Vector(group, torch.zeros(4), **options)
    for _ in range(steps):
        vector.step(-1.0 - group.rank)
    vector.optimizer.finish()
    return vector


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("local_steps", [1, 4, 5, 100])
def test_no_step_is_left_unshared(on_ranks, local_steps, overlap):
    ranks = on_ranks(2, lambda g: finish_after(g, 10, local_steps=local_steps, overlap=overlap))
    assert [vector.values.tolist() for vector in ranks] == [[15.0] * 4] * 2


@pytest.mark.parametrize("overlap", [False, True])
def test_a_rank_that_finishes_early_waits_and_does_not_dilute_the_others(on_ranks, overlap):
    def work(group):
        return finish_after(group, (4, 13, 0)[group.rank], local_steps=4, overlap=overlap)

    # Four steps are the mean of 1 and 2, and nine are rank 1's alone.
    assert [vector.values.tolist() for vector in on_ranks(3, work)] == [[4 * 1.5 + 9 * 2] * 4] * 3


@pytest.mark.parametrize("compressor", [gradwire.STC(0.5), gradwire.DGC(0.5), gradwire.SignSGD()])
def test_every_compressor_finishes_with_the_same_weights_on_all_ranks(on_ranks, compressor):
    first, second = on_ranks(2, lambda g: finish_after(g, 3, compressor=compressor, local_steps=8))
    assert torch.equal(first.values, second.values)
    assert first.values.sum() > 0


def test_training_goes_on_after_it_and_it_can_be_called_again(on_ranks):
    def work(group):
        vector = finish_after(group, 3, local_steps=8)
        vector.optimizer.finish()
        vector.step(-2.0).optimizer.finish()
        return vector.values.tolist()

    assert on_ranks(2, work) == [[6.5] * 4] * 2


def test_with_partial_participation_it_shares_the_steps_and_does_not_wait(server):
    with gradwire.connect(server.address, "test", 0, 2, participation=0.5) as group:
        assert finish_after(group, 3, local_steps=8).values.tolist() == [3.0] * 4


def test_after_a_timeout_that_names_the_missing_rank_it_can_be_repeated(server):
    with (
        gradwire.connect(server.address, "test", 0, 2, timeout=1) as a,
        gradwire.connect(server.address, "test", 1, 2) as b,
    ):
        hasty, slow = (Vector(group, torch.zeros(4), local_steps=8).step(-2.0) for group in (a, b))
        with pytest.raises(gradwire.Timeout, match="rank 1"):
            hasty.optimizer.finish()
        together(lambda: patiently(hasty.optimizer.finish), slow.optimizer.finish)
        assert hasty.optimizer.round == slow.optimizer.round == 1
        assert hasty.values.tolist() == slow.values.tolist() == [2.0] * 4


def test_under_auto_a_last_round_with_room_for_everything_does_not_move_a_lone_model(group):
    net = small_net()
    adamw = torch.optim.AdamW(net.parameters(), lr=0.02)
    optimizer = gradwire.DistributedOptimizer(adamw, net, group, recipe=gradwire.Auto(ratio=1))
    start = flat(net)
    trained = train(net, optimizer, [0] * 40)
    optimizer.finish()
    assert (flat(net) - trained).norm() < 0.01 * (trained - start).norm()


def test_under_auto_whole_models_are_not_added_to_what_the_server_has_held_back(on_ranks):
    def work(group):
        rank = AutoRank(group, gradwire.Auto(ratio=4), local_steps=64)
        before = rank.train(200 + 5 * group.rank).loss_of_rank(0)
        rank.finish()
        return rank.loss_of_rank(0) / before

    # With the server's residual on top, the loss would rise more than tenfold.
    assert max(on_ranks(4, work)) < 5
