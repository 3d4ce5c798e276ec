"""A process's place in one job, which the default group and all its subgroups share."""

import atexit
import contextlib
import math
import multiprocessing.util
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from ringcomm import sync
from ringcomm.backend import TcpBackend
from ringcomm.config import BackendConfig
from ringcomm.engine.background import Background
from ringcomm.engine.context import Context
from ringcomm.engine.waiting import BLOCKING, ThreadWaiter, complete
from ringcomm.support import system
from ringcomm.support.system import monotonic
from ringcomm.torch import meeting, private

T = TypeVar("T")
_GRACE = 2.0
_STORE_LINGERS = 1.0
_open: "dict[Connection, None]" = {}


class _Brief(ThreadWaiter):
    async def result(self, future: Future[T]) -> T:
        return future.result(_GRACE)


class Connection:
    """Calls run only in derived groups, so that after one has failed another can still be made."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        config = BackendConfig(timeout=timeout)
        config.validate()
        options = meeting.meet(store, rank, size, config)
        self._backend = TcpBackend(config)
        complete(self._backend._join(options, BLOCKING))
        self._job = sync.ProcessGroup(self._backend)
        self.background = Background(self._job._open.engine)
        self._hosted_store = store if rank == 0 and private.store_host(store) else None
        _open[self] = None
        # A forked child of `multiprocessing` runs these, but no `atexit` function.
        self._finalizer = multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)

    def derive(self, ranks: Iterable[int], label: str) -> sync.ProcessGroup:
        group = self._job._derive(ranks, label)
        assert group
        return group

    def drain(self, context: Context | None, until: float = math.inf) -> None:
        """Let the collectives in flight end: those of one group, or all."""
        for flight in list(self.background.flights):
            if context in (None, flight.call.context) and flight.call.partner is None:
                flight.join(until)

    def close(self) -> None:
        """Leave. Rank 0's server serves any rank that is still at work, but in the background."""
        self.drain(None)
        with contextlib.suppress(TimeoutError):
            self._leave(None, _Brief())
        # A rank that joins again at once may reach torch's store before rank 0 has let go of it.
        # If it is still there when rank 0 joins again, torch goes on using it.
        if store := self._hosted_store:
            self._hosted_store = None
            keeper = threading.Timer(_STORE_LINGERS, id, [store])
            keeper.daemon = True
            with contextlib.suppress(RuntimeError):  # no new threads as Python exits
                keeper.start()

    def _leave(self, error: BaseException | None, waiter: ThreadWaiter) -> None:
        complete(self._backend._leave(error, waiter))
        self.background.close(_GRACE)
        self._finalizer.cancel()
        _open.pop(self, None)


@atexit.register
def _leave_all() -> None:
    """A thread that is inside torch when Python ends aborts the process, so none may be left."""
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    for connection in reversed(list(_open)):
        connection.drain(None, monotonic() + (0 if error else _GRACE))
        connection._leave(error, BLOCKING)


system.after_fork(_open.clear)
