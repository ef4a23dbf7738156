"""Splitting, trimming, collating and normalising, through a real server."""

import dataclasses

import numpy as np
import pytest
import torch

import gradwire
from tests.python.experience import batch_of, contents
from tests.support.reference import reference

(CASE,) = reference("replay")


def as_tensors(fields):
    return {k: as_tensors(v) if k == "info" else torch.tensor(v) for k, v in fields.items()}


def as_lists(item):
    return {name: value.tolist() for name, value in item.items() if name != "info"}


@pytest.fixture
def buffer(group):
    return gradwire.ReplayBuffer(group, "table", sample_batch_size=4)


def test_the_reference_batch_splits_collates_and_normalises_as_expected(buffer):
    buffer.append(as_tensors(CASE["batch"]))
    assert [as_lists(item) for item in buffer] == CASE["items"]
    assert as_lists(buffer[-1]) == CASE["items"][3]
    collated = buffer.collate(buffer)
    assert as_lists(collated) == CASE["collated"]
    assert collated["info"]["reward"].tolist() == CASE["batch"]["info"]["reward"]
    assert sorted(as_lists(buffer.sample())["sequences"]) == sorted(CASE["collated"]["sequences"])
    buffer.normalize("advantages")
    for item, expected in zip(buffer, CASE["normalized_advantages"], strict=True):
        assert item["advantages"].tolist() == pytest.approx(expected, abs=1e-5)


def test_padding_neither_travels_nor_is_stored(group, buffer):
    batch = batch_of(range(4), tokens=10_000)
    batch["attention_mask"][:, :-4] = 0
    buffer.append(batch)
    assert buffer.stats()["bytes"] < group.stats()["replay_bits_up"] / 8 < 1000


def test_holes_in_the_mask_stay_and_do_not_weigh(buffer):
    mask, advantages = torch.tensor([[1, 0, 1, 0]]), torch.tensor([[1.0, 100, 3, 7]])
    buffer.append(batch_of([0], actions=4, action_mask=mask, advantages=advantages))
    buffer.normalize()
    assert buffer[0]["advantages"].tolist() == [-1, 98, 1, 5]
    assert len(buffer[0]["sequences"]) == 6


@pytest.mark.parametrize("masked", [True, False])
def test_tokens_after_the_last_action_stay_unless_they_are_marked_as_padding(buffer, masked):
    tokens = torch.tensor([[0, 1, 2, 3, 4, 0], [5, 6, 7, 8, 9, 10]])
    returns = torch.tensor([[0, 0, 1.0, 0], [0, 0, 0, 2]])
    batch = {"sequences": tokens, "action_mask": torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0]])}
    buffer.append(batch | {"returns": returns, "attention_mask": tokens != 0 if masked else None})
    if masked:
        tokens[0], returns[0] = tokens[0].roll(1), returns[0].roll(1)
    got = buffer.collate(buffer)
    assert (got["sequences"].tolist(), got["returns"].tolist()) == (
        tokens.tolist(),
        returns.tolist(),
    )


def test_normalising_covers_all_writers_items(on_ranks):
    def work(group):
        buffer = gradwire.ReplayBuffer(group, "table")
        buffer.append(batch_of([1 + 2 * group.rank]))
        group.all_reduce(torch.zeros(1))
        if group.rank == 0:
            buffer.normalize()
            return sorted(item["advantages"][0].item() for item in buffer)

    assert on_ranks(2, work)[0] == [-1, 1]


def test_junk_in_the_padding_and_an_empty_response_leave_real_advantages_alone(buffer):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0]])
    advantages = torch.tensor([[1, 3, torch.nan], [1e30, torch.inf, 5]])
    attended = torch.cat([torch.ones_like(mask), mask], 1)
    buffer.append(
        batch_of([1, 2], attention_mask=attended, action_mask=mask, advantages=advantages)
    )
    buffer.normalize()
    assert buffer.collate(buffer)["advantages"].tolist() == [[-1, 1], [0, 0]]
    assert buffer[1]["advantages"].shape == (0,)


def test_undefined_entries_for_real_tokens_after_the_last_action_become_zero(buffer):
    junk = torch.tensor([[1, torch.nan, 3], [-torch.inf, 5, torch.nan]])
    mask = torch.tensor([[1, 0, 0], [0, 0, 0]])
    buffer.append(batch_of([1, 2], action_mask=mask, advantages=junk, returns=junk))
    got = buffer.collate(buffer)
    assert got["advantages"].tolist() == got["returns"].tolist() == [[1, 0, 3], [0, 5, 0]]
    assert junk[0, 1].isnan()


