"""Publishing versions of a model, and following them or a training job."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradwire
from tests.python.models import noise, small_net, train
from tests.support.cluster import PATIENCE_SECONDS, Server, free_address, wait_until
from tests.support.link import Link
from tests.support.relay import Relay

BF16 = torch.bfloat16


def weights(seed=0, size=100_000):
    return {"wide": noise(seed, size) / 10, "still": noise(seed + 1, 3, 5)}


def nudge(tensors, seed, rate=3e-6):
    tensors["wide"].add_(noise(1000 + seed, *tensors["wide"].shape), alpha=rate)


def bits_of(tensors, dtype=None):
    tensors = tensors.state_dict() if isinstance(tensors, torch.nn.Module) else tensors
    converted = {
        name: t.to(dtype) if dtype and t.is_floating_point() else t for name, t in tensors.items()
    }
    return {
        name: t.detach().flatten().clone().view(torch.uint8).numpy().tobytes()
        for name, t in converted.items()
    }


def bytes_down(follower, kinds=("round", "snapshot", "control")):
    return sum(follower.stats()[f"{kind}_bits_down"] for kind in kinds) // 8


@pytest.fixture
def learner(server):
    with gradwire.connect(server.address, "test", 0, 1) as group:
        yield group


@pytest.fixture
def follow(server):
    with contextlib.ExitStack() as followers:
        yield lambda model, address=None, **options: followers.enter_context(
            gradwire.Follower(model, address or server.address, "test", **options)
        )


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.float64, None])
def test_a_follower_holds_the_publishers_bits_for_any_model(learner, follow, dtype):
    def odd_model(seed):
        model = torch.nn.Sequential(small_net(seed), torch.nn.BatchNorm1d(3), torch.nn.Linear(8, 3))
        model[2].weight = model[0][2].weight
        model.register_buffer("flags", noise(seed, 9) > 0)
        model.register_buffer("phases", noise(seed, 4).to(torch.complex128))
        model.register_buffer("strided", noise(seed, 4, 6).t())
        model.register_buffer("edges", torch.tensor([-torch.inf, -0.0, 1e-40, 3.4e38, seed]))
        model.register_buffer("nothing", torch.empty(0))
        model.register_buffer("own", torch.tensor(seed), persistent=False)
        return model

    model, copy = odd_model(0), odd_model(1)
    for tensor in copy.parameters():
        tensor.data = tensor.data.to(dtype or tensor.dtype)
    publisher, follower = gradwire.Publisher(learner, model, dtype), follow(copy)
    optimizer = torch.optim.AdamW(model.parameters())
    for version in (1, 2, 3):
        model[1](model[0](noise(version, 5, 6))).pow(3).sum().backward()
        optimizer.step()
        assert publisher.publish() == follower.pull(version) == follower.version == version
        rounded = bits_of(dict(model.named_parameters(remove_duplicate=False)), dtype)
        assert bits_of(copy) == bits_of(model) | rounded
    assert copy.own == 1


def test_a_small_step_takes_under_8_bits_a_changed_weight_and_names_its_tensors(learner, follow):
    own, copy = weights(size=2_000_000), weights(5, size=2_000_000)
    publisher, follower = gradwire.Publisher(learner, own, BF16), follow(copy)
    follower.pull(publisher.publish())
    assert follower.changed == ["wide", "still"]
    before, counted = own["wide"].to(BF16), bytes_down(follower)
    nudge(own, 0, 1e-6)
    follower.pull(publisher.publish())
    assert follower.changed == ["wide"]
    assert torch.equal(copy["wide"], own["wide"].to(BF16).float())
    assert 8 * (bytes_down(follower) - counted) < 8 * (before != own["wide"].to(BF16)).sum()
    follower.pull()
    assert follower.changed == []


def test_a_follower_gets_the_smaller_of_the_changes_and_the_whole(server, learner, follow):
    own, copies = weights(), [weights(5), weights(6)]
    publisher = gradwire.Publisher(learner, own, BF16)
    near, far = (follow(copy) for copy in copies)
    publisher.publish()
    near.pull(), far.pull()
    whole = bytes_down(far, ["snapshot"])
    for step in range(40):
        nudge(own, step, 1e-3)
        version = publisher.publish()
        if step % 4 == 3:
            assert near.pull() == version
    assert far.pull() == 41
    assert bits_of(copies[0], BF16) == bits_of(copies[1], BF16) == bits_of(own, BF16)
    assert bytes_down(near, ["snapshot"]) == whole
    assert bytes_down(far, ["round", "snapshot"]) < 2.01 * whole
    assert 1.5 * whole < server.metric("gradwire_published_bytes") <= 2 * whole
    counted = server.metric("gradwire_wire_bits_total", direction="down", kind="round")
    assert counted == near.stats()["round_bits_down"] + far.stats()["round_bits_down"]


def test_a_model_that_holds_an_earlier_version_downloads_only_the_changes(learner, follow):
    own, copy = weights(), weights()
    publisher = gradwire.Publisher(learner, own, BF16)
    for step in range(3):
        publisher.publish()
        nudge(own, step)
    follower = follow(copy)
    assert follower.pull(version=1) == 1
    assert follower.pull() == 3
    assert bytes_down(follower, ["snapshot"]) == 0
    with pytest.raises(gradwire.Error, match="version 2 is gone: the server has version 3"):
        follower.pull(version=2)
    assert follower.version == 3


def test_a_follower_may_start_before_the_server_and_makes_no_job(cluster):
    address, own, copy = free_address(), weights(), weights(5)
    with gradwire.Follower(copy, address, "test") as follower, ThreadPoolExecutor() as threads:
        with pytest.raises(gradwire.Timeout, match=address):
            follower.pull(timeout=0)
        pulled = threads.submit(follower.pull, 2)
        server = cluster.server(listen=address)
        wait_until(lambda: follower.stats()["control_bits_down"])
        assert server.metric("gradwire_jobs") == 0
        with gradwire.connect(address, "test", 0, 1) as group:
            publisher = gradwire.Publisher(group, own, BF16)
            publisher.publish(), nudge(own, 0), publisher.publish()
            assert pulled.result() == 2
            assert "published model: version 2, 1 following" in server.page("/")
    assert bits_of(copy, BF16) == bits_of(own, BF16)


def test_a_pull_that_fails_leaves_the_model_and_a_cut_transfer_resumes(server, follow):
    own, copy = weights(size=1_000_000), weights(5, size=1_000_000)
    with Link(server, 200, cut_after_bytes=700_000) as up, Link(server, 6) as down:
        with gradwire.connect(up.address, "test", 0, 1) as group:
            gradwire.Publisher(group, own, BF16).publish()
        assert 2e6 < up.delivered["up"] < 2.5e6
        follower, before = follow(copy, down.address), bits_of(copy)
        with ThreadPoolExecutor() as threads:
            pulled = threads.submit(follower.pull, timeout=0)
            wait_until(lambda: down.delivered["down"] > 5e5)
            down.swallow()
            with pytest.raises(gradwire.Timeout):
                pulled.result()
        assert (bits_of(copy), follower.version) == (before, None)
        assert follower.pull() == 1
        assert down.delivered["down"] < 2.2e6
    assert bits_of(copy, BF16) == bits_of(own, BF16)


def test_a_version_whose_answer_is_lost_is_published_once(server, follow):
    own = weights()
    with Relay(server.address) as relay, gradwire.connect(relay.address, "test", 0, 1) as group:
        publisher = gradwire.Publisher(group, own, BF16)
        for version in (1, 2, 3):
            nudge(own, version, 1e-4)
            relay.drop_reply_to_next_request_over(2000)
            assert publisher.publish() == version
    assert follow(weights(5)).pull() == 3


def test_versions_survive_kill_9_and_the_disk_stays_bounded(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state", durability="process")
    own, copy = weights(), weights(5)
    with (
        gradwire.connect(server.address, "test", 0, 1) as group,
        gradwire.Follower(copy, server.address, "test") as follower,
    ):
        publisher = gradwire.Publisher(group, own, BF16)
        follower.pull(publisher.publish())
        whole = bytes_down(follower, ["snapshot"])
        for step in range(150):
            nudge(own, step, 1e-3 if step < 120 else 1e-6)
            assert publisher.publish() == step + 2
            if step % 30 == 29:
                server.process.kill()
                server.start()
            if step % 2:
                assert follower.pull() == step + 2
        assert bits_of(copy, BF16) == bits_of(own, BF16)
        assert bytes_down(follower, ["snapshot"]) == whole
        sent = group.stats()["snapshot_bits_up"]
        assert gradwire.Publisher(group, own, BF16).publish() == 152
        assert group.stats()["snapshot_bits_up"] == sent
    server.stop()
    assert whole < sum(f.stat().st_size for f in tmp_path.glob("state/*.versions.db*")) < 6 * whole


def test_stored_versions_open_and_damage_to_them_is_refused(cluster, tmp_path):
    state = shutil.copytree(Path(__file__).parents[1] / "data" / "versions-2", tmp_path / "state")
    server = cluster.server(state_dir=state)
    copy = {"weight": torch.zeros(1000, dtype=BF16), "count": torch.tensor(0)}
    with gradwire.Follower(copy, server.address, "kept") as follower:
        assert follower.pull() == 3
    expected = torch.arange(1000.0) / 64
    expected[::10] += 2
    assert bits_of(copy) == bits_of({"weight": expected, "count": torch.tensor(2)}, BF16)
    server.stop()
    (database,) = state.glob("*.versions.db")
    database.write_bytes(database.read_bytes().replace(b"weight", b"weighT"))
    Server(cluster, state_dir=state).launch().fails_with('"model": the state is damaged')


def test_an_idle_publication_leaves_memory_and_comes_back_with_its_changes(cluster):
    server, own, copy = cluster.server(idle_seconds=0.1), weights(), weights()
    with gradwire.connect(server.address, "test", 0, 1) as group:
        publisher = gradwire.Publisher(group, own, BF16)
        publisher.publish(), nudge(own, 0), publisher.publish()
    wait_until(lambda: server.metric("gradwire_memory_bytes") == 0)
    with gradwire.Follower(copy, server.address, "test") as follower:
        assert (follower.pull(), bytes_down(follower, ["snapshot"])) == (2, 0)
    assert bits_of(copy, BF16) == bits_of(own, BF16)


def test_a_follower_outlasts_a_restart_of_its_job(server, follow):
    copy = weights(5)
    follower = follow(copy)
    for seed, versions in ((0, 3), (1, 1)):
        with gradwire.connect(server.address, "test", 0, 1) as group:
            publisher = gradwire.Publisher(group, weights(seed))
            assert [publisher.publish() for _ in range(versions)][-1] == follower.pull() == versions
        assert bits_of(copy, BF16) == bits_of(weights(seed), BF16)
        server.jobs("restart", "test").succeeds()


def test_in_the_background_the_model_changes_only_in_pull(learner, follow):
    own, copy = weights(), weights(5)
    follower, publisher = follow(copy, background=True), gradwire.Publisher(learner, own, BF16)
    with pytest.raises(gradwire.Timeout, match="waiting for version 1"):
        follower.pull(1, timeout=0.1)
    assert follower.pull(publisher.publish()) == 1
    before = bits_of(copy)
    nudge(own, 0), publisher.publish()
    wait_until(lambda: follower.stats()["rounds"] == 2)
    assert bits_of(copy) == before
    assert follower.pull(timeout=0) == 2
    assert bits_of(copy, BF16) == bits_of(own, BF16)
    follower.close()
    with pytest.raises(gradwire.Error, match="closed"):
        follower.pull(3)


def test_a_pull_undoes_what_other_code_wrote_to_the_model(learner, follow):
    own, copy = weights(), weights(5)
    publisher, follower = gradwire.Publisher(learner, own, BF16), follow(copy)
    follower.pull(publisher.publish())
    copy["wide"].zero_()
    follower.pull()
    assert bits_of(copy, BF16) == bits_of(own, BF16)
    copy["still"].data.zero_()
    nudge(own, 0)
    follower.pull(publisher.publish())
    assert bits_of(copy, BF16) == bits_of(own, BF16)


@pytest.mark.parametrize("background", [False, True])
def test_a_pull_without_news_mends_writes_that_pytorch_does_not_count(learner, follow, background):
    own = {
        "zero": torch.tensor([-0.0]),
        "whole": torch.arange(5),
        "complex": torch.tensor(1j),
        "small": torch.ones(3).to(torch.float8_e4m3fn),
        "long": torch.cat([torch.zeros(2_000_000), torch.ones(1)]),
    }
    nan = {"nan": torch.tensor(torch.nan)}
    copy = {name: torch.zeros_like(tensor) for name, tensor in (own | nan).items()}
    follower = follow(copy, background=background)
    follower.pull(gradwire.Publisher(learner, own | nan).publish())
    for name in own:
        copy[name].data.zero_()
    assert (follower.pull(), follower.changed) == (1, list(own))
    assert bits_of(copy) == bits_of(own | nan)


def test_ties_that_differ_from_the_publishers_are_filled_or_refused(learner, follow):
    def pair(seed, tied):
        model = torch.nn.ParameterList([noise(seed, 4), noise(seed + 1, 4)])
        model[1] = model[0 if tied else 1]
        return model

    gradwire.Publisher(learner, pair(0, True)).publish()
    follow(untied := pair(5, False), strict=False).pull()
    assert bits_of(untied) == bits_of(pair(0, True))
    gradwire.Publisher(learner, pair(0, False), name="untied").publish()
    with pytest.raises(ValueError, match="0 and 1 share their memory"):
        follow(pair(5, True).state_dict(), name="untied").pull()


def test_a_follower_of_an_adapter_has_the_jobs_base_or_raises(learner, follow):
    def adapted(seed):
        net = small_net(seed).bfloat16().float()
        net[0].requires_grad_(False)
        return net

    net = adapted(0)
    inner = torch.optim.SGD(net[2].parameters(), lr=0.1)
    optimizer = gradwire.DistributedOptimizer(inner, net, learner, gradwire.Dense(), frozen="local")
    train(net, optimizer, [0])
    follower = follow(copy := adapted(1))
    with pytest.raises(ValueError, match=r'frozen tensor "0\.weight" differs'):
        follower.pull()
    assert bits_of(copy) == bits_of(adapted(1))
    copy[0].load_state_dict(net[0].state_dict())
    assert (follower.pull(), bits_of(copy)) == (1, bits_of(net))
    copy[0].bias.data.zero_()
    with pytest.raises(ValueError, match=r'frozen tensor "0\.bias" differs'):
        follower.pull()

    assert follow(adapted(0).bfloat16()).pull() == 1
    adapter = dict(adapted(1)[2].named_parameters("2"))
    assert follow(adapter).pull() == 1
    with pytest.raises(ValueError, match="lacks the job's frozen tensor"):
        follow(adapter | dict(net[0].named_parameters("other"))).pull()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"still": torch.zeros(5, 3)}, r'"still" has the shape \[5, 3\] .* but \[3, 5\]'),
        ({"still": None}, 'has no tensor "still"'),
        ({"extra": torch.zeros(1)}, '"extra" that is not published'),
        ({"still": torch.zeros(3, 5).half()}, '"still" is published as bfloat16, .* float16'),
    ],
)
def test_another_model_is_refused_by_its_tensor(learner, follow, change, cause, background):
    gradwire.Publisher(learner, weights(), BF16).publish()
    other = {name: t for name, t in (weights(5) | change).items() if t is not None}
    before = bits_of(other)
    with pytest.raises(ValueError, match=cause):
        follow(other, background=background).pull()
    assert bits_of(other) == before


def test_a_publisher_refuses_another_model_and_goes_on(learner, follow):
    own = weights()
    publisher = gradwire.Publisher(learner, own, BF16)
    with pytest.raises(gradwire.Error, match=r'"wide" as bfloat16 \[7\] where'):
        gradwire.Publisher(learner, weights(size=7), BF16)
    with pytest.raises(gradwire.Timeout, match="nothing has been published"):
        follow(weights()).pull(timeout=0)
    still, own["still"] = own["still"], torch.zeros(2)
    with pytest.raises(ValueError, match=r'"still" is float32 \[2\]'):
        publisher.publish()
    own["still"] = still
    assert publisher.publish() == 1
    with pytest.raises(gradwire.Timeout, match="version 2; the newest is 1"):
        follow(weights()).pull(2, timeout=0.1)
    larger = weights(5) | {"extra": torch.ones(1)}
    assert (follow(larger, strict=False).pull(), larger["extra"]) == (1, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"compressor": gradwire.STC(0.1)},
        {"compressor": gradwire.Dense()},
        {"recipe": gradwire.Auto()},
    ],
)
def test_a_follower_that_starts_first_follows_training_and_never_seeds_it(server, follow, options):
    def trained(job, after_step):
        with gradwire.connect(server.address, job, 0, 1) as group:
            net = small_net()
            inner = torch.optim.SGD(net.parameters(), lr=0.1)
            optimizer = gradwire.DistributedOptimizer(inner, net, group, **options)
            for step in range(6):
                train(net, optimizer, [step])
                after_step()
            optimizer.finish()
        return net

    copy = small_net(9)
    follower = follow(copy)
    with pytest.raises(gradwire.Timeout):
        follower.pull(timeout=0)
    net = trained("test", follower.pull)
    assert follower.pull() == server.metric("gradwire_rounds_total") > 0
    assert bits_of(copy) == bits_of(net)
    if "compressor" in options:
        assert bits_of(net) == bits_of(trained("unfollowed", lambda: None))
        assert follower.stats()["snapshot_bits_down"] < 1.5 * 32 * 83
    server.jobs("restart", "test").succeeds()
    with gradwire.connect(server.address, "test", 0, 1) as group:
        net = small_net(3)
        gradwire.DistributedOptimizer(torch.optim.SGD(net.parameters()), net, group).sync()
        assert (follower.pull(), bits_of(copy)) == (0, bits_of(net))
        assert follower.pull(gradwire.Publisher(group, small_net(4), None).publish()) == 1
        assert bits_of(copy) == bits_of(small_net(4))


def test_a_waiting_pull_in_the_background_wakes_after_a_rollback(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state", durability="process")
    net, copy = small_net(), small_net(1)
    with (
        gradwire.connect(server.address, "test", 0, 1) as group,
        gradwire.Follower(copy, server.address, "test", background=True, timeout=1e6) as follower,
        ThreadPoolExecutor() as threads,
        contextlib.closing(follower),
    ):
        inner = torch.optim.SGD(net.parameters(), lr=0.1)
        optimizer = gradwire.DistributedOptimizer(inner, net, group, gradwire.Dense())
        train(net, optimizer, range(20))
        follower.pull(20)
        server.jobs("rollback", "test", "--round", "0").succeeds()
        wait_until(lambda: follower.pull() == 0)
        pulled = threads.submit(follower.pull, 2)
        train(net, optimizer, range(4))
        assert 2 <= pulled.result(PATIENCE_SECONDS) < 20
