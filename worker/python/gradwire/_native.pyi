import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

VERSION: str

class DType(enum.Enum):
    float32 = 0
    float64 = 1
    float16 = 2
    bfloat16 = 3
    int64 = 4

class Aggregation(enum.Enum):
    mean = 0
    weighted_mean = 1
    vote = 2

class View:
    def __init__(self, address: int, size: int, dtype: DType, /) -> None: ...

# These two and Stateful exist only here.
Slot: TypeAlias = tuple[View, bool, float]
TensorSpec: TypeAlias = tuple[str, list[int], DType, bool]

class Compressor:
    density: float
    momentum: float
    def __init__(self, method: str, **settings: float) -> None: ...

def encode(values: View, shape: Sequence[int], compressor: Compressor, /) -> bytes: ...
def decode(
    data: bytes | bytearray | memoryview, allocate: Callable[[list[int], DType], View], /
) -> None: ...
def nominal_bits(values: View, compressor: Compressor, estimate: bool, /) -> float: ...

class ErrorFeedback:
    def __init__(self, compressor: Compressor, size: int, /) -> None: ...
    def encode(self, values: View, shape: Sequence[int], density: float, seed: int, /) -> bytes: ...
    def residual(self) -> bytes: ...

class Group:
    rank: int
    world_size: int
    awaits_all: bool
    def __init__(self, *options: str | float | None) -> None: ...
    def check(self) -> None: ...
    def stats(self) -> dict[str, float]: ...
    def all_reduce(self, values: View, shape: Sequence[int], /) -> None: ...
    def close(self) -> None: ...

class TrainingOptions:
    def __init__(
        self,
        compressor: Compressor,
        downlink: Compressor | None,
        aggregation: Aggregation | None,
        local_steps: int,
        outer_rate: float,
        outer_momentum: float,
        name: str,
        /,
    ) -> None: ...

class Stateful:
    def sync(self, slots: list[Slot], /) -> None: ...
    def save_state(self) -> bytearray: ...
    def load_state(self, address: int, length: int, /) -> None: ...

class Exchange(Stateful):
    round: int
    unfinished: bool
    def __init__(
        self, group: Group, layout: list[TensorSpec], options: TrainingOptions, /
    ) -> None: ...
    def residual(self, tensor: int, /) -> bytes: ...
    def weights_sha256(self) -> str: ...
    def step(self, slots: list[Slot], examples: int, /) -> bool: ...
    def skip(self, slots: list[Slot], reason: str, /) -> bool: ...
    def await_turn(self, slots: list[Slot], until_round: int, /) -> None: ...

class Replica(Stateful):
    replaces_momentum: bool
    exchange: Exchange
    def __init__(
        self,
        group: Group,
        layout: list[TensorSpec],
        options: TrainingOptions,
        has_momentum: bool,
        plain_momentum: float | None,
        /,
    ) -> None: ...
    def after_step(self, slots: list[Slot], examples: int, /) -> None: ...
