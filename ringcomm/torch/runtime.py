"""The connections and threads that the default group and all its subgroups share."""

import atexit
import contextlib
import math
import multiprocessing.util
import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from ringcomm import sync
from ringcomm.backend import TcpBackend
from ringcomm.config import BackendConfig
from ringcomm.engine import BLOCKING, FORKED, Communicator, Request, Waiter, complete
from ringcomm.operations import subgroups
from ringcomm.support import exits, system
from ringcomm.support.system import monotonic
from ringcomm.torch import bootstrap, private

T = TypeVar("T")
_GRACE = 2.0
_STORE_LINGERS = 1.0
_SERVER_LINGERS = 1.0
_open: "dict[Runtime, None]" = {}


class _TimedWaiter(Waiter):
    async def result(self, future: Future[T]) -> T:
        return future.result(_GRACE)


class Runtime:
    """Calls run only in derived groups, so that after one has failed another can still be made."""

    def __init__(self, config: BackendConfig, options: Any, interface: str | None) -> None:
        """Join as torch's `options` say, or late if there are none.

        `interface` is listened on, unless ringcomm's own setting names one.
        """
        self.inherited = False
        """Whether this process is a forked child of the one that joined."""
        own = dict(config.parameters)
        config.update(parameters={"tcp_interface": interface} | own).validate()
        self._hosted_store = None
        if options is None:
            joining = bootstrap.launcher_options(None, None)
        else:
            store, rank, size = options.store, options.group_rank, options.group_size
            is_default = not options.global_ranks_in_group
            joining = bootstrap.join_options(store, rank, size, config, is_default)
            self._hosted_store = store if rank == 0 and private.store_host(store) else None
        if not (config.token or config.insecure):  # such a job may only listen on loopback
            config.parameters = own
        self._backend = TcpBackend(config)
        complete(self._backend._join(joining, BLOCKING))
        self._enter(sync.ProcessGroup(self._backend))
        _open[self] = None
        # A forked child of `multiprocessing` runs these, but no `atexit` function.
        self._finalizer = multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)

    def _enter(self, job: sync.ProcessGroup) -> None:
        self.job = job
        self._derived: Counter[str] = Counter()

    def derive(self, ranks: Iterable[int], label: str) -> sync.ProcessGroup:
        """Needs no communication. It works after a loss too, unless `ranks` has the lost one."""
        self._refuse_child()
        world = self.job._open
        members = subgroups.check_members(world, ranks)
        self._derived[origin := f"{label}/{members}"] += 1
        comm = world.derive(f"{origin}/{self._derived[origin]}", members)
        return self.job._relative(self.job._generation, comm)

    def regroup(self, min_size: int, exclude: Iterable[int], timeout: float | None) -> None:
        self._refuse_child()
        self._enter(self.job.regroup(min_size, exclude=exclude, timeout=timeout))

    def _refuse_child(self) -> None:
        if self.inherited:
            raise FORKED.error()

    def collectives(self, comm: Communicator | None) -> list[Request[Any]]:
        """The collectives that run in the background: those of one group, or all."""
        engine = self.job._generation.engine
        comms = [comm] if comm else engine.all_communicators()
        requests = (each for comm in comms for each in engine.under_way(comm))
        return [each for each in requests if each.partner is None and each.is_detached]

    def drain(self, comm: Communicator | None, until: float = math.inf) -> None:
        for each in self.collectives(comm):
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
        self._finalizer.cancel()
        _open.pop(self, None)


@atexit.register
def _leave_all() -> None:
    """A thread that is inside torch when Python ends aborts the process, so none may be left."""
    error = exits.uncaught_error()
    for runtime in reversed(list(_open)):
        runtime.drain(None, monotonic() + (0 if error else _GRACE))
        # The exit status cannot be seen from here. It may be a failure, of which the launcher must
        # hear soon, so rank 0's server does not wait for the other ranks to finish.
        if membership := runtime._backend._membership:
            membership.lingers = False
        runtime._leave(error, BLOCKING)


def _disown_all() -> None:
    """In a forked child, make every call and wait raise. The connections are still the parent's."""
    while _open:
        runtime, _ = _open.popitem()
        runtime.inherited = True


system.after_fork(_disown_all)
