"""What an operation decides once, for all the calls that are described alike."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

from ringcomm.engine.schedule import Schedule
from ringcomm.engine.stats import Counters

ANY = -1
"""As a partner: any rank."""


def digest(text: str) -> int:
    data = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(data, "little")


class Signature(NamedTuple):
    """What a call is, in words and as a number. Ranks whose numbers differ exchange no data."""

    text: str
    fingerprint: int = 0

    @classmethod
    def of(cls, operation: str, /, *arguments: object, **options: object) -> "Signature":
        named = (f"{name}={value}" for name, value in options.items() if value is not None)
        text = f"{operation}({', '.join([*map(str, arguments), *named])})"
        fingerprint = digest(text)
        return cls(text if len(text) < 300 else f"{text[:260]}... #{fingerprint:x})", fingerprint)

    @property
    def operation(self) -> str:
        return self.text.partition("(")[0]


class HasCounters(Protocol):
    def counters(self, operation: str) -> Counters: ...


class Plan:
    """Valid for one communicator, which caches it. `build` makes its schedule on first use."""

    def __init__(
        self,
        comm: HasCounters,
        signature: Signature,
        build: Callable[[], Schedule] | None = None,
        *,
        partner: int | None = None,
    ) -> None:
        self.signature, self._build = signature, build
        self.counters = comm.counters(signature.operation)
        self.partner = partner
        """The other rank of a point-to-point call, or `ANY`. It is `None` for a collective."""

    @cached_property
    def schedule(self) -> Schedule:
        """What the message executor runs."""
        assert self._build
        return self._build()
