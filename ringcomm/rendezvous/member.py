"""The server's record of one client, and the states that it goes through."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Self

from ringcomm.errors import ProtocolError
from ringcomm.rendezvous.commands import Join, Regroup, Repeatable, Reply
from ringcomm.transport.channel import Message


class MemberState(Enum):
    CONNECTED = auto()  # in no job
    JOINING = auto()  # waits for its job's first generation
    LATE = auto()  # waits for the job's ranks to regroup
    ACTIVE = auto()  # has a rank
    REGROUPING = auto()  # has a rank, and waits for the next generation
    LEFT = auto()
    LOST = auto()


CONNECTED, JOINING, LATE, ACTIVE, REGROUPING, LEFT, LOST = MemberState
TRANSITIONS = {
    CONNECTED: {JOINING, LATE, LEFT, LOST},
    JOINING: {ACTIVE, CONNECTED, LEFT, LOST},
    LATE: {ACTIVE, CONNECTED, LEFT, LOST},
    ACTIVE: {REGROUPING, LEFT, LOST},
    REGROUPING: {ACTIVE, LEFT, LOST},
    LEFT: set(),
    LOST: set(),
}
_STORED = (
    *("id", "seed", "info", "rank", "outlived"),
    *("heartbeat_timeout", "wrote_to", "secondary", "hidden"),
)


@dataclass(eq=False)
class Member:
    id: int
    seed: bytes = field(repr=False)
    state: MemberState = CONNECTED
    pending: Join | Regroup | None = None
    """The request that a roster will answer, in the three states that wait for one."""
    info: Message = field(default_factory=dict)
    """What the other ranks are told about it. The listeners that it names are open."""
    rank: int | None = None
    """In the last generation that it was part of."""
    outlived: bool = False
    """Whether its job has begun a generation without it."""
    heartbeat_timeout: float = 30.0
    silence: float = 0.0
    wrote_to: Sequence[int] = ()
    """Once it has left, the ranks that it had sent data to."""
    secondary: bool = False
    """Whether another rank failed first in its last generation, which would explain its own end."""
    hidden: bool = False
    """Whether a refusal by its listener proves nothing, since that came while it lived too."""

    @property
    def gone(self) -> bool:
        return self.state is LEFT or self.state is LOST

    def change(self, state: MemberState, pending: Join | Regroup | None = None) -> None:
        """The only function that changes a member's state."""
        if state not in TRANSITIONS[self.state]:
            raise ProtocolError(f"a member that is {self.state.name} cannot become {state.name}")
        self.state, self.pending = state, pending
        if isinstance(pending, Join):
            self.info = pending.info

    def notify(self, notice: str, **fields: Any) -> Reply:
        kind = Repeatable if notice in ("heartbeat", "ping", "survey") else Reply
        return kind(self.id, {"notice": notice, **fields})

    def save(self) -> dict[str, Any]:
        """A wait for a roster is left out, since the client repeats that request."""
        state = self.state if self.gone else CONNECTED if self.rank is None else ACTIVE
        saved = {name: getattr(self, name) for name in _STORED}
        return saved | {"state": state.name, "silence": self.silence if self.gone else 0.0}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        fields: dict[str, Any] = saved | {"state": MemberState[saved["state"]]}
        return cls(**fields)
