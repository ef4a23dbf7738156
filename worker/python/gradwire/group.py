"""Joining a job."""

import atexit
import contextlib
import math
import os
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gradwire import _native, _tensors, topology
from gradwire._arguments import instance, real, whole
from gradwire._call_lock import CallLock
from gradwire.errors import ArgumentError, Error

Path = str | os.PathLike[str]


class Group:
    """This worker's membership of a job, from `connect`. It is also a context manager."""

    def __init__(self, native: _native.Group) -> None:
        self._native = native
        self._reducing = CallLock()
        self._routing = CallLock()
        self._busy_until = -math.inf
        _open_groups.add(self)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def world_size(self) -> int:
        return self._native.world_size

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The lossless mean over the ranks, as a new tensor on the same device.

        All ranks must make the same calls in the same order.
        """
        host = _tensors.copy_on_host("tensor", tensor)
        with self._holding(self._reducing):
            self._native.all_reduce(_tensors.view(host), host.shape)
        return host.to(tensor.device)

    def set_topology(self, graph: Any, weighted: bool = False) -> None:
        """Chooses the neighbours, on all ranks alike. Until then the graph is the exponential one.

        `graph` is a gradwire.topology.Graph, a weight matrix, a networkx graph or the path of an
        edge list. Averages use its weights if `weighted`, and otherwise equal ones.
        """
        native = topology._as_graph(graph, self.world_size)._native
        _native.set_topology(self._native, native, bool(weighted))

    def in_neighbors(self) -> list[int]:
        """The ranks that send to this one, ascending."""
        return [rank for rank, _ in _native.usual_mixing(self._native)[1]]

    def out_neighbors(self) -> list[int]:
        """The ranks that this one sends to, ascending."""
        return _native.usual_mixing(self._native)[2]

    def neighbor_allreduce(
        self,
        tensor: torch.Tensor,
        *,
        self_weight: float | None = None,
        src_weights: Mapping[int, float] | None = None,
        dst_ranks: Iterable[int] | None = None,
    ) -> torch.Tensor:
        """The weighted average over this rank and its in-neighbours, as a new tensor.

        `self_weight` and `src_weights` together replace the graph's weights for this call. With
        `dst_ranks`, it sends to those ranks and waits only for those in `src_weights`.
        All ranks must make the same calls in the same order.
        """
        host = _tensors.copy_on_host("tensor", tensor)
        mixing = None
        if not (self_weight is None and src_weights is None and dst_ranks is None):
            mixing = self._mixing(self_weight, src_weights, dst_ranks)
        _native.neighbor_allreduce(self._native, _tensors.view(host), host.shape, mixing)
        return host.to(tensor.device)

    def _mixing(self, own: object, sources: object, destinations: object) -> "_native.Mixing":
        if own is None or not isinstance(sources, Mapping):
            raise ArgumentError("self_weight goes together with src_weights, a dict by rank")
        weights = {whole("a source", r): real("src_weights", w) for r, w in sources.items()}
        if destinations is None:
            destinations, usual = self.out_neighbors(), self.in_neighbors()
            if strangers := weights.keys() - set(usual):
                raise ArgumentError(
                    f"rank {min(strangers)} is not an in-neighbour; give dst_ranks on all ranks "
                    "to go beyond the graph"
                )
            weights = dict.fromkeys(usual, 0.0) | weights
        if not isinstance(destinations, Iterable):
            raise ArgumentError(f"dst_ranks must be a list of ranks, not {destinations!r}")
        ranks = [whole("dst_ranks", rank) for rank in destinations]
        return real("self_weight", own), sorted(weights.items()), ranks

    @contextlib.contextmanager
    def busy(self, seconds: float) -> Iterator[None]:
        """Within the block, the other ranks wait for this one for up to `seconds`.

        Their timeouts start only after that, or as soon as this worker dies. Use it around an
        evaluation or a slow checkpoint.
        """
        self._native.set_busy(real("seconds", seconds))
        outer, self._busy_until = self._busy_until, time.monotonic() + seconds
        try:
            yield
        finally:
            self._busy_until = outer
            with contextlib.suppress(Error):  # The group may have been closed within the block.
                self._native.set_busy(max(0.0, outer - time.monotonic()))

    def report(
        self,
        *,
        loss: float | torch.Tensor | None = None,
        accuracy: float | torch.Tensor | None = None,
        reward: float | torch.Tensor | None = None,
    ) -> None:
        """Shows these on the status page and in the metrics. They go with the next heartbeat."""
        for name, value in {"loss": loss, "accuracy": accuracy, "reward": reward}.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.item()
            if value is not None:
                self._native.report(_native.Measure[name], real(name, value))

    def stats(self) -> dict[str, float]:
        """This worker's bits, rounds and seconds so far; docs/python.md lists the keys."""
        return self._native.stats()

    def close(self) -> None:
        """Leaves the job. Calls in progress on other threads fail.

        It never finishes an optimizer or waits for other ranks, and warns if one is unfinished.
        """
        self._close(sys.exc_info()[1])

    def _close(self, error: BaseException | None) -> None:
        """The server expects a rank to come back if an error has ended its program."""
        self._native.close(isinstance(error, Exception))

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise Error("a Group cannot be copied or pickled; connect again in the other process")

    @contextlib.contextmanager
    def _holding(self, lock: CallLock) -> Iterator[None]:
        # First, because in a forked child the lock may be held by a thread that no longer exists.
        self._native.check()
        with lock.held():
            yield


