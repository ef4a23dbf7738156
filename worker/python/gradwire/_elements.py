"""Tensors of any element type, which replay tables and publications carry as they are."""

import torch

from gradwire import _native
from gradwire.errors import ArgumentError

_DTYPES = [getattr(torch, name, None) for name in _native.ELEMENT_TYPES]
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}


def type_number(name: str, tensor: torch.Tensor) -> int:
    number = _TYPE_NUMBERS.get(tensor.dtype)
    if number is None or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise ArgumentError(f"{name} must be a dense tensor of a plain dtype, with data")
    return number


def dtype_of(number: int) -> torch.dtype:
    dtype: torch.dtype | None = _DTYPES[number]
    if dtype is None:
        raise ArgumentError(f"this PyTorch has no dtype {_native.ELEMENT_TYPES[number]}")
    return dtype


def make_tensor(number: int, shape: list[int], memory: _native.Memory) -> torch.Tensor:
    dtype = dtype_of(number)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(shape)
