import itertools

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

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


def draws_of(rank, world_size, **options):
    return gradwire.TimestepSampler(1000, rank=rank, world_size=world_size, **options)(16).tolist()


def test_without_a_rank_it_takes_the_open_groups_even_if_it_was_made_first(on_ranks):
    early = [gradwire.TimestepSampler(1000) for _ in range(3)]

    def work(group):
        late = gradwire.TimestepSampler(1000, stratified="any")
        return early[group.rank](16).tolist(), late(16).tolist()

    expected = [(draws_of(rank, 3), draws_of(rank, 3, stratified="any")) for rank in range(3)]
    assert on_ranks(3, work) == expected
    assert expected[0][0] != expected[1][0]


def test_a_group_counts_before_the_environment_and_two_are_ambiguous(shared_server, monkeypatch):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "2")
    assert draws_of(None, None) == draws_of(2, 4)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert draws_of(None, None, stratified=True) == draws_of(2, 4, stratified=True)
    with gradwire.connect(shared_server.address, "places", 1):
        assert draws_of(None, None) == draws_of(1, 4)
        with (
            gradwire.connect(shared_server.address, "places", 3),
            pytest.raises(ValueError, match="both rank 1 and rank 3; give the sampler its group"),
        ):
            gradwire.TimestepSampler(1000)


def test_the_processes_of_a_site_draw_differently(monkeypatch):
    monkeypatch.setenv("GRADWIRE_WORLD_SIZE", "2")
    draws = set()
    for site, process in itertools.product(range(2), range(2)):
        monkeypatch.setenv("GRADWIRE_RANK", str(site))
        torch.distributed.init_process_group("fake", rank=process, world_size=2, store=FakeStore())
        try:
            draws.add(tuple(draws_of(None, None)))
        finally:
            torch.distributed.destroy_process_group()
    assert len(draws) == 4


def test_generators_with_one_seed_give_only_partners_the_same_draws():
    samplers = [gradwire.TimestepSampler(1000, 0, False, 2, rank, 4) for rank in range(3)]
    first, partner, other = (own(16, torch.Generator().manual_seed(0)).tolist() for own in samplers)
    assert first == partner != other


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
