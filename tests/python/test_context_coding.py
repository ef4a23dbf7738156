"""coding="context": the same tensors and the same training, in fewer bytes."""

from pathlib import Path

import pytest
import torch

import gradwire
from tests.python.models import Vector, noise
from tests.support.cluster import agreed_hash
from tests.support.context_decoder import decode_payload, payload_of
from tests.support.link import Link

GOLDEN = Path(__file__).parents[1] / "data" / "payload-2"
COMPRESSORS = [
    gradwire.STC(0.02),
    gradwire.STC(0.4),
    gradwire.SignSGD(),
    *(gradwire.DGC(0.05, value_bits=bits) for bits in (2, 16, 32)),
]


def gradient(seed, *shape):
    """Of a layer on a few examples, whose rows and columns have scales of their own."""
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    outputs = noise(seed, rows, 3) * noise(seed + 1, rows, 1).exp()
    return (outputs @ (noise(seed + 2, 3, columns) * noise(seed + 3, 1, columns).exp())).view(shape)


def entries_of(tensor):
    flat = tensor.flatten()
    return {index: flat[index].item() for index in flat.nonzero().flatten().tolist()}


@pytest.mark.parametrize("shape", [(90, 70), (40, 12, 3, 3), (1000, 24), (4, 3000)], ids=str)
@pytest.mark.parametrize("compressor", COMPRESSORS, ids=str)
def test_both_decoders_give_the_golomb_forms_tensor_from_fewer_bytes(compressor, shape):
    tensor = gradient(1, *shape)
    golomb, coded = (gradwire.encode(tensor, compressor, coding=c) for c in ("golomb", "context"))
    assert len(coded) < len(golomb)
    assert torch.equal(gradwire.decode(coded), gradwire.decode(golomb))
    assert decode_payload(payload_of(coded), shape) == entries_of(gradwire.decode(golomb))


def test_both_decoders_agree_where_old_hits_fade_and_without_columns():
    for tensor in (gradient(1, 9000, 16), gradient(1, 100, 90).flatten()):
        coded = gradwire.encode(tensor, gradwire.STC(0.05), coding="context")
        assert decode_payload(payload_of(coded), tensor.shape) == entries_of(gradwire.decode(coded))


def test_the_second_decoder_reads_the_golden_files():
    paths = list(GOLDEN.glob("*.tensor"))
    assert len(paths) == 7
    for path in paths:
        stored = path.read_bytes()
        assert payload_of(stored) == path.with_suffix(".bin").read_bytes()
        assert decode_payload(payload_of(stored), (48, 80)) == entries_of(gradwire.decode(stored))


@pytest.mark.parametrize("shape", [(), (0,), (5, 0), (7,), (300, 200)], ids=str)
def test_no_tensor_grows(shape):
    for compressor in (*COMPRESSORS, gradwire.Dense()):
        golomb = gradwire.encode(noise(0, *shape), compressor)
        coded = gradwire.encode(noise(0, *shape), compressor, coding="context")
        assert len(coded) <= len(golomb)
        assert torch.equal(gradwire.decode(coded), gradwire.decode(golomb))


def test_error_feedback_sends_the_same_and_an_unknown_coding_is_named():
    update = gradient(0, 60, 60)
    plain, coded = (
        gradwire.ErrorFeedback(COMPRESSORS[0], update, c) for c in ("golomb", "context")
    )
    for _ in range(3):
        long, short = plain.encode(update), coded.encode(update)
        assert len(short) < len(long)
        assert torch.equal(gradwire.decode(short), gradwire.decode(long))
    with pytest.raises(ValueError, match=r"coding must be one of .*'huffman'"):
        gradwire.encode(update, COMPRESSORS[0], coding="huffman")


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=str)
def test_training_has_the_same_bits_whichever_ranks_ask_for_it(on_ranks, compressor):
    def run(*codings):
        def work(group):
            vector = Vector(group, torch.zeros(80, 60), compressor, coding=codings[group.rank])
            for step in range(6):
                vector.step(gradient(step + 10 * group.rank, 80, 60))
            return vector.values, group.stats()

        return on_ranks(2, work)

    (expected, plain), _ = run("golomb", "golomb")
    (first, coded), (second, mixed) = run("context", "golomb")
    assert torch.equal(first, expected)
    assert torch.equal(second, expected)
    assert coded["entropy_bits_up"] == plain["entropy_bits_up"]
    assert coded["payload_bits_up"] < plain["payload_bits_up"]
    assert coded["payload_bits_down"] == mixed["payload_bits_down"] <= plain["payload_bits_down"]


