"""Threads for work that must run outside the engine while no caller is there to run it."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable

from ringcomm.support.system import monotonic

log = logging.getLogger("ringcomm")
_STUCK = 0.005
_MOST = 32


class Workers:
    """One thread does the work in order. There are none until the first piece comes.

    A piece is the user's code, and may wait for a later one. So a spare thread takes over once the
    last piece has run for a while, and threads that are no longer needed end.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[Callable[[], object]] = deque()
        self._threads: set[threading.Thread] = set()
        self._busy, self._stuck_at, self._closed = 0, 0.0, False

    def submit(self, work: Callable[[], object]) -> None:
        with self._changed:
            self._queue.append(work)
            self._keep_one_idle()
            self._changed.notify()

    def is_busy(self) -> bool:
        return bool(self._queue or self._busy)

    def _keep_one_idle(self) -> None:
        if self._busy == len(self._threads) < _MOST:
            thread = threading.Thread(target=self._serve, name="ringcomm-worker", daemon=True)
            with contextlib.suppress(RuntimeError):  # no new threads as Python exits
                thread.start()
                self._threads.add(thread)

    def _serve(self) -> None:
        while work := self._take():
            try:
                work()
            except BaseException:
                log.exception("a callback failed")
            del work  # it holds the caller's arrays
            with self._changed:
                self._busy, self._stuck_at = self._busy - 1, 0.0

    def _take(self) -> Callable[[], object] | None:
        with self._changed:
            while not (self._queue and monotonic() >= self._stuck_at):
                if len(self._threads) - self._busy > 2 or (self._closed and not self._queue):
                    self._threads.discard(threading.current_thread())
                    self._changed.notify()
                    return None
                self._changed.wait(_STUCK if self._queue else None)
            self._busy, self._stuck_at = self._busy + 1, monotonic() + _STUCK
            work = self._queue.popleft()
            if self._queue:
                self._keep_one_idle()
                self._changed.notify()
            return work

    def close(self, seconds: float) -> None:
        """Let the threads finish the work that is left, and wait that long for them."""
        with self._changed:
            self._closed, threads = True, self._threads - {threading.current_thread()}
            self._changed.notify_all()
        deadline = monotonic() + seconds
        for thread in threads:
            thread.join(max(0, deadline - monotonic()))
