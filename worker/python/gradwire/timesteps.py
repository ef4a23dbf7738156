"""Noise levels for training a diffusion model, spread over the ranks."""

from typing import Literal

import torch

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
    those given, or else the group's, or else those of a process that is alone.

    Without a generator, the draws follow from `seed` and `calls`, and partners get the same. To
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
        if rank is None and world_size not in (None, 1):
            raise ArgumentError("rank must be given with world_size")
        self.calls = 0
        self._native = _native.TimestepSampler(
            whole("count", count),
            whole("start", start, -(2**62), 2**62),
            _MODES[stratified],
            whole("sequence_parallel", sequence_parallel),
            0 if rank is None else whole("rank", rank),
            1 if world_size is None else whole("world_size", world_size),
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
        if generator is None:
            self._native.draw(whole("calls", self.calls, 0, 2**63), _tensors.view(steps))
            self.calls += 1
        else:
            source = instance("generator", generator, torch.Generator).device
            seed = torch.randint(2**62, (), generator=generator, device=source)
            self._native.draw_from(int(seed), _tensors.view(steps))
        return steps.to(target)
