"""Joining a job."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

import torch

from gradwire import _native, _tensors
from gradwire._arguments import instance, real, whole
from gradwire.errors import ArgumentError, Error

Path = str | os.PathLike[str]


class Group:
    """This worker's membership of a job, from `connect`. It is also a context manager."""

    def __init__(self, native: _native.Group) -> None:
        self._native = native
        self._reducing = threading.Lock()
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
        host = _tensors.floats_on_host("tensor", tensor)
        if host.data_ptr() == tensor.data_ptr():
            host = host.clone()
        with self._holding(self._reducing):
            self._native.all_reduce(_tensors.view(host), host.shape)
        return host.to(tensor.device)

    def stats(self) -> dict[str, float]:
        """This worker's bits, rounds and seconds so far; docs/python.md lists the keys."""
        return self._native.stats()

    def close(self) -> None:
        """Leaves the job. Calls in progress on other threads fail."""
        self._native.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise Error("a Group cannot be copied or pickled; connect again in the other process")

    @contextlib.contextmanager
    def _holding(self, lock: threading.Lock) -> Iterator[None]:
        # First, because in a forked child the lock may be held by a thread that no longer exists.
        self._native.check()
        with lock:
            yield


_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


@atexit.register
def _close_groups() -> None:
    for group in list(_open_groups):
        group.close()


def _path(name: str, path: Path | None) -> str:
    if not isinstance(path, str | os.PathLike | None):
        raise ArgumentError(f"{name} must be a path, not {path!r}")
    return os.fspath(path or "")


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
) -> Group:
    """Joins `job` on the server at HOST:PORT, creating the job if it is new.

    `server`, `rank` and `world_size` default to GRADWIRE_SERVER, RANK and WORLD_SIZE, or Slurm's
    equivalents. `timeout` is the longest that any call waits without progress, in seconds.
    docs/operations.md explains the other arguments.
    """
    if job is None:
        raise ArgumentError('job must be given, as in connect(job="name")')
    return Group(
        _native.Group(
            "" if server is None else instance("server", server, str),
            instance("job", job, str),
            None if rank is None else whole("rank", rank),
            None if world_size is None else whole("world_size", world_size),
            whole("min_workers", min_workers),
            real("straggler_seconds", straggler_seconds),
            real("participation", participation),
            real("timeout", timeout),
            "" if token is None else instance("token", token, str),
            bool(tls),
            _path("tls_ca", tls_ca),
            _path("tls_cert", tls_cert),
            _path("tls_key", tls_key),
        )
    )
