"""Taking groups, full tables that wait, fields of the user's own, and DataLoader's workers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradwire
from tests.python.experience import batch_of, contents, numbers_in
from tests.support.cluster import wait_until
from tests.support.link import Link
from tests.support.relay import Relay


def test_groups_come_whole_oldest_first_and_once(group):
    buffer = gradwire.ReplayBuffer(group, "table")
    buffer.append(batch_of(range(5)), groups=torch.tensor([7, -2, 7, -2, 9]), version=3)
    buffer.append(batch_of([5, 6]), groups=[9, 9], version=4)
    buffer.append(batch_of([7, 8]))
    batch = buffer.take(groups=4)
    assert numbers_in(batch) == [0, 2, 1, 3, 4, 5, 6]
    assert {name: values.tolist() for name, values in batch["info"].items()} == {
        "group_id": [7, 7, -2, -2, 9, 9, 9],
        "group_index": [0, 0, 1, 1, 2, 3, 3],
        "policy_version": [3, 3, 3, 3, 3, 4, 4],
    }
    with pytest.raises(gradwire.Timeout, match="holds 2 groups, and the take needs 3"):
        buffer.take(3, timeout=0)
    with pytest.raises(ValueError, match="item 7 was appended without a version"):
        buffer.take(1, min_version=1)
    assert numbers_in(buffer.take()) == [7]
    buffer.append(batch_of([9, 10, 11]), groups=["a", "b", "a"])
    assert numbers_in(buffer.take(2)) == [8, 9, 11]


def test_stale_groups_are_dropped_wherever_they_lie_and_counted(server):
    with gradwire.connect(server.address, "test", 0, 1) as group:
        buffer = gradwire.ReplayBuffer(group, "table")
        for number, version in enumerate([1, 3, 1, 2, 0, 5]):
            buffer.append(batch_of([number] * 2), groups=[number] * 2, version=version)
        assert numbers_in(buffer.take(1, min_version=2)) == [1, 1]
        assert contents(buffer) == [3, 3, 5, 5]
        assert buffer.stats().items() >= {"groups": 2, "taken_groups": 1, "stale_groups": 3}.items()
        buffer.update_priorities([6, 7, 8, 11], [0, 0, 9, 0])
        assert buffer.sample_by_priority(3)[1].tolist() == [10] * 3
        assert sorted(n for batch in buffer.shuffled_pass() for n in numbers_in(batch)) == [
            3,
            3,
            5,
            5,
        ]
    assert server.metric("gradwire_replay_groups") == 2
    assert server.metric("gradwire_replay_stale_groups_total") == 3
    assert server.metric("gradwire_replay_staleness_versions_sum") == 5 - 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": [1, 2]}, "2 groups for 3 items"),
        ({"groups": []}, "groups is empty"),
        ({"groups": [0.5] * 3}, "groups must be a whole number"),
        ({"groups": [1] * 3}, "group 1 is over the table's limit"),
        ({"version": -1}, "version must be from 0"),
    ],
)
def test_bad_groups_are_refused_and_change_nothing(group, options, cause):
    buffer = gradwire.ReplayBuffer(group, "table", limit=2)
    buffer.append(batch_of([9]))
    with pytest.raises(ValueError, match=cause):
        buffer.append(batch_of(range(3)), **options)
    assert contents(buffer) == [9]


@pytest.mark.parametrize("version", [None, 1])
def test_a_group_in_two_appends_is_refused_while_the_table_holds_it(cluster, tmp_path, version):
    server = cluster.server(state_dir=tmp_path / "state", durability="process")
    with gradwire.connect(server.address, "test", 0, 1) as group:
        buffer = gradwire.ReplayBuffer(group, "table", limit=4)
        buffer.append(batch_of([0, 1, 2]), groups=["a", "b", "a"], version=version)
        server.process.kill()
        server.start()
        with pytest.raises(ValueError, match=r"already holds a group .* in one call"):
            buffer.append(batch_of([3, 4]), groups=["c", "a"], version=version)
        buffer.append(batch_of([5]), groups=["a"], version=2)
        assert numbers_in(buffer.take()) == [0, 2]
        buffer.append(batch_of([6, 7, 8]), groups=["a"] * 3, version=version)
        buffer.append(batch_of([9]), groups=["b"], version=version)
        assert numbers_in(buffer.take(2)) == [6, 7, 8, 9]


def test_a_limit_evicts_groups_whole(group):
    buffer = gradwire.ReplayBuffer(group, "table", limit=5)
    buffer.append(batch_of(range(6)), groups=[0, 0, 0, 1, 1, 2])
    assert contents(buffer) == [3, 4, 5]


def test_a_full_table_makes_actors_wait_and_stale_groups_do_not_block_it(group):
    buffer = gradwire.ReplayBuffer(group, "table", limit=4, when_full="wait")
    with pytest.raises(gradwire.Error, match="when_full"):
        gradwire.ReplayBuffer(group, "table", when_full="evict")
    with pytest.raises(ValueError, match="could never fit"):
        buffer.append(batch_of(range(5)))
    buffer.append(batch_of([0, 1]), groups=[0, 0], version=2)
    buffer.append(batch_of([2, 3]), groups=[0, 0], version=1)
    with pytest.raises(gradwire.Timeout, match="the table is full"):
        buffer.append(batch_of([9]), timeout=0.1)
    with ThreadPoolExecutor() as threads:
        appended = threads.submit(buffer.append, batch_of([4, 5]), groups=[1, 1], version=2)
        assert numbers_in(buffer.take(2, min_version=2)) == [0, 1, 4, 5]
        assert appended.result() == 4
    assert buffer.stats()["evicted"] == 0


def test_a_take_whose_answer_is_lost_gets_the_same_groups(server):
    with Relay(server.address) as relay, gradwire.connect(relay.address, "test", 0, 1) as group:
        buffer = gradwire.ReplayBuffer(group, "table")
        buffer.append(batch_of(range(4), labels=[bytes(2000)] * 4))
        for number in range(4):
            relay.cut_at = [0]
            assert numbers_in(buffer.take()) == [number]
            assert not relay.cut_at
        wait_until(lambda: server.metric("gradwire_memory_bytes") == 0)


@pytest.mark.parametrize("upset", ["kill", "idle"])
def test_after_a_take_that_timed_out_the_next_gets_its_groups(cluster, tmp_path, upset):
    options = {"state_dir": tmp_path / "state"} if upset == "kill" else {"idle_seconds": 0.2}
    server = cluster.server(lease_seconds=1, **options)
    with Link(server) as link, gradwire.connect(link.address, "test", 0, 1, timeout=1) as group:
        buffer = gradwire.ReplayBuffer(group, "table")
        for number, version in enumerate([1, 1, 1, 0, 1]):
            batch = batch_of([number] * 2, labels=[bytes(300_000)] * 2)
            buffer.append(batch, groups=[number] * 2, version=version, timeout=30)
        assert numbers_in(buffer.take()) == [0, 0]
        link.cut_after_bytes = 100_000
        with pytest.raises(gradwire.Timeout):
            buffer.take(min_version=1, timeout=0)
        link.cut_after_bytes = None
        buffer.normalize()  # A change after which the log is compacted.
        link.down = True
        link.swallow()
        if upset == "kill":
            server.process.kill()
            server.start()
        wait_until(lambda: server.metric("gradwire_memory_bytes") == 0)
        link.down = False
        link.cut()
        assert [numbers_in(buffer.take(timeout=30)) for _ in range(3)] == [[1, 1], [2, 2], [4, 4]]
        assert len(buffer) == 0


def test_each_group_goes_to_one_learner_once_while_the_server_is_killed(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state", durability="process")
    with gradwire.connect(server.address, "test", 0, 1) as group, ThreadPoolExecutor(5) as threads:
        buffer = gradwire.ReplayBuffer(group, "table", limit=60, when_full="wait")
        taken = []

        def act(numbers):
            for number in numbers:
                batch = batch_of([number] * 3, labels=[bytes(5000)] * 3)
                buffer.append(batch, groups=[number] * 3, version=0 if number % 7 == 0 else 1)

        def learn():
            for _ in range(100):
                taken.append(numbers_in(buffer.take(2, min_version=1)))

        work = [threads.submit(act, range(start, 700, 2)) for start in range(2)]
        work += [threads.submit(learn) for _ in range(3)]
        for mark in sorted(random.Random(0).sample(range(280), 6)):
            wait_until(lambda mark=mark: len(taken) >= mark or any(w.done() for w in work[2:]))
            server.process.kill()
            server.start()
        [future.result() for future in work]
    assert all(batch == [batch[0]] * 3 + [batch[3]] * 3 for batch in taken)
    assert sorted(n for batch in taken for n in batch[::3]) == [n for n in range(700) if n % 7]


def test_advantages_are_normalised_within_each_group():
    rewards = torch.tensor([1.0, 5.0, 3.0, 7.0, 7.0, 2.0])
    groups = ["a", "b", "a", "c", "c", "a"]
    expected = torch.tensor([-1.0, 0.0, 1.0, 0.0, 0.0, 0.0])
    torch.testing.assert_close(gradwire.group_advantages(rewards, groups), expected)
    torch.testing.assert_close(gradwire.group_advantages(3 * rewards, groups), expected)
    unscaled = gradwire.group_advantages((3 * rewards).tolist(), groups, scale=False)
    torch.testing.assert_close(unscaled, 3 * expected)
    with pytest.raises(ValueError, match="5 groups for 6 rewards"):
        gradwire.group_advantages(rewards, groups[1:])
    with pytest.raises(ValueError, match="not finite"):
        gradwire.group_advantages([torch.nan], [0])


def conversations(side, shorter):
    """Tokens are their own numbers, and the odd ones after the first are actions."""
    rows = [range(11, 18), range(21, 25), range(32, 36)]
    pads = [([0] * (8 - len(row)), list(row)) for row in rows]
    tokens = torch.tensor([a + b if side == "left" else b + a for a, b in pads])
    acted = (tokens % 2 == 1) & (tokens % 10 != 1)
    return tokens, {
        "sequences": tokens,
        "attention_mask": tokens != 0,
        "action_mask": acted[:, shorter:],
        "advantages": tokens[:, shorter:].float(),
    }


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("shorter", [0, 1])
def test_masks_with_gaps_own_fields_and_info_stay_in_line_with_the_tokens(group, side, shorter):
    tokens, batch = conversations(side, shorter)
    kinds = {"top": "token", "ref": "action", "task": "item", "vector": "item"}
    vector = torch.arange(24).view(3, 8)
    batch |= {
        "top": tokens[..., None].repeat(1, 1, 2),
        "ref": -tokens[:, shorter:],
        "task": [4, 5, 6],
    }
    batch["info"] = {"by_token": tokens, "by_action": tokens[:, shorter:], "vector": vector}
    actor = gradwire.ReplayBuffer(group, "table", fields=kinds)
    actor.append(batch)
    collated = actor.collate(actor)
    actor.append(collated)
    for got in (collated, gradwire.ReplayBuffer(group, "table").take(3), actor.take(3)):
        sequences, mask = got["sequences"], got["action_mask"]
        assert mask.size(1) == sequences.size(1) - shorter
        actions = [13, 15, 17, 23, 33, 35]
        assert sequences[:, shorter:][mask].tolist() == got["advantages"][mask].tolist() == actions
        assert (-got["ref"][mask]).tolist() == got["info"]["by_action"][mask].tolist() == actions
        assert torch.equal(got["top"][..., 1], sequences)
        assert torch.equal(got["info"]["by_token"], sequences)
        assert (got["task"].tolist(), got["info"]["vector"].tolist()) == (
            [4, 5, 6],
            vector.tolist(),
        )


def test_own_fields_are_checked_as_the_built_in_ones_are(group):
    def append(kinds, **fields):
        gradwire.ReplayBuffer(group, "table", fields=kinds).append(batch_of([1], **fields))

    append({"own": "token"}, own=torch.ones(1, 6))
    for kinds, fields, cause in [
        ({}, {"own": torch.ones(1, 6)}, 'no field "own"; declare it'),
        ({"own": "token"}, {"own": torch.ones(1, 5)}, "own has 5 entries"),
        ({"own": "token"}, {}, "own is missing"),
        ({"own": "action"}, {"own": torch.ones(1, 3)}, "another kind"),
        ({"kl": "token"}, {}, "kl is built in"),
        ({"own": "row"}, {}, "field own must be one of"),
    ]:
        with pytest.raises(ValueError, match=cause):
            append(kinds, **fields)


def test_numbers_of_several_types_in_info_come_back_as_one_tensor(group):
    buffer = gradwire.ReplayBuffer(group, "table")
    for reward, seed in [
        (torch.tensor([0.5]), torch.tensor([2**60 + 1])),
        ([1.5], [True]),
        ([2], [3]),
    ]:
        buffer.append(batch_of([0], info={"reward": reward, "seed": seed}))
    info = buffer.take(3)["info"]
    assert (info["reward"].tolist(), info["seed"].tolist()) == ([0.5, 1.5, 2], [2**60 + 1, 1, 3])


def test_a_full_table_takes_an_append_that_does_not_grow_it(cluster):
    server = cluster.server(max_replay_bytes=35_000)
    with gradwire.connect(server.address, "test", 0, 1) as group:
        buffer = gradwire.ReplayBuffer(group, "table", limit=3)
        for first in (0, 3, 6):
            buffer.append(batch_of(range(first, first + 3), labels=[bytes(10_000)] * 3))
        assert contents(buffer) == [6, 7, 8]


@pytest.mark.parametrize("restarted", [(0, 1), (1,)])
def test_learners_share_their_passes_after_one_died_before_its_call(server, restarted):
    groups = [gradwire.connect(server.address, "test", rank, 2) for rank in range(2)]
    buffers = [gradwire.ReplayBuffer(group, "table", 2, limit=4) for group in groups]
    buffers[0].append(batch_of(range(4)))
    list(buffers[0].shuffled_pass())
    for rank in restarted:
        groups[rank].close()
        groups[rank] = gradwire.connect(server.address, "test", rank, 2)
        buffers[rank] = gradwire.ReplayBuffer(groups[rank], "table", 2)
    for numbers in (range(10, 14), range(20, 24)):
        buffers[0].append(batch_of(numbers))
        seen = [numbers_in(batch) for buffer in buffers[::-1] for batch in buffer.shuffled_pass()]
        assert sorted(seen[0] + seen[1]) == list(numbers)
    for group in groups:
        group.close()


def test_a_pass_is_refused_once_ranks_that_only_act_have_left_shares_unread(server):
    groups = [gradwire.connect(server.address, "test", rank, 3, timeout=1) for rank in range(3)]
    learner, actor, _ = (gradwire.ReplayBuffer(group, "table") for group in groups)
    actor.append(batch_of(range(6)))
    learner.shuffled_pass()
    with pytest.raises(gradwire.Timeout, match=r"rank 1, 2 never began .* shuffled_pass\(0, 1\)"):
        learner.shuffled_pass()
    assert sorted(numbers_in(*learner.shuffled_pass(0, 1))) == list(range(6))
    for group in groups:
        group.close()


def test_the_ranks_that_are_there_share_a_whole_pass_and_one_that_returns_falls_in(server):
    groups = [gradwire.connect(server.address, "test", rank, 3) for rank in range(3)]
    buffers = {rank: gradwire.ReplayBuffer(groups[rank], "table", limit=6) for rank in (2, 0)}

    def shares(first):
        buffers[0].append(batch_of(range(first, first + 6)))
        seen = [numbers_in(*buffer.shuffled_pass()) for buffer in buffers.values()]
        assert sorted(n for own in seen for n in own) == list(range(first, first + 6))
        return list(map(len, seen))

    groups[1].close()
    wait_until(lambda: server.metric("gradwire_live_workers") == 2)
    assert [shares(first) for first in (0, 10, 20)] == [[3, 3]] * 3
    groups[1] = gradwire.connect(server.address, "test", 1, 3)
    buffers = {1: gradwire.ReplayBuffer(groups[1], "table")} | buffers
    assert [shares(first) for first in (30, 40)] == [[2, 2, 2]] * 2
    for group in groups:
        group.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_workers_of_a_data_loader_read_a_table(group, start):
    buffer = gradwire.ReplayBuffer(group, "table")
    buffer.append(batch_of(range(10)))

    def loader(**options):
        return torch.utils.data.DataLoader(
            buffer, 4, collate_fn=buffer.collate, multiprocessing_context=start, **options
        )

    batches = [numbers_in(batch) for batch in loader(num_workers=2)]
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    with pytest.raises(gradwire.OutOfRange, match="index 10 is out of range"):
        list(loader(num_workers=1, sampler=[10]))
