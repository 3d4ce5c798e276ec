"""Network addresses, written `host:port` or `[::1]:port`."""

import asyncio
import contextlib
import ipaddress
import os
import socket
from functools import lru_cache
from typing import Any, NamedTuple

from ringcomm.errors import ConfigurationError, RendezvousError

_NAME_SECONDS = 10.0
"""How long a name has to appear, as when the containers of a job start together."""
_NAME_RETRY = 0.5


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Address":
        if not isinstance(text, str):
            raise ConfigurationError(f"an address is a string like 'host:port', not {text!r}")
        host, colon, port = text.rpartition(":")
        if not colon or (":" in host and not host.endswith("]")):  # no port, or bare IPv6
            host, port = text, str(default_port)
        host = host.removeprefix("[").removesuffix("]")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise ConfigurationError(f"{text!r} is not an address: write 'host:port'")
        return cls(host, int(port))

    @classmethod
    def parse_all(cls, text: str, default_port: int) -> "list[Address]":
        """The distinct addresses of `a:29503,b:29503`."""
        parts = [part.strip() for part in text.split(",")] if isinstance(text, str) else [text]
        return list(dict.fromkeys(cls.parse(part, default_port) for part in parts))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    async def resolve(self) -> list[tuple[socket.AddressFamily, Any]]:
        """The socket addresses to try, in order. Literals and `localhost` need no DNS."""
        hosts = ("127.0.0.1", "::1") if self.host == "localhost" else (self.host,)
        with contextlib.suppress(ValueError):
            versions = [ipaddress.ip_address(host).version for host in hosts]
            return [
                (socket.AF_INET if version == 4 else socket.AF_INET6, (host, self.port))
                for host, version in zip(hosts, versions, strict=True)
            ]
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, *self, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError) as error:
            raise socket.gaierror(f"the name {self.host!r} does not resolve: {error}") from None
        return list(dict.fromkeys((family, address) for family, _, _, _, address in found))

    async def wait_for_name(self, timeout: float) -> None:
        """Raise unless the name of this rendezvous host resolves soon, or within `timeout`."""
        loop = asyncio.get_running_loop()
        # Kubernetes publishes a pod's name only once that pod runs, which can take minutes.
        seconds = (
            timeout if "KUBERNETES_SERVICE_HOST" in os.environ else min(timeout, _NAME_SECONDS)
        )
        deadline = loop.time() + seconds
        while True:
            try:
                await self.resolve()
                return
            except socket.gaierror as error:
                if loop.time() + _NAME_RETRY >= deadline:
                    raise RendezvousError(
                        f"cannot find the rendezvous, as {error}. Set MASTER_ADDR, or the address"
                        " given to ringcomm, to that host's IP address, or add the name to this"
                        " host's /etc/hosts"
                    ) from None
            await asyncio.sleep(_NAME_RETRY)


@lru_cache
def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@lru_cache
def is_wildcard(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_unspecified
