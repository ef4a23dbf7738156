"""Showing batches of experience to the extension, and wrapping the ones that it gives back."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from gradwire import _native
from gradwire._elements import type_number
from gradwire.errors import ArgumentError


class Lowered:
    """A dict or dataclass as plain values. Tensors are addresses, valid while this lives."""

    def __init__(self, batch: object) -> None:
        if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
            batch = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        if not isinstance(batch, Mapping):
            raise ArgumentError(f"a batch is a dict or a dataclass, not a {type(batch).__name__}")
        info = batch.get("info")
        if not isinstance(info, Mapping | None):
            raise ArgumentError(f"info must be a dict, not a {type(info).__name__}")
        self._hosts: list[torch.Tensor] = []
        self.fields = self._lower_all({k: v for k, v in batch.items() if k != "info"})
        self.info = self._lower_all(info or {})

    def _lower_all(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        for name in values:
            if not isinstance(name, str):
                raise ArgumentError(f"the names of fields and of info are text, not {name!r}")
        return {_text(name, name): self._lower(name, value, 0) for name, value in values.items()}

    def _lower(self, name: str, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return self._lower_tensor(name, value)
        if value is None or isinstance(value, bool | float | bytes):
            return value
        if isinstance(value, str):
            return _text(name, value)
        if isinstance(value, bytearray | memoryview):
            return bytes(value)
        if isinstance(value, numbers.Integral):
            if not -(2**63) <= int(value) < 2**63:
                raise ArgumentError(f"{name} holds an integer of more than 64 bits")
            return int(value)
        if isinstance(value, list | tuple):
            if depth > _native.MAX_LIST_DEPTH:
                raise ArgumentError(f"{name} has lists over {_native.MAX_LIST_DEPTH} deep")
            return [self._lower(name, entry, depth + 1) for entry in value]
        if type(value).__module__ == "numpy":
            if value.ndim and value.dtype.kind in "biufc":
                return self._lower_tensor(name, torch.from_numpy(value.copy()))
            return self._lower(name, value.tolist(), depth + 1)
        raise ArgumentError(
            f"{name} holds a {type(value).__name__}; gradwire stores tensors, numbers, text, bytes "
            "and lists of them"
        )

    def _lower_tensor(self, name: str, tensor: torch.Tensor) -> tuple[int, torch.Size, int]:
        number = type_number(name, tensor)
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise ArgumentError(f"{name} has no data that gradwire can read")
        self._hosts.append(tensor)
        return number, tensor.shape, address


def _text(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"{name!a} holds text that is not valid Unicode") from None
    return text


def moved(value: Any, device: torch.device) -> Any:
    """With every tensor within on `device`."""
    if isinstance(value, dict):
        return {name: moved(entry, device) for name, entry in value.items()}
    if isinstance(value, list):
        return [moved(entry, device) for entry in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
