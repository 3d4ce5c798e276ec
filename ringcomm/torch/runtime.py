"""The connections and threads that the default group and all its subgroups share."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from ringcomm import sync
from ringcomm.backend import TcpBackend
from ringcomm.config import BackendConfig
from ringcomm.engine import BLOCKING, FORKED, Communicator, Request, Waiter, complete
from ringcomm.errors import RendezvousError
from ringcomm.operations import subgroups
from ringcomm.rendezvous.generation import REGROUPED
from ringcomm.support import exits, system
from ringcomm.support.system import monotonic
from ringcomm.torch import bootstrap, private
from ringcomm.torch.solo import Solo

T = TypeVar("T")
_DRAIN_AT_EXIT = 2.0
_GOODBYE_SECONDS = 0.5
"""A peer answers a goodbye within moments, unless it is stopped or holds the GIL."""
_STORE_CLOSES_IN = 0.05
_STORE_OPENS_IN = 0.01
"""Rank 0's head start. torch backs off for half a second from a store that is not open yet."""
_open: "dict[Runtime, None]" = {}


class _TimedWaiter(Waiter):
    async def result(self, future: Future[T]) -> T:
        return future.result(_GOODBYE_SECONDS)


class Runtime:
    """Calls run only in derived groups, so that after one has failed another can still be made."""

    solo: Solo | None = None
    _head_start = 0.0

    def __init__(
        self, config: BackendConfig, options: Any, interface: str | None, may_stage: bool
    ) -> None:
        """Join as torch's `options` say, or late if there are none.

        `interface` is listened on, unless ringcomm's own setting names one. With `may_stage`, a
        rank that is alone passes GPU tensors through host memory: a GPU library needs the server.
        """
        self.inherited = False
        """Whether this process is a forked child of the one that joined."""
        if options and options.group_size == 1 and (may_stage or not torch.cuda.is_available()):
            self._backend = TcpBackend(config)
            self.solo = Solo(self._backend)
            self._enter(self.solo.group())
        else:
            self._join(config, options, interface)
        _open[self] = None
        exits.at_exit(_leave_all)

    def _join(self, config: BackendConfig, options: Any, interface: str | None) -> None:
        own = dict(config.parameters)
        self._backend = TcpBackend(config.update(parameters={"tcp_interface": interface} | own))
        config = self._backend.config
        if options is None:
            joining = bootstrap.launcher_options(None, None)
        else:
            store, rank, size = options.store, options.group_rank, options.group_size
            joining = bootstrap.join_options(store, rank, size, config)
        if not (config.token or config.insecure):  # such a job may only listen on loopback
            config.parameters = own
            for name in () if joining.worker_id else ("tcp_interface", "tcp_advertise"):
                own.pop(name, None)  # all the ranks are on this host
        complete(self._backend._join(joining, BLOCKING))
        if joining.rank == 0:
            bootstrap.forget_nonce(options.store)
        # Rank 0 must not wait for ranks that are still at work. They go on without its server.
        self._backend._member.lingers = False
        self._enter(sync.ProcessGroup(self._backend))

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
        if not self.solo:
            engine = self.job._generation.engine
            self._enter(self.job.regroup(min_size, exclude=exclude, timeout=timeout))
            engine.keep_subgroups(lambda members: False, REGROUPED)  # torch's groups all end
        elif min_size != 1 or list(exclude):
            raise RendezvousError("a job that began with one rank can neither grow nor shrink")

    def is_inside(self) -> bool:
        return self.job._generation.engine.is_inside()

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

    def give_up_store(self, store: Any) -> None:
        """Let torch's TCP store close, so that a rank which joins again at once finds a new one.

        Rank 0 closes it before it leaves, and the others wait a moment for it to do so.
        """
        world, until = self.job._open, monotonic() + _STORE_CLOSES_IN
        if world.rank == 0:
            bootstrap.keep_if_awaited(store)
            private.forget_stores()
            return
        self._head_start = _STORE_OPENS_IN
        while not world.has_left(0):
            if monotonic() >= until:
                bootstrap.leave_early(store)
                return
            if not self.job._generation.engine.poll():
                time.sleep(0.001)

    def close(self) -> None:
        """Leave. If a peer does not answer, that goes on in the background."""
        with contextlib.suppress(TimeoutError):
            self._leave(None, _TimedWaiter())
        time.sleep(self._head_start)

    def _leave(self, error: BaseException | None, waiter: Waiter) -> None:
        if self.solo:
            if self.is_inside():  # as a signal handler may be: close at exit
                return
            self.solo.close()
        complete(self._backend._leave(error, waiter))
        _open.pop(self, None)


def _leave_all() -> None:
    """A thread that is inside torch when Python ends aborts the process, so none may be left."""
    error = exits.uncaught_error()
    for runtime in reversed(list(_open)):
        runtime.drain(None, monotonic() + (0 if error else _DRAIN_AT_EXIT))
        runtime._leave(error, BLOCKING)


def _disown_all() -> None:
    """In a forked child, make every call and wait raise. The connections are still the parent's."""
    while _open:
        runtime, _ = _open.popitem()
        runtime.inherited = True


system.after_fork(_disown_all)
