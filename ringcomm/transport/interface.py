"""Which of this host's addresses to listen on."""

import contextlib
import ipaddress
import socket

from ringcomm.errors import ConfigurationError
from ringcomm.support import system
from ringcomm.transport.address import is_loopback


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


def own_addresses() -> list[str]:
    """On Linux, those of this host's addresses that other hosts might dial."""
    names = [name for _, name in socket.if_nameindex()]
    return [ip for name in names for ip in system.interface_addresses(name) if not is_loopback(ip)]


def routes_to(host: str) -> list[str]:
    """The address of this host that leads to each of `host`'s, where one does."""
    found = []
    for family, *_, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # sends nothing, but picks the route
            found.append(probe.getsockname()[0])
    return found


def address_behind(host: str, *, authenticated: bool) -> str:
    """Where to listen so that other hosts get through when this one knows itself as `host`.

    A name says little: on its own host it often means loopback, or nothing. Nor can an address
    that is translated on the way be bound. In both cases the answer is every address. That goes
    for `localhost` too, which Kubeflow gives to rank 0 alone, but only if a token guards the port.
    """
    if host == "localhost" and not authenticated:
        return "127.0.0.1"
    if is_literal(host) and is_mine(host):
        return host
    return wildcard()


def wildcard() -> str:
    """Every address of this host, in both families if it has both."""
    return "::" if is_mine("::1") else "0.0.0.0"
