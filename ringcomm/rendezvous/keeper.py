"""Keeping a server's state in its storage, and standing by while another server is active."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ringcomm.config import Tls, TlsFiles
from ringcomm.errors import ConfigurationError, RendezvousError
from ringcomm.rendezvous.journal import Journal
from ringcomm.rendezvous.sessions import Server
from ringcomm.rendezvous.state import ServerState
from ringcomm.rendezvous.storage import Storage

log = logging.getLogger("ringcomm")
T = TypeVar("T")
_RENEW_EVERY = 0.5
_TRY_EVERY = 0.2


def open_storage(where: str, tls: Tls | None) -> Storage:
    scheme, is_url, location = where.partition("://")
    if not is_url:
        from ringcomm.rendezvous.storage.sqlite import SqliteStorage

        return SqliteStorage(where)
    if scheme not in ("etcd", "etcds"):
        raise ConfigurationError(f"a state is a file or etcd://HOST:PORT/PREFIX, not {where!r}")
    try:
        from ringcomm.rendezvous.storage.etcd import EtcdStorage
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"a state in etcd needs {error.name}: pip install 'ringcomm[etcd]'"
        ) from None
    files = (tls and tls.files) or TlsFiles.from_environment()
    return EtcdStorage(location, files if scheme == "etcds" else None)


async def _on_thread(function: Callable[..., T], *args: object) -> T:
    """If this is cancelled it still waits for the thread, so that the storage is left idle."""
    running = asyncio.get_running_loop().run_in_executor(None, function, *args)
    try:
        return await asyncio.shield(running)
    finally:
        if not running.done():
            await asyncio.gather(running, return_exceptions=True)


class Keeper:
    """After any failure the server drops what it holds in memory, and reads the state again."""

    def __init__(self, where: str | os.PathLike[str], tls: Tls | None) -> None:
        self._where = os.fspath(where)
        self._storage = open_storage(self._where, tls)
        self.changed = asyncio.Event()
        self.is_active = False

    async def start(self, server: Server, activated: Callable[[], None]) -> None:
        """Raises `RendezvousError`, and leaves the state as it was, if that cannot be used."""
        self._server, self._activated = server, activated
        try:
            Journal(ServerState(), await _on_thread(self._storage.read))
            if not await self._take_over():
                log.info("standing by: another server of the state %s is active", self._where)
        except BaseException as error:
            await _on_thread(self._storage.release)
            if isinstance(error, RendezvousError):
                raise RendezvousError(f"cannot use the state {self._where}: {error}") from None
            raise

    async def _take_over(self) -> bool:
        renewing = asyncio.create_task(self._renew())  # a long state takes long to read
        try:
            if (records := await _on_thread(self._storage.acquire)) is None:
                return False
        finally:
            renewing.cancel()
            await asyncio.gather(renewing, return_exceptions=True)
        self._server.restore(records)
        await self._write()
        self.is_active = True
        log.info("active, with %d jobs in the state %s", len(self._server.state.jobs), self._where)
        self._activated()
        return True

    async def run(self) -> None:
        has_warned = False
        while True:
            try:
                while not (self.is_active or await self._take_over()):
                    await asyncio.sleep(_TRY_EVERY)
                has_warned = False
                async with asyncio.TaskGroup() as both:
                    both.create_task(self._or_stand_by(self._renew))
                    both.create_task(self._or_stand_by(self._keep_writing))
            except* RendezvousError as errors:
                if not has_warned:
                    text = "standing by, since the state %s cannot be used: %s"
                    log.warning(text, self._where, errors.exceptions[0])
                has_warned = True
            await self.stand_by()
            await asyncio.sleep(_TRY_EVERY)

    async def _or_stand_by(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        finally:  # at once, though the other task's thread may take seconds to return
            self._deactivate()

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_EVERY)
            await _on_thread(self._storage.renew)

    async def _keep_writing(self) -> None:
        while True:
            while self._server.needs_write:
                await self._write()
            self.changed.clear()
            await self.changed.wait()

    async def _write(self) -> None:
        changes, end_write = self._server.begin_write()
        await _on_thread(self._storage.write, changes)
        end_write()

    def _deactivate(self) -> None:
        self.is_active = False
        self._server.hang_up()

    async def stand_by(self) -> None:
        self._deactivate()
        await _on_thread(self._storage.release)
