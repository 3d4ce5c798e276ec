"""What a call is, and where it was made: in words for errors, and as a number to compare."""

import hashlib
import sys
from types import CodeType
from typing import NamedTuple

Site = tuple[CodeType, int]
"""Where a call was made: code, and an offset in it. The line is only worked out if needed."""


def digest(text: str) -> int:
    data = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(data, "little")


class Signature(NamedTuple):
    """Ranks whose fingerprints differ exchange no data."""

    text: str
    fingerprint: int = 0

    @classmethod
    def of(cls, operation: str, /, *arguments: object, **options: object) -> "Signature":
        named = [f"{name}={value}" for name, value in options.items() if value is not None]
        text = f"{operation}({', '.join([*map(str, arguments), *named])})"
        fingerprint = digest(text)
        return cls(text if len(text) < 300 else f"{text[:260]}... #{fingerprint:x})", fingerprint)

    def adding(self, text: str) -> "Signature":
        """The signature of a call that the ranks must also agree on `text` for."""
        return Signature(f"{self.text} {text[:300]}", digest(f"{self.fingerprint} {text}"))

    @property
    def operation(self) -> str:
        return self.text.partition("(")[0]


def call_site(depth: int = 1) -> Site:
    """The line that called the function that calls this, or one `depth` calls out from it."""
    frame = sys._getframe(depth + 1)
    return frame.f_code, frame.f_lasti


def locate(site: Site | None) -> str:
    """'file:line', or nothing if that is not known."""
    if site is None:
        return ""
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, code.co_firstlineno)}"


class Record(NamedTuple):
    """What is remembered of a collective. A communicator's history holds these as plain tuples."""

    id: int
    signature: Signature
    key: str | None
    site: Site | None
    started: float

    def describe(self) -> str:
        key = "" if self.key is None else f" with key {self.key!r}"
        return f"{self.signature.text}{key}{' at ' if self.site else ''}{locate(self.site)}"
