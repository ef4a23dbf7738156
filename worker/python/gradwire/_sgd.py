"""The parts of a torch.optim optimizer's work that gradwire can take over."""

import contextlib
from collections.abc import Iterator

import torch

from gradwire import _native, _tensors


def has_momentum(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        group.get("momentum") or group.get("betas", (0,))[0] for group in optimizer.param_groups
    )


def plain_momentum(optimizer: torch.optim.Optimizer) -> float | None:
    """Its decay, if it is plain SGD momentum that all parameter groups share."""
    if not isinstance(optimizer, torch.optim.SGD) or not has_momentum(optimizer):
        return None
    settings = {(g["momentum"], g["dampening"], g["nesterov"]) for g in optimizer.param_groups}
    momentum, dampening, nesterov = settings.pop()
    return None if settings or dampening or nesterov else float(momentum)


@contextlib.contextmanager
def without_momentum(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    saved = [(group, group["momentum"]) for group in optimizer.param_groups]
    try:
        for group, _ in saved:
            group["momentum"] = 0
        yield
    finally:
        for group, momentum in saved:
            group["momentum"] = momentum


def plain_gradients(
    optimizer: torch.optim.Optimizer, ignore_momentum: bool
) -> dict[int, _native.View] | None:
    """The gradients by their parameters' ids, if a step only subtracts a multiple of them."""
    if type(optimizer) is not torch.optim.SGD:
        return None
    gradients = {}
    for group in optimizer.param_groups:
        if (
            group["weight_decay"]
            or group["maximize"]
            or (group["momentum"] and not ignore_momentum)
        ):
            return None
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if not (_tensors.is_plain(parameter) and _tensors.is_plain(gradient)):
                return None
            gradients[id(parameter)] = _tensors.view(gradient)
    return gradients
