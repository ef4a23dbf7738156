"""Where a model's published weights and residual lie, and how the extension reaches the model.

A tensor's anchor is what the last round left in it. Tensors are named by their place in the layout.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradwire import _native, _tensors
from gradwire._shard import Entries, Shard, Span
from gradwire.errors import Error

Rates = Sequence[float | None] | None
# A tensor's place, the name of a method of Shard, and its arguments.
Order = tuple[Any, ...]
# What a checkpoint has of some tensors: values that differ from the anchor, and those of Edits.
KEPT = ("model", "offsets")
Kept = Mapping[str, Mapping[int, torch.Tensor]]


def is_off_host(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


class _WholeModel:
    """What a store does alone where one process holds all of the model."""

    def span(self, place: int) -> Span | None:
        """Where this process's part lies in the tensor, unless it has all."""
        return None

    def anywhere(self, flags: list[bool]) -> list[bool]:
        """Whether each holds in any process."""
        return flags

    def total(self, own: torch.Tensor) -> torch.Tensor:
        """The sum over the processes."""
        return own

    def save(self, kept: Kept) -> dict[str, Any]:
        """The entries of a state that hold those tensors."""
        return {
            kind: {place: tensor.detach().to("cpu", copy=True) for place, tensor in tensors.items()}
            for kind, tensors in kept.items()
        }

    @contextlib.contextmanager
    def loading(self, saved: Mapping[str, Any]) -> Iterator[Kept]:
        """Yields the tensors that `save` stored. The extension loads its state within the block."""
        yield {kind: saved[kind] for kind in KEPT if kind in saved}


class HostStore(_WholeModel):
    """The extension holds them, and reads the model in place or through a copy."""

    def __init__(self, replica: _native.Replica) -> None:
        self._replica = replica

    def check(self) -> None:
        """Nothing can fail halfway here."""

    def slots(
        self, tensors: Mapping[str, torch.Tensor], rates: Rates = None
    ) -> contextlib.AbstractContextManager["list[_native.Slot]"]:
        return _tensors.slots(tensors, rates)

    def edited(self, tensors: Mapping[int, torch.Tensor], parts: int = 1) -> list[int]:
        """Those that differ from their anchor. It may search only one of that many parts."""

        def matches(place: int, tensor: torch.Tensor) -> bool:
            host = tensor if _tensors.is_plain(tensor) else _tensors.on_host("a tensor", tensor)
            return self._replica.matches_anchor(place, _tensors.view(host), parts)

        return [place for place, tensor in tensors.items() if not matches(place, tensor)]

    def anchor(self, place: int, like: torch.Tensor) -> torch.Tensor:
        dtype = _tensors.exchanged_dtype("a tensor", like)
        host = torch.empty(like.shape, dtype=dtype, device="cpu")
        self._replica.copy_anchor(place, _tensors.view(host))
        return host.to(like.device, like.dtype)

    def residual(self, place: int, like: torch.Tensor) -> torch.Tensor:
        return _tensors.residual(self._replica.exchange.residual(place), like.shape)

    def add_to_residual(self, place: int, change: torch.Tensor) -> bool:
        """Unless it is not finite. Says whether it did."""
        host = _tensors.on_host("an edit", change)
        if finite := bool(host.isfinite().all()):
            self._replica.add_to_residual(place, _tensors.view(host))
        return finite


class DeviceStore(_WholeModel):
    """PyTorch holds them beside the model, and the extension has `run` work on them."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], offload: bool, spans: Sequence[Span] | None = None
    ) -> None:
        spans = spans or [Span(0, tensor.numel()) for tensor in tensors]
        self.shards = [Shard(t, span, offload) for t, span in zip(tensors, spans, strict=True)]
        self.failure: str | None = None

    def check(self) -> None:
        if self.failure is not None:
            raise Error(
                f"a round was left half done on the device ({self.failure}); start this rank "
                "again from its last checkpoint"
            )

    @contextlib.contextmanager
    def slots(
        self, tensors: Mapping[str, torch.Tensor], rates: Rates = None
    ) -> Iterator["list[_native.Slot]"]:
        for shard, tensor in zip(self.shards, tensors.values(), strict=True):
            shard.follow(tensor)
        nothing = _native.View(0, 0, _native.DType.float32)
        yield [(nothing, rate is not None, rate or 0.0) for rate in rates or [None] * len(tensors)]

    def edited(self, tensors: Mapping[int, torch.Tensor], parts: int = 1) -> list[int]:
        differ = [
            not torch.equal(t.detach(), self.anchor(place, t)) for place, t in tensors.items()
        ]
        return [place for place, d in zip(tensors, self.anywhere(differ), strict=True) if d]

    def anchor(self, place: int, like: torch.Tensor) -> torch.Tensor:
        shard = self.shards[place]
        return shard.rounded(shard.get("anchor")).view(like.shape).to(like.device, copy=True)

    def residual(self, place: int, like: torch.Tensor) -> torch.Tensor:
        return self.shards[place].get("residual").view(like.shape).to("cpu", copy=True)

    def add_to_residual(self, place: int, change: torch.Tensor) -> bool:
        if finite := not self.anywhere([not change.isfinite().all()])[0]:
            self.shards[place].increase("residual", change)
        return finite

    def run(self, orders: list[Order]) -> list[tuple[Any, ...]]:
        """As worker/python/python_device.h describes."""
        try:
            answers = self._answers(orders)
        except BaseException as error:
            self.failure = str(error) or type(error).__name__
            raise
        return [
            (None if indices is None else _tensors.view(indices), _tensors.view(values), answer)
            for answer in answers
            for indices, values in [answer]
        ]

    def _answers(self, orders: list[Order]) -> list[Entries]:
        return [to_host(answer) for answer in self._carry_out(orders).values()]

    def _carry_out(self, orders: list[Order]) -> dict[int, Entries]:
        """The answers are by the numbers of their orders."""
        with torch.inference_mode(False):
            answers = [getattr(self.shards[place], name)(*more) for place, name, *more in orders]
        return {number: answer for number, answer in enumerate(answers) if answer is not None}


def to_host(answer: Entries) -> Entries:
    """A copy, because pickling a slice would take along all that it was cut from."""
    indices, values = answer
    return Entries(None if indices is None else indices.cpu(), values.to("cpu", copy=True))


Store = HostStore | DeviceStore
