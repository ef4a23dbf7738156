"""Noise levels for training a diffusion model, spread over the ranks."""

from typing import Literal

import torch
import torch.distributed as dist

from gradwire import _native, _tensors
from gradwire._arguments import as_device, instance, whole
from gradwire.errors import ArgumentError
from gradwire.group import Group

_MODES: dict[object, _native.Stratification] = {
    False: _native.Stratification.off,
    True: _native.Stratification.whole_bands,
    "any": _native.Stratification.any_ranks,
}


class TimestepSampler:
    """Draws from [start, start + count), so that all ranks together draw each equally often.

    `stratified=True` gives each rank one of gcd(ranks / sequence_parallel, count) bands, and "any"
    gives each set of sequence-parallel partners a band of its own. The rank and the world size are
    those given, or `group`'s, or those of the group that this process has open, or those that
    `connect` would find in the environment.

    Only partners get the same draws. Without a generator, they follow from `seed` and `calls`. To
    resume a run, set `calls` to what it was.
    """

    def __init__(
        self,
        count: int,
        start: int = 0,
        stratified: bool | Literal["any"] = False,
        sequence_parallel: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        group: Group | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(stratified, bool | str) or stratified not in _MODES:
            raise ArgumentError(f'stratified must be False, True or "any", not {stratified!r}')
        if group is not None:
            instance("group", group, Group)
            rank = group.rank if rank is None else rank
            world_size = group.world_size if world_size is None else world_size
        self._may_share_rank = rank is None
        self.calls = 0
        self._native = _native.TimestepSampler(
            whole("count", count),
            whole("start", start, -(2**62), 2**62),
            _MODES[stratified],
            whole("sequence_parallel", sequence_parallel),
            None if rank is None else whole("rank", rank),
            None if world_size is None else whole("world_size", world_size),
            whole("seed", seed, 0, 2**64 - 1),
        )

    def __call__(
        self,
        count: int,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
    ) -> torch.Tensor:
        """`count` independent int64 draws."""
        target = as_device("cpu" if device is None else device)
        steps = torch.empty(whole("count", count, 0), dtype=torch.int64, device="cpu")
        sampler = self._native = self._native.placed()
        # The processes of a site are one rank of the job.
        if self._may_share_rank and dist.is_available() and dist.is_initialized():
            sampler = sampler.within_site(dist.get_rank())
        if generator is None:
            sampler.draw(whole("calls", self.calls, 0, 2**63), _tensors.view(steps))
            self.calls += 1
        else:
            source = instance("generator", generator, torch.Generator).device
            seed = torch.randint(2**62, (), generator=generator, device=source)
            sampler.draw_from(int(seed), _tensors.view(steps))
        return steps.to(target)
