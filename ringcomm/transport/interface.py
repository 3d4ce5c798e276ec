"""Which of this host's addresses to listen on."""

import contextlib
import ipaddress
import socket

from ringcomm.errors import ConfigurationError
from ringcomm.support import system


def is_literal(host: str) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return True
    return False


def is_mine(ip: str) -> bool:
    with contextlib.suppress(OSError):
        with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as sock:
            sock.bind((ip, 0))
        return True
    return False


def address_of(interface: str, like: str) -> str:
    """The address of an interface given by name or address; by choice, of the family of `like`."""
    if is_literal(interface):
        return interface
    if addresses := system.interface_addresses(interface):
        return min(addresses, key=lambda ip: (":" in ip) != (":" in like))
    names = ", ".join(name for _, name in socket.if_nameindex())
    raise ConfigurationError(
        f"found no address for tcp_interface={interface!r}; this host's interfaces are {names}"
    )


def address_behind(host: str) -> str:
    """Where to listen so that other hosts get through when they dial this one as `host`.

    A name says little: on its own host it often means loopback, or nothing. Nor can an address
    that is translated on the way be bound. In both cases the answer is every address.
    """
    if host == "localhost":
        return "127.0.0.1"
    if is_literal(host) and is_mine(host):
        return host
    return "::" if is_mine("::1") else "0.0.0.0"
