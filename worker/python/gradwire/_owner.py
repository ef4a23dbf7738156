"""Lets a child process, such as a DataLoader's worker, call an object that its parent owns.

A connection to the server does not survive a fork, so the parent makes the call. It listens on a
Unix socket that only this user can reach, from the first time that it forks or pickles the object.
"""

import contextlib
import itertools
import os
import pickle
import threading
import weakref
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.util import get_temp_dir
from typing import Any

from gradwire.errors import Error

_owned: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class _Server:
    def __init__(self) -> None:
        self.process = os.getpid()
        # Before Python 3.10.9, the default address was one that every user could reach.
        address = os.path.join(get_temp_dir(), f"gradwire-{self.process}")
        self.listener = Listener(address, "AF_UNIX", backlog=128)
        self._thread = threading.Thread(target=self._accept, name="gradwire owner", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                child = self.listener.accept()
                threading.Thread(target=_answer, args=(child,), daemon=True).start()


_server: _Server | None = None


def _answer(child: Connection) -> None:
    with child, contextlib.suppress(EOFError, OSError):
        number, method, arguments, keywords = pickle.loads(child.recv_bytes())
        outcome: tuple[Any, Exception | None]
        try:
            if (target := _owned.get(number)) is None:
                raise Error("the process that made this ReplayBuffer no longer has it")
            outcome = getattr(target, method)(*arguments, **keywords), None
        except Exception as error:
            outcome = None, error
        child.send_bytes(pickle.dumps(outcome))


def _own_server() -> _Server:
    global _server
    if _server is None or _server.process != os.getpid():
        _server = _Server()
    return _server


class Owner:
    """A reference to `target` that stays valid in child processes, while `target` lives."""

    def __init__(self, target: object) -> None:
        self._process, self._number = os.getpid(), next(_numbers)
        self._address: Any = None
        _owned[self._number] = target
        _owners.add(self)

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            with Client(self._address, "AF_UNIX") as parent:
                parent.send_bytes(pickle.dumps((self._number, method, arguments, keywords)))
                result, error = pickle.loads(parent.recv_bytes())
        except (EOFError, OSError) as lost:
            raise Error(
                "a ReplayBuffer works in another process only while the one that made it runs, on "
                f"the same machine ({lost or 'it has ended'})"
            ) from None
        if error is not None:
            raise error
        return result

    def is_here(self) -> bool:
        return self._process == os.getpid()

    def listen(self) -> None:
        if self.is_here():
            self._address = _own_server().listener.address

    def __getstate__(self) -> dict[str, Any]:
        self.listen()
        _start()
        return vars(self) | {"_process": None}


_owners: "weakref.WeakSet[Owner]" = weakref.WeakSet()


def _listen() -> None:
    for owner in list(_owners):
        owner.listen()


def _start() -> None:
    if _server is not None and _server.process == os.getpid():
        _server.start()


def _close_inherited() -> None:
    """If a child kept the listener open, a call to a parent that has ended would wait for ever."""
    if _server is not None:
        _server.listener.close()


os.register_at_fork(before=_listen, after_in_parent=_start, after_in_child=_close_inherited)
