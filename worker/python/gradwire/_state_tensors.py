"""The tensors of a model that a publisher reads and a follower writes."""

from collections.abc import Mapping

import torch

from gradwire._elements import type_number
from gradwire.errors import ArgumentError

Model = torch.nn.Module | Mapping[str, torch.Tensor]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def state_tensors(model: Model) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. One that is tied to another appears once."""
    if isinstance(model, torch.nn.Module):
        saved = model.state_dict(keep_vars=True)
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        tensors = dict(model.named_parameters()) | buffers
    elif isinstance(model, Mapping):
        tensors = dict(model)
    else:
        raise ArgumentError(f"model must be a Module or a dict, not a {type(model).__name__}")
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise ArgumentError(f"model must map names to tensors, and {name!r} does not")
        type_number(name, tensor)
        if tensor.numel() and not tensor.data_ptr():
            raise ArgumentError(
                f"{name} is sharded or wraps other tensors; give a dict of whole, plain tensors"
            )
    return tensors


def describe(
    name: str, tensor: torch.Tensor, dtype: torch.dtype
) -> tuple[str, torch.Size, int, bool]:
    number = type_number(name, torch.empty(0, dtype=dtype, device="cpu"))
    return name, tensor.shape, number, not isinstance(tensor, torch.nn.Parameter)