def test_constant_advantages_become_zero_and_no_weight_changes_nothing(group, buffer):
    buffer.normalize()
    buffer.append(batch_of([1, 2], advantages=torch.full((2, 3), 0.1)))
    buffer.normalize()
    assert buffer.collate(buffer)["advantages"].count_nonzero() == 0
    packed = gradwire.ReplayBuffer(group, "packed", packed=True)
    packed.append(batch_of([5], action_mask=torch.zeros(1, 3)))
    packed.normalize()
    assert packed[0]["advantages"].tolist() == [5, 5, 5]


def test_every_dtype_and_layout_survives(buffer):
    noise = torch.randint(0, 2, (2, 3, 16), dtype=torch.uint8)
    info = {name: noise.view(getattr(torch, name)) for name in gradwire._native.ELEMENT_TYPES}
    advantages = torch.randn(3, 2).bfloat16().T
    buffer.append(batch_of([1, 2], advantages=advantages, info=info))
    batch = buffer.collate(buffer)
    assert torch.equal(batch["advantages"], advantages)
    for name, tensor in batch["info"].items():
        assert tensor.dtype == info[name].dtype
        assert torch.equal(tensor.view(torch.uint8), noise)


def test_info_splits_what_has_the_batchs_length_and_repeats_the_rest(buffer):
    info = {"step": 7, "score": [0.1, 2], "tag": "a", "texts": ["é", "<b>"], "ok": [True, False]}
    info |= {"table": torch.arange(3), "array": np.array([1.5, 2.5], np.float32)}
    buffer.append(
        batch_of([1, 2], info=info, labels=["x", b"\xff"], raw_images=[[b"a", b"b"], None])
    )
    buffer.append(batch_of([3], info={"step": 8, "late": 1}))
    assert (buffer[1]["info"]["score"], buffer[1]["labels"]) == (2, b"\xff")
    batch = buffer.collate([buffer[0], buffer[1]])
    numeric = {k: v.tolist() for k, v in batch["info"].items() if torch.is_tensor(v)}
    assert numeric == {
        "step": [7, 7],
        "score": [0.1, 2],
        "ok": [True, False],
        "table": [[0, 1, 2]] * 2,
        "array": [1.5, 2.5],
    }
    assert (batch["info"]["tag"], batch["info"]["texts"]) == (["a", "a"], ["é", "<b>"])
    mixed = buffer.collate(buffer)
    assert mixed["raw_images"] == [[b"a", b"b"], None, None]
    assert (mixed["info"]["late"], mixed["info"]["step"].tolist()) == ([None, None, 1], [7, 7, 8])


GRIDS = torch.tensor([[1, 2, 2], [1, 1, 2], [2, 1, 1]])


@pytest.mark.parametrize(
    ("patches", "grids", "counts"),
    [
        ("pixel_values", "image_grid_thws", "image_num"),
        ("pixel_values_videos", "video_grid_thws", "video_num"),
    ],
)
@pytest.mark.parametrize("form", ["counts", "tensors", "numbers"])
def test_each_item_takes_the_patches_of_its_own_grids(buffer, patches, grids, counts, form):
    rows = torch.arange(16.0).view(8, 2)
    given = {
        "counts": {grids: GRIDS, "info": {counts: [2, 0, 1]}},
        "tensors": {grids: [GRIDS[:2], None, GRIDS[2:]]},
        "numbers": {grids: [GRIDS[:2].tolist(), [], GRIDS[2].tolist()]},
    }[form]
    buffer.append(batch_of(range(3), **{patches: rows}, **given))
    assert [len(item.get(patches, [])) for item in buffer] == [6, 0, 2]
    batch = buffer.collate([buffer[2], buffer[1], buffer[0]])
    assert torch.equal(batch[patches], rows.roll(2, 0))
    assert torch.equal(batch[grids], GRIDS.roll(1, 0))


def test_packed_items_are_kept_as_given_and_listed(group):
    buffer = gradwire.ReplayBuffer(group, "table", packed=True)
    sequences = [torch.tensor([0, 1, 2]), torch.tensor([3])]
    buffer.append(
        {"sequences": sequences, "action_mask": [torch.tensor([1, 0]), torch.tensor([1])]}
    )
    batch = buffer.collate(buffer)
    assert [row.tolist() for row in batch["sequences"]] == [[0, 1, 2], [3]]
    assert [row.tolist() for row in batch["action_mask"]] == [[1, 0], [1]]


def test_a_dataclass_goes_in_and_a_data_loader_reads_it_out(group):
    @dataclasses.dataclass
    class Experience:
        sequences: torch.Tensor
        values: torch.Tensor | None = None
        info: dict | None = None

    buffer = gradwire.ReplayBuffer(group, "table", device="meta")
    buffer.append(Experience(torch.arange(10).view(5, 2)))
    loader = torch.utils.data.DataLoader(buffer, 2, shuffle=True, collate_fn=buffer.collate)
    batches = [batch["sequences"] for batch in loader]
    assert [(len(batch), batch.is_meta) for batch in batches] == [(2, True), (2, True), (1, True)]
    assert buffer[0].keys() == {"sequences", "info"}


