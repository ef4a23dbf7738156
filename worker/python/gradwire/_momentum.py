"""Finding, and turning off, the momentum of a torch.optim optimizer."""

import contextlib
from collections.abc import Iterator

import torch


def present(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        group.get("momentum") or group.get("betas", (0,))[0] for group in optimizer.param_groups
    )


def plain(optimizer: torch.optim.Optimizer) -> float | None:
    """Its decay, if it is plain SGD momentum that all parameter groups share."""
    if not isinstance(optimizer, torch.optim.SGD) or not present(optimizer):
        return None
    settings = {(g["momentum"], g["dampening"], g["nesterov"]) for g in optimizer.param_groups}
    momentum, dampening, nesterov = settings.pop()
    return None if settings or dampening or nesterov else float(momentum)


@contextlib.contextmanager
def turned_off(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    saved = [(group, group["momentum"]) for group in optimizer.param_groups]
    try:
        for group, _ in saved:
            group["momentum"] = 0
        yield
    finally:
        for group, momentum in saved:
            group["momentum"] = momentum
