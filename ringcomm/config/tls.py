"""Encryption of TCP connections, from contexts or from PEM files."""

import os
import ssl
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ringcomm.errors import ConfigurationError


class TlsFiles(NamedTuple):
    cert: str | None = None
    """This process's certificate chain, which it shows both when it accepts and when it dials."""
    key: str | None = None
    """Its private key, unless that is in the same file."""
    ca: str | None = None
    """The certificates to trust in place of the system's. Clients must then show one too."""

    @classmethod
    def from_environment(cls) -> "TlsFiles":
        return cls(
            *(os.environ.get(f"RINGCOMM_TLS_{name.upper()}") or None for name in cls._fields)
        )

    def load(self) -> "Tls | None":
        """`None` if no file is named. Raises `ConfigurationError` if one cannot be used."""
        if self.key and not self.cert:
            raise ConfigurationError("a TLS key needs its certificate: set RINGCOMM_TLS_CERT too")
        if not any(self):
            return None
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            client = ssl.create_default_context(cafile=self.ca)
            if self.ca:
                server.load_verify_locations(self.ca)
                server.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            text = f"cannot load PEM certificates from {self.ca}: {error}"
            raise ConfigurationError(text) from None
        try:
            for context in (server, client) if self.cert else ():
                context.load_cert_chain(self.cert or "", self.key, password="")
        except OSError as error:
            where = " and ".join(filter(None, (self.cert, self.key)))
            text = f"cannot load a PEM certificate and its key from {where}: {error}"
            raise ConfigurationError(text) from None
        return Tls(server, client, TlsFiles(*(path and os.path.abspath(path) for path in self)))


@dataclass(frozen=True)
class Tls:
    """Encrypts TCP connections. Every rank both accepts and dials, so it takes both contexts."""

    server: ssl.SSLContext
    client: ssl.SSLContext
    files: TlsFiles | None = field(default=None, repr=False)
    """Where the contexts were loaded from, so that another process can load the same."""

    @staticmethod
    def from_environment() -> "Tls | None":
        """From the files in `RINGCOMM_TLS_CERT`, `RINGCOMM_TLS_KEY` and `RINGCOMM_TLS_CA`."""
        return TlsFiles.from_environment().load()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.files:
            raise TypeError("TLS contexts cannot be sent to another process")
        return TlsFiles.load, (self.files,)
