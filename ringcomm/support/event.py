"""An event for one waiting thread, which a caller can set whatever line Ctrl-C lands on.

`threading.Event` takes its lock in Python code. An exception there leaves the lock held, and every
later use then hangs. Here each change is one call of a plain lock, which is held while it is clear.
"""

import contextlib
import threading


class Event:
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
