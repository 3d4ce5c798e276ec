"""The server's view of one client, and of a request that it has yet to answer."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ringcomm.transport.channel import Message

if TYPE_CHECKING:
    from ringcomm.rendezvous.job import Job


class Connection(Protocol):
    def send(self, message: Message) -> None: ...

    def close(self) -> None:
        """Hang up, once what was sent has gone."""


class Member:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.job: Job | None = None
        self.name: str | None = None
        self.rank: int | None = None
        self.card: Message = {}
        """What the other ranks are told about it."""
        self.seat: Request | None = None
        """Its wait for a place in the next generation."""
        self.min_size = 1
        self.patience = 30.0
        self.silence = 0.0
        self.fate: str | None = None
        """'left' or 'lost', once it is no longer here."""
        self.wrote_to: set[int] = set()
        """Once it has left, the ranks that must have had its goodbye."""

    def tell(self, notice: str, **fields: Any) -> None:
        if not self.fate:
            self.connection.send({"notice": notice, **fields})

    def unseat(self, reason: str, **fields: Any) -> None:
        if self.seat:
            self.seat.refuse(reason, **fields)
            self.seat = None


class Request(NamedTuple):
    member: Member
    id: int

    def answer(self, value: Any = None) -> None:
        if not self.member.fate:
            self.member.connection.send({"id": self.id, "value": value})

    def refuse(self, reason: str, **fields: Any) -> None:
        if not self.member.fate:
            self.member.connection.send({"id": self.id, "error": reason, **fields})
