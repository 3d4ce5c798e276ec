"""Network addresses, written `host:port` or `[::1]:port`."""

import asyncio
import contextlib
import ipaddress
import socket
from typing import Any, NamedTuple

from ringcomm.errors import ConfigurationError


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
        found = await asyncio.to_thread(socket.getaddrinfo, *self, type=socket.SOCK_STREAM)
        return [(family, address) for family, _, _, _, address in found]


def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_wildcard(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_unspecified
