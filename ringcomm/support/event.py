"""An event and a future that stay usable whatever line Ctrl-C lands on.

The standard ones take and release their locks in Python code. An exception there leaves the lock
held, and every later use then hangs.
"""

import contextlib
import threading
from concurrent.futures import Future
from typing import Any


class Event:
    """For one waiting thread. Each change is one call of a lock that is held while it is clear."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # it was set already
            self._lock.release()

    def clear(self) -> None:
        self._lock.acquire(blocking=False)

    def wait(self, timeout: float | None = None) -> bool:
        if is_set := self._lock.acquire(timeout=-1 if timeout is None else max(0.0, timeout)):
            self.set()
        return is_set


class _Condition(threading.Condition):
    """`with` calls the lock's own methods, which are compiled and so cannot be interrupted."""

    __enter__: Any = property(lambda self: self._lock.__enter__)
    __exit__: Any = property(lambda self: self._lock.__exit__)


def new_future() -> Future[Any]:
    future = Future[Any]()
    future._condition = _Condition()
    return future
