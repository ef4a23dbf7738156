"""Neighbour averages and the diffusion methods, over real sockets."""

import threading
from concurrent.futures import ThreadPoolExecutor

import networkx
import pytest
import torch

import gradwire
from gradwire import topology
from tests.support.cluster import free_address, wait_until
from tests.support.reference import doubles, reference

VALUES = torch.randn(8, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
BOTH_WAYS = pytest.mark.parametrize("peer_address", [None, "relay"], ids=["direct", "relay"])


@BOTH_WAYS
def test_averages_follow_the_default_graph_equal_weights_and_the_graphs(on_ranks, peer_address):
    def work(group):
        results = [group.neighbor_allreduce(VALUES[group.rank])]
        for graph, weighted in [(networkx.star_graph(4), False), (topology.star(5).weights, True)]:
            group.set_topology(graph, weighted)
            results.append(group.neighbor_allreduce(VALUES[group.rank]))
        assert (
            group.in_neighbors() == group.out_neighbors() == ([0] if group.rank else [1, 2, 3, 4])
        )
        return torch.stack(results)

    star = topology.star(5).weights
    matrices = [topology.exponential(5).weights, star.sign() / star.sign().sum(0), star]
    expected = torch.stack([matrix.T @ VALUES[:5] for matrix in matrices], 1)
    torch.testing.assert_close(torch.stack(on_ranks(5, work, peer_address=peer_address)), expected)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_small_rings_keep_the_mean_of_any_dtype_and_shape(on_ranks, ranks):
    def work(group):
        group.set_topology(topology.ring(ranks), weighted=True)
        for tensor in (torch.zeros(0, 3), torch.tensor(2.5), torch.full((3, 2), 6e4).half().T):
            assert torch.equal(group.neighbor_allreduce(tensor), tensor)
        return group.neighbor_allreduce(VALUES[group.rank])

    for mixed in on_ranks(ranks, work):
        torch.testing.assert_close(mixed, VALUES[:ranks].mean(0))


def test_weights_can_be_given_per_call_and_one_peer_steps_reach_the_exact_mean(on_ranks):
    def work(group):
        rank, value = group.rank, VALUES[group.rank]
        before = (rank - 1) % 8
        custom = group.neighbor_allreduce(value, self_weight=2, src_weights={before: -1})
        torch.testing.assert_close(custom, 2 * value - VALUES[before])
        with pytest.raises(ValueError, match="not an in-neighbour"):
            group.neighbor_allreduce(value, self_weight=1, src_weights={(rank + 1) % 8: 1})
        with pytest.raises(ValueError, match="cannot be a neighbour"):
            group.neighbor_allreduce(value, self_weight=1, src_weights={}, dst_ranks=[8])
        for step in range(3):
            value = group.neighbor_allreduce(value, **topology.exponential(8).one_peer(rank, step))
        return value

    for mixed in on_ranks(8, work):
        torch.testing.assert_close(mixed, VALUES.mean(0))


def test_conflicts_and_the_wrong_size_are_refused_and_change_nothing(on_ranks):
    def work(group):
        group.set_topology(topology.ring(4))
        with pytest.raises(ValueError, match="graph has 3 ranks, and the job has 4"):
            group.set_topology(topology.ring(3))
        with pytest.raises(ValueError, match="rank 2 gave another graph"):
            group.set_topology(topology.star(4, hub=group.rank // 2))
        with pytest.raises(ValueError, match="rank 1 gave another weighted flag"):
            group.set_topology(topology.star(4), weighted=group.rank)
        group.set_topology(topology.ring(4))
        return group.neighbor_allreduce(VALUES[group.rank])

    torch.testing.assert_close(
        torch.stack(on_ranks(4, work)), topology.ring(4).weights @ VALUES[:4]
    )


def test_a_neighbour_with_bad_values_is_named_and_the_next_average_works(on_ranks):
    def work(group):
        with pytest.raises(gradwire.Error, match=r"rank 1 gave no|^a value is not finite"):
            group.neighbor_allreduce(torch.tensor([0, torch.nan][group.rank]).float())
        with pytest.raises(ValueError, match=rf"rank {1 - group.rank} sent float32 \["):
            group.neighbor_allreduce(torch.zeros(2 + group.rank))
        return group.neighbor_allreduce(torch.tensor(float(group.rank))).item()

    assert on_ranks(2, work) == [0.5, 0.5]


@BOTH_WAYS
def test_a_late_neighbour_leaves_the_exchange_unfinished_until_it_is_called_again(
    shared_server, peer_address
):
    job, options = f"late-{peer_address}", {"peer_address": peer_address}
    first, late = (gradwire.connect(shared_server.address, job, r, 2, 2, **options) for r in (0, 1))
    with first, late, ThreadPoolExecutor() as threads:
        list(threads.map(lambda group: group.set_topology(topology.ring(2)), (first, late)))
        with pytest.raises(gradwire.Timeout, match=r"neighbour average 1 .* waiting for rank 1$"):
            first.neighbor_allreduce(VALUES[0])
        with pytest.raises(gradwire.Error, match="cannot change while a neighbour exchange"):
            first.set_topology(topology.ring(2))
        with pytest.raises(gradwire.Error, match="call it again with the same values"):
            first.neighbor_allreduce(VALUES[2])
        torch.testing.assert_close(late.neighbor_allreduce(VALUES[1]), VALUES[:2].mean(0))
        torch.testing.assert_close(first.neighbor_allreduce(VALUES[0]), VALUES[:2].mean(0))
        late.close()
        with pytest.raises(gradwire.Timeout, match="waiting for rank 1; rank 1 is gone"):
            first.neighbor_allreduce(VALUES[0])


def test_an_address_that_cannot_be_reached_is_reported_with_the_way_out(shared_server):
    def work(rank):
        options = {"peer_address": free_address(), "peer_listen": "127.0.0.1:0"} if rank else {}
        with gradwire.connect(shared_server.address, "nat", rank, 2, 1, **options) as group:
            with pytest.raises(gradwire.Timeout) as error:  # noqa: PT012
                for _ in range(2):
                    group.neighbor_allreduce(VALUES[rank])
            both_failed.wait()
            return str(error.value)

    both_failed = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor() as threads:
        assert 'give rank 1 the peer address "relay"' in next(threads.map(work, range(2)))


def test_direct_bytes_follow_the_degree_and_pass_the_server_by(shared_server, on_ranks):
    def traffic(ranks, size):
        def work(group):
            group.set_topology(topology.ring(ranks))
            group.neighbor_allreduce(torch.full((size,), float(group.rank)))
            group.close()
            return group.stats()["neighbor_bits_up"]

        job = f"ring-{ranks}-{size}"
        sent = on_ranks(ranks, work, job=job)

        def bits(**labels):
            return shared_server.metric("gradwire_wire_bits_total", training_job=job, **labels)

        assert bits(kind="neighbor", direction="up") == sum(sent)
        assert bits() - bits(kind="neighbor") < 8 * 500 * ranks
        wait_until(
            lambda: shared_server.metric("gradwire_consensus_distance", training_job=job) > 0
        )
        return max(sent) / 8

    assert 2 * 4 * 1_300_000 < traffic(3, 1_300_000) < 2 * 4 * 1_300_000 + 300
    assert traffic(8, 1000) == traffic(4, 1000) < 2 * 4000 + 200


def test_relayed_and_direct_workers_go_on_through_kills_of_the_server(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")

    def work(rank):
        address = "relay" if rank else None
        with gradwire.connect(server.address, "test", rank, 3, peer_address=address) as group:
            group.set_topology(topology.ring(3))
            ones = torch.ones(3)
            return [group.neighbor_allreduce(ones * (3 * n + rank))[0].item() for n in range(1000)]

    with ThreadPoolExecutor() as threads:
        results = threads.map(work, range(3))
        for _ in range(3):
            wait_until(lambda: server.metric("gradwire_wire_bits_total", kind="relay") > 20_000)
            server.process.kill()
            server.start()
        assert list(results) == [pytest.approx([3 * n + 1 for n in range(1000)], abs=1e-3)] * 3


@pytest.mark.parametrize(
    "compressor",
    [gradwire.STC(0.2), gradwire.DGC(0.2, warmup_rounds=0), gradwire.SignSGD()],
    ids=str,
)
def test_compressed_mixing_keeps_identical_peers_and_brings_others_to_their_mean(
    on_ranks, compressor
):
    values = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))

    def work(group):
        group.set_topology(topology.ring(4), weighted=True)
        same, own = (gradwire.NeighborMixer(group, compressor, torch.zeros(50)) for _ in range(2))
        assert all(torch.equal(same(values[0]), values[0]) for _ in range(5))
        value = values[group.rank]
        for _ in range(600):
            value = own(value)
        return value

    for mixed in on_ranks(4, work):
        torch.testing.assert_close(mixed, values.mean(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("compressor", "graph", "calls"),
    [
        (gradwire.STC(0.01), topology.complete(4), 900),
        (gradwire.DGC(0.01, warmup_rounds=20), topology.exponential(4), 900),
        (gradwire.DGC(1, value_bits=2, warmup_rounds=0), topology.ring(4, one_way=True), 250),
        (gradwire.STC(0.5), topology.ring(4, one_way=True), 250),
        (gradwire.SignSGD(), topology.ring(4, one_way=True), 250),
        (gradwire.Dense(), topology.star(4), 250),
    ],
)
def test_mixing_reaches_the_mean_at_its_default_rate_even_with_heavy_tails(
    on_ranks, compressor, graph, calls
):
    draws = torch.randn(5, 400, generator=torch.Generator().manual_seed(0))
    values = draws[:4] * (2 * draws[4]).exp()

    def work(group):
        group.set_topology(graph)
        mix, value = gradwire.NeighborMixer(group, compressor, torch.zeros(400)), values[group.rank]
        for _ in range(calls):
            value = mix(value)
        return value

    distance = (torch.stack(on_ranks(4, work)) - values.mean(0)).norm()
    assert distance < 2e-3 * (values - values.mean(0)).norm()


def test_moves_that_are_too_small_for_bfloat16_add_up(on_ranks):
    def work(group):
        value = torch.full((100,), 100.0 + 8 * group.rank, dtype=torch.bfloat16)
        mix = gradwire.NeighborMixer(group, gradwire.STC(0.01), torch.full_like(value, 100))
        for _ in range(700):
            value = mix(value)
        return value

    assert (torch.stack(on_ranks(2, work)) - 104).abs().max() <= 0.5


def test_mixers_with_different_starts_are_refused_for_good(on_ranks):
    def work(group):
        mixer = gradwire.NeighborMixer(group, gradwire.STC(0.5), VALUES[group.rank])
        for cause in ("another compressor, rate or start", "out of step"):
            with pytest.raises(gradwire.Error, match=cause):
                mixer(VALUES[0])

    on_ranks(2, work)


def gradient_of(case, rank):
    x, y = doubles(case["features"][rank]), doubles(case["targets"][rank])
    if case["loss"] == "linear_regression":
        return lambda w: x.T @ (x @ w - y) / len(y)
    return lambda w: -x.T @ (y * torch.sigmoid(-y * (x @ w))) / len(y) + case["rho"] * w


@pytest.mark.parametrize("case", reference("diffusion"), ids=lambda c: f"{c['graph']}-{c['loss']}")
@pytest.mark.parametrize("method", ["diffusion", "exact_diffusion"])
def test_the_reference_trajectories(on_ranks, case, method):
    def work(group):
        group.set_topology(getattr(topology, case["graph"])(case["size"]))
        gradient, start = gradient_of(case, group.rank), doubles([0, 0, 0])
        return getattr(gradwire, method)(group, gradient, start, case["step_size"], case["steps"])

    weights = torch.stack(on_ranks(case["size"], work))
    torch.testing.assert_close(weights, doubles(case[method]), rtol=0, atol=1e-10)


def test_each_method_has_a_default_graph_and_records_its_distances(on_ranks):
    def work(group):
        ends = []
        for method in (gradwire.exact_diffusion, gradwire.gradient_tracking):
            distances, optimum = [], VALUES[:6].mean(0)
            arguments = group, lambda w: w - VALUES[group.rank], optimum * 0, 0.2, 120
            end = method(*arguments, optimum=optimum, distances=distances)
            assert (len(distances), distances[-1]) == (120, pytest.approx((end - optimum).norm()))
            ends.append(distances[-1])
        return max(ends)

    assert max(on_ranks(6, work)) < 1e-8


def test_methods_refuse_graphs_that_do_not_suit_them_and_pass_on_errors(on_ranks):
    def work(group):
        start = torch.zeros(2)
        group.set_topology(topology.exponential(4))
        with pytest.raises(ValueError, match=r"needs symmetric.*or gradient tracking on this one"):
            gradwire.exact_diffusion(group, torch.neg, start)
        group.set_topology(topology.ring(4))
        with pytest.raises(ValueError, match="every eigenvalue exceeds -1/3"):
            gradwire.exact_diffusion(group, torch.neg, start, lazy=False)
        with pytest.raises(ZeroDivisionError):
            gradwire.diffusion(group, lambda w: 1 / 0, start)
        with pytest.raises(ValueError, match=r"gradient has shape \[\]"):
            gradwire.diffusion(group, torch.sum, start)
        group.set_topology(networkx.DiGraph([(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)]))
        with pytest.raises(ValueError, match="needs doubly stochastic"):
            gradwire.gradient_tracking(group, torch.neg, start)
        group.set_topology(topology.complete(4))
        return gradwire.exact_diffusion(group, lambda w: w - group.rank, start, 1, 2, lazy=False)

    assert [end.tolist() for end in on_ranks(4, work)] == [[1.5, 1.5]] * 4
