"""Changes that other code makes to the weights between two steps, such as clamping them.

Such an edit is shared like a step. But a sparse round takes what it does not send out of the model,
and code that then sees its edit undone makes it again, until the sum in the residual overshoots. So
an edit stays in the model, as an offset from the anchor, until a result has moved its weight.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from gradwire._stores import Store

# Each round compares one of this many parts of a large tensor. An edit that is missed counts as
# part of the step.
_SAMPLED_PARTS = 16


class Edits:
    """Tensors are named by their place in the layout."""

    def __init__(self, store: Store) -> None:
        self.offsets: dict[int, torch.Tensor] = {}
        self.store = store

    def note(self, parameters: dict[int, torch.Tensor], whole: bool) -> None:
        """Moves new edits to the residual. The model must have taken no step since its round."""
        others = {place: t for place, t in parameters.items() if place not in self.offsets}
        edited = self.store.edited(others, 1 if whole else _SAMPLED_PARTS)
        for place in sorted(parameters.keys() & {*self.offsets, *edited}):
            tensor, known = parameters[place], self.offsets.get(place)
            offset = _widened(tensor) - self.store.anchor(place, tensor)
            # The round refuses what is not finite, and names the tensor.
            if self.store.add_to_residual(place, offset if known is None else offset - known):
                self.offsets[place] = offset

    def release(self, places: Iterable[int]) -> None:
        """For loaded tensors, whose residual the extension has dropped. They keep their edits."""
        for place in places:
            self.offsets.pop(place, None)

    @contextlib.contextmanager
    def hidden(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """The model is without its offsets meanwhile."""
        before = {place: self.store.anchor(place, tensors[place]) for place in self.offsets}
        for place, offset in self.offsets.items():
            _shift(tensors[place], before[place] + offset, before[place])
        try:
            yield
        finally:
            for place in self.offsets:
                old = before[place]
                new = self.store.anchor(place, tensors[place])
                edited = (old + self.offsets[place]).to(new.dtype)
                unreached = (edited - new).sign() * (new - old).sign() >= 0
                shown = edited.where(unreached, new)
                self.offsets[place] = _widened(shown) - new
                _shift(tensors[place], new, shown)

    @contextlib.contextmanager
    def kept(self, parameters: dict[int, torch.Tensor]) -> Iterator[None]:
        """Where there are no offsets, carries edits over a call that overwrites the model."""
        edited = {p: parameters[p].detach().clone() for p in self.store.edited(parameters)}
        anchors = {place: self.store.anchor(place, values) for place, values in edited.items()}
        yield
        moved = [not torch.equal(old, self.store.anchor(p, old)) for p, old in anchors.items()]
        for place, has_moved in zip(edited, self.store.anywhere(moved), strict=True):
            if not has_moved:
                parameters[place].detach().copy_(edited[place])


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _shift(tensor: torch.Tensor, start: torch.Tensor, end: torch.Tensor) -> None:
    """Adds end - start, in an order that turns `start` into exactly `end`."""
    tensor.detach().copy_(_widened(tensor) - start.to(tensor.dtype) + end)
