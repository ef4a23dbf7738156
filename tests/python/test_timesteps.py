import pytest
import torch

import gradwire
from tests.support.reference import reference


@pytest.mark.parametrize("case", reference("timesteps"), ids=lambda case: case["world_size"])
def test_each_rank_draws_its_whole_reference_range_and_no_more(case):
    for rank, (low, high) in enumerate(case["ranges"]):
        sampler = gradwire.TimestepSampler(
            case["num_steps"],
            case["start"],
            True,
            case["sequence_parallel"],
            rank,
            case["world_size"],
        )
        assert sampler(20_000).unique().tolist() == list(range(low, high))


def test_seven_ranks_get_seven_bands_on_request_and_one_without_stratification():
    for rank in range(7):
        draws = gradwire.TimestepSampler(1000, 0, "any", rank=rank, world_size=7)(5000)
        assert (draws.min(), draws.max()) == (1000 * rank // 7, (1000 * rank + 999) // 7)
    assert gradwire.TimestepSampler(10, 5, rank=3, world_size=5)(500).unique().tolist() == [
        *range(5, 15)
    ]


def test_partners_share_their_draws_and_take_their_places_from_the_group(on_ranks):
    def work(group):
        sampler = gradwire.TimestepSampler(1000, stratified=True, sequence_parallel=2, group=group)
        return [sampler(16).tolist() for _ in range(2)]

    first, partner, other, _ = on_ranks(4, work)
    assert first == partner
    assert first[0] != first[1]
    assert max(first[0]) < 500 <= min(other[0])


def test_a_generator_decides_the_draws_and_a_device_gets_them():
    sampler, generator = gradwire.TimestepSampler(1000), torch.Generator().manual_seed(3)
    first, second = sampler(32, generator), sampler(32, generator)
    assert first.dtype == torch.int64
    assert not torch.equal(first, second)
    assert torch.equal(first, sampler(32, generator.manual_seed(3)))
    assert sampler(0, device="meta").is_meta


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"count": 0}, "count must be"),
        ({"rank": 4, "world_size": 4}, "rank 4 is out of range"),
        ({"rank": 0, "world_size": 4, "sequence_parallel": 3}, "must divide"),
        ({"world_size": 4}, "rank must be given"),
        ({"stratified": "yes"}, "stratified must be"),
    ],
)
def test_bad_settings_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        gradwire.TimestepSampler(**{"count": 10} | arguments)
