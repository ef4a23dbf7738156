"""Checks of argument types, so that a wrong one is named. The C++ side checks the values."""

import numbers
import operator
from typing import Any, TypeVar

import torch

from gradwire.errors import ArgumentError

T = TypeVar("T")


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")
    return value


def whole(name: str, value: Any, least: int = -(2**31), most: int = 2**31 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}, not {number}")
    return number


def real(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a number, not {value!r}")
    return float(value)


def choice(name: str, value: object, choices: Any) -> Any:
    """The member of an enumeration that has this name."""
    if not isinstance(value, str) or value not in choices.__members__:
        raise ArgumentError(f"{name} must be one of {[*choices.__members__]}, not {value!r}")
    return choices[value]


def as_device(device: Any) -> torch.device:
    try:
        return torch.device(device)
    except (TypeError, RuntimeError):
        raise ArgumentError(f"device must name a device, not {device!r}") from None
