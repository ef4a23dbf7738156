"""A simulated accelerator. It computes on the CPU, refuses what a GPU refuses, and counts copies.

Importing it changes PyTorch for the whole process, so only a process of its own may do so.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
aten = torch.ops.aten


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), dtype=memory.dtype, device=DEVICE
        )
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise AssertionError(f"{operation} ran on a thread that does not own the device")


class Accelerator(TorchDispatchMode):
    """`crossed` counts the bytes that have gone either way between host and device."""

    crossed = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        on_device = any(isinstance(t, OnDevice) for t in tensors)
        on_host = [t for t in tensors if not isinstance(t, OnDevice) and t.dim() > 0]
        target = kwargs.get("device")
        stays = on_device if target is None else target.type == DEVICE.type
        if not (on_device or stays):
            return operation(*args, **kwargs)
        if operation is aten._to_copy.default and stays != on_device:
            self.crossed += args[0].nbytes
        elif operation is aten.copy_.default and on_host:
            self.crossed += args[1].nbytes
            stays = isinstance(args[0], OnDevice)
        elif on_device and on_host:
            raise RuntimeError(f"{operation} got tensors on two devices")
        plain_args, plain_kwargs = tree_map_only(OnDevice, lambda t: t.memory, (args, kwargs))
        if target is not None:
            plain_kwargs["device"] = torch.device("cpu")
        result = operation(*plain_args, **plain_kwargs)
        if not stays:
            return result
        wrapped = tree_map_only(torch.Tensor, OnDevice, result)
        return return_and_correct_aliasing(operation, args, kwargs, wrapped)
