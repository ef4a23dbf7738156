"""How updates are compressed; docs/compression.md explains each setting."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import ClassVar

from gradwire import _native
from gradwire._arguments import instance, real, whole
from gradwire.errors import ArgumentError
from gradwire.recipes import Auto


@dataclass(frozen=True)
class Compressor:
    """The base of Dense, DGC, STC and SignSGD."""

    _method: ClassVar[str] = ""

    def __post_init__(self) -> None:
        native("compressor", self)


@dataclass(frozen=True)
class Dense(Compressor):
    """No compression."""

    _method: ClassVar[str] = "none"


@dataclass(frozen=True)
class DGC(Compressor):
    """The largest entries with their values (Deep Gradient Compression)."""

    _method: ClassVar[str] = "dgc"
    density: float = 0.001
    _: KW_ONLY
    momentum: float = 0.0
    clip_norm: float = 0.0
    warmup_rounds: int = 40
    value_bits: int = 32
    sample_fraction: float = 1.0


@dataclass(frozen=True)
class STC(Compressor):
    """The signs of the largest entries and their mean magnitude (Sparse Ternary Compression)."""

    _method: ClassVar[str] = "stc"
    density: float = 0.001
    _: KW_ONLY
    warmup_rounds: int = 0
    sample_fraction: float = 1.0


@dataclass(frozen=True)
class SignSGD(Compressor):
    """The sign of every entry, aggregated by majority vote."""

    _method: ClassVar[str] = "signsgd"
    _: KW_ONLY
    momentum: float = 0.0


def native(name: str, compressor: Compressor) -> _native.Compressor:
    instance(name, compressor, Compressor)
    settings: dict[str, float] = {}
    for field in fields(compressor):
        value = getattr(compressor, field.name)
        settings[field.name] = (
            whole(field.name, value) if field.type is int else real(field.name, value)
        )
    return _native.Compressor(compressor._method, **settings)


def native_coding(coding: str) -> _native.Coding:
    known = list(_native.Coding.__members__)
    if coding not in known:
        raise ArgumentError(f"coding must be one of {known}, not {coding!r}")
    return _native.Coding[coding]


def training_options(
    compressor: Compressor,
    downlink: Compressor | None,
    aggregation: str | None,
    name: str,
    *,
    local_steps: int = 1,
    outer_rate: float = 1.0,
    outer_momentum: float = 0.0,
    overlap: bool = False,
    fused: bool = False,
    recipe: Auto | None = None,
    guard: float | None = None,
    coding: str | None = None,
) -> _native.TrainingOptions:
    known = list(_native.Aggregation.__members__)
    if aggregation is not None and aggregation not in known:
        raise ArgumentError(f"aggregation must be one of {known}, not {aggregation!r}")
    return _native.TrainingOptions(
        compressor=native("compressor", compressor),
        downlink=None if downlink is None else native("downlink", downlink),
        aggregation=None if aggregation is None else _native.Aggregation[aggregation],
        local_steps=whole("local_steps", local_steps),
        outer_rate=real("outer_rate", outer_rate),
        outer_momentum=real("outer_momentum", outer_momentum),
        name=instance("name", name, str),
        overlap=bool(overlap),
        fused=bool(fused),
        recipe=None if recipe is None else instance("recipe", recipe, Auto)._native(),
        guard=0 if guard is None else real("guard", guard),
        coding=None if coding is None else native_coding(coding),
    )
