"""Leaving the settings of rounds to gradwire; docs/auto.md explains how it chooses."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from gradwire import _native
from gradwire._arguments import real, whole


@dataclass(frozen=True)
class Auto:
    """Rounds that run behind training, with settings that suit the link and the optimizer.

    Without `ratio`, the bytes follow the link, and a step waits only when a result is
    `max_lag_steps` steps late.

    With it, each way takes at least that many times fewer bytes than float32 at every step, and a
    run gives the same bits every time. A step then waits when a result is more than a round late.
    """

    ratio: float | None = None
    _: KW_ONLY
    max_lag_steps: int = 256

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _native.Auto:
        ratio = None if self.ratio is None else real("ratio", self.ratio)
        return _native.Auto(ratio, whole("max_lag_steps", self.max_lag_steps))


class RoundPlan(NamedTuple):
    """What Auto chose for a round."""

    steps: int
    density: float
    value_bits: int
    residual_share: float
    residual_decay: float
    coding: str
