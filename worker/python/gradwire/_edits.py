"""Changes that other code makes to the weights between two steps, such as clamping them.

Such an edit is shared like a step. But a sparse round takes what it does not send out of the model,
and code that then sees its edit undone makes it again, until the sum in the residual overshoots. So
an edit stays in the model, as an offset from the anchor, until a result has moved its weight.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from gradwire import _native, _tensors

# Each round compares one of this many parts of a large tensor. An edit that is missed counts as
# part of the step.
_SAMPLED_PARTS = 16


class Anchors:
    """What the last round left in each tensor of the model, apart from the offsets."""

    def __init__(self, replica: _native.Replica) -> None:
        self._replica = replica

    def matches(self, place: int, tensor: torch.Tensor, parts: int = 1) -> bool:
        host = tensor if _tensors.is_plain(tensor) else _tensors.on_host("a tensor", tensor)
        return self._replica.matches_anchor(place, _tensors.view(host), parts)

    def like(self, place: int, tensor: torch.Tensor) -> torch.Tensor:
        host = torch.empty(
            tensor.shape, dtype=_tensors.exchanged_dtype("a tensor", tensor), device="cpu"
        )
        self._replica.copy_anchor(place, _tensors.view(host))
        return host.to(tensor.device, tensor.dtype)


class Edits:
    """Tensors are named by their place in the layout."""

    def __init__(self, replica: _native.Replica) -> None:
        self.offsets: dict[int, torch.Tensor] = {}
        self._replica = replica
        self._anchors = Anchors(replica)

    def note(self, parameters: dict[int, torch.Tensor], whole: bool) -> None:
        """Moves new edits to the residual. The model must have taken no step since its round."""
        for place, tensor in parameters.items():
            known = self.offsets.get(place)
            if known is None and self._anchors.matches(
                place, tensor, 1 if whole else _SAMPLED_PARTS
            ):
                continue
            offset = _widened(tensor) - self._anchors.like(place, tensor)
            change = _tensors.on_host("an edit", offset if known is None else offset - known)
            # The round refuses what is not finite, and names the tensor.
            if change.isfinite().all():
                self._replica.add_to_residual(place, _tensors.view(change))
                self.offsets[place] = offset

    @contextlib.contextmanager
    def hidden(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """The model is without its offsets meanwhile."""
        before = {place: self._anchors.like(place, tensors[place]) for place in self.offsets}
        for place, offset in self.offsets.items():
            _shift(tensors[place], before[place] + offset, before[place])
        try:
            yield
        finally:
            for place in self.offsets:
                old = before[place]
                new = self._anchors.like(place, tensors[place])
                edited = (old + self.offsets[place]).to(new.dtype)
                unreached = (edited - new).sign() * (new - old).sign() >= 0
                shown = edited.where(unreached, new)
                self.offsets[place] = _widened(shown) - new
                _shift(tensors[place], new, shown)

    @contextlib.contextmanager
    def kept(self, parameters: dict[int, torch.Tensor]) -> Iterator[None]:
        """Where there are no offsets, carries edits over a call that overwrites the model."""
        edited = {
            place: (self._anchors.like(place, tensor), tensor.detach().clone())
            for place, tensor in parameters.items()
            if not self._anchors.matches(place, tensor)
        }
        yield
        for place, (anchor, values) in edited.items():
            if self._anchors.matches(place, anchor):
                parameters[place].detach().copy_(values)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _shift(tensor: torch.Tensor, start: torch.Tensor, end: torch.Tensor) -> None:
    """Adds end - start, in an order that turns `start` into exactly `end`."""
    tensor.detach().copy_(_widened(tensor) - start.to(tensor.dtype) + end)
