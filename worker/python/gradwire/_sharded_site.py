"""The processes of one cluster as one rank of a job, when each holds a shard of the model.

All make the same calls. The first one's Replica runs the rounds, and while it does, the others
carry out its orders on their shards.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from gradwire import _native, _sharding
from gradwire._shard import Entries, Span, least_of_largest
from gradwire._site_failure import SiteFailure
from gradwire._stores import KEPT, DeviceStore, Kept, Order, to_host
from gradwire.errors import ArgumentError

T = TypeVar("T")


class ShardedStore(DeviceStore):
    """`tensors` are the shared ones as the model has them, in the order of the layout."""

    def __init__(
        self, site: dist.ProcessGroup, tensors: Mapping[str, torch.Tensor], offload: bool
    ) -> None:
        spans = [_sharding.span_of(name, tensor, site) for name, tensor in tensors.items()]
        super().__init__([_sharding.local(tensor) for tensor in tensors.values()], offload, spans)
        self.site = site
        self._tensors = list(tensors.items())
        # The vectors, and the kinds of kept tensors, that a checkpoint holds for each tensor.
        self._vectors: list[str] = []
        self._kinds: tuple[str, ...] = ()
        self._speaker = dist.get_global_rank(site, 0)

    def speak(self, call: Callable[[], T]) -> T:
        """Makes the call in the first process, and gives all of them its result or its error."""
        if self.site.rank() == 0:
            try:
                result = call()
            except BaseException as error:
                if self.failure is None:
                    self._tell(("error", SiteFailure.of(error)))
                raise
            self._tell(("result", result))
            return result
        while (news := self._tell())[0] == "orders":
            self.run(news[1])
        if news[0] == "error":
            raise news[1].error(self._speaker)
        heard: T = news[1]
        return heard

    def save(self, kept: Kept) -> dict[str, Any]:
        """It always has the same keys, as torch.distributed.checkpoint loads into such a state."""
        shards = {}
        for place, (name, tensor) in enumerate(self._tensors):
            shard = self.shards[place]
            vectors = {vector: shard.get(vector) for vector in self._vectors}
            for kind in self._kinds:
                vectors[kind] = kept[kind].get(place, shard.get("published"))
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
                {p: shards.get(self._tensors[p][0], {}).get(key) for p in places}
            )

        kept = {kind: parts(kind, places) for kind, places in saved["places"].items()}
        vectors = {vector: parts(vector, range(len(self.shards))) for vector in self._vectors}
        for place, shard in enumerate(self.shards):
            shard.saved = {vector: own[place] for vector, own in vectors.items()}
        try:
            yield kept
        finally:
            for shard in self.shards:
                shard.saved = {}

    def choose_saved(self, replica: _native.Replica) -> None:
        self._vectors = ["published", "residual", *["momentum"] * replica.has_momentum]
        self._kinds = KEPT if replica.hides_residual else ("model",)

    def _own_parts(self, saved: Mapping[int, torch.Tensor | None]) -> dict[int, torch.Tensor]:
        parts = {
            place: _sharding.own_part(self._tensors[place][1], self.shards[place].span, values)
            for place, values in saved.items()
        }
        foreign = self.anywhere([part is None for part in parts.values()])
        for place, is_foreign in zip(parts, foreign, strict=True):
            if is_foreign:
                raise ArgumentError(
                    f"the state of {self._tensors[place][0]} is missing, or for another shard; "
                    "load it with torch.distributed.checkpoint, which cuts it anew"
                )
        return {place: part for place, part in parts.items() if part is not None}

    def _answers(self, orders: list[Order]) -> list[Entries]:
        if self.site.rank() == 0:
            self._tell(("orders", orders))
        answers = self._carry_out(orders)
        if not answers:
            return []
        self._narrow(orders, answers)
        spans = {number: self.shards[orders[number][0]].span for number in answers}
        own = {n: (spans[n].begin, to_host(a)) for n, a in answers.items() if spans[n].answers}
        gathered: list[Any] | None = [None] * self.site.size() if self.site.rank() == 0 else None
        dist.gather_object(own, gathered, self._speaker, group=self.site)
        if gathered is None:
            return []
        return [
            _joined([each[number] for each in gathered if number in each]) for number in answers
        ]

    def _narrow(self, orders: list[Order], answers: dict[int, Entries]) -> None:
        """Drops the selected entries that cannot be among the whole tensor's largest.

        Each shard finds the least of its share of the count. At least that count reaches the lowest
        of those, so nothing below it is needed.
        """
        bounds = {}
        for number, (place, name, *more) in enumerate(orders):
            if name == "select":
                share = self.shards[place].share_of(more[0])
                bounds[number] = least_of_largest(answers[number].values.abs(), share).item()
        everywhere = self._gather(bounds) if bounds else []
        for number in bounds:
            indices, values = answers[number]
            assert indices is not None
            needed = values.abs() >= min(each[number] for each in everywhere)
            answers[number] = Entries(indices[needed], values[needed])

    def anywhere(self, flags: list[bool]) -> list[bool]:
        return [any(column) for column in zip(*self._gather(flags), strict=True)]

    def span(self, place: int) -> Span:
        return self.shards[place].span

    def total(self, own: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._gather(own)).sum(0)

    def _gather(self, own: T) -> list[T]:
        gathered: list[Any] = [None] * self.site.size()
        dist.all_gather_object(gathered, own, group=self.site)
        return gathered

    def _tell(self, news: object = None) -> Any:
        box = [news]
        dist.broadcast_object_list(box, self._speaker, group=self.site)
        return box[0]


def _joined(parts: list[tuple[int, Entries]]) -> Entries:
    ordered = [entries for _, entries in sorted(parts, key=lambda part: part[0])]
    indices = [entries.indices for entries in ordered if entries.indices is not None]
    values = torch.cat([entries.values for entries in ordered])
    return Entries(torch.cat(indices) if indices else None, values)


class SiteReplica:
    """Stands for the first process's Replica, and for its Exchange, in every process."""

    _FACTS = (
        *("automatic", "fused", "has_momentum", "hides_residual", "replaces_momentum"),
        *("steps_since_round", "loaded", "gives_extras", "rollbacks", "rewinds"),
    )

    def __init__(self, store: ShardedStore, make: Callable[[], _native.Replica]) -> None:
        self._store = store
        self._replica: Any = None

        def start() -> None:
            self._replica = make()
            self._replica.use_device(store.run, True)

        self._call(start)

    @property
    def exchange(self) -> "SiteReplica":
        return self

    @property
    def needs_model(self) -> bool:
        return bool(self._store.speak(lambda: self._replica.needs_model))

    def plan(self) -> Any:
        return self._plan

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def on_speaker(*arguments: Any) -> Any:
            holder = self._replica if hasattr(self._replica, name) else self._replica.exchange
            return getattr(holder, name)(*arguments)

        return lambda *arguments: self._call(lambda: on_speaker(*arguments))

    def _call(self, call: Callable[[], T]) -> T:
        """The attributes that need no call come along with the outcome of each."""
        try:
            result, facts = self._store.speak(lambda: (call(), self._facts()))
        except BaseException:
            if self._store.failure is None:
                vars(self).update(self._store.speak(self._facts))
            raise
        vars(self).update(facts)
        self._store.choose_saved(cast(_native.Replica, self))
        return result

    def _facts(self) -> dict[str, Any]:
        if self._replica is None:
            return {}
        exchange = self._replica.exchange
        return {name: getattr(self._replica, name) for name in self._FACTS} | {
            "round": exchange.round,
            "unfinished": exchange.unfinished,
            "_plan": self._replica.plan(),
        }
