"""Keeping other users of this machine out of a job that has no token.

Linux says who owns the other end of a connection, which needs no file and no set-up. Elsewhere a
user's processes share a secret, in a file that only that user can read.
"""

import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ringcomm.errors import AuthenticationError

_SECRET_FILE, _SECRET_BYTES = ".ringcomm-secret", 32
_ESTABLISHED = 1
_parse_ip = functools.lru_cache(ipaddress.ip_address)
# From linux/sock_diag.h and linux/inet_diag.h
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NO_COOKIE = 4, 20, b"\xff" * 8
_REQUEST = struct.Struct("=IHH8xBB2xI2s2s16s16s4x8s")
_ANSWER = struct.Struct("=4xH10xxB62xI")


class _End(NamedTuple):
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def of(cls, address: tuple[str, int]) -> "_End":
        ip = _parse_ip(address[0])
        return cls(getattr(ip, "ipv4_mapped", None) or ip, address[1])


def key_for(sock: socket.socket) -> bytes:
    """What stands in for a token. Both ends get the same only if they run as one user.

    With no token nothing listens beyond loopback, unless it is open to all. A local socket's user
    is checked when memory is shared over it.
    """
    if sock.family not in (socket.AF_INET, socket.AF_INET6):
        return b""
    if not (theirs := _End.of(sock.getpeername())).ip.is_loopback:
        return b""
    if sys.platform != "linux":
        return _own_secret()
    is_same = _owner(theirs, _End.of(sock.getsockname())) == os.geteuid()
    return b"" if is_same else os.urandom(_SECRET_BYTES)


def _owner(end: _End, peer: _End) -> int:
    """The user of a connection's `end`. Sandboxes may allow only the slower way of asking."""
    for ask in _ask_netlink, _read_tables:
        with contextlib.suppress(OSError):
            if (user := ask(end, peer)) is not None:
                return user
    if not Path("/proc/thread-self/net/tcp").exists():
        raise AuthenticationError("the system does not say who the other end is: set a token")
    raise ConnectionResetError("the system knows no user for the other end")


def _ask_netlink(end: _End, peer: _End) -> int | None:
    family = socket.AF_INET if end.ip.version == 4 else socket.AF_INET6
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, 1  # NLM_F_REQUEST
    connection = end.port.to_bytes(2), peer.port.to_bytes(2), end.ip.packed, peer.ip.packed
    query = family, socket.IPPROTO_TCP, 1 << _ESTABLISHED, *connection, _NO_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_REQUEST.pack(*header, *query))
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    kind, state, user = _ANSWER.unpack_from(answer.ljust(_ANSWER.size))
    # A socket that has been closed is listed as root's.
    return user if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED) else None


def _read_tables(end: _End, peer: _End) -> int | None:
    for table in "tcp", "tcp6":
        with open(f"/proc/thread-self/net/{table}") as rows:
            for row in rows:
                _, local, remote, state, _, _, _, user, *_ = row.split()
                is_candidate = local.endswith(f":{end.port:04X}") and int(state, 16) == _ESTABLISHED
                if is_candidate and (_parse(local), _parse(remote)) == (end, peer):
                    return int(user)
    return None


def _parse(text: str) -> _End:
    """The tables print an address as 32-bit words in the host's byte order."""
    digits, port = text.split(":")
    words = (int(digits[n : n + 8], 16) for n in range(0, len(digits), 8))
    ip = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return _End.of((str(ip), int(port, 16)))


def _own_secret() -> bytes:
    try:
        if not (path := Path.home() / _SECRET_FILE).exists():
            _create_secret(path)
        secret, status = path.read_bytes(), path.stat()
    except (OSError, RuntimeError) as error:
        raise AuthenticationError(
            f"cannot keep this user's secret ({error}): set a token"
        ) from None
    is_private = os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o77)
    if not is_private or len(secret) != _SECRET_BYTES:
        raise AuthenticationError(f"{path} is damaged, or not this user's alone: delete it")
    return secret


def _create_secret(path: Path) -> None:
    """Of several processes that start at once, one makes the file, and all see it whole."""
    fd, draft = tempfile.mkstemp(dir=path.parent, prefix=_SECRET_FILE)
    try:
        with open(fd, "wb") as file:
            file.write(os.urandom(_SECRET_BYTES))
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
