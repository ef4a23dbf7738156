"""A table of RLHF experience on the server, which actors append to and learners sample from."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from gradwire import _native
from gradwire._arguments import as_device, instance, real, whole
from gradwire._experience import Lowered, make_tensor, moved
from gradwire.errors import ArgumentError, Error, OutOfRange
from gradwire.group import Group

Batch = dict[str, Any]
Numbers = Sequence[float] | torch.Tensor


def _listed(name: str, values: Numbers) -> list[Any]:
    if isinstance(values, torch.Tensor):
        return values.flatten().tolist()
    if not isinstance(values, Iterable):
        raise ArgumentError(f"{name} must be a tensor or a list, not {values!r}")
    return list(values)


def _priorities(values: Numbers) -> list[float]:
    return [real("priorities", value) for value in _listed("priorities", values)]


class ReplayBuffer(torch.utils.data.Dataset[Batch]):
    """The table of this name in the group's job. docs/replay.md lists the fields of a batch.

    `limit` and `limit_bytes` bound the table, where 0 or less is unbounded. The first worker to
    give one fixes it, and one that gives none accepts the table's. `packed` keeps items as they
    are given and collates them as lists. Batches are moved to `device`, while single items stay on
    the CPU. `seed` makes this worker's draws repeatable. Any thread may call any method.
    """

    def __init__(
        self,
        group: Group,
        table: str,
        sample_batch_size: int = 8,
        limit: int | None = None,
        *,
        limit_bytes: int | None = None,
        packed: bool = False,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> None:
        self._group = instance("group", group, Group)
        self._packed = bool(packed)
        self._device = None if device is None else as_device(device)
        self._native = _native.ReplayBuffer(
            group._native,
            instance("table", table, str),
            whole("sample_batch_size", sample_batch_size),
            None if limit is None else whole("limit", limit, -(2**62), 2**62),
            None if limit_bytes is None else whole("limit_bytes", limit_bytes, -(2**62), 2**62),
            self._packed,
            None if seed is None else whole("seed", seed, 0, 2**64 - 1),
        )

    def append(self, batch: object, priorities: Numbers | None = None) -> int:
        """Stores all the items of a dict or dataclass, or none. Returns the first one's id.

        Without `priorities`, the items get the highest in the table.
        """
        lowered = Lowered(batch)
        given = [] if priorities is None else _priorities(priorities)
        return self._native.append(lowered.fields, lowered.info, given)

    def sample(self, count: int | None = None, *, timeout: float | None = None) -> Batch:
        """Distinct items, drawn uniformly and collated.

        It waits for the table to hold enough, for `timeout` seconds or else the group's.
        """
        return self._sample(count, timeout, None)[0]

    def sample_by_priority(
        self, count: int | None = None, *, beta: float = 1.0, timeout: float | None = None
    ) -> tuple[Batch, torch.Tensor, torch.Tensor]:
        """A batch drawn with replacement, its items' ids, and their importance weights.

        A weight is (lowest priority in the table / the item's) ** beta.
        """
        batch, ids, weights = self._sample(count, timeout, real("beta", beta))
        device = self._device or "cpu"
        return batch, torch.tensor(ids, device="cpu"), torch.tensor(weights, device=device)

    def update_priorities(self, ids: Numbers, priorities: Numbers) -> None:
        """Passes over items that have been evicted. An item of priority 0 is never drawn by it."""
        checked = [whole("ids", number, 0, 2**63) for number in _listed("ids", ids)]
        self._native.prioritize(checked, _priorities(priorities))

    def shuffled_pass(
        self, learner: int | None = None, learners: int | None = None
    ) -> Iterator[Batch]:
        """This learner's batches of one pass over the table. By default every rank is a learner.

        When each learner has called it once, they cover without overlap, and in equally many
        batches, the items that the table held when the first did. Evicted items are left out.
        """
        batches = self._native.begin_pass(
            self._group.rank if learner is None else whole("learner", learner),
            self._group.world_size if learners is None else whole("learners", learners),
        )
        results = (self._native.read(ids, make_tensor) for ids in batches)
        return (self._placed(batch) for batch, ids, _ in results if ids)

    def collate(self, items: Iterable[object]) -> Batch:
        """Makes a batch of items. It serves as a DataLoader's `collate_fn`."""
        if not isinstance(items, Iterable):
            raise ArgumentError(f"items must be a list, not a {type(items).__name__}")
        lowered = [Lowered(item) for item in items]
        pairs = [(item.fields, item.info) for item in lowered]
        return self._placed(_native.collate(pairs, self._packed, make_tensor))

    def normalize(self, field: str = "advantages") -> None:
        """Gives the advantages of all workers' items a masked mean of 0 and a variance of 1."""
        self._native.normalize(instance("field", field, str))

    def clear(self) -> None:
        self._native.clear()

    def stats(self) -> dict[str, int]:
        """The table's size, limits and counts; docs/replay.md lists the keys."""
        return self._native.describe()

    def __len__(self) -> int:
        return self.stats()["items"]

    def __getitem__(self, index: int) -> Batch:
        """One item, oldest first. A negative index counts from the newest."""
        return self._native.at(whole("index", index, -(2**63), 2**63 - 1), make_tensor)

    def __iter__(self) -> Iterator[Batch]:
        """The items by index, so evictions meanwhile make it skip some."""
        with contextlib.suppress(OutOfRange):
            yield from (self[index] for index in itertools.count())

    def __reduce__(self) -> str:
        raise Error("a ReplayBuffer cannot be copied or pickled; use a DataLoader without workers")

    def _sample(
        self, count: int | None, timeout: float | None, beta: float | None
    ) -> tuple[Batch, list[int], list[float]]:
        batch, ids, weights = self._native.sample(
            None if count is None else whole("count", count),
            None if timeout is None else real("timeout", timeout),
            beta,
            make_tensor,
        )
        return self._placed(batch), ids, weights

    def _placed(self, batch: Batch) -> Batch:
        return batch if self._device is None else dict(moved(batch, self._device))
