"""How every connection starts: both ends show the wire version and prove the token.

    both      "RINGCOMM", version, whether TLS follows, a random nonce
    dialler   HMAC(token, "dialler" + both greetings)
    acceptor  HMAC(token, "acceptor" + both greetings), or zeros to refuse

The acceptor proves nothing until the dialler has, so an outsider gets no digest to guess from.
With no token, its place is taken by a key that only the processes of one user agree on.
"""

import hmac
import os
import ssl
import struct
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from ringcomm.config import Tls
from ringcomm.errors import AuthenticationError, ConfigurationError, ProtocolError
from ringcomm.support import users
from ringcomm.transport.address import is_loopback
from ringcomm.transport.channel import Channel

WIRE_VERSION = 5
_MAGIC = b"RINGCOMM"
_GREETING = struct.Struct("<8sH?32s")
_REFUSED = bytes(32)


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    insecure: bool = False
    visitors: Mapping[bytes, Callable[[Channel, bytes], Awaitable[None]]] | None = None
    """By magic, what serves those who get no further. Each gets the nonce, and then raises."""

    def check_may_listen(self, ip: str) -> None:
        if self.tls and self.tls.files and not self.tls.files.cert:
            raise ConfigurationError(
                "listening with TLS needs a certificate: set RINGCOMM_TLS_CERT too"
            )
        if not (self.token or self.insecure or is_loopback(ip)):
            raise ConfigurationError(
                f"listening on {ip} lets other machines in, so it needs a token: set RINGCOMM_TOKEN"
                " to the same secret for every process, or opt out with RINGCOMM_INSECURE=1"
            )

    async def introduce(self, channel: Channel, host: str) -> None:
        """Shake hands as the end that dialled `host`."""
        key, mine, theirs = await self._greet(channel)
        try:  # under TLS 1.3, the refusal of this end's certificate comes with the first read
            if self.tls:
                await channel.start_tls(self.tls.client, host)
            await channel.write(_proof(key, b"dialler", mine + theirs))
            answer = await channel.read(len(_REFUSED))
        except (ssl.SSLEOFError, ssl.SSLSyscallError):  # only the connection has ended
            raise
        except ssl.SSLError as error:
            raise AuthenticationError(f"TLS failed: {error}") from None
        if not hmac.compare_digest(answer, _proof(key, b"acceptor", mine + theirs)):
            held = "the token differs from" if self.token else "there is no token here to match"
            users_differ = "" if self.token else ", or the two run as different users"
            raise AuthenticationError(f"{held} the other end's{users_differ}")

    async def admit(self, channel: Channel) -> None:
        """Shake hands as the end that was dialled."""
        key, mine, theirs = await self._greet(channel)
        if self.tls:
            await channel.start_tls(self.tls.server, None)
        proof = await channel.read(len(_REFUSED))
        if not hmac.compare_digest(proof, _proof(key, b"dialler", theirs + mine)):
            await channel.write(_REFUSED)
            raise AuthenticationError("it does not hold the token, or is another user's")
        await channel.write(_proof(key, b"acceptor", theirs + mine))

    async def _greet(self, channel: Channel) -> tuple[bytes, bytes, bytes]:
        mine = _GREETING.pack(_MAGIC, WIRE_VERSION, self.tls is not None, os.urandom(32))
        await channel.write(mine)
        if (magic := await channel.read(len(_MAGIC))) != _MAGIC:
            if self.visitors and magic in self.visitors:
                await self.visitors[magic](channel, _GREETING.unpack(mine)[-1])
            raise ProtocolError("the other end does not speak ringcomm")
        theirs = _MAGIC + await channel.read(_GREETING.size - len(_MAGIC))
        _, version, tls, _ = _GREETING.unpack(theirs)
        if version != WIRE_VERSION:
            raise ProtocolError(f"the other end has wire version {version}, not {WIRE_VERSION}")
        if tls != (self.tls is not None):
            raise AuthenticationError("only one end is set up for TLS")
        if self.token or self.insecure:
            return os.fsencode(self.token or ""), mine, theirs
        return users.key_for(channel.sock), mine, theirs


def _proof(key: bytes, role: bytes, greetings: bytes) -> bytes:
    return hmac.digest(key, role + greetings, "sha256")
