"""What the server's state is told, what it replies, and the parser of clients' messages."""

import inspect
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, ClassVar, NamedTuple, dataclass_transform, get_args, get_origin

from ringcomm.errors import ProtocolError
from ringcomm.transport.channel import Message


class Reply(NamedTuple):
    member: int
    message: Message | None
    """`None` ends the member's session."""


class Repeatable(Reply):
    """It need not be stored: it changed nothing, and its cause recurs if a restart loses it."""


Replies = Iterator[Reply]


@dataclass_transform()
class Command:
    """A subclass is written as a dataclass is. Compiling real ones would slow every start-up."""

    fields: ClassVar[dict[str, Any]] = {}
    """The type of each field, in the order of the arguments."""

    def __init_subclass__(cls) -> None:
        cls.fields = cls.fields | inspect.get_annotations(cls)
        cls.__match_args__ = (*cls.fields,)  # type: ignore[attr-defined, misc]

    def __init__(self, *values: Any, **named: Any) -> None:
        vars(self).update(zip(self.fields, values, strict=False), **named)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class Connect(Command):
    member: int
    seed: bytes
    """Random bytes. A job that this member starts derives its generations' nonces from them."""
    heartbeat_timeout: float = 30.0


class Disconnect(Command):
    """The member's session is over, though it has not left: it has died, or broken the protocol."""

    member: int
    loss: str | None = None
    """How it was lost, if for another reason."""


class Unreachable(Command):
    """The member has no connection, and the server cannot tell whether it lives."""

    member: int


class Hidden(Command):
    """The member lives, and yet the server's dial to its listener is refused, as by a firewall."""

    member: int


class Alive(Command):
    """The member's process runs, though it may be too busy to say so."""

    member: int


class Tick(Command):
    seconds: float


class ShutDown(Command):
    """The server is closing."""


class ClientCommand(Command):
    """A client's message. `parse` checks the message's fields against those of the subclass."""

    member: int
    id: int

    @property
    def repeatable(self) -> bool:
        """Whether it does no harm to carry the request out twice."""
        return isinstance(self, AgentReport | GetStatus | Probe | Survey)

    def answer(self, value: Any = None) -> Reply:
        kind = Repeatable if self.repeatable else Reply
        return kind(self.member, {"id": self.id, "value": value})

    def refuse(self, reason: str, **more: Any) -> Reply:
        return Reply(self.member, {"id": self.id, "error": reason, **more})


class Quit(ClientCommand):
    """The client closes its connection, and will not resume."""


class Heartbeat(ClientCommand):
    """The client is alive, and wants to hear that the server is."""


class Pong(ClientCommand):
    """The answer to a ping."""


class Join(ClientCommand):
    name: str
    info: dict[str, Any]
    rank: int | None = None
    size: int | None = None
    late: bool | str = False
    """With `"auto"`, late if the job is running, and else as one of its first ranks."""


class Expire(ClientCommand):
    """The client's join or regroup has timed out."""


class Leave(ClientCommand):
    wrote_to: list[int]
    secondary: bool = False
    """It leaves by an exception that only reports another rank's failure."""
    knew_of_failure: bool = True
    """If not, no failure explains its end, though the server may have heard of one first."""


class Abandon(ClientCommand):
    """The client has heard nothing from the server for its heartbeat timeout, and disconnects."""


class GetStatus(ClientCommand):
    """Asks what the ranks of every job are doing, or of those with that name."""

    name: str | None = None
    stacks_of: int | None = None


class StoreAccess(ClientCommand):
    verb: str
    key: str
    value: int | bytes | None = None
    expected: int | bytes | None = None

    @property
    def repeatable(self) -> bool:
        return self.verb == "get"


class CancelGet(ClientCommand):
    request: int


class Report(ClientCommand):
    number: int
    report: dict[str, Any]


class AgentReport(ClientCommand):
    """From one node's `ringcomm run`."""

    name: str
    node: int
    shape: list[int]
    report: list[Any]
    contact: dict[str, Any] | None = None
    """Where the agent listens, so that the server can tell its death from a reset."""
    finished: list[int] | None = None
    """Its ranks that have exited with code 0, which nothing will replace."""


class InGeneration(ClientCommand):
    """Refused once its generation has ended."""

    generation: int


class Regroup(InGeneration):
    info: dict[str, Any]
    min_size: int
    exclude: list[int]


class Fail(InGeneration):
    context: int | None
    fault: list[Any]


class Probe(InGeneration):
    """The client cannot reach a rank, and asks to hear first what the server knows of it."""

    rank: int


class Vote(InGeneration):
    context: int
    call: int
    ranks: list[int] | None
    """Those that must vote, or `None` for all."""


class Survey(InGeneration):
    context: int
    call: int


VERBS: dict[str, type[ClientCommand]] = {
    "agent": AgentReport,
    "quit": Quit,
    "heartbeat": Heartbeat,
    "join": Join,
    "expire": Expire,
    "leave": Leave,
    "abandon": Abandon,
    "status": GetStatus,
    "store": StoreAccess,
    "cancel": CancelGet,
    "report": Report,
    "regroup": Regroup,
    "fail": Fail,
    "probe": Probe,
    "pong": Pong,
    "vote": Vote,
    "survey": Survey,
}


def parse(member: int, message: Message, verbs: Mapping[str, type[ClientCommand]]) -> ClientCommand:
    """Raises `ProtocolError` for a message that no client sends."""
    if not isinstance(verb := message.get("do"), str) or verb not in verbs:
        raise ProtocolError("a request is of no known kind")
    command, given, values = verbs[verb], {"id": 0, **message, "member": member}, []
    for name, kind in command.fields.items():
        values.append(given.get(name, getattr(command, name, ...)))
        if not (type(values[-1]) is kind or _fits(values[-1], kind)):
            raise ProtocolError(f"the field {name!r} of a {verb!r} request cannot be read")
    return command(*values)


def _fits(value: Any, kind: Any) -> bool:
    origin = get_origin(kind)
    if origin is UnionType:
        return any(_fits(value, each) for each in get_args(kind))
    if origin is list and type(value) is list and (item := get_args(kind)[0]) is not Any:
        return set(map(type, value)) <= {item}
    return type(value) is (origin or kind)
