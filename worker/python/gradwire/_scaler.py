"""The part of a step that GradScaler leaves to an optimizer that takes its scale."""

import contextlib
from collections.abc import Iterator

import torch

from gradwire.errors import ArgumentError


@contextlib.contextmanager
def unscaled(inner: torch.optim.Optimizer, scale: torch.Tensor | None) -> Iterator[None]:
    """Within the block, a step of `inner` sees the gradients divided by `scale`."""
    parameters = [] if scale is None else [p for g in inner.param_groups for p in g["params"]]
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if scale is None or all(gradient.dtype != torch.float16 for gradient in gradients):
        for gradient in gradients:
            gradient.detach().div_(float(scale or 1))
        yield
        return
    # Small gradients would become 0 in float16, so the optimizer must divide as it steps.
    if not getattr(inner, "_step_supports_amp_scaling", False):
        raise ArgumentError(
            "float16 gradients cannot be unscaled; keep the parameters in float32 and use "
            "autocast, or give the optimizer fused=True"
        )
    vars(inner).update(grad_scale=scale, found_inf=torch.zeros_like(scale))
    try:
        yield
    finally:
        del vars(inner)["grad_scale"], vars(inner)["found_inf"]