_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


@atexit.register
def _close_groups() -> None:
    for group in list(_open_groups):
        group._close(getattr(sys, "last_value", None))


def _text(name: str, text: str | None) -> str:
    return "" if text is None else instance(name, text, str)


def _path(name: str, path: Path | None) -> str:
    if not isinstance(path, str | os.PathLike | None):
        raise ArgumentError(f"{name} must be a path, not {path!r}")
    return os.fspath(path or "")


def _security(
    token: str | None, tls: bool, ca: Path | None, cert: Path | None, key: Path | None
) -> _native.Security:
    return _native.Security(
        token=_text("token", token),
        tls=bool(tls),
        tls_ca=_path("tls_ca", ca),
        tls_cert=_path("tls_cert", cert),
        tls_key=_path("tls_key", key),
    )


def connect(
    server: str | None = None,
    job: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float = 60,
    *,
    min_workers: int = 0,
    straggler_seconds: float = 5,
    participation: float = 1,
    token: str | None = None,
    tls: bool = False,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    peer_address: str | None = None,
    peer_listen: str | None = None,
    site_name: str | None = None,
) -> Group:
    """Joins `job` on the server at HOST:PORT, creating the job if it is new.

    Several addresses with commas spread the job over those servers, its shards.

    `server`, `rank` and `world_size` default to GRADWIRE_SERVER, GRADWIRE_RANK and
    GRADWIRE_WORLD_SIZE, and the last two else to torchrun's or Slurm's variables.
    `timeout` is the longest that any call waits without progress, in seconds.
    docs/decentralised.md explains the peer arguments, and docs/operations.md the others.
    """
    if job is None:
        raise ArgumentError('job must be given, as in connect(job="name")')
    options = _native.GroupOptions(
        server=_text("server", server),
        job=_text("job", job),
        rank=None if rank is None else whole("rank", rank),
        world_size=None if world_size is None else whole("world_size", world_size),
        min_workers=whole("min_workers", min_workers),
        straggler_seconds=real("straggler_seconds", straggler_seconds),
        participation=real("participation", participation),
        timeout_seconds=real("timeout", timeout),
        security=_security(token, tls, tls_ca, tls_cert, tls_key),
        peer_address=_text("peer_address", peer_address),
        peer_listen=_text("peer_listen", peer_listen),
        site_name=_text("site_name", site_name),
    )
    return Group(_native.Group(options))
