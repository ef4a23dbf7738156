"""How updates are compressed; docs/compression.md explains each setting."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import ClassVar

from gradwire import _native
from gradwire._arguments import instance, real, whole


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
