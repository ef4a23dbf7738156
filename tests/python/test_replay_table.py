"""Limits, sampling, passes and recovery of a replay table."""

import collections
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradwire
from tests.python.experience import batch_of, contents, numbers_in
from tests.support.cluster import Server, wait_until
from tests.support.relay import Relay


def test_the_oldest_items_go_at_a_limit_that_the_first_worker_fixes(group):
    learner = gradwire.ReplayBuffer(group, "table")
    actor = gradwire.ReplayBuffer(group, "table", limit=3)
    actor.append(batch_of(range(2)))
    learner.append(batch_of(range(2, 7)))
    assert contents(learner) == [4, 5, 6]
    assert learner.stats().items() >= {"limit": 3, "appended": 7, "evicted": 4}.items()
    with pytest.raises(gradwire.Error, match="limit is 0, but the table's is 3"):
        gradwire.ReplayBuffer(group, "table", limit=-1)
    with pytest.raises(ValueError, match="over the table's limit of 3"):
        learner.sample(4)


def test_samples_are_distinct_uniform_and_repeatable(group):
    buffer, again = (gradwire.ReplayBuffer(group, "table", 5, seed=1) for _ in range(2))
    buffer.append(batch_of(range(20)))
    samples = [numbers_in(buffer.sample()) for _ in range(800)]
    assert all(len(set(sample)) == 5 for sample in samples)
    assert [numbers_in(again.sample()) for _ in range(3)] == samples[:3]
    for place in range(5):
        counts = collections.Counter(sample[place] for sample in samples)
        # Chi-squared with 19 degrees of freedom exceeds 50.8 once in 10,000.
        assert sum((counts[item] - 40) ** 2 / 40 for item in range(20)) < 50.8
    assert len(buffer) == 20


def test_priorities_set_the_frequencies_and_the_weights(group):
    buffer = gradwire.ReplayBuffer(group, "table", 4, limit=4, seed=0)
    buffer.append(batch_of(range(4)), priorities=[9, 1, 0, 5])
    buffer.update_priorities(torch.tensor([0, 3, 99]), torch.tensor([1.0, 4.0, 7.0]))
    buffer.append(batch_of([4]))
    counts = collections.Counter()
    for _ in range(500):
        batch, ids, weights = buffer.sample_by_priority(beta=0.5)
        assert numbers_in(batch) == ids.tolist()
        assert weights.tolist() == [1 if number == 1 else 0.5 for number in ids]
        counts.update(ids.tolist())
    assert counts == pytest.approx({1: 2000 / 9, 3: 8000 / 9, 4: 8000 / 9}, abs=70)
    for bad in ([-1], [torch.nan], [1, 2]):
        with pytest.raises(ValueError, match="priorities"):
            buffer.update_priorities([1], bad)


def test_a_sample_waits_for_items_or_says_how_many_there_are(shared_server, group):
    buffer = gradwire.ReplayBuffer(group, "awaited", 4)
    with pytest.raises(gradwire.Timeout, match="holds 0 items, and the sample needs 4"):
        buffer.sample(timeout=0)
    buffer.append(batch_of(range(3)))
    with pytest.raises(gradwire.Timeout, match="holds 3 items"):
        buffer.sample(timeout=0.1)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(buffer.sample)
        wait_until(lambda: buffer.stats()["waits"] == 3)
        assert shared_server.metric("gradwire_replay_waiting_samples", table="awaited") == 1
        buffer.append(batch_of([3]))
        assert sorted(numbers_in(waiting.result())) == [0, 1, 2, 3]


def test_learners_share_a_pass_without_overlap_while_actors_append(group):
    learners = [gradwire.ReplayBuffer(group, "table", 4) for _ in range(3)]
    learners[0].append(batch_of(range(25)))
    orders = []
    for size in (25, 28):
        passes = []
        for rank, learner in enumerate(learners):
            passes.append([numbers_in(batch) for batch in learner.shuffled_pass(rank, 3)])
            learner.append(batch_of([len(learner)]))
        assert [len(batches) for batches in passes] == [3, 3, 3]
        orders.append([number for batches in passes for batch in batches for number in batch])
        assert sorted(orders[-1]) == list(range(size)) != orders[-1]


def test_memory_levels_off_under_the_byte_limit_with_many_writers_and_a_slow_reader(server):
    capacity = 16 << 20
    batch = batch_of([1], raw_images=[bytes(1 << 18)])
    with gradwire.connect(server.address, "test", 0, 1) as group, ThreadPoolExecutor(4) as threads:
        buffer = gradwire.ReplayBuffer(group, "table", limit_bytes=capacity)
        resident = []
        for _ in range(20):
            list(threads.map(buffer.append, [batch] * 64))
            buffer.sample()
            assert 0.95 * capacity < buffer.stats()["bytes"] <= capacity
            resident.append(1024 * server.process.status_field("VmRSS"))
    assert max(resident) - resident[2] < 1.5 * capacity
    assert server.metric("gradwire_replay_evicted_items_total") == 20 * 64 - 63
    for direction in ("up", "down"):
        counted = server.metric("gradwire_wire_bits_total", kind="replay", direction=direction)
        assert counted == group.stats()[f"replay_bits_{direction}"]


