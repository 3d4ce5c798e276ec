"""Real groups, over real sockets and shared memory, all in this process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ringcomm.config import Configuration, check_range, resolve
from ringcomm.group import ProcessGroup, connect
from ringcomm.rendezvous.server import RendezvousServer
from ringcomm.support.limits import WORLD_SIZE


@contextlib.asynccontextmanager
async def local_groups(
    n: int, *, config: Configuration = None
) -> AsyncIterator[list[ProcessGroup]]:
    """`n` connected groups, by rank, on the running loop. Run their calls with `asyncio.gather`."""
    check_range("n", n, 1, WORLD_SIZE)
    settings = resolve(config)
    server = RendezvousServer(token=settings.token, tls=settings.tls, insecure=settings.insecure)
    async with server:
        groups = [connect(server.address, rank=r, world_size=n, config=settings) for r in range(n)]
        failure: BaseException | None = None
        joins = [asyncio.create_task(group._connect()) for group in groups]
        try:
            yield await asyncio.gather(*joins)
        except BaseException as error:
            failure = error
            raise
        finally:
            for join in joins:
                join.cancel()
            await asyncio.wait(joins)
            await asyncio.gather(*(group._exit(failure) for group in groups))