def test_a_follower_and_a_late_worker_catch_up_by_coded_results(server):
    def run(job, coding):
        options = {"min_workers": 1, "straggler_seconds": 0}
        with gradwire.connect(server.address, job, 0, 2, **options) as group:
            vector = Vector(group, torch.zeros(80, 60), gradwire.STC(0.02), coding=coding)
            followed = torch.nn.ParameterList([torch.zeros(80, 60)])
            follower = gradwire.Follower(followed, server.address, job=job)
            follower.pull()
            for step in range(5):
                vector.step(gradient(step, 80, 60))
            follower.pull(5)
            with gradwire.connect(server.address, job, 1, 2, **options) as late:
                caught_up = Vector(late, torch.zeros(80, 60), gradwire.STC(0.02)).values
                assert torch.equal(caught_up, vector.values)
                assert torch.equal(followed[0], vector.values)
                return follower.stats()["payload_bits_down"], late.stats()["catch_up_bits"]

    for short, long in zip(run("a", "context"), run("b", "golomb"), strict=True):
        assert 0 < short < 0.9 * long


def test_the_worker_keeps_its_hash_through_a_crash_and_goes_below_the_bound(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    options = {"rounds": 400, "density": 0.01}
    expected = agreed_hash(cluster.workers(server, 2, job="golomb", **options))
    workers = cluster.workers(server, 2, coding="context", **options)
    server.await_round(20)
    server.process.kill()
    server.start()
    assert agreed_hash(workers) == expected
    assert workers[0].summary()["reconnects"] >= 1
    for way in ("up", "down"):
        bits = workers[0].summary()[way]
        assert bits["payload_bits"] < bits["entropy_bits"]


def test_auto_with_a_high_ratio_spends_the_saving_on_density(on_ranks):
    def run(**options):
        def work(group):
            model = torch.nn.ParameterList([torch.zeros(300, 400)])
            inner = torch.optim.SGD(model.parameters(), lr=1)
            optimizer = gradwire.DistributedOptimizer(inner, model, group, **options)
            for step in range(60):
                model[0].grad = gradient(step % 3, 300, 400)
                optimizer.step()
            plan = optimizer.plan
            optimizer.finish()
            return plan, max(group.stats()[f"round_bits_{way}"] for way in ("up", "down"))

        return on_ranks(1, work)[0]

    coded, bits = run(recipe=gradwire.Auto(ratio=500))
    plain, _ = run(recipe=gradwire.Auto(ratio=500), coding="golomb")
    assert (coded.coding, plain.coding) == ("context", "golomb")
    assert coded.density > 1.2 * plain.density
    assert bits <= 60 * 32 * 300 * 400 / 500
    assert run(recipe=gradwire.Auto(ratio=50))[0].coding == "golomb"


def test_auto_chooses_it_on_a_slow_link(server):
    with Link(server, mbit=1) as link, gradwire.connect(link.address, "test", 0, 1) as group:
        model = torch.nn.ParameterList([torch.zeros(100, 200)])
        inner = torch.optim.SGD(model.parameters(), lr=1)
        recipe = gradwire.Auto(max_lag_steps=8)
        optimizer = gradwire.DistributedOptimizer(inner, model, group, recipe=recipe)
        chosen = set()
        for step in range(100):
            model[0].grad = gradient(step % 3, 100, 200)
            optimizer.step()
            chosen.add(optimizer.plan and optimizer.plan.coding)
        assert {"golomb", "context"} <= chosen
