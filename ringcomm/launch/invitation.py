"""Forming a group among processes that a scheduler started, such as Ray actors or Dask workers."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from ringcomm.config import BackendConfig, Configuration, check_range, resolve
from ringcomm.errors import ConfigurationError
from ringcomm.group import ProcessGroup, connect
from ringcomm.rendezvous.server import RendezvousServer
from ringcomm.support import limits
from ringcomm.transport.address import is_wildcard
from ringcomm.transport.interface import is_literal
from ringcomm.world import Late


@dataclass(frozen=True)
class Invitation:
    """All that a process needs to join. It holds the token, so send it only where code may go."""

    address: str
    world_size: int
    config: BackendConfig

    def connect(self, rank: int | None = None, *, late: Late = False) -> ProcessGroup:
        """As `ringcomm.connect`. Without a `rank`, ranks are given out by arrival."""
        return connect(
            self.address, rank=rank, world_size=self.world_size, config=self.config, late=late
        )


@contextlib.contextmanager
def invite(
    world_size: int, host: str = "127.0.0.1", port: int = 0, *, config: Configuration = None
) -> Iterator[Invitation]:
    """Host a rendezvous at an address that the workers can dial, and invite them to it."""
    check_range("world_size", world_size, 1, limits.WORLD_SIZE)
    config = resolve(config)
    if config.tls and not config.tls.files:
        raise ConfigurationError("TLS contexts cannot be sent to workers: use RendezvousServer")
    if is_literal(host) and is_wildcard(host):
        raise ConfigurationError(f"workers cannot dial {host}: give an address of this host")
    config.token = config.token or secrets.token_hex(32)
    with RendezvousServer(host, port, token=config.token, tls=config.tls) as server:
        yield Invitation(server.address, world_size, config)
