"""Which tensors travel, and what becomes of the others."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

import gradwire
from gradwire import Auto, Dense, DistributedOptimizer
from tests.python.models import flat, noise, small_net, train


def with_base(seed=1):
    """The last layer trains, beside a large frozen tensor and some that no exchange could carry."""
    net = small_net()
    net.base = nn.Parameter(noise(seed, 100_000), requires_grad=False)
    net.eight_bit = nn.Parameter(noise(2, 64).to(torch.float8_e4m3fn), requires_grad=False)
    net.register_buffer("graph", torch.eye(4).to_sparse())
    net[0].requires_grad_(False)
    return net


def wrap(net, group, **options):
    options = options if "recipe" in options else {"compressor": Dense()} | options
    return DistributedOptimizer(SGD(net[2].parameters(), 0.1), net, group, **options)


def steps(net, optimizer, count=4, rank=0):
    for step in range(count):
        optimizer.zero_grad()
        net(noise(10 * step + rank, 4, 6)).square().mean().backward()
        optimizer.step()
    optimizer.finish()


@pytest.mark.parametrize("options", [{}, {"recipe": Auto(ratio=1)}])
def test_local_frozen_tensors_are_not_sent_stored_or_written(
    on_ranks, shared_server, tmp_path, options
):
    def work(group):
        net = with_base()
        optimizer = wrap(net, group, frozen="local", **options)
        net.base.data.fill_(group.rank)
        steps(net, optimizer, rank=group.rank)
        assert (net.base == group.rank).all()
        assert group.stats()["snapshot_bits_up"] < 8 * 1000
        torch.save(optimizer.state_dict(), path := tmp_path / f"{group.rank}.pt")
        assert path.stat().st_size < 10_000
        return flat(net[2])

    job = f"adapter-{len(options)}"
    assert_close(*on_ranks(2, work, job), rtol=0, atol=0)
    shared_server.jobs("export", job, tmp_path / "out").succeeds()
    with safetensors.safe_open(tmp_path / "out", "pt") as export:
        assert (sorted(export.keys()), export.metadata()["format"]) == (
            ["2.bias", "2.weight"],
            "pt",
        )


def test_a_rank_with_another_base_is_refused_unless_the_base_may_differ(on_ranks):
    def work(group):
        wrap(with_base(), group, frozen="local")
        with pytest.raises(gradwire.Error, match='frozen tensor "base" differs'):
            wrap(with_base(seed=2), group, frozen="local")
        for seed in (1, 2):
            wrap(with_base(seed), group, frozen="local", roles={"ba*": "local"}, name="other")

    on_ranks(1, work)


def test_roles_are_shown_and_can_be_chosen(group):
    net = nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 3)
    )
    statistics = [f"1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")]
    trained = {"2.weight": "compressed", "2.bias": "compressed"}
    assert wrap(net, group).roles() == trained | {"0.weight": "compressed"} | dict.fromkeys(
        statistics, "lossless"
    )
    assert wrap(net, group, frozen="local", name="b").roles() == trained | {
        "0.weight": "frozen"
    } | dict.fromkeys(statistics, "local")
    chosen = wrap(
        net, group, frozen="local", roles={"1.*": "lossless", "2.bias": "local"}, name="c"
    )
    assert [chosen.roles()[name] for name in (statistics[0], "2.bias")] == ["lossless", "local"]


def test_a_local_head_is_each_ranks_own_and_a_lossless_one_is_not_compressed(on_ranks):
    def work(group, role):
        net = small_net()
        sgd = SGD(net.parameters(), 0.1)
        optimizer = DistributedOptimizer(sgd, net, group, gradwire.STC(0.01), roles={"2.*": role})
        train(net, optimizer, range(1), group.rank, 2)
        return flat(net[0]), flat(net[2])

    (body, head), (other_body, other_head) = on_ranks(2, lambda group: work(group, "local"))
    assert torch.equal(body, other_body)
    assert not torch.equal(head, other_head)
    assert_close(on_ranks(2, lambda group: work(group, "lossless"))[0][1], (head + other_head) / 2)


def test_counts_cover_only_what_trains(group):
    net = with_base()
    steps(net, wrap(net, group), count=3)
    assert group.stats()["dense_bits_up"] == 3 * 32 * len(flat(net[2]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"frozen": "yes"}, "frozen must be one of .'shared', 'local'., not 'yes'"),
        ({"roles": {"head.*": "local"}}, "matches no tensor"),
        ({"roles": {"base": "gone"}}, "a role must be one of"),
        ({"roles": ["base"]}, "roles must be a dict"),
        ({"roles": {"eight_bit": "lossless"}}, "eight_bit is a tensor of float8_e4m3fn"),
    ],
)
def test_a_bad_choice_is_named(group, options, cause):
    with pytest.raises(gradwire.ArgumentError, match=cause):
        wrap(with_base(), group, **options)


def test_a_local_tensor_cannot_start_training_and_a_parameter_cannot_be_replaced(group):
    net = with_base()
    optimizer = wrap(net, group, frozen="local")
    with pytest.raises(gradwire.ArgumentError, match=r"'0\.weight', which was not shared.*roles="):
        optimizer.add_param_group({"params": net[0].weight})
    net[2].bias.data = torch.zeros(4)
    with pytest.raises(gradwire.ArgumentError, match=r"'2\.bias'.*changed its shape"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"compressor": Dense()}, {"recipe": Auto(ratio=1)}])
def test_observers_whose_buffers_change_shape_become_local(on_ranks, options):
    from torch.ao import quantization

    def work(group):
        net = nn.Sequential(quantization.QuantStub(), small_net())
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(net, inplace=True)
        optimizer = DistributedOptimizer(SGD(net.parameters(), 0.1), net, group, **options)
        steps(net, optimizer, rank=group.rank)
        assert optimizer.roles()["1.0.weight_fake_quant.scale"] == "local"
        return flat(net)

    first, second = on_ranks(2, work)
    assert torch.equal(first, second)
    assert not torch.equal(first, flat(small_net()))


def test_a_compiled_model_trains_and_is_exported_under_its_own_names(
    on_ranks, shared_server, tmp_path
):
    def work(group):
        net = torch.compile(small_net(), backend="aot_eager")
        return train(
            net, DistributedOptimizer(SGD(net.parameters(), 0.1), net, group, Dense()), range(3)
        )

    trained = on_ranks(1, work, "compiled")[0]
    shared_server.jobs("export", "compiled", tmp_path / "out").succeeds()
    (net := small_net()).load_state_dict(safetensors.torch.load_file(tmp_path / "out"))
    assert torch.equal(flat(net), trained)
    assert_close(trained, train(net := small_net(), SGD(net.parameters(), 0.1), range(3)))


def test_our_own_variables_come_before_a_launchers(shared_server, monkeypatch):
    for name, value in {
        "RANK": 0,
        "WORLD_SIZE": 8,
        "GRADWIRE_RANK": 1,
        "GRADWIRE_WORLD_SIZE": 2,
    }.items():
        monkeypatch.setenv(name, str(value))
    with gradwire.connect(shared_server.address, "variables") as group:
        assert (group.rank, group.world_size) == (1, 2)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        *((t, {"recipe": Auto(ratio=100)}) for t in (torch.bfloat16, torch.half)),
    ],
)
def test_first_weights_travel_in_their_own_type(on_ranks, dtype, options):
    def work(group):
        net = nn.ParameterList([noise(0, 200_000).to(dtype)])
        optimizer = DistributedOptimizer(SGD(net.parameters(), 0.1), net, group, **options)
        for step in range(3):
            net[0].grad = noise(step, 200_000).to(dtype)
            optimizer.step()
        optimizer.finish()
        return group.stats()["snapshot_bits_up"] / 200_000

    assert 16 <= on_ranks(1, work)[0] < 22
