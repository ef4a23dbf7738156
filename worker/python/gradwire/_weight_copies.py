"""Weights that an optimizer keeps of its own, such as a master copy or a slow sequence.

The optimizer computes the parameter from them, so it would undo any round that did not move them
too. A round therefore leaves each at the same distance from its parameter. Where the distance is
more than rounding, it differs between the ranks, and an exchange of its own averages it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gradwire import _native, _sharding, _tensors

# These can resemble the weights by chance.
_AVERAGES_OF_GRADIENTS = ("momentum", "exp_avg")

# By a parameter's id.
Copies = dict[int, torch.Tensor]


def _candidates(inner: torch.optim.Optimizer) -> dict[str, Copies]:
    """By name, all that the optimizer has one of for each parameter, in that parameter's shape."""
    found: dict[str, list[tuple[torch.Tensor, Any]]] = defaultdict(list)
    parameters = [parameter for group in inner.param_groups for parameter in group["params"]]

    def search(name: str, holder: object, owners: list[torch.Tensor]) -> None:
        if isinstance(holder, Mapping):
            found[name] += [(owner, holder[owner]) for owner in owners if owner in holder]
        elif isinstance(holder, list | tuple) and len(holder) == len(owners):
            found[name] += zip(owners, holder, strict=True)

    for parameter in parameters:
        for key, value in inner.state.get(parameter, {}).items():
            found[str(key)].append((parameter, value))
    for group in inner.param_groups:
        for key, value in group.items():
            search(str(key), value, group["params"])
    for key, value in vars(inner).items():
        search(key, value, parameters)
    return {
        name: {id(parameter): value for parameter, value in pairs}
        for name, pairs in found.items()
        if pairs and all(_could_copy(*pair) for pair in pairs)
    }


def _could_copy(parameter: torch.Tensor, value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.is_floating_point()
        and value.shape == parameter.shape
        and not _sharding.local(value).data_ptr() == _sharding.local(parameter).data_ptr() != 0
        and value is not parameter
    )


def _squared_norm(tensor: torch.Tensor) -> float:
    return _sharding.whole(tensor.float().square().sum()).item()


class WeightCopies:
    """`kinds` says for each name that has been judged: "master", "sequence", or "other"."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.kinds: dict[str, str] = {}
        self._inner = inner
        built_in = type(inner).__module__.startswith("torch.optim.")
        self._has_none = built_in and not isinstance(inner, torch.optim.ASGD)

    @torch.no_grad()
    def find(self, after_step: bool = False) -> None:
        """A copy is made from its parameter, so it is known by still lying close to that.

        Before a step, state that is all zeros tells nothing about weights that are too.
        """
        if self._has_none:
            return
        parameters = {id(p): p for group in self._inner.param_groups for p in group["params"]}
        for name, copies in _candidates(self._inner).items():
            if name in self.kinds:
                continue
            pairs = [(parameters[key], copy) for key, copy in copies.items()]
            size = sum(_squared_norm(p) for p, _ in pairs)
            gap = sum(_squared_norm(c.to(p.device).float() - p) for p, c in pairs)
            if name.startswith(_AVERAGES_OF_GRADIENTS) or gap > size / 4:
                self.kinds[name] = "other"
            elif size > 0 or after_step:
                rounds = any(c.dtype != p.dtype for p, c in pairs) and all(
                    torch.equal(c.to(p), p) for p, c in pairs
                )
                self.kinds[name] = "master" if rounds else "sequence"

    def of(self, *kinds: str) -> dict[str, Copies]:
        names = sorted(name for name, kind in self.kinds.items() if kind in kinds)
        found = _candidates(self._inner) if names else {}
        return {name: found.get(name, {}) for name in names}

    @contextlib.contextmanager
    def as_distances(self) -> Iterator[None]:
        """Meanwhile each copy holds its distance from its parameter."""
        pairs = [
            (parameter.detach(), copies[id(parameter)].detach())
            for copies in self.of("master", "sequence").values()
            for group in self._inner.param_groups
            for parameter in group["params"]
            if id(parameter) in copies
        ]
        for parameter, copy in pairs:
            copy.sub_(parameter.to(copy.device))
        try:
            yield
        finally:
            for parameter, copy in pairs:
                copy.add_(parameter.to(copy.device))


class Distances:
    """The exchange that averages the distances of the sequences from their parameters."""

    def __init__(
        self,
        copies: WeightCopies,
        parameters: dict[str, torch.Tensor],
        group: _native.Group,
        options: _native.TrainingOptions,
    ) -> None:
        self.names = list(parameters)
        self._copies, self._parameters = copies, parameters
        self._sequences = list(copies.of("sequence"))
        layout = [_tensors.spec(*item) for item in self._zeros().items()]
        facts = [_native.GroupFacts(kind=_native.OptimizerKind.other, momentum=0)]
        self.replica = _native.Replica(group, layout, options, facts, [])

    def join(self) -> None:
        """Within `as_distances`. The job's distances start at zero, and this rank's add to them."""
        published = self._zeros()
        with _tensors.slots(published) as slots:
            self.replica.sync(slots)
            self.replica.before_first_step(slots)
        for own, start in zip(self._tensors().values(), published.values(), strict=True):
            own.add_(start.to(own.device))

    def rates(self, by_name: Mapping[str, float | None]) -> list[float | None]:
        return [by_name.get(name) for _ in self._sequences for name in self.names]

    @contextlib.contextmanager
    def slots(self, rates: list[float | None] | None = None) -> Iterator["list[_native.Slot]"]:
        """Within `as_distances`."""
        tensors = self._tensors()
        floats = {name: tensor.float() for name, tensor in tensors.items()}
        try:
            with _tensors.slots(floats, rates) as slots:
                yield slots
        finally:
            for tensor, values in zip(tensors.values(), floats.values(), strict=True):
                tensor.copy_(values)

    def _zeros(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{sequence}": torch.zeros(parameter.shape, dtype=torch.float32, device="cpu")
            for sequence in self._sequences
            for name, parameter in self._parameters.items()
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        """A parameter that has had no gradient on this rank has no sequence yet."""
        found = self._copies.of("sequence")
        return {
            f"{name}.{sequence}": found[sequence][id(parameter)].detach()
            if id(parameter) in found[sequence]
            else torch.zeros_like(parameter)
            for sequence in self._sequences
            for name, parameter in self._parameters.items()
        }
