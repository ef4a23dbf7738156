"""The lock of a call that waits for the network."""

import contextlib
import threading
from collections.abc import Iterator

from gradwire.errors import Error


class CallLock:
    """Python runs signal handlers during a wait, and one that took a plain lock would hang."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_call = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if self._in_call:
                raise Error(
                    "gradwire was called in the middle of another of its calls, as from a signal "
                    "handler; set a flag there, and act on it when the first call has returned"
                )
            try:
                self._in_call = True
                yield
            finally:
                self._in_call = False