def test_items_own_their_bytes_and_large_batches_travel(buffer):
    rows = torch.randn(4 * 1500, 256)
    expected = rows.clone()
    grids = torch.tensor([[1, 30, 50]] * 4)
    buffer.append(batch_of(range(4), pixel_values=rows, image_grid_thws=grids))
    rows.zero_()
    buffer[0]["pixel_values"].zero_()
    batch = buffer.sample()
    order = batch["sequences"][:, 0]
    assert torch.equal(batch["pixel_values"].view(4, -1), expected.view(4, -1)[order])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"returns": torch.zeros(3, 3)}, "returns has a batch size of 3"),
        ({"returns": torch.zeros(2, 2)}, "returns has 2 entries"),
        ({"returns": torch.zeros(2, 3).half()}, "returns has dtype float16"),
        ({"returns": None}, "returns is missing"),
        ({"returns": torch.zeros(2)}, "returns has 1 entries"),
        ({"values": torch.zeros(2, 3)}, "values is not in the other items"),
        ({"sequences": None}, "sequences is missing"),
        ({"sequences": 5}, "sequences must be a tensor"),
        ({"rewards": torch.zeros(2)}, 'no field "rewards"'),
        ({"advantages": torch.tensor([[0, 0, 0], [0, torch.nan, 0]])}, "advantages has a value"),
        ({"action_mask": torch.full((2, 3), -1)}, "action_mask must hold"),
        ({"labels": ["one"]}, "labels has a batch size of 1"),
        ({"labels": [object(), 1]}, "labels holds a object"),
        ({"info": {"deep": [[[[[[[[[[[1]]]]]]]]]]]}}, "deep has lists"),
        ({"pixel_values": torch.zeros(5, 2)}, "pixel_values and image_grid_thws go together"),
        ({"pixel_values": torch.zeros(5, 2), "image_grid_thws": GRIDS[:2]}, "add up to 6 patch"),
        ({"pixel_values": torch.zeros(8, 2), "image_grid_thws": GRIDS}, "3 grids for 2 items"),
        ({"image_grid_thws": GRIDS, "info": {"image_num": [1, 1]}}, "image_num in info"),
        (
            {"pixel_values": torch.zeros(6, 2), "image_grid_thws": -GRIDS[:2]},
            "image_grid_thws must",
        ),
        ({"raw_images": [b"", bytes(5000)]}, "largest field is raw_images.*limit_bytes of 4000"),
    ],
)
def test_a_bad_batch_is_refused_whole_with_the_field_named(group, fields, cause):
    buffer = gradwire.ReplayBuffer(group, "table", limit_bytes=4000)
    buffer.append(batch_of([1]))
    with pytest.raises(ValueError, match=cause):
        buffer.append(batch_of([2, 3], **fields))
    buffer.append(batch_of([4]))
    assert contents(buffer) == [1, 4]


def test_large_patches_are_sampled_whole_and_stay_valid(buffer):
    # Rows of image patches and of video patches. Some items lack one kind, or both.
    for number, rows in enumerate([(300, 2), (0, 90), (0, 0), (1, 0)], 1):
        fields = {"labels": [f"item {number}"]}
        kinds = ("pixel_values", "image_grid_thws"), ("pixel_values_videos", "video_grid_thws")
        for count, (patches, grids), dtype in zip(rows, kinds, ("float", "half"), strict=True):
            if count:
                fields[patches] = torch.rand(count, 1001, dtype=getattr(torch, dtype))
                fields[grids] = torch.tensor([[1, 1, count]])
        buffer.append(batch_of([number], **fields))
    items = {item["labels"]: item for item in buffer}
    for batch in [buffer.sample() for _ in range(8)]:
        expected = buffer.collate([items[label] for label in batch["labels"]])
        for name in ("sequences", "pixel_values", "pixel_values_videos", "video_grid_thws"):
            torch.testing.assert_close(batch[name], expected[name], rtol=0, atol=0)


def test_only_advantages_are_normalised_and_clearing_frees_the_dtypes(buffer):
    buffer.append(batch_of([1, 3]))
    with pytest.raises(ValueError, match='not "returns"'):
        buffer.normalize("returns")
    assert buffer[1]["advantages"][0] == 3
    buffer.clear()
    assert buffer.append(batch_of([1], returns=torch.zeros(1, 3).half())) == 2
    with pytest.raises(IndexError, match="index -2 is out of range for a table of 1"):
        buffer[-2]
