"""What an operation decides once, for all the calls that are described alike."""

import hashlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Final, Literal, NamedTuple, Protocol

from ringcomm.engine.schedule import Schedule
from ringcomm.engine.slot_memory import SlotMemory
from ringcomm.engine.stats import Counters, Traffic
from ringcomm.engine.waiting import Waiter

ANY = -1
"""As a partner: any rank. As the tag of a probe: any tag."""


def digest(text: str) -> int:
    data = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(data, "little")


def flag_of(fingerprint: int) -> int:
    """A call's flag in the slots, before its number is mixed in. The low two bits are left free."""
    return fingerprint >> 5 << 3 | 4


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


SHORT: Final = "short"
Step = bool | Literal["short"] | None
Steps = Iterator[Step]
"""A running program. It yields True for a barrier, or `SHORT` for one that only its short slots
need, and False wherever it may be interrupted. One that was started inline yields `None` if it
needs its call, which is then `SlotMemory.owner`."""


class Program(Protocol):
    """What the slots executor runs."""

    traffic: Traffic

    def run(self, slots: SlotMemory, arrays: Sequence[Any], /) -> Steps: ...


class PointToPoint(Protocol):
    """A send, a receive or both, of arrays whose dtypes and shapes the plan knows."""

    def try_inline(self, data: Any, waiter: Waiter, /) -> bool:
        """Do all of it now, inside the engine; or else leave the rest to `run`."""

    async def run(self, data: Any, call: Any, /) -> object: ...

    def undo(self, data: Any, /) -> None:
        """The call was interrupted after `try_inline` had done it all: put back what it took."""


Phases = Callable[[Any, Sequence[Any]], Awaitable[None]]
"""Runs other plans in turn, given the call and its arrays."""


class HasCounters(Protocol):
    def counters(self, operation: str) -> Counters: ...


class Plan:
    """Valid for one communicator, which caches it. `build` makes its schedule on first use.

    A plan with `compile` runs in the slots, unless the ranks turn out to have none. One with
    `phases` runs as those, some of which use the slots of this host's ranks.
    """

    def __init__(
        self,
        comm: HasCounters,
        signature: Signature,
        build: Callable[[], Schedule] | None = None,
        compile: Callable[[], Program] | None = None,
        phases: Phases | None = None,
        *,
        partner: int | None = None,
    ) -> None:
        self.signature, self._build, self.compile = signature, build, compile
        self.phases = phases
        self.flag = flag_of(signature.fingerprint)
        self.counters = comm.counters(signature.operation)
        self.partner = partner
        """The other rank of a point-to-point call, or `ANY`. It is `None` for a collective."""
        self.without_slots: Phases | None = None
        """Stands in for a program whose arguments the schedule cannot take."""
        self.message: PointToPoint | None = None
        """For a point-to-point call on the caller's own memory."""

    @cached_property
    def schedule(self) -> Schedule:
        """What the message executor runs."""
        assert self._build
        return self._build()

    @cached_property
    def program(self) -> Program:
        assert self.compile
        return self.compile()
