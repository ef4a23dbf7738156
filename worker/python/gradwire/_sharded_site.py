"""A site whose processes each hold a shard of the model.

All make the same calls. The first one's Replica runs the rounds, and while it does, the others
carry out its orders on their shards.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from gradwire import _native, _sharding
from gradwire._device_store import DeviceStore, Orders, bytes_on_host
from gradwire._sharding import Span
from gradwire._site import Facts, Site
from gradwire._stores import KEPT, Kept
from gradwire.errors import ArgumentError

T = TypeVar("T")


class ShardedStore(DeviceStore):
    """`tensors` are the shared ones as the model has them, in the order of the layout."""

    def __init__(
        self, site: dist.ProcessGroup, tensors: Mapping[str, torch.Tensor], offload: bool
    ) -> None:
        super().__init__([_sharding.local(tensor) for tensor in tensors.values()], offload)
        self.site = Site(site, self.run)
        self._process = site.rank()
        self._wrapped = list(tensors.items())
        self._spans = [_sharding.span_of(name, tensor, site) for name, tensor in self._wrapped]
        parts = zip(self._spans, self._tensors, strict=True)
        self.all_spans = self.site.gather([(s.begin, part.numel(), s.answers) for s, part in parts])
        # The vectors, and the kinds of kept tensors, that a checkpoint holds for each tensor.
        self._vectors: list[str] = []
        self._kinds: tuple[str, ...] = ()

    def save(self, kept: Kept) -> dict[str, Any]:
        """It always has the same keys, as torch.distributed.checkpoint loads into such a state."""
        shards = {}
        for place, (name, tensor) in enumerate(self._wrapped):
            vectors = {vector: self.stored(vector, place) for vector in self._vectors}
            for kind in self._kinds:
                vectors[kind] = kept[kind].get(place, vectors["published"])
            shards[name] = {key: _sharding.like(tensor, part) for key, part in vectors.items()}
        return {"shards": shards, "places": {kind: list(kept[kind]) for kind in self._kinds}}

    @contextlib.contextmanager
    def loading(self, saved: Mapping[str, Any]) -> Iterator[Kept]:
        if "places" not in saved:
            yield {kind: self._own_parts(saved[kind]) for kind in KEPT if kind in saved}
            return

        def parts(key: str, places: Iterable[int]) -> dict[int, torch.Tensor]:
            shards = saved.get("shards", {})
            return self._own_parts(
                {p: shards.get(self._wrapped[p][0], {}).get(key) for p in places}
            )

        kept = {kind: parts(kind, places) for kind, places in saved["places"].items()}
        self._restored = {name: parts(name, range(len(self._wrapped))) for name in self._vectors}
        try:
            yield kept
        finally:
            self._restored = {}

    def choose_saved(self, replica: _native.Replica) -> None:
        self._vectors = ["published", "residual", *["momentum"] * replica.has_momentum]
        self._kinds = KEPT if replica.hides_residual else ("model",)

    def _own_parts(self, saved: Mapping[int, torch.Tensor | None]) -> dict[int, torch.Tensor]:
        parts = {
            place: _sharding.own_part(self._wrapped[place][1], self._spans[place], values)
            for place, values in saved.items()
        }
        foreign = self.anywhere([part is None for part in parts.values()])
        for place, is_foreign in zip(parts, foreign, strict=True):
            if is_foreign:
                raise ArgumentError(
                    f"the state of {self._wrapped[place][0]} is missing, or for another shard; "
                    "load it with torch.distributed.checkpoint, which cuts it anew"
                )
        return {place: part for place, part in parts.items() if part is not None}

    def _answers(self, orders: Orders) -> list[torch.Tensor]:
        def own_part() -> list[torch.Tensor]:
            answers = self._carry_out(orders)
            return [] if answers is None else self.site.report(bytes_on_host(answers))

        return self.site.order(orders, own_part) if self.site.speaks else own_part()

    def anywhere(self, flags: list[bool]) -> list[bool]:
        return [any(column) for column in zip(*self.site.gather(flags), strict=True)]

    def span(self, place: int) -> Span:
        return self._spans[place]

    def total(self, own: torch.Tensor) -> torch.Tensor:
        return torch.stack(self.site.gather(own)).sum(0)


class SiteReplica:
    """Stands for the first process's Replica, and for its Exchange, in every process."""

    _FACTS = (
        *("automatic", "fused", "has_momentum", "hides_residual", "replaces_momentum"),
        *("steps_since_round", "loaded", "gives_extras", "rollbacks", "rewinds", "has_moment_news"),
    )

    def __init__(self, store: ShardedStore, make: Callable[[], _native.Replica]) -> None:
        self._store = store
        self._replica: Any = None

        def start() -> None:
            self._replica = make()
            store.attach(self._replica, store.all_spans)

        self._call(start)
        store.replica = cast(_native.Replica, self)

    @property
    def exchange(self) -> "SiteReplica":
        return self

    @property
    def needs_model(self) -> bool:
        return bool(self._store.site.speak(lambda: self._replica.needs_model))

    def plan(self) -> Any:
        return self._plan

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def on_speaker(*arguments: Any) -> Any:
            holder = self._replica if hasattr(self._replica, name) else self._replica.exchange
            return getattr(holder, name)(*arguments)

        return lambda *arguments: self._call(lambda: on_speaker(*arguments))

    def _call(self, call: Callable[[], T]) -> T:
        """The attributes that need no call come along with the outcome of each."""
        result = self._store.site.speak(call, self._facts, vars(self).update)
        self._store.choose_saved(cast(_native.Replica, self))
        return result

    def _facts(self) -> Facts:
        if self._replica is None:
            return {}
        exchange = self._replica.exchange
        return {name: getattr(self._replica, name) for name in self._FACTS} | {
            "round": exchange.round,
            "unfinished": exchange.unfinished,
            "_plan": self._replica.plan(),
        }
