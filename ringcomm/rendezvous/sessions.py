"""Members' sessions, which outlast their connections and, given a journal, the server.

Each end numbers its messages, and keeps them until the other acknowledges them. A client that
reconnects says what it has received, and is told what the server has. Both then send the rest, so
each message takes effect exactly once.

With a journal, nothing is sent until the changes that led to it are stored. Requests that are still
unanswered are not stored. A restarted server has received nothing, so clients send those again.
Each message says how many writes are stored, so a client shows up a state that has lost some.
"""

import hashlib
import hmac
import itertools
import os
from collections.abc import Callable

from ringcomm.errors import ProtocolError
from ringcomm.rendezvous import commands
from ringcomm.rendezvous.backlog import Backlog
from ringcomm.rendezvous.journal import Journal
from ringcomm.rendezvous.member import Member
from ringcomm.rendezvous.state import ServerState
from ringcomm.rendezvous.storage import Changes, Records
from ringcomm.rendezvous.wire import ControlConnection
from ringcomm.transport.channel import Message

_ENDED_KEPT = 1024
"""For so many members that were dropped while out of reach, the server remembers the reason."""
_UNKNOWN = "does not know this job: it has restarted without its state, or dropped the job long ago"
_OLDER = "has lost changes to this job: it has restarted from an old or partial copy of its state"
_Outgoing = list[tuple[ControlConnection, Message | None]]


