"""Reading, checking and writing the tensors of a follower's model."""

import contextlib
import itertools

import torch

from gradwire import _native, _tensors
from gradwire._elements import dtype_of, make_tensor
from gradwire._state_tensors import Model, describe, state_tensors
from gradwire.errors import ArgumentError

# The arguments of make_tensor, for memory that lasts until the callback returns.
Lent = tuple[int, list[int], _native.Memory]
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPARED_ELEMENTS = 1 << 20
_PROBED_ELEMENTS = 1024


class FollowedModel:
    """The extension knows a tensor by its place in `described`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        tensors = state_tensors(model)
        self.described = [describe(key, tensor) for key, tensor in tensors.items()]
        self._names = list(tensors)
        self._forms = [(tensor.shape, tensor.dtype) for tensor in tensors.values()]
        self._checksums: dict[tuple[int, int], tuple[tuple[int, ...], int]] = {}
        self.written: list[str] = []

    def check_forms(self) -> None:
        tensors = state_tensors(self._model)
        for key, form in zip(self._names, self._forms, strict=True):
            if key not in tensors or (tensors[key].shape, tensors[key].dtype) != form:
                raise ArgumentError(f"{key} has lost the shape or dtype that it was followed with")

    def read(self, place: int, out: Lent) -> None:
        make_tensor(*out).copy_(self._tensor(place).detach())

    def checksum(self, place: int, type_number: int) -> int:
        """A frozen base is large, so a tensor is read again only if it shows signs of a change."""
        tensor = self._tensor(place)
        signs, known = _signs_of(tensor), self._checksums.get((place, type_number))
        if known is None or known[0] != signs:
            known = signs, _tensors.checksum(tensor.detach().to(dtype_of(type_number)))
            self._checksums[place, type_number] = known
        return known[1]

    def write(
        self, interrupts: list[KeyboardInterrupt], lent: list[tuple[int, Lent, bool]]
    ) -> None:
        """Writes each tensor that differs, whether the version or other code has changed it."""
        values = {place: make_tensor(*own) for place, own, _ in lent}
        self._check_ties(values)
        due = [
            place
            for place, _, changed in lent
            if changed or not _holds(self._tensor(place), values[place])
        ]
        self.written = [self._names[place] for place in due]
        # Ctrl-C waits, since it would leave parts of two versions.
        while due:
            try:
                while due:
                    _overwrite(self._tensor(due[-1]), values[due[-1]])
                    due.pop()
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)

    def _tensor(self, place: int) -> torch.Tensor:
        key = self._names[place]
        if not isinstance(self._model, torch.nn.Module):
            return self._model[key]
        owner, _, attribute = key.rpartition(".")
        tensor: torch.Tensor = getattr(self._model.get_submodule(owner), attribute)
        return tensor

    def _check_ties(self, values: dict[int, torch.Tensor]) -> None:
        by_memory: dict[object, list[int]] = {}
        for place in values:
            if (t := self._tensor(place)).numel():
                memory = t.device, t.data_ptr(), t.shape, t.stride()
                by_memory.setdefault(memory, []).append(place)
        for first, second in itertools.chain(*map(itertools.pairwise, by_memory.values())):
            if not _holds(values[first], values[second]):
                raise ArgumentError(
                    f"{self._names[first]} and {self._names[second]} share their memory in the "
                    "follower's model, but differ in the published one; untie them"
                )


def _signs_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """A write through `.data`, or new pages at the same address, shows only in the values."""
    flat = tensor.detach().reshape(-1)
    probe = flat[:: len(flat) // _PROBED_ELEMENTS | 1]
    writes = 0 if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), writes, _tensors.checksum(probe)


def _rounded_for(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    # A training job may hold integers as floating-point numbers.
    whole = not (tensor.is_floating_point() or tensor.is_complex())
    return values.round() if whole and values.is_floating_point() else values


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(plain) if plain.is_complex() else plain
    return real.view(_WORDS[real.element_size()])


def _holds(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether writing `values` would leave every bit as it is."""
    parts = (torch.split(t.detach().reshape(-1), _COMPARED_ELEMENTS) for t in (tensor, values))
    return all(
        torch.equal(_bits(own), _bits(_rounded_for(own, wanted).to(own.device).to(own.dtype)))
        for own, wanted in zip(*parts, strict=True)
    )


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        _tensors.overwrite(tensor, _rounded_for(tensor, values))
