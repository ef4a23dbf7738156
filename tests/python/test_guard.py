"""guard=: clipping, setting aside, and letting back. A Vector's step subtracts its gradient."""

import json

import pytest
import torch

import gradwire
from tests.python.models import Vector, noise, together
from tests.support.cluster import agreed_hash

SIZE = 100


@pytest.fixture
def sites(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    groups = [gradwire.connect(server.address, "test", rank, 4) for rank in range(4)]
    yield server, groups
    for group in groups:
        group.close()


def start(groups, compressor=None):
    return together(
        *(lambda g=g: Vector(g, torch.zeros(SIZE), compressor, guard=3.0) for g in groups)
    )


def step(vectors, *gradients):
    before = vectors[0].values
    together(*(lambda v=v, g=g: v.step(g) for v, g in zip(vectors, gradients, strict=True)))
    return before - vectors[0].values


def test_a_push_counts_for_three_usual_ones_and_then_for_nothing_until_it_recovers(sites, caplog):
    server, groups = sites
    vectors = start(groups)
    moves = [step(vectors, 1.0, 1.0, 1.0, 1000.0)[0].item() for _ in range(7)]
    assert moves == pytest.approx([1.5] * 4 + [1] * 3)
    assert server.metric("gradwire_clipped_pushes_total", rank=3) == 7
    assert server.metric("gradwire_clipped_pushes_total") == 7
    assert server.metric("gradwire_set_aside_workers") == 1
    assert [group.stats()["clipped_pushes"] for group in groups] == [0, 0, 0, 7]
    assert "clipped the push of rank 3 in round 1" in caplog.text
    assert "has set rank 3 aside from round 5" in caplog.text
    shown = json.loads(server.jobs("show", "test").succeeds().stdout)["sites"]
    assert [(site["clipped_pushes"], site["set_aside"]) for site in shown[2:]] == [
        (0, False),
        (7, True),
    ]

    server.process.kill()
    server.start()
    assert server.metric("gradwire_set_aside_workers") == 1
    moves = [step(vectors, 1.0, 1.0, 1.0, 2.0)[0].item() for _ in range(6)]
    assert moves == pytest.approx([1] * 4 + [1.25] * 2)
    assert "rank 3 count again" in caplog.text
    assert torch.equal(vectors[3].values, vectors[0].values)


def test_an_admin_lets_a_site_back_at_once(sites):
    server, groups = sites
    vectors = start(groups)
    server.jobs("readmit", "test", "--rank", "3").fails_with("is not set aside")
    for _ in range(5):
        step(vectors, 1.0, 1.0, 1.0, 1000.0)
    server.jobs("readmit", "test", "--rank", "3").succeeds()
    assert server.metric("gradwire_set_aside_workers") == 0
    assert step(vectors, 1.0, 1.0, 1.0, 2.0)[0] == pytest.approx(1.25)


@pytest.mark.parametrize(
    "compressor", [gradwire.STC(0.1), gradwire.DGC(0.1, warmup_rounds=0)], ids=str
)
def test_a_mended_site_is_not_kept_aside_by_what_its_residual_held(sites, compressor):
    server, groups = sites
    vectors = start(groups, compressor)
    for number in range(22):
        gradients = [noise(4 * number + rank, SIZE) for rank in range(4)]
        assert step(vectors, *gradients[:3], gradients[3] * (1e6 if number < 10 else 1)).norm() < 20
        assert server.metric("gradwire_set_aside_workers") == (4 <= number < 14)


def test_under_auto_a_mended_site_is_not_kept_aside_by_what_its_model_held(sites):
    server, groups = sites

    def work(group):
        model = torch.nn.ParameterList([torch.zeros(4000)])
        inner = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = gradwire.DistributedOptimizer(
            inner, model, group, recipe=gradwire.Auto(ratio=20), local_steps=1, guard=3.0
        )
        for number in range(60):
            broken = group.rank == 3 and number < 20
            model[0].grad = noise(4 * number + group.rank, 4000) * (1e6 if broken else 1)
            optimizer.step()
        return model[0].abs().max().item()

    assert max(together(*(lambda g=g: work(g) for g in groups))) < 100
    assert groups[3].stats()["clipped_pushes"] >= 5
    assert server.metric("gradwire_set_aside_workers") == 0


def test_a_new_site_does_not_inherit_the_strikes_of_its_rank(sites):
    server, groups = sites
    vectors = start(groups)
    for _ in range(5):
        step(vectors, 1.0, 1.0, 1.0, 1000.0)
    server.jobs("set", "test", "--remove-rank", "3").succeeds()
    assert "added rank 3" in server.jobs("set", "test", "--world-size", "4").succeeds().stdout
    groups[3].close()
    groups[3] = gradwire.connect(server.address, "test", 3, 4)
    vectors[3:] = start(groups[3:])
    assert step(vectors, 1.0, 1.0, 1.0, 2.0)[0] == pytest.approx(1.25)


def test_a_vote_is_not_scaled_by_one_sites_rate(sites):
    vectors = start(sites[1], gradwire.SignSGD())
    vectors[3].optimizer.param_groups[0]["lr"] = 1000
    assert step(vectors, 1.0, 1.0, 1.0, 1.0).tolist() == pytest.approx([1.5] * SIZE)


@pytest.mark.parametrize("recipe", [{}, {"recipe": gradwire.Auto(ratio=2)}], ids=["stc", "auto"])
def test_statistics_of_unnormalised_inputs_do_not_reach_the_other_sites(on_ranks, recipe):
    def work(group):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 40))
        inner = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer = gradwire.DistributedOptimizer(inner, model, group, guard=3.0, **recipe)
        for number in range(12):
            optimizer.zero_grad()
            model(
                noise(number, 32, 40) * (255 if group.rank == 2 else 1)
            ).square().mean().backward()
            optimizer.step()
        optimizer.finish()
        return model[0].running_var.max().item()

    assert max(on_ranks(3, work)) < 3


def test_the_setting_is_checked_and_must_agree(group):
    for guard in (1, -3, float("nan"), "3"):
        with pytest.raises(ValueError, match="guard"):
            Vector(group, torch.zeros(1), guard=guard)
    Vector(group, torch.zeros(1), guard=3)
    with pytest.raises(gradwire.Error, match="guard is 0, expected 3"):
        Vector(group, torch.zeros(1), guard=False)


def test_a_guarded_run_with_a_bad_site_ends_with_the_same_bits_after_crashes(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")

    def run(job, crashes):
        # The last rank is near the limit, so that it is set aside and let back again and again.
        options = {"job": job, "rounds": 200, "guard": 1.5, "quiet": True}
        workers = [
            cluster.worker(server, r, 3, lr=lr, **options) for r, lr in enumerate((0.1, 0.1, 0.16))
        ]
        for round_number in crashes:
            server.await_round(round_number, job)
            server.process.kill()
            server.start()
        assert 5 < workers[2].summary()["clipped_pushes"] < 200
        assert (workers[0].summary()["reconnects"] > 0) == bool(crashes)
        return agreed_hash(workers)

    assert run("calm", ()) == run("rough", (10, 60, 110))
