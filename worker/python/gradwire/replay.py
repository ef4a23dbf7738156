"""A table of RLHF experience on the server, which actors append to and learners sample from."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

import torch

from gradwire import _native
from gradwire._arguments import as_device, choice, instance, real, whole
from gradwire._elements import make_tensor
from gradwire._experience import Lowered, moved
from gradwire._owner import Owner
from gradwire.errors import ArgumentError, OutOfRange
from gradwire.group import Group

Batch = dict[str, Any]
Numbers = Sequence[float] | torch.Tensor
Labels = Sequence[int] | Sequence[str] | torch.Tensor
Method = TypeVar("Method", bound=Callable[..., Any])


def _listed(name: str, values: Numbers | Labels) -> list[Any]:
    if isinstance(values, torch.Tensor):
        return values.flatten().tolist()
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ArgumentError(f"{name} must be a tensor or a list, not {values!r}")
    return list(values)


def _priorities(values: Numbers) -> list[float]:
    return [real("priorities", value) for value in _listed("priorities", values)]


def _labels(groups: Labels) -> list[int]:
    def number(label: object) -> int:
        if not isinstance(label, str):
            return whole("groups", label, -(2**63), 2**63 - 1)
        digest = hashlib.blake2b(label.encode(errors="surrogatepass"), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    return [number(label) for label in _listed("groups", groups)]


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None else real("timeout", timeout)


def _in_owner(method: Method) -> Method:
    """In a child process, the call goes to the process that made the buffer."""

    @functools.wraps(method)
    def forwarded(self: "ReplayBuffer", *arguments: Any, **keywords: Any) -> Any:
        if self._owner.is_here():
            return method(self, *arguments, **keywords)
        return self._owner.call(method.__name__, *arguments, **keywords)

    return cast(Method, forwarded)


def group_advantages(
    rewards: Numbers, groups: Labels, *, scale: bool = True, epsilon: float = 1e-6
) -> torch.Tensor:
    """Each reward less its group's mean, over the group's standard deviation plus `epsilon`.

    Equal `groups` mark a group. Without `scale`, only the mean is taken off.
    """
    numbers = [real("rewards", reward) for reward in _listed("rewards", rewards)]
    advantages = _native.group_advantages(
        numbers, _labels(groups), bool(scale), real("epsilon", epsilon)
    )
    like = rewards if isinstance(rewards, torch.Tensor) else torch.empty(len(numbers))
    dtype = torch.promote_types(like.dtype, torch.float32)
    return torch.tensor(advantages, dtype=dtype, device=like.device).view(like.shape)


class ReplayBuffer(torch.utils.data.Dataset[Batch]):
    """The table of this name in the group's job. docs/replay.md lists the fields of a batch.

    `limit` and `limit_bytes` bound the table, where 0 or less is unbounded. The first worker to
    give one fixes it, and one that gives none accepts the table's. `packed` keeps items as they
    are given and collates them as lists. Batches are moved to `device`, while single items stay on
    the CPU. `seed` makes this worker's draws repeatable. With `when_full="wait"`, appends to a full
    table wait for room. `fields` declares fields of your own, each as per "token", "action" or
    "item". Any thread may call any method, and so may child processes, whose batches stay on the
    CPU.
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
        when_full: Literal["evict", "wait"] | None = None,
        fields: Mapping[str, Literal["token", "action", "item"]] | None = None,
    ) -> None:
        self._group = instance("group", group, Group)
        if not isinstance(fields, Mapping | None):
            raise ArgumentError(f"fields must be a dict, not a {type(fields).__name__}")
        self._fields = {
            instance("a field's name", name, str): choice(f"field {name}", per, _native.Per)
            for name, per in (fields or {}).items()
        }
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
            None if when_full is None else choice("when_full", when_full, _native.WhenFull),
            self._fields,
        )
        self._owner = Owner(self)

    @_in_owner
    def append(
        self,
        batch: object,
        priorities: Numbers | None = None,
        *,
        groups: Labels | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Stores all the items of a dict or dataclass, or none. Returns the first one's id.

        Without `priorities`, the items get the highest in the table. `groups` has an id for each
        item, and the items of this batch that share one are a group. `version` is that of the
        policy that made them. An id and a version that the table holds already are refused, since
        a group must come whole. In a table that waits, it waits up to `timeout` seconds for room.
        """
        lowered = Lowered(batch)
        labels = [] if groups is None else _labels(groups)
        sequences = lowered.fields.get("sequences")
        items = sequences[1][:1] != (0,) if isinstance(sequences, tuple) else bool(sequences)
        if groups is not None and not labels and items:
            raise ArgumentError("groups is empty, and needs one id for each item")
        return self._native.append(
            lowered.fields,
            lowered.info,
            [] if priorities is None else _priorities(priorities),
            labels,
            None if version is None else whole("version", version, 0, 2**63 - 1),
            _seconds(timeout),
        )

    def take(self, groups: int = 1, min_version: int = 0, timeout: float | None = None) -> Batch:
        """Takes the oldest groups out of the table, whole, and drops those below `min_version`.

        It waits for that many, for `timeout` seconds or else the group's. The batch's info gains
        each item's `group_id`, its `group_index` within the batch, and its `policy_version`.
        """
        return self._placed(self._take(groups, min_version, timeout))

    def sample(self, count: int | None = None, *, timeout: float | None = None) -> Batch:
        """Distinct items, drawn uniformly and collated.

        It waits for the table to hold enough, for `timeout` seconds or else the group's.
        """
        return self._placed(self._sample(count, timeout, None)[0])

    def sample_by_priority(
        self, count: int | None = None, *, beta: float = 1.0, timeout: float | None = None
    ) -> tuple[Batch, torch.Tensor, torch.Tensor]:
        """A batch drawn with replacement, its items' ids, and their importance weights.

        A weight is (lowest priority in the table / the item's) ** beta.
        """
        batch, ids, weights = self._sample(count, timeout, real("beta", beta))
        placed = self._placed({"batch": batch, "weights": torch.tensor(weights, device="cpu")})
        return placed["batch"], torch.tensor(ids, device="cpu"), placed["weights"]

    @_in_owner
    def update_priorities(self, ids: Numbers, priorities: Numbers) -> None:
        """Passes over items that have been evicted. An item of priority 0 is never drawn by it."""
        checked = [whole("ids", number, 0, 2**63) for number in _listed("ids", ids)]
        self._native.prioritize(checked, _priorities(priorities))

    def shuffled_pass(
        self, learner: int | None = None, learners: int | None = None
    ) -> Iterator[Batch]:
        """This learner's batches of one pass over the table. By default every rank is a learner.

        When each learner has called it once, they cover without overlap, and in equally many
        batches, the items that the table held when the first did. Evicted items are left out,
        as is a batch that would be empty, and the numbers of batches can then differ.

        Ranks that have left get no share. A second pass waits for the others to begin their first,
        and raises Timeout if they never do.
        """
        results = map(self._read, self._begin_pass(learner, learners))
        return (self._placed(batch) for batch, ids, _ in results if ids)

    def collate(self, items: Iterable[object]) -> Batch:
        """Makes a batch of items. It serves as a DataLoader's `collate_fn`."""
        if not isinstance(items, Iterable):
            raise ArgumentError(f"items must be a list, not a {type(items).__name__}")
        lowered = [Lowered(item) for item in items]
        pairs = [(item.fields, item.info) for item in lowered]
        return self._placed(_native.collate(pairs, self._packed, self._fields, make_tensor))

    @_in_owner
    def normalize(self, field: str = "advantages") -> None:
        """Gives the advantages of all workers' items a masked mean of 0 and a variance of 1."""
        self._native.normalize(instance("field", field, str))

    @_in_owner
    def clear(self) -> None:
        self._native.clear()

    @_in_owner
    def stats(self) -> dict[str, int]:
        """The table's size, limits and counts; docs/replay.md lists the keys."""
        return self._native.describe()

    def __len__(self) -> int:
        return self.stats()["items"]

    @_in_owner
    def __getitem__(self, index: int) -> Batch:
        """One item, oldest first. A negative index counts from the newest."""
        return self._native.at(whole("index", index, -(2**63), 2**63 - 1), make_tensor)

    @_in_owner
    def __getitems__(self, indices: list[int]) -> list[Batch]:
        """A DataLoader asks for its batch in one call."""
        return [self[index] for index in indices]

    def __iter__(self) -> Iterator[Batch]:
        """The items by index, so evictions meanwhile make it skip some."""
        with contextlib.suppress(OutOfRange):
            yield from (self[index] for index in itertools.count())

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: kept for name, kept in vars(self).items() if name not in ("_group", "_native")
        }

    @_in_owner
    def _take(self, groups: int, min_version: int, timeout: float | None) -> Batch:
        # A learner's first versions less its allowance for staleness are negative.
        least = max(0, whole("min_version", min_version, -(2**63), 2**63 - 1))
        return self._native.take(whole("groups", groups), least, _seconds(timeout), make_tensor)

    @_in_owner
    def _begin_pass(self, learner: int | None, learners: int | None) -> list[list[int]]:
        return self._native.begin_pass(
            self._group.rank if learner is None else whole("learner", learner),
            self._group.world_size if learners is None else whole("learners", learners),
        )

    @_in_owner
    def _read(self, ids: list[int]) -> tuple[Batch, list[int], list[float]]:
        return self._native.read(ids, make_tensor)

    @_in_owner
    def _sample(
        self, count: int | None, timeout: float | None, beta: float | None
    ) -> tuple[Batch, list[int], list[float]]:
        wanted = None if count is None else whole("count", count)
        return self._native.sample(wanted, _seconds(timeout), beta, make_tensor)

    def _placed(self, batch: Batch) -> Batch:
        # A forked process cannot use CUDA.
        if self._device is None or not self._owner.is_here():
            return batch
        return dict(moved(batch, self._device))
