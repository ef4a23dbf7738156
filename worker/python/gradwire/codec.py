"""Compressing single tensors, without a server."""

import math
import threading

import torch

from gradwire import _native, _tensors
from gradwire._arguments import choice, whole
from gradwire.compressors import Compressor, native
from gradwire.errors import ArgumentError


def encode(tensor: torch.Tensor, compressor: Compressor, coding: str = "golomb") -> bytes:
    """Compresses once, with no residual, momentum or warm-up. The bytes carry shape and dtype.

    With `coding="context"` they decode the same, and are fewer where rows or columns differ.
    """
    host = _tensors.floats_on_host("tensor", tensor)
    return _native.encode(
        _tensors.view(host),
        host.shape,
        native("compressor", compressor),
        choice("coding", coding, _native.Coding),
    )


def decode(data: bytes | bytearray | memoryview, *, max_elements: int = 2**31) -> torch.Tensor:
    """The tensor in `data`, on the CPU.

    A few bytes can describe a huge sparse tensor, so lower `max_elements` for strangers' data.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ArgumentError(f"data must be bytes, not a {type(data).__name__}")
    limit = whole("max_elements", max_elements, 0, 2**63)
    allocated: list[torch.Tensor] = []

    def allocate(shape: list[int], dtype: _native.DType) -> _native.View:
        if math.prod(shape) > limit:
            raise ArgumentError(f"data has shape {shape}, which is over max_elements of {limit}")
        allocated.append(torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu"))
        return _tensors.view(allocated[0])

    _native.decode(data, allocate)
    return allocated[0]


def nominal_bits(tensor: torch.Tensor, compressor: Compressor, estimate: bool = False) -> float:
    """The literature's count for a tensor that is already compressed; not what travels.

    For STC, `estimate` gives the expected count for as many entries placed at random.
    """
    host = _tensors.floats_on_host("tensor", tensor)
    return _native.nominal_bits(
        _tensors.view(host), native("compressor", compressor), bool(estimate)
    )


class ErrorFeedback:
    """Compresses successive updates of one tensor, and carries what was left out into the next.

    Dense and SignSGD leave nothing behind. Momentum, clipping and warm-up do not apply.
    """

    def __init__(self, compressor: Compressor, like: torch.Tensor, coding: str = "golomb") -> None:
        self._coding = choice("coding", coding, _native.Coding)
        self._compressor = native("compressor", compressor)
        _tensors.exchanged_dtype("like", like)
        self._shape = like.shape
        self._feedback = _native.ErrorFeedback(self._compressor, like.numel())
        self._calls = 0
        self._lock = threading.Lock()

    def encode(self, update: torch.Tensor) -> bytes:
        """The bytes for `decode`. An update that is refused leaves the residual as it was."""
        host = _tensors.floats_on_host("update", update)
        if host.shape != self._shape:
            raise ArgumentError(f"update has shape {list(host.shape)}, not {list(self._shape)}")
        with self._lock:
            data = self._feedback.encode(
                _tensors.view(host),
                host.shape,
                self._compressor.density,
                self._calls,
                torch.get_num_threads(),
                self._coding,
            )
            self._calls += 1
        return data

    @property
    def residual(self) -> torch.Tensor:
        """A float32 copy of what has not been sent yet."""
        with self._lock:
            return _tensors.residual(self._feedback.residual(), self._shape)
