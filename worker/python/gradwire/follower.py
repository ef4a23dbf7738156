"""Following a publisher's versions, or a training job's weights, without a rank."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Literal

import torch

from gradwire import _native, _tensors
from gradwire._arguments import choice, instance, real, whole
from gradwire._elements import make_tensor
from gradwire._state_tensors import FLOATS, Model, describe, state_tensors
from gradwire.errors import ArgumentError, Error, Timeout
from gradwire.group import Path, _security, _text

# The arguments of make_tensor, for memory that lasts until the callback returns.
Lent = tuple[int, list[int], _native.Memory]
_LAST_VERSION = 2**63


class Follower:
    """Keeps `model` at the versions that `job` publishes. It changes the model only in `pull`.

    It follows the job's Publisher of that `name`, or else the weights that the job trains, unless
    `source` names one. With `background`, a thread downloads each version as it appears. Without
    `strict`, the model may have tensors that are not published. The rest is as for `connect`.

    After a pull, `version` is the model's version, and `changed` lists the tensors that differ.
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
        self._model, self._timeout = model, real("timeout", timeout)
        tensors = state_tensors(model)
        self._forms = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        self._stamps: dict[str, tuple[int, int]] = {}
        read_model = functools.partial(_read, model, list(tensors))
        self._native = _native.Follower(
            [describe(key, tensor, tensor.dtype) for key, tensor in tensors.items()],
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
            read_model=read_model,
        )
        self._downloads = _Downloads(self._native, read_model, bool(background))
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
        tensors = state_tensors(self._model)
        for key, form in self._forms.items():
            if key not in tensors or (tensors[key].shape, tensors[key].dtype) != form:
                raise ArgumentError(f"{key} has lost the shape or dtype that it was followed with")
        interrupts: list[KeyboardInterrupt] = []
        self.version = self._native.swap(functools.partial(self._write, tensors, interrupts))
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

    def _write(
        self,
        tensors: dict[str, torch.Tensor],
        interrupts: list[KeyboardInterrupt],
        lent: list[tuple[int, Lent, bool]],
    ) -> None:
        names = list(self._forms)
        newer = any(changed for _, _, changed in lent)
        due = {}
        for place, values, changed in lent:
            key, tensor = names[place], tensors[names[place]]
            # Other code may have written to the model, and through `.data` that leaves no stamp.
            written = self._stamps.get(key) != _stamp(tensor)
            if changed or written or (newer and _differs(tensor, values)):
                due[key] = values
        self.changed = list(due)
        # Ctrl-C waits, since it would leave parts of two versions.
        while due:
            try:
                for key in list(due):
                    _overwrite(tensors[key], make_tensor(*due[key]))
                    self._stamps[key] = _stamp(tensors[key])
                    del due[key]
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)


class _Downloads:
    """Downloads on the caller's thread, or all the time on one of its own."""

    def __init__(
        self, native: _native.Follower, read_model: Callable[..., None], background: bool
    ) -> None:
        self._native, self._read_model = native, read_model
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
            held = self._native.downloaded()
            self._trouble = self._download(0 if held is None else held + 1)
            with self._news:
                self._news.notify_all()

    def _download(self, wanted: int) -> Exception | None:
        try:
            self._native.download(wanted, False, None)
        except Exception as error:
            return error
        return None


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _differs(tensor: torch.Tensor, values: Lent) -> bool:
    comparable = tensor.is_cpu and tensor.dtype in FLOATS
    return comparable and not torch.equal(tensor, make_tensor(*values).to(tensor.dtype))


def _read(model: Model, names: list[str], place: int, out: Lent) -> None:
    key = names[place]
    if isinstance(model, torch.nn.Module):
        owner, _, attribute = key.rpartition(".")
        tensor = getattr(model.get_submodule(owner), attribute)
    else:
        tensor = model[key]
    make_tensor(*out).copy_(tensor.detach())


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # A training job averages its integer buffers.
    if values.is_floating_point() and not (tensor.is_floating_point() or tensor.is_complex()):
        values = values.round()
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        _tensors.overwrite(tensor, values)
