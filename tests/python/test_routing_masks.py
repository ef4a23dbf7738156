"""Padding, the inference mode, and routing that repeats."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire
from tests.python.models import noise


def outcomes(logits, **options):
    """Every result with a row for each token, and the loss."""
    logits = logits.detach().requires_grad_()
    plan = gradwire.log_sinkhorn(logits, 1e-10, **options)
    loss = gradwire.sinkhorn_balance_loss(logits, 1e-10, **options)
    experts, gates = gradwire.route(logits, 2, 1.0, **options)
    scalars = (plan.exp() * torch.arange(4)).square().sum(), loss.sum(), gates.square().sum()
    return [experts, gates, plan, *(torch.autograd.grad(s, logits)[0] for s in scalars)], loss


def test_padding_changes_nothing_for_the_real_tokens_of_each_problem():
    logits, real = noise(0, 4, 30, 4).double(), noise(1, 4, 30) > 0
    real[2], real[3] = True, False
    rows, losses = outcomes(logits.masked_fill(~real[..., None], torch.nan), mask=real.long())
    for problem in range(3):
        expected, loss = outcomes(logits[problem][real[problem]])
        assert_close([own[problem][real[problem]] for own in rows], expected)
        assert_close(losses[problem], loss)
    assert [own[~real].unique().tolist() for own in rows] == [
        [-1],
        [0],
        [-torch.inf],
        [0],
        [0],
        [0],
    ]
    assert losses[3] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_minus_infinity_is_padding_in_every_type(dtype):
    logits = noise(0, 20, 4).to(dtype)
    padded = torch.cat([logits[:5], logits.new_full((7, 4), -torch.inf), logits[5:]])
    real = padded[:, 0].isfinite()
    assert_close(gradwire.log_sinkhorn(padded)[real], gradwire.log_sinkhorn(logits))
    assert torch.equal(gradwire.route(padded)[0][real], gradwire.route(logits)[0])


def test_ranks_with_unequal_padding_route_as_one_process_does(on_ranks):
    logits, real = noise(0, 2, 30, 4).double(), noise(1, 2, 30) > 0
    real[:, 20:] = False

    def own_rows(group):
        own = slice(10 * group.rank, 10 * group.rank + 10)
        return outcomes(logits[:, own], mask=real[:, own], group=group)[0][:4]

    joined = [torch.cat(parts, 1) for parts in zip(*on_ranks(3, own_rows), strict=True)]
    assert_close(joined, outcomes(logits, mask=real)[0][:4])


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (torch.ones(7), r"mask has the shape \[7\], but the tokens have \[6\]"),
        (torch.tensor([0, 0, 0, 0, 0, -torch.inf]), "1 for each real token"),
        ([True] * 6, "mask must be a Tensor"),
    ],
)
def test_a_bad_mask_is_refused(mask, cause):
    with pytest.raises(ValueError, match=cause):
        gradwire.route(noise(0, 6, 4), mask=mask)


@pytest.mark.parametrize("tokens", [1, 2, 100])
def test_inference_picks_the_best_experts_for_any_batch_and_needs_no_other_rank(server, tokens):
    logits = noise(0, tokens, 8) + torch.arange(8)
    with gradwire.connect(server.address, "test", 0, 2, timeout=5) as group:
        experts, gates = gradwire.route(logits, 2, group=group, inference=True)
    assert_close((gates, experts), tuple(logits.softmax(-1).topk(2)))
    nobody = torch.zeros(tokens, dtype=torch.bool)
    assert (gradwire.route(logits, 2, mask=nobody, inference=True)[0] == -1).all()
    with pytest.raises(ValueError, match="NaN"):
        gradwire.route(logits * torch.nan, inference=True)


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(
    ("mode", "most"), [(torch.enable_grad, 7), (torch.no_grad, 7), (torch.inference_mode, 63)]
)
def test_too_few_tokens_to_balance_get_their_best_experts(k, mode, most):
    logits = noise(0, 64, 8) + 2 * torch.arange(8)
    real = torch.arange(64) < torch.tensor([1, 2, most, most + 1])[:, None]
    with mode():
        experts, _ = gradwire.route(logits.expand(4, -1, -1), k, mask=real)
        alone, _ = gradwire.route(logits[:1].index_fill(1, torch.tensor(7), -torch.inf), k)
    for own, kept in zip(experts[:3], real[:3], strict=True):
        assert torch.equal(own[kept], logits[kept].topk(k).indices)
    assert experts[3][real[3]].flatten().bincount().tolist() == [k * (most + 1) // 8] * 8
    assert torch.equal(alone, logits[:1, :7].topk(k).indices)


def test_few_tokens_are_counted_over_the_group(on_ranks):
    logits = torch.tensor([[0.0, 1, 5]])
    for ranks, expected in ((2, [2, 2]), (3, [0, 1, 2])):
        assert on_ranks(ranks, lambda g: gradwire.route(logits, group=g)[0].item()) == expected


def test_a_recomputed_forward_pass_routes_as_the_first_did():
    state, routed = gradwire.SinkhornState(), []

    def layer(logits):
        experts, gates = gradwire.route(logits, 2, tol=0.05, state=state)
        routed.append(experts)
        return gates

    logits = [(3 * noise(seed, 512, 16)).requires_grad_() for seed in range(3)]
    for gates in [checkpoint(layer, own, use_reentrant=True) for own in logits]:
        gates.sum().backward()
    assert_close(routed[3:], routed[:3])


def test_one_padding_token_among_millions_is_not_counted():
    logits, real = noise(0, 2_000_001, 2).double(), torch.arange(2_000_001) > 0
    plan = gradwire.log_sinkhorn(logits, 1e-8, mask=real, max_sweeps=50)
    assert plan[1:].exp().sum().item() == pytest.approx(1, abs=1e-8)
