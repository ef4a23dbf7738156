"""The operations of worker/client/exchange/device.h, which has their contracts, for one tensor.

They keep to the order of the host's arithmetic, so that both give the same bits.
"""

import math
from typing import NamedTuple

import torch

from gradwire import _tensors

# As the extension gives them: indices as int32 or None for all, values, and the name of their type.
Packed = tuple[bytearray | None, bytearray, str]
_UNSENT = ("residual", "momentum")
_LEAST_DECAYING = 2.0**-100


class Entries(NamedTuple):
    indices: torch.Tensor | None
    values: torch.Tensor


class Span(NamedTuple):
    """Where a process's part lies in the flat tensor. Of several with one part, one answers."""

    begin: int
    total: int
    answers: bool = True


def _unpack(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype)


class Shard:
    """The part of a tensor that this process holds, which is all of it outside a sharded site.

    With `offload`, its vectors rest in host memory and visit the device one tensor at a time.
    """

    def __init__(self, model: torch.Tensor, span: Span, offload: bool) -> None:
        self.span = span
        self.saved: dict[str, torch.Tensor] = {}  # What `restore` takes.
        self._model, self._offload = model.detach(), offload
        dtype = _tensors.exchanged_dtype("a tensor", model)
        self._held = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        self._vectors: dict[str, torch.Tensor] = {}
        self._residual_share = 0.0
        self._push: Entries | None = None

    def follow(self, model: torch.Tensor) -> None:
        """A module may have replaced its tensor, or moved it."""
        self._model = model.detach()
        if not self._offload:
            self._vectors = {name: v.to(model.device) for name, v in self._vectors.items()}

    def has(self, name: str) -> bool:
        return name in self._vectors

    def get(self, name: str) -> torch.Tensor:
        """Flat and on the model's device. It must not be written."""
        if name == "model":
            return self._model.reshape(-1).to(self._held)
        if name == "anchor":
            return self._anchor()
        if name == "change" and not self._held.is_floating_point:
            return (self.get("model") != self._anchor()).float()
        if name == "change":
            return self.get("model") - self.rounded(self._anchor()).to(self._held)
        if name not in self._vectors:
            return self._model.new_zeros(self._model.numel(), dtype=self._type_of(name))
        return self._vectors[name].to(self._model.device)

    def rounded(self, values: torch.Tensor) -> torch.Tensor:
        """To the model's type."""
        to_whole = values.is_floating_point() and not self._model.is_floating_point()
        return (values.round() if to_whole else values).to(self._model.dtype)

    def hold_as(self, type_name: str) -> None:
        self._held = getattr(torch, type_name)

    def increase(self, name: str, addend: torch.Tensor) -> None:
        self._keep(name, self.get(name).add_(addend.reshape(-1).to(self._type_of(name))))

    def copy(self, to: str, source: str) -> None:
        if to == "model":
            _tensors.overwrite(self._model, self.rounded(self.get(source)).view(self._model.shape))
        else:
            self._keep(to, self.get(source).clone())

    def accumulate(self, to: str, decay: float, source: str, scale: float) -> None:
        addend = self.get(source).to(self._type_of(to))
        total = self.get(to)
        if decay != 1:
            total = torch.nn.functional.hardshrink(total, _LEAST_DECAYING).mul_(decay)
        self._keep(to, total.add_(addend if scale == 1 else addend * scale))

    def clear(self, name: str) -> None:
        self._vectors.pop(name, None)

    def put(self, name: str, entries: Packed) -> None:
        indices, values = self._own(entries)
        if indices is None:
            self._keep(name, values.to("cpu" if self._offload else self._model.device, copy=True))
        elif name in self._vectors:  # Otherwise the values are zeros.
            vector = self._vectors[name]
            vector.index_copy_(0, indices.to(vector.device), values.to(vector.device))

    def add(self, name: str, entries: Packed) -> None:
        if name not in self._vectors:
            self._keep(name, self.get(name))
        _add(self._vectors[name], self._own(entries))

    def move_anchor(self, residual_share: float, push: Packed | None) -> None:
        self._residual_share = residual_share
        self._push = None
        if push is not None:
            indices, values = self._own(push)
            device = "cpu" if self._offload else self._model.device
            self._push = Entries(None if indices is None else indices.to(device), values.to(device))

    def restore(self, with_unsent: bool) -> None:
        for name, values in self.saved.items():
            if with_unsent or name not in _UNSENT:
                flat = values.reshape(-1)
                self._keep(name, flat.to(self._model.device, self._type_of(name), copy=True))

    def read(self, name: str, begin: int, count: int) -> Entries:
        if name in _UNSENT and name not in self._vectors:
            return Entries(None, torch.empty(0, dtype=torch.float32, device="cpu"))
        start, end = (max(0, place - self.span.begin) for place in (begin, begin + count))
        vector = self._vectors[name] if name in self._vectors else self.get(name)
        return Entries(None, vector[start:end])

    def read_at(self, name: str, indices: bytearray) -> Entries:
        vector = self._vectors[name]
        own, _ = self._own_indices(indices)
        return Entries(None, vector.index_select(0, own.to(vector.device)))

    def peak(self, name: str) -> Entries:
        return self._norm(name, math.inf)

    def squared_norm(self, name: str) -> Entries:
        return Entries(None, self._norm(name, 2).values.square())

    def select(self, count: int) -> Entries:
        residual = self.get("residual")
        magnitudes = residual.abs()
        least = least_of_largest(magnitudes, count)
        indices = (magnitudes >= least).logical_and_(magnitudes > 0).nonzero().view(-1)
        tied = magnitudes.index_select(0, indices) == least
        indices = indices[~tied | (tied.cumsum(0) <= count - (~tied).sum())]
        return Entries(indices + self.span.begin, residual.index_select(0, indices))

    def share_of(self, count: int) -> int:
        """This shard's part of that many entries, by its size, and rounded up."""
        return -(-count * self._model.numel() // max(self.span.total, 1))

    def _anchor(self) -> torch.Tensor:
        anchor = self.get("published")
        if self._residual_share != 0 and self.has("residual"):
            anchor = (self.get("residual") * self._residual_share).to(self._held).add_(anchor)
        elif self._push is not None:
            anchor = anchor.clone()
        if self._push is not None:
            _add(anchor, self._push)
        return anchor

    def _norm(self, name: str, order: float) -> Entries:
        if not self._model.numel() or (name in _UNSENT and name not in self._vectors):
            return Entries(None, torch.zeros(1, dtype=torch.float64, device="cpu"))
        dtype = torch.float64 if order == 2 else None
        vector = self.get(name)
        floats = vector if vector.is_floating_point() else vector.double()
        norm = torch.linalg.vector_norm(floats, order, dtype=dtype)
        return Entries(None, norm.double().view(1))

    def _type_of(self, name: str) -> torch.dtype:
        return torch.float32 if name in _UNSENT else self._held

    def _keep(self, name: str, values: torch.Tensor) -> None:
        if not self._offload:
            self._vectors[name] = values
            return
        if name not in self._vectors:
            self._vectors[name] = torch.empty(
                values.shape, dtype=values.dtype, device="cpu", pin_memory=self._model.is_cuda
            )
        self._vectors[name].copy_(values)

    def _own_indices(self, data: bytearray) -> tuple[torch.Tensor, slice]:
        indices = _unpack(data, torch.int32).long() - self.span.begin
        bounds = indices.new_tensor([0, self._model.numel()])
        own = slice(*torch.searchsorted(indices, bounds).tolist())
        return indices[own], own

    def _own(self, entries: Packed) -> Entries:
        """Those that fall into this shard, on the host."""
        indices, data, type_name = entries
        values = _unpack(data, getattr(torch, type_name))
        if indices is None:
            return Entries(None, values[self.span.begin : self.span.begin + self._model.numel()])
        own_indices, own = self._own_indices(indices)
        return Entries(own_indices, values[own])


def least_of_largest(magnitudes: torch.Tensor, count: int) -> torch.Tensor:
    """The least of the `count` largest, where missing ones count as zero."""
    if not 0 < count <= len(magnitudes):
        return magnitudes.new_full((), math.inf if count == 0 else 0)
    return magnitudes.topk(count, sorted=False).values.min()


def _add(vector: torch.Tensor, entries: Entries) -> None:
    values = entries.values.to(vector.device)
    if entries.indices is None:
        vector.add_(values)
    else:
        vector.index_add_(0, entries.indices.to(vector.device), values)
