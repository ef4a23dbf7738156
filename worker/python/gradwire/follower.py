"""Following a publisher's versions, or a training job's weights, without a rank."""

import functools
import threading
import weakref
from typing import Literal

import torch

from gradwire import _native
from gradwire._arguments import choice, instance, real, whole
from gradwire._followed_model import FollowedModel
from gradwire._state_tensors import Model
from gradwire.errors import ArgumentError, Error, Timeout
from gradwire.group import Path, _security, _text

_LAST_VERSION = 2**63


class Follower:
    """Keeps `model` at the versions that `job` publishes. It changes the model only in `pull`.

    It follows the job's Publisher of that `name`, or else the weights that the job trains, unless
    `source` names one. With `background`, a thread downloads each version as it appears. Without
    `strict`, the model may have tensors that are not published. The rest is as for `connect`.

    After a pull, `version` is the model's version, and `changed` lists the tensors that it wrote.
    """

    def __init__(
        self,
        model: Model,
        server: str | None = None,
        job: str | None = None,
        *,
        name: str = "model",
        source: Literal["either", "publisher", "training"] = "either",
        background: bool = False,
        strict: bool = True,
        timeout: float = 60,
        token: str | None = None,
        tls: bool = False,
        tls_ca: Path | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
    ) -> None:
        if job is None:
            raise ArgumentError('job must be given, as in Follower(model, job="name")')
        choice("source", source, _native.WeightsSource)
        self.version: int | None = None
        self.changed: list[str] = []
        self._model, self._timeout = FollowedModel(model), real("timeout", timeout)
        callbacks = {"read_model": self._model.read, "checksum_model": self._model.checksum}
        self._native = _native.Follower(
            self._model.described,
            connection=_native.GroupOptions(
                server=_text("server", server),
                job=_text("job", job),
                timeout_seconds=self._timeout,
                security=_security(token, tls, tls_ca, tls_cert, tls_key),
            ),
            name=instance("name", name, str),
            source=_native.WeightsSource[source],
            strict=bool(strict),
            quiet=bool(background),
            threads=torch.get_num_threads(),
            **callbacks,
        )
        self._downloads = _Downloads(self._native, callbacks, bool(background))
        self._close = weakref.finalize(self, self._downloads.close)

    def pull(
        self, min_version: int = 0, timeout: float | None = None, *, version: int | None = None
    ) -> int:
        """Puts the newest version into the model once it is at least `min_version`, and returns it.

        In the background mode, that is the newest that has been downloaded. `version` asks for
        exactly that one. It waits for `timeout` seconds, or else the follower's, and for as long as
        bytes arrive. If it fails, the model is as it was.
        """
        least = whole("min_version", min_version, most=_LAST_VERSION)
        wanted = max(0, least) if version is None else whole("version", version, 0, _LAST_VERSION)
        seconds = self._timeout if timeout is None else real("timeout", timeout)
        if not seconds >= 0:
            raise ArgumentError(f"timeout must not be negative, not {seconds}")
        self._downloads.wait(wanted, version is not None, seconds)
        self._model.check_forms()
        interrupts: list[KeyboardInterrupt] = []
        self.version = self._native.swap(functools.partial(self._model.write, interrupts))
        self.changed = self._model.written
        if interrupts:
            raise interrupts[0]
        return self.version

    def stats(self) -> dict[str, float]:
        """As a group's. Changes count as rounds, and whole versions as snapshots."""
        return self._native.stats()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise Error("a Follower cannot be copied or pickled; make another in the other process")


class _Downloads:
    """Downloads on the caller's thread, or all the time on one of its own."""

    def __init__(self, native: _native.Follower, callbacks: object, background: bool) -> None:
        self._native = native
        self._callbacks = callbacks  # The extension only borrows them.
        self._news = threading.Condition()
        self._trouble: Exception | None = None
        self._thread = None
        if background:
            self._thread = threading.Thread(target=self._run, name="gradwire follower", daemon=True)
            self._thread.start()

    def wait(self, wanted: int, exact: bool, seconds: float) -> None:
        if self._thread is None:
            self._native.download(wanted, exact, seconds)
            return
        if exact:
            raise ArgumentError("a follower in the background mode has only the newest version")
        with self._news:
            arrived = self._arrived()
            limit = min(seconds, threading.TIMEOUT_MAX)
            while not self._news.wait_for(lambda: self._has(wanted) or self._failed(), limit):
                before, arrived = arrived, self._arrived()
                if not seconds or arrived == before:
                    cause = "" if self._trouble is None else f" ({self._trouble})"
                    raise Timeout(
                        f"timed out after {seconds:g} s, waiting for version {wanted}; the "
                        f"follower has {self._native.downloaded()}{cause}"
                    )
            if self._trouble is not None and self._failed():
                raise self._trouble

    def close(self) -> None:
        self._native.close()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _has(self, wanted: int) -> bool:
        held = self._native.downloaded()
        return held is not None and held >= wanted

    def _failed(self) -> bool:
        return not isinstance(self._trouble, Timeout | None)

    def _arrived(self) -> float:
        stats = self._native.stats()
        return stats["snapshot_bits_down"] + stats["round_bits_down"]

    def _run(self) -> None:
        while not self._failed():
            self._trouble = self._download_next()
            with self._news:
                self._news.notify_all()

    def _download_next(self) -> Exception | None:
        try:
            self._native.download_next()
        except Exception as error:
            return error
        return None
