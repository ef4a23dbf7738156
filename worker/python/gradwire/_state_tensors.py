"""The tensors of a model that a publisher reads and a follower writes."""

from collections.abc import Mapping

import torch

from gradwire._elements import type_number
from gradwire.errors import ArgumentError

Model = torch.nn.Module | Mapping[str, torch.Tensor]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def state_tensors(model: Model) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. One that is tied to another appears once."""
    if isinstance(model, torch.nn.Module):
        # Wrappers take their parts out of the names of the state, and not out of the buffers'.
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        buffers = {name: buffer for name, buffer in model.named_buffers() if id(buffer) in saved}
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


def buffer_names(tensors: Mapping[str, torch.Tensor], model: Model) -> set[str]:
    """A dict that has no Parameter does not say which of its tensors are buffers."""
    plain = {name for name, t in tensors.items() if not isinstance(t, torch.nn.Parameter)}
    return plain if isinstance(model, torch.nn.Module) or len(plain) < len(tensors) else set()


def state_names(model: Model) -> dict[int, list[str]]:
    """By a tensor's identity, its names in the state of the module without its wrappers."""
    names: dict[int, list[str]] = {}

    def visit(module: torch.nn.Module, prefix: str) -> None:
        own = module._parameters | module._buffers
        for name, tensor in own.items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                names.setdefault(id(tensor), []).append(prefix + name)
        for name, child in module._modules.items():
            wrapped = name in _WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
            if child is not None:
                visit(child, prefix if wrapped else f"{prefix}{name}.")

    if isinstance(model, torch.nn.Module):
        visit(model, "")
    return names


def describe(name: str, tensor: torch.Tensor) -> tuple[str, torch.Size, int, bool]:
    return name, tensor.shape, type_number(name, tensor), not isinstance(tensor, torch.nn.Parameter)
