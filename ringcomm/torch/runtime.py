"""The connections and threads that the default group and all its subgroups share."""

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
from ringcomm.engine import BLOCKING, Background, Communicator, Waiter, complete
from ringcomm.support import system
from ringcomm.support.system import monotonic
from ringcomm.torch import bootstrap, private

T = TypeVar("T")
_GRACE = 2.0
_STORE_LINGERS = 1.0
_open: "dict[Runtime, None]" = {}


class _TimedWaiter(Waiter):
    async def result(self, future: Future[T]) -> T:
        return future.result(_GRACE)


class Runtime:
    """Calls run only in derived groups, so that after one has failed another can still be made."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        config = BackendConfig(timeout=timeout)
        config.validate()
        options = bootstrap.join_options(store, rank, size, config)
        self._backend = TcpBackend(config)
        complete(self._backend._join(options, BLOCKING))
        self._job = sync.ProcessGroup(self._backend)
        self.background = Background(self._job._open)
        self._hosted_store = store if rank == 0 and private.store_host(store) else None
        _open[self] = None
        # A forked child of `multiprocessing` runs these, but no `atexit` function.
        self._finalizer = multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)

    def derive(self, ranks: Iterable[int], label: str) -> sync.ProcessGroup:
        group = self._job._derive(ranks, label)
        assert group
        return group

    def drain(self, comm: Communicator | None, until: float = math.inf) -> None:
        """Wait for the collectives that run in the background: those of one group, or all."""
        for each in list(self.background.calls):
            if comm in (None, each.comm) and each.call and each.call.partner is None:
                each.join(until)

    def close(self) -> None:
        """Leave. Rank 0's server serves any rank that is still at work, but in the background."""
        self.drain(None)
        with contextlib.suppress(TimeoutError):
            self._leave(None, _TimedWaiter())
        # A rank that joins again at once may reach torch's store before rank 0 has let go of it.
        # If it is still there when rank 0 joins again, torch goes on using it.
        if store := self._hosted_store:
            self._hosted_store = None
            timer = threading.Timer(_STORE_LINGERS, id, [store])
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # no new threads as Python exits
                timer.start()

    def _leave(self, error: BaseException | None, waiter: Waiter) -> None:
        complete(self._backend._leave(error, waiter))
        self.background.close(_GRACE)
        self._finalizer.cancel()
        _open.pop(self, None)


@atexit.register
def _leave_all() -> None:
    """A thread that is inside torch when Python ends aborts the process, so none may be left."""
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    for runtime in reversed(list(_open)):
        runtime.drain(None, monotonic() + (0 if error else _GRACE))
        runtime._leave(error, BLOCKING)


system.after_fork(_open.clear)