def test_the_servers_limits_refuse_and_name_their_flags(cluster):
    limits = {"max_item_bytes": 3000, "max_batch_bytes": 5000, "max_replay_bytes": 9000}
    server = cluster.server(max_tables=1, **limits)
    with gradwire.connect(server.address, "test", 0, 1) as group:
        buffer = gradwire.ReplayBuffer(group, "table")
        for _ in range(3):
            buffer.append(batch_of([1], labels=[bytes(2000)]))
        for call, flag in [
            (lambda: buffer.append(batch_of([1], labels=[bytes(3000)])), "item-bytes"),
            (lambda: buffer.append(batch_of(range(40))), "batch-bytes"),
            (lambda: buffer.sample(3), "batch-bytes"),
            (lambda: buffer.append(batch_of([1], labels=[bytes(2000)])), "replay-bytes"),
            (lambda: gradwire.ReplayBuffer(group, "another"), "tables"),
        ]:
            with pytest.raises(gradwire.Error, match=f"--max-{flag}"):
                call()
        assert len(buffer) == 3


def test_an_append_whose_answer_is_lost_is_applied_once(server):
    with Relay(server.address) as relay, gradwire.connect(relay.address, "test", 0, 1) as group:
        buffer = gradwire.ReplayBuffer(group, "table")
        for number in range(3):
            relay.drop_reply_to_next_request_over(2000)
            buffer.append(batch_of([number], labels=[bytes(2000)]))
        assert contents(buffer) == [0, 1, 2]
        assert group.stats()["replay_bits_up"] > 8 * 6 * 2000


def snapshot_of(buffer):
    batch = buffer.collate(buffer)
    drawn = gradwire.ReplayBuffer(buffer._group, "table", seed=0).sample_by_priority(4)
    return numbers_in(batch), batch["advantages"].tolist(), drawn[1].tolist(), drawn[2].tolist()


def test_everything_acknowledged_survives_kill_9_and_the_disk_stays_bounded(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    with gradwire.connect(server.address, "test", 0, 1) as group:
        buffer = gradwire.ReplayBuffer(group, "table", 4, limit=10)
        for wave in range(4):
            for step in range(40 * wave + 3):
                first = buffer.append(batch_of([step, wave, 7], labels=[bytes(50_000)] * 3))
                buffer.update_priorities([first + 1], [step + 0.5])
                if step % 2:
                    buffer.normalize()
            begun = [numbers_in(batch) for batch in buffer.shuffled_pass(0, 2)]
            before = snapshot_of(buffer)
            server.process.kill()
            server.start()
            assert snapshot_of(buffer) == before
            rest = [numbers_in(batch) for batch in buffer.shuffled_pass(1, 2)]
            assert sorted(n for batch in begun + rest for n in batch) == sorted(before[0])
        assert 0 < sum(file.stat().st_size for file in tmp_path.glob("state/*.tables.db*")) < 12e6
        buffer.clear()
        server.process.kill()
        server.start()
        with pytest.raises(gradwire.Timeout, match="holds 0 items"):
            buffer.sample(timeout=0)


def test_appends_that_race_with_kills_each_land_once(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state", durability="process")
    with gradwire.connect(server.address, "test", 0, 1) as group, ThreadPoolExecutor(3) as threads:
        buffer = gradwire.ReplayBuffer(group, "table")
        appends = threads.map(lambda number: buffer.append(batch_of([number])), range(1500))
        for _ in range(3):
            wait_until(lambda: buffer.stats()["appended"] > 50 or len(buffer) == 1500)
            server.process.kill()
            server.start()
        assert sorted(appends) == sorted(numbers_in(buffer.sample(1500))) == list(range(1500))


def test_restarting_a_job_empties_its_tables_and_ends_their_waits(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    with gradwire.connect(server.address, "test", 0, 1) as group, ThreadPoolExecutor() as threads:
        buffer = gradwire.ReplayBuffer(group, "table")
        buffer.append(batch_of([1]))
        waiting = threads.submit(buffer.sample)
        wait_until(lambda: buffer.stats()["waits"])
        server.jobs("restart", "test").succeeds()
        with pytest.raises(gradwire.Error, match="restarted"):
            waiting.result()
    server.process.kill()
    with gradwire.connect(server.start().address, "test", 0, 1) as group:
        assert len(gradwire.ReplayBuffer(group, "table")) == 0


@pytest.mark.parametrize("stored", ["tables-1", "tables-2"])
def test_a_stored_table_of_every_format_opens_and_damage_to_it_is_refused(
    cluster, tmp_path, stored
):
    state = shutil.copytree(Path(__file__).parents[1] / "data" / stored, tmp_path / "state")
    server = cluster.server(state_dir=state)
    with gradwire.connect(server.address, "kept", 0, 1) as group:
        batch = gradwire.ReplayBuffer(group, "table", limit=2).collate(
            gradwire.ReplayBuffer(group, "table")
        )
    assert (numbers_in(batch), batch["advantages"][:, 0].tolist()) == ([3, 5], [-1, 1])
    assert (batch["labels"], batch["info"]["reward"].tolist()) == (["three", b"five"], [0.5, 1.5])
    assert '"weighted": true' in server.jobs("show", "kept").succeeds().stdout
    server.stop()
    (database,) = state.glob("*.tables.db")
    database.write_bytes(database.read_bytes().replace(b"three", b"thrEe"))
    Server(cluster, state_dir=state).launch().fails_with('table "table": the state is damaged')
