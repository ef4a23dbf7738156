"""Sinkhorn balancing, its gradients and routing, alone and over a group."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradwire
from tests.support.cluster import wait_until
from tests.support.reference import doubles, reference


def gaussian(*shape, seed=0, dtype=torch.float64):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def error_of(log_plan):
    plan = log_plan.double().exp()
    torch.testing.assert_close(plan.sum(-1).mean().item(), 1 / plan.size(-2), rtol=1e-5, atol=0)
    return (plan.sum(-2) - 1 / plan.size(-1)).abs().sum(-1).max().item()


def shards_of(tensor, ranks):
    """Unequal, and from three ranks on with an empty one."""
    cuts = [tensor.size(-2) * (rank // 2 * 2 + 1) ** 2 // ranks**2 for rank in range(ranks - 1)]
    return tensor.tensor_split(cuts, -2)


@pytest.mark.parametrize("case", reference("sinkhorn"), ids=lambda case: len(case["logits"]))
def test_the_reference_plans_losses_and_gradients(case):
    logits = doubles(case["logits"]).requires_grad_()
    loss = gradwire.sinkhorn_balance_loss(logits, tol=1e-12)
    loss.backward()
    actual = gradwire.log_sinkhorn(logits, tol=1e-12), loss, logits.grad
    expected = [doubles(case[key]) for key in ("log_plan", "loss", "loss_gradient")]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_plateau_and_sharp_logits_converge(dtype):
    plateau = torch.tensor([[20, 0], [20, 0], [20, 0], [0, 20]], dtype=dtype)
    assert gradwire.sinkhorn_balance_loss(plateau).item() == pytest.approx(4.52, abs=0.005)
    for seed, scale in enumerate([10, 100, 100, 100, 100, 1e4]):
        state = gradwire.SinkhornState()
        plan = gradwire.log_sinkhorn(scale * gaussian(64, 8, seed=seed, dtype=dtype), state=state)
        assert plan.dtype == dtype
        assert state.converged
        assert error_of(plan) == pytest.approx(state.error, abs=2e-6)


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (1, 5), (300, 7), (37, 70), (1000, 64)])
def test_float32_and_half_types_agree_with_float64(shape):
    logits = (3 * gaussian(*shape)).bfloat16()
    exact = gradwire.log_sinkhorn(logits.double(), tol=1e-10)
    torch.testing.assert_close(
        gradwire.log_sinkhorn(logits.float()), exact.float(), atol=0.02, rtol=0
    )
    assert error_of(gradwire.log_sinkhorn(logits.float().T.contiguous().T)) <= 1.02e-4
    torch.testing.assert_close(
        gradwire.log_sinkhorn(logits), exact.bfloat16(), atol=0.02, rtol=0.01
    )


def test_a_problem_does_not_depend_on_the_others_in_its_batch():
    batch = gaussian(2, 2, 30, 5, dtype=torch.float32) * torch.tensor([1, 30.0]).view(2, 1, 1)
    for function in (gradwire.log_sinkhorn, gradwire.sinkhorn_balance_loss):
        alone = torch.stack([function(problem) for problem in batch.flatten(0, 1)])
        assert torch.equal(function(batch).flatten(0, 1), alone)
    experts, _ = gradwire.route(batch, k=2)
    assert torch.equal(experts[1, 1], gradwire.route(batch[1, 1], k=2)[0])


def test_masks_hold_and_an_expert_far_below_the_others_still_gets_its_share():
    logits = gaussian(40, 4, dtype=torch.float32)
    logits[:10, 0] = -torch.inf
    logits[:, 3] -= 1e4
    plan = gradwire.log_sinkhorn(logits.requires_grad_())
    assert torch.equal(plan.isinf(), logits.isinf())
    assert error_of(plan) <= 1.02e-4
    (gradwire.sinkhorn_balance_loss(logits) + plan.exp().square().sum()).backward()
    assert logits.grad.isfinite().all()
    assert (gradwire.route(logits, k=2, capacity_factor=2)[0][:10] != 0).all()


def test_a_tolerance_out_of_reach_stops_at_the_cap_and_gives_the_true_error():
    logits = torch.zeros(4, 2)
    logits[:3, 1] = -torch.inf
    state = gradwire.SinkhornState()
    with pytest.warns(gradwire.ConvergenceWarning, match="cap of 200 sweeps with an error of 0.5"):
        plan = gradwire.log_sinkhorn(logits, max_sweeps=200, state=state)
    assert (state.converged, state.sweeps) == (False, 200)
    assert error_of(plan) == pytest.approx(state.error, abs=1e-6)


def test_the_last_scalings_shorten_the_next_call():
    state, logits = gradwire.SinkhornState(), 3 * gaussian(200, 8) + 3 * gaussian(8)
    cold = gradwire.log_sinkhorn(logits, state=state), state.sweeps
    torch.testing.assert_close(gradwire.log_sinkhorn(logits, state=state), cold[0])
    assert state.sweeps == 1 < cold[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda logits: gradwire.log_sinkhorn(logits, tol=1e-13),
        lambda logits: gradwire.route(logits, k=1, capacity_factor=0.7)[1],
        lambda logits: gradwire.route(logits, k=2, capacity_factor=0.7)[1],
    ],
    ids=["plan", "sigmoid", "softmax"],
)
def test_gradients_match_finite_differences(function):
    assert torch.autograd.gradcheck(function, 2 * gaussian(2, 7, 3).requires_grad_())


def test_the_losss_gradient_matches_finite_differences_with_its_target_held():
    logits = gaussian(2, 6, 3).requires_grad_()
    target = 6 * gradwire.log_sinkhorn(logits.detach(), tol=1e-13).exp()

    def held(values):
        return (target * (target.log() - values.log_softmax(-1))).sum(-1).mean(-1) @ doubles([1, 3])

    (gradwire.sinkhorn_balance_loss(logits, tol=1e-13) @ doubles([1, 3])).backward()
    nudge = 1e-6 * gaussian(2, 6, 3, seed=1)
    difference = (held(logits + nudge) - held(logits - nudge)) / 2
    torch.testing.assert_close((logits.grad * nudge).sum(), difference, rtol=1e-6, atol=0)


def check_routing(logits, k, factor, experts, gates):
    tokens, count = logits.shape
    placed = experts >= 0
    assert experts[placed].bincount().max() <= math.ceil(round(factor * k * tokens / count, 9))
    assert placed.all() or factor < 1
    assert all(
        len(set(row)) == len(row) for row in ([e for e in r if e >= 0] for r in experts.tolist())
    )
    raw = logits.sigmoid() if k == 1 else logits.softmax(-1)
    torch.testing.assert_close(gates, raw.gather(1, experts.clamp(min=0)) * placed)


@pytest.mark.parametrize("k", [1, 2, 3, 5])
@pytest.mark.parametrize("factor", [0.5, 1, 1.25])
def test_routing_obeys_capacity_even_for_identical_tokens(k, factor):
    for logits in (3 * gaussian(83, 5), gaussian(1, 5).repeat(40, 1), torch.zeros(7, 6)):
        check_routing(logits, k, factor, *gradwire.route(logits, k, factor))


def test_routing_prefers_a_high_plan():
    logits = 2 * gaussian(512, 8) + gaussian(8)
    plan = gradwire.log_sinkhorn(logits)
    assert torch.equal(gradwire.route(logits, 2, 8)[0], plan.topk(2).indices)
    experts, _ = gradwire.route(logits)
    assert (plan.max(1).values - plan.gather(1, experts)[:, 0]).mean() < 0.05


@pytest.mark.parametrize("ranks", range(1, 9))
def test_sharded_results_equal_those_of_one_process(on_ranks, ranks):
    def results(logits, weights, group=None):
        logits = logits.clone().requires_grad_()
        plan = gradwire.log_sinkhorn(logits, 1e-10, group)
        (gradient,) = torch.autograd.grad((plan * weights).sum(), logits)
        loss = gradwire.sinkhorn_balance_loss(logits, 1e-10, group) * logits.size(1)
        same = gradwire.route(logits[0, :, :3] * 0, 2, 1, group)[0]
        single = gradwire.log_sinkhorn(logits.float(), group=group)
        return loss, [plan, gradient, *gradwire.route(logits, 2, 1, group), same, single]

    logits, weights = 1.5 * gaussian(2, 61, 5), gaussian(2, 61, 5, seed=1)
    shards = list(zip(shards_of(logits, ranks), shards_of(weights, ranks), strict=True))
    losses, parts = zip(*on_ranks(ranks, lambda g: results(*shards[g.rank], g)), strict=True)
    loss, whole = results(logits, weights)
    torch.testing.assert_close(sum(losses), loss)
    torch.testing.assert_close([torch.cat(part, -2) for part in zip(*parts, strict=True)], whole)


def test_bytes_a_sweep_do_not_depend_on_the_tokens_and_the_server_counts_it_all(
    shared_server, on_ranks
):
    def work(group):
        sizes = []
        for tokens in (2, 2, 5000):
            before = group.stats()
            with pytest.warns(gradwire.ConvergenceWarning):
                gradwire.log_sinkhorn(gaussian(tokens, 16), 0, group, max_sweeps=3)
            sizes.append([group.stats()[k] - before[k] for k in before if "routing" in k])
        gradwire.route(gaussian(32, 16), group=group)
        return sizes, group.stats()["routing_bits_up"]

    ((sizes, sent),) = on_ranks(1, work, job="counted")
    assert sizes[1] == sizes[2]
    assert max(sizes[2]) < 3 * 8 * (16 * 8 + 64)

    def metric(name, **labels):
        return shared_server.metric(f"gradwire_{name}", training_job="counted", **labels)

    assert metric("wire_bits_total", kind="routing", direction="up") == sent
    assert (metric("routing_problems_total"), metric("routing_unconverged_total")) == (4, 3)
    assert metric("routing_sweeps_total") > 9
    assert 0 < metric("routing_error") <= 1e-4
    wait_until(lambda: metric("routing_load_imbalance") == 1)


MASKED_EXPERT = torch.tensor([[0, -torch.inf, 0]])


@pytest.mark.parametrize(
    ("odd", "usual", "cause"),
    [
        ({"logits": torch.tensor([[0, torch.nan, 0]])}, {}, "rank 1: the logits hold a NaN"),
        ({"logits": torch.tensor([[0, torch.inf, 0]])}, {}, "rank 1: a logit is .infinity"),
        ({"mask": torch.ones(99)}, {}, "rank 1: mask has the shape"),
        ({"logits": MASKED_EXPERT}, {"logits": MASKED_EXPERT}, "expert 1 is masked"),
        ({"logits": torch.zeros(2, 4)}, {}, "number of experts: rank 0 has 3 and rank 1 has 4"),
        ({"logits": torch.zeros(3)}, {}, "rank 1: the logits must be"),
        ({"logits": torch.zeros(0, 20_000)}, {}, "rank 1: there must be 1 to 16384 experts"),
        ({"logits": "text"}, {}, "rank 1: logits must be a Tensor"),
        ({"k": 4}, {}, "rank 1: k must be from 1 to the number of experts, 3, not 4"),
        ({"k": 2}, {}, "disagree on k"),
        ({"tol": 0.1}, {}, "disagree on the tolerance"),
    ],
)
def test_bad_input_on_one_rank_gives_all_the_same_error_and_the_group_goes_on(
    on_ranks, odd, usual, cause
):
    def work(group):
        arguments = {"logits": torch.zeros(2, 3)} | (odd if group.rank == 1 else usual)
        with pytest.raises(ValueError, match=cause) as error:
            gradwire.route(group=group, **arguments)
        assert gradwire.route(torch.zeros(1, 3), group=group)[0].item() == group.rank
        return str(error.value)

    assert len(set(on_ranks(3, work))) == 1


def test_a_rank_that_never_arrives_is_named_to_all(shared_server):
    def work(rank):
        with gradwire.connect(shared_server.address, "absent", rank, 3, timeout=1) as group:
            with pytest.raises(gradwire.Timeout) as error:
                gradwire.log_sinkhorn(torch.zeros(2, 2), group=group)
            return str(error.value)

    with ThreadPoolExecutor() as threads:
        assert set(threads.map(work, range(2))) == {"timed out waiting for rank 2 (not joined)"}


def test_balancing_goes_on_through_kills_of_the_server(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    logits = 100 * gaussian(64, 8)

    def work(rank):
        with gradwire.connect(server.address, "test", rank, 3) as group:
            return [
                gradwire.log_sinkhorn(shards_of(logits, 3)[rank], 1e-6, group) for _ in range(4)
            ]

    with ThreadPoolExecutor() as threads:
        plans = threads.map(work, range(3))
        for _ in range(3):
            wait_until(lambda: server.metric("gradwire_routing_sweeps_total") > 20)
            server.process.kill()
            server.start()
        joined = [torch.cat(parts) for parts in zip(*plans, strict=True)]
    assert all(torch.equal(plan, joined[-1]) for plan in joined)
    assert error_of(joined[0]) <= 1e-6
