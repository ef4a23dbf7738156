"""The part of a step that GradScaler leaves to an optimizer that takes its scale."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def unscaled(inner: torch.optim.Optimizer, scale: torch.Tensor | None) -> Iterator[bool]:
    """Within the block, `inner` sees the gradients divided by `scale`.

    It says whether float16 parameters have been replaced by float32 ones for that.
    """
    widened = False
    if scale is None:
        yield widened
        return
    with contextlib.ExitStack() as stack:
        for group in inner.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                # In float16, small gradients would become 0.
                if parameter.grad.dtype == torch.float16:
                    stack.enter_context(_in_float32(inner, parameter))
                    widened = True
                parameter.grad.detach().div_(float(scale))
        yield widened


@contextlib.contextmanager
def _in_float32(inner: torch.optim.Optimizer, parameter: torch.Tensor) -> Iterator[None]:
    values, gradient = parameter.data, parameter.grad
    assert gradient is not None
    parameter.grad, parameter.data = None, values.float()
    parameter.grad = gradient.float()
    state = inner.state.get(parameter, {})
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.dtype == torch.float16:
            state[key] = value.float()
    try:
        yield
    finally:
        values.copy_(parameter.data)
        parameter.grad, parameter.data = None, values
        parameter.grad = gradient
