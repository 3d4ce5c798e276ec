"""The part of a socket that links use, and the same for sockets that lack some of it."""

import socket
import ssl
from collections.abc import Sequence
from typing import Protocol

from ringcomm.support import limits, system

Buffers = Sequence[bytes | memoryview]


class Stream(Protocol):
    """Both calls raise `BlockingIOError` rather than wait."""

    def sendmsg(self, buffers: Buffers, ancillary: tuple[()], flags: int, /) -> int: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...


def stream_of(sock: socket.socket) -> Stream:
    if isinstance(sock, ssl.SSLSocket):
        return _TlsStream(sock)
    return sock if system.HAS_SENDMSG else _PlainStream(sock)


class _PlainStream:
    """A socket without `sendmsg`."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock

    def sendmsg(self, buffers: Buffers, ancillary: tuple[()], flags: int, /) -> int:
        header, payload = buffers
        return self._send(bytes(header) + payload[: 8 * limits.KIB] if header else payload, flags)

    def _send(self, data: bytes | memoryview, flags: int) -> int:
        return self._sock.send(data, flags)

    def recv_into(self, buffer: memoryview, /) -> int:
        return self._sock.recv_into(buffer)

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        self._sock.close()


class _TlsStream(_PlainStream):
    def __init__(self, sock: ssl.SSLSocket) -> None:
        super().__init__(sock)
        self.pending = sock.pending  # decrypted bytes, which no poller can see

    def _send(self, data: bytes | memoryview, flags: int) -> int:
        return system.without_sigpipe(self._sock.send, data)

    def recv_into(self, buffer: memoryview, /) -> int:
        try:
            return system.without_sigpipe(self._sock.recv_into, buffer)  # it may write an alert
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None
