"""A rank's side. Every record is written at once, so that even a SIGKILL loses none."""

import hashlib
import logging
import os
import socket
import tempfile
import weakref
from typing import Any

import msgpack

from ringcomm.engine import Request, Site, describe_exception, locate
from ringcomm.support import limits
from ringcomm.tracing import VARIABLE, clock

log = logging.getLogger("ringcomm")
_LONGEST_ERROR = 2000


class Recorder:
    """The tracer of one engine."""

    def __init__(self, folder: str) -> None:
        self._fd, _ = tempfile.mkstemp(dir=folder)
        # Calls may end after their engine has closed, and exit handlers may make more.
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._pack = msgpack.Packer(unicode_errors="replace").pack
        self._room = limits.TRACED_CALLS
        self._contexts: set[int] = set()
        self._sites: dict[Site | None, str] = {}

    @classmethod
    def if_asked(cls, rank: int, generation: int, nonce: bytes) -> "Recorder | None":
        if not (folder := os.environ.get(VARIABLE)):
            return None
        try:
            recorder = cls(folder)
        except OSError as error:
            log.warning("rank %d is not traced: %s", rank, error)
            return None
        job = hashlib.blake2b(nonce, digest_size=8).hexdigest()
        recorder._write("joined", job, generation, rank, socket.gethostname(), os.getpid())
        return recorder

    def began(self, request: Request[Any]) -> None:
        group = request.context
        if not self._room:
            self._stop(f"it has made {limits.TRACED_CALLS:,} calls")
        self._room -= 1
        if group.id not in self._contexts:
            self._contexts.add(group.id)
            self._write("group", group.id, list(group.members))
        if request.site not in self._sites:
            self._sites[request.site] = locate(request.site)
        site = self._sites[request.site]
        self._write(
            "began", group.id, request.id, request.signature.text, site, request.partner is None
        )

    def ended(self, request: Request[Any], error: BaseException | None) -> None:
        text = None if error is None else describe_exception(error)[:_LONGEST_ERROR]
        self._write("ended", request.context.id, request.id, text)

    def _write(self, kind: str, *fields: object) -> None:
        if self._fd >= 0:
            try:
                os.write(self._fd, self._pack((kind, clock(), *fields)))
            except OSError as error:
                self._stop(str(error))

    def _stop(self, reason: str) -> None:
        self._fd = -1
        log.warning("this rank's trace ends here: %s", reason)