class Server:
    """Turns what arrives on connections of any kind into commands, and sends out the replies."""

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.connections: dict[int, ControlConnection] = {}
        self._backlogs: dict[int, Backlog] = {}
        self._ended: dict[int, None] = {}
        self._received: dict[int, int] = {}
        """The number of each member's latest message."""
        self._first_number = 0
        self._ids = itertools.count()
        self._journal: Journal | None = None
        self._held: _Outgoing = []
        self._writing: _Outgoing | None = None
        """What waits for the write that is under way."""
        self._instance = os.urandom(8)
        self._restored = self._stored = 0
        """How many writes the state had seen when it was taken up; and how many it has now."""

    # Connections

    def accept(self, connection: ControlConnection, hello: Message, **more: object) -> int | None:
        """Open or resume a session, and add `more` to the welcome. Returns the member's id."""
        match hello:
            case {"do": "hello", "session": [int(id), bytes(key)], "ack": int(ack)}:
                backlog = self._backlogs.get(id)
                if not (backlog and hmac.compare_digest(backlog.key, key)):
                    self._turn_away(connection, _UNKNOWN)
                    return None
                if self._is_ahead(hello):
                    self._drop_job_of(id)
                    self._turn_away(connection, _OLDER)
                    return None
                backlog.acknowledge(ack)
                self.apply(commands.Alive(id))
            case {"do": "hello", "heartbeat_timeout": int(timeout) | float(timeout)} if timeout > 0:
                id, seed = next(self._ids), os.urandom(32)
                backlog = Backlog(hashlib.blake2s(seed).digest()[:16], self._first_number)
                self._backlogs[id] = backlog
                self.apply(commands.Connect(id, seed, timeout))
                if self._journal:
                    self._journal.note_session(id)
            case _:
                raise ProtocolError("a connection must begin with a hello")
        if earlier := self.connections.pop(id, None):
            earlier.close()
        messages = backlog.messages()
        welcome = {
            "notice": "welcome",
            "session": [id, backlog.key],
            "received": self._received.get(id, 0),
            "answered": [message["id"] for message in messages if "id" in message],
            "wildcard": self.state.wildcard,
            "durable": self._journal is not None,
            "instance": self._instance,
        }
        for message in welcome | more, *messages:
            self._send(connection, message)
        if id in self._ended:
            self._send(connection, None)
            return None
        self.connections[id] = connection
        return id

    def _turn_away(self, connection: ControlConnection, text: str) -> None:
        self._send(connection, {"notice": "closed", "text": text})
        self._send(connection, None)

    def _is_ahead(self, hello: Message) -> bool:
        """Whether an earlier server told the client of writes that this one did not find."""
        match hello:
            case {"instance": bytes(instance), "stored": int(stored)}:
                return instance != self._instance and stored > self._restored
        return False

    def _drop_job_of(self, id: int) -> None:
        """Its other ranks may not have heard of the lost writes, and must not go on without."""
        job = self.state.job_of(id)
        ids = [member.id for member in job.present] if job and job.generation >= 0 else []
        for each in ids:
            if connection := self.connections.pop(each, None):
                self._turn_away(connection, _OLDER)
        for each in ids or [id]:
            self.apply(commands.Disconnect(each, f"was lost: the rendezvous server {_OLDER}"))

    def receive(self, id: int, connection: ControlConnection, message: Message) -> None:
        """Raises `ProtocolError`, and ends the session, for a message that no client sends."""
        if self.connections.get(id) is not connection:
            return
        try:
            command = commands.parse(id, message, self.state.verbs)
            if type(ack := message.get("ack")) is int:
                self._backlogs[id].acknowledge(ack)
            if command.id:
                if command.id <= self._received.get(id, 0):
                    raise ProtocolError("a request is out of order")
                self._received[id] = command.id
            self.apply(command)
        except ProtocolError:
            self.apply(commands.Disconnect(id))
            raise

    def interrupt(self, id: int, connection: ControlConnection) -> bool:
        """A connection has ended. Returns whether that leaves its member with none."""
        connection.close()
        if self.connections.get(id) is not connection:
            return False
        del self.connections[id]
        return True

    def key_of(self, id: int) -> bytes | None:
        return self._backlogs[id].key if id in self._backlogs else None

    def out_of_reach(self, id: int) -> Member | None:
        """The member, if it has neither ended nor a connection."""
        return None if id in self.connections else self.state.members.get(id)

    def hang_up(self, text: str | None = None) -> None:
        """End every connection. With a `text`, tell the clients that their sessions are over."""
        while self.connections:
            connection = self.connections.popitem()[1]
            if text:
                connection.send({"notice": "closed", "text": text})
            connection.close()
        for connection, _ in self._held + (self._writing or []):
            connection.close()
        self._held = []

    # Commands and replies

    def apply(self, command: commands.Command) -> None:
        replies = self.state.apply(command)
        if self._journal:
            self._journal.note(command, replies)
        for reply in replies:
            id, message = reply
            if id in self._ended or not (backlog := self._backlogs.get(id)):
                continue
            connection = self.connections.get(id)
            if message is None:
                self._end_session(id)
            elif message.get("notice") == "heartbeat":
                message = message | {"received": self._received.get(id, 0)}
            else:
                message = backlog.add(reply)
            if connection:
                self._send(connection, message)
        if self._journal and self._journal.has_changes:
            self.changed()

    def _end_session(self, id: int) -> None:
        self.connections.pop(id, None)
        self._received.pop(id, None)
        if self._backlogs[id].keep_only_verdict():
            self._ended[id] = None
        else:
            del self._backlogs[id]
        if len(self._ended) > _ENDED_KEPT:
            oldest = next(iter(self._ended))
            del self._ended[oldest], self._backlogs[oldest]
            if self._journal:
                self._journal.note_session(oldest)

    def _send(self, connection: ControlConnection, message: Message | None) -> None:
        if self._journal and (self._journal.has_changes or self._writing is not None):
            self._held.append((connection, message))
            self.changed()
        else:
            self._deliver([(connection, message)])

    def _deliver(self, outgoing: _Outgoing) -> None:
        for connection, message in outgoing:
            if not message:
                connection.close()
            else:
                connection.send(message | {"stored": self._stored} if self._journal else message)

    # The stored state

    def restore(self, records: Records) -> None:
        """Take up a stored state, which may be empty, and keep a journal from here on."""
        state = ServerState(self.state.wildcard)
        self._journal = journal = Journal(state, records)
        self.state, self._backlogs, self._first_number = (
            state,
            journal.backlogs,
            journal.epoch << 40,
        )
        self._ended = {id: None for id in self._backlogs if id not in state.members}
        self._received, self._ids = {}, itertools.count(self._first_number)
        self._held, self._writing = [], None
        self._instance = os.urandom(8)
        self._restored = self._stored = journal.writes

    def changed(self) -> None:
        """For a subclass to arrange that `begin_write` is called."""

    def begin_write(self) -> tuple[Changes, Callable[[], None]]:
        """What to store, and the function to call once it is stored. One write at a time."""
        assert self._journal
        held = self._writing = self._held
        self._held = []

        def end_write() -> None:
            assert self._journal
            self._writing, self._stored = None, self._journal.writes
            self._deliver(held)
            if not self._journal.has_changes:
                later, self._held = self._held, []
                self._deliver(later)

        return self._journal.take_changes(), end_write

    @property
    def needs_write(self) -> bool:
        return bool(self._journal and self._journal.has_changes and self._writing is None)
