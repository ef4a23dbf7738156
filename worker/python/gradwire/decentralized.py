"""Training in which each worker averages only with its neighbours."""

from collections.abc import Callable

import torch

from gradwire import _native, _tensors, compressors
from gradwire._arguments import instance, real, whole
from gradwire._call_lock import CallLock
from gradwire.errors import ArgumentError
from gradwire.group import Group

Gradient = Callable[[torch.Tensor], torch.Tensor]


class NeighborMixer:
    """Averages one tensor with the neighbours again and again, sending compressed differences.

    It uses the topology that the group has now. `start` must be the same on all ranks: their first
    values, or zeros. Each call moves `rate` of the way to the neighbours' average, under the
    graph's own weights. By default that is the share of the entries that are sent, up to 0.3, at
    which the ranks converge. Ranks that agree stay unchanged.
    """

    def __init__(
        self,
        group: Group,
        compressor: compressors.Compressor,
        start: torch.Tensor,
        rate: float | None = None,
    ) -> None:
        self._group = instance("group", group, Group)
        host = _tensors.floats_on_host("start", start)
        self._shape = host.shape
        self._lock = CallLock()
        self._native = _native.NeighborMixer(
            group._native,
            _tensors.view(host),
            compressors.native("compressor", compressor),
            None if rate is None else real("rate", rate),
        )

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        """The mixed values, as a new tensor on the same device."""
        host = _tensors.copy_on_host("tensor", tensor)
        if host.shape != self._shape:
            raise ArgumentError(f"tensor has shape {list(host.shape)}, not {list(self._shape)}")
        with self._group._holding(self._lock):
            self._native.mix(_tensors.view(host))
        return host.to(tensor.device)


def _run(
    method: _native.DiffusionMethod,
    group: Group,
    gradient: Gradient,
    start: torch.Tensor,
    step_size: float,
    steps: int,
    lazy: bool,
    optimum: torch.Tensor | None,
    distances: list[float] | None,
) -> torch.Tensor:
    instance("group", group, Group)
    if not callable(gradient):
        raise ArgumentError(f"gradient must be a function, not a {type(gradient).__name__}")
    if (optimum is None) != (distances is None):
        raise ArgumentError("optimum and distances go together")
    weights = _tensors.copy_on_host("start", start)
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    target = [] if optimum is None else _tensors.on_host("optimum", optimum).flatten().tolist()
    record = [] if distances is None else instance("distances", distances, list)
    options = _native.DiffusionOptions(
        method, real("step_size", step_size), whole("steps", steps), lazy, target
    )
    latest = weights

    def evaluate() -> _native.View:
        nonlocal latest
        given = gradient(weights.to(start.device, start.dtype, copy=True))
        latest = _tensors.floats_on_host("the gradient", given)
        if latest.shape != weights.shape:
            raise ArgumentError(
                f"the gradient has shape {list(latest.shape)}, not {list(weights.shape)}"
            )
        return _tensors.view(latest)

    record.extend(_native.diffuse(group._native, options, evaluate, _tensors.view(weights)))
    return weights.to(start.device, start.dtype)


def diffusion(
    group: Group,
    gradient: Gradient,
    start: torch.Tensor,
    step_size: float = 0.1,
    steps: int = 2000,
    *,
    optimum: torch.Tensor | None = None,
    distances: list[float] | None = None,
) -> torch.Tensor:
    """Steps down this rank's `gradient`, then averages. A constant step size leaves a bias.

    Given a known `optimum`, it appends to `distances` the distance from it after each step.
    """
    method = _native.DiffusionMethod.diffusion
    return _run(method, group, gradient, start, step_size, steps, True, optimum, distances)


def exact_diffusion(
    group: Group,
    gradient: Gradient,
    start: torch.Tensor,
    step_size: float = 0.1,
    steps: int = 2000,
    *,
    lazy: bool = True,
    optimum: torch.Tensor | None = None,
    distances: list[float] | None = None,
) -> torch.Tensor:
    """Diffusion without its bias, for a symmetric graph: by default the symmetric exponential one.

    It mixes with (I + W) / 2. `lazy=False` mixes with W, whose eigenvalues must exceed -1/3.
    """
    method = _native.DiffusionMethod.exact_diffusion
    return _run(method, group, gradient, start, step_size, steps, bool(lazy), optimum, distances)


def gradient_tracking(
    group: Group,
    gradient: Gradient,
    start: torch.Tensor,
    step_size: float = 0.1,
    steps: int = 2000,
    *,
    optimum: torch.Tensor | None = None,
    distances: list[float] | None = None,
) -> torch.Tensor:
    """Without bias on any doubly stochastic graph, directed ones too, at twice the bytes."""
    method = _native.DiffusionMethod.gradient_tracking
    return _run(method, group, gradient, start, step_size, steps, True, optimum, distances)
