"""One rank's connections, and the thread that looks after them."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from ringcomm.config import Backend, Configuration, TcpConfig, resolve
from ringcomm.engine import BLOCKING, FORKED, ON_LOOP, Engine, Waiter, complete, refuse_nesting
from ringcomm.errors import ConfigurationError, NotInitializedError
from ringcomm.rendezvous.generation import Generation
from ringcomm.rendezvous.joining import JoinOptions
from ringcomm.rendezvous.membership import Membership
from ringcomm.support import exits, stacks, system, totals
from ringcomm.support.signals import held
from ringcomm.transport.service import ServiceLoop
from ringcomm.world import WorldInfo

T = TypeVar("T")
_connected: "dict[TcpBackend, None]" = {}


class TcpBackend:
    """One rank's connections. Given a `TcpConfig`, or nothing, it uses sockets only."""

    def __init__(self, config: Configuration = None) -> None:
        self.config = resolve(TcpConfig() if config is None else config)
        self._service: ServiceLoop | None = None
        self._membership: Membership | None = None
        self._joined = False
        self._leaving: Future[None] | None = None
        self._device: Any = None
        self._why_closed = "the group has been closed"

    @property
    def rank(self) -> int:
        return self._generation.rank

    @property
    def world_size(self) -> int:
        return self._generation.engine.world.size

    async def init(self, world_info: WorldInfo) -> None:
        """Join the job. Rank 0 hosts its rendezvous server, unless one is running there."""
        await self._join(JoinOptions.of(world_info, self.config.tcp_port), ON_LOOP)

    async def cleanup(self) -> None:
        """Flush what was sent, then leave. Safe at any time, and twice."""
        await self._leave(None, ON_LOOP)

    # For the groups on this backend

    @property
    def _member(self) -> Membership:
        if not (self._membership and self._joined):
            advice = "the backend is not connected: `await init(world_info)` first"
            raise NotInitializedError(self._why_closed if self._leaving else advice)
        return self._membership

    @property
    def _generation(self) -> Generation:
        return self._member.generation

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run `coroutine` on the service loop."""
        if service := self._service:
            try:
                return service.submit(coroutine)
            except RuntimeError:
                if not service.loop.is_closed():
                    raise
        coroutine.close()
        raise NotInitializedError(self._why_closed)

    def _engines(self) -> list[Engine]:
        latest = getattr(self._membership, "generation", None)
        return [each.engine for each in (latest, *latest.earlier)] if latest else []

    def _is_inside(self) -> bool:
        """Whether this thread holds a lock that the service loop needs, as a signal handler may."""
        return totals.is_inside() or any(each.is_inside() for each in self._engines())

    async def _run(self, coroutine: Coroutine[Any, Any, T], waiter: Waiter) -> T:
        """Run `coroutine` on the service loop, and wait for it."""
        if self._is_inside():
            coroutine.close()
            raise refuse_nesting()
        return await waiter.result(self._submit(coroutine))

    def _assemble(self) -> tuple[ServiceLoop, Membership]:
        return ServiceLoop("ringcomm"), Membership(self.config)

    async def _join(self, options: JoinOptions, waiter: Waiter) -> None:
        if self._service:
            raise ConfigurationError("this backend is connected already")
        self._service, self._membership = self._assemble()
        stacks.note_running_loop()
        self._leaving = None
        _connected[self] = None
        exits.at_exit(_leave_all)
        try:
            if self.config.backend in (Backend.NCCL, Backend.RCCL):
                from ringcomm.gpu import require

                await self._run(asyncio.to_thread(require, self.config.backend), waiter)
            await self._run(self._membership.join_unless_left(options), waiter)
            if not self._service:
                raise NotInitializedError("the group was closed while it was connecting")
        except BaseException as error:
            await self._leave(error, waiter)
            raise
        self._joined = True

    def _start_leaving(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        service, membership = self._service, self._membership
        if service and membership and self in _connected:
            self._stopping, self._joined = service, False
            self._leaving = service.finish(partial(membership.leave, error))
            self._leaving.add_done_callback(lambda _: _connected.pop(self, None))
        self._service = None

    async def _leave(self, error: BaseException | None, waiter: Waiter) -> None:
        """If this is interrupted or cannot wait, leaving goes on in the background."""
        for engine in self._engines():
            engine.note_closer()
        held(self._start_leaving, error)
        membership = self._membership
        if self._leaving and not self._is_inside():
            await waiter.result(self._leaving)
            held(self._stopping.join)
        if membership and hasattr(membership, "generation"):
            membership.generation.engine.release_loop()


def _leave_all() -> None:
    """A script that ends without closing its groups still leaves them in good order."""
    error = exits.uncaught_error()
    for backend in reversed(list(_connected)):
        complete(backend._leave(error, BLOCKING))


def _disown_all() -> None:
    """In a forked child, calls raise and closing does nothing. The connections are the parent's."""
    while _connected:
        backend, _ = _connected.popitem()
        backend._service, backend._leaving, backend._why_closed = None, None, FORKED.text


system.after_fork(_disown_all)
