"""A group's share of the engine: its calls, the order they match in, and its first fault."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ringcomm.algorithms.selection import Topology
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Send, Span
from ringcomm.engine import kinds, schedule
from ringcomm.engine.call import Call, Spec, digest
from ringcomm.engine.faults import Fault, closed
from ringcomm.engine.goal import Goal
from ringcomm.engine.ledger import Ledger
from ringcomm.engine.mailbox import Mailbox
from ringcomm.engine.transfer import Transfer
from ringcomm.errors import ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Frame

if TYPE_CHECKING:
    from ringcomm.engine.core import Engine
    from ringcomm.engine.peer import Peer

# Call numbers below _UNIQUE count the collectives; the two ranges above are as their names say.
_UNIQUE, _KEYED = 1 << 62, 1 << 63
_REMEMBERED = 1024
_CACHED = 512


class Context:
    """Exists from the first mention of its number, which may come before this rank `open`s it."""

    rank: int
    size: int
    topology: Topology
    window: int

    def __init__(self, engine: "Engine", id: int) -> None:
        self.engine, self.id = engine, id
        self.timeout = engine.settings.timeout
        self.peers: list[Peer] = []
        self.calls: dict[int, Call] = {}
        self.history: deque[Call] = deque(maxlen=_REMEMBERED)
        self.fault: Fault | None = None
        self.halted = False
        """Calls are known to disagree. Nothing may complete while the details are gathered."""
        self.mailbox = Mailbox(self)
        self.ledger = Ledger()
        self.handlers: dict[int, Callable[[Peer, Frame], None]] = {}
        """What answers each number of request: under the lock, on whichever thread drives."""
        self.cache: dict[Hashable, Any] = {}
        self.deterministic = engine.settings.deterministic
        self.sending: set[Goal] = set()
        """The messages that `close` waits for."""
        self.at_end: list[Callable[[], None]] = []
        """Called under the lock once the group has failed or been closed."""
        self.count = 0
        """The collectives without a key that this rank has started."""
        self._ranks: dict[int, int] = {}
        self._early: dict[int, dict[tuple[int, int], Frame]] = {}
        self._key_uses: dict[int, int] = {}
        self._unique = 0

    def open(self, members: Sequence[int]) -> None:
        """Give the group its `members`: ranks of the whole job, in the group's order."""
        engine = self.engine
        self._ranks = {member: rank for rank, member in enumerate(members)}
        self.peers = [engine.peer(member) for member in members]
        self.rank, self.size = self._ranks[engine.rank], len(members)
        self.topology = Topology.of([engine.settings.places[member] for member in members])
        self.window = self.topology.window * engine.settings.streams
        for loss in engine.losses.values():
            self.lose(loss)

    def rank_of(self, peer: "Peer") -> int:
        return self._ranks[peer.rank]

    def __contains__(self, peer: "Peer") -> bool:
        return peer.rank in self._ranks

    def name(self, rank: int) -> str:
        member = self.peers[rank].rank
        return f"rank {rank}" if member == rank else f"rank {rank} (rank {member} of the job)"

    def stats(self, reset: bool) -> dict[str, Any]:
        with self.engine.lock:
            return self.ledger.read(self._ranks, reset)

    def remember(self, key: Hashable, value: Any) -> Any:
        if len(self.cache) >= _CACHED:
            self.cache.clear()
        self.cache[key] = value
        return value

    # Calls

    def next_id(self, key: str | None) -> int:
        if key is None:
            self.count += 1
            return self.count
        base = digest(key)
        uses = self._key_uses[base] = self._key_uses.get(base, 0) + 1
        return _KEYED | (base + uses) % _KEYED

    def unique_id(self) -> int:
        """A call number that no other rank will make."""
        self._unique += 1
        return _UNIQUE | self.rank << 46 | self._unique

    def admit(self, call: Call, id: int) -> None:
        if self.fault:
            raise self.fault.error()
        call.id, call.tally, call.heard = id, self.ledger[call.spec.text], call.started
        if self.engine.tap and call.waiter:
            self.engine.tap.began(call)
        self.calls[id] = call
        if call.partner is None:
            self.history.append(call)
        call.early = early = self._early.pop(id, None)
        if early:
            for (sender, _), frame in early.items():
                if frame.fingerprint != call.spec.fingerprint:
                    self._halt(id, sender)

    def release(self, call: Call) -> None:
        self.calls.pop(call.id, None)
        if call.early:
            self._discard(call.early)

    def find(self, id: int) -> Call | None:
        """The collective with this number, if it is running or ended not long ago."""
        ended = (call for call in reversed(self.history) if call.id == id)
        return self.calls.get(id) or next(ended, None)

    def stream(
        self,
        id: int,
        rank: int,
        array: Array,
        *,
        send: bool,
        reduction: Reduction | None = None,
        part_of: str = "send",
    ) -> Transfer:
        """Start one side of a transfer to or from one rank, which goes on whoever waits for it.

        `array` is bytes; or, where both sides give a `reduction`, elements that are reduced into.
        Its bytes are counted for the operation `part_of`.
        """
        key = "stream", rank, send, len(array), reduction
        if key not in self.cache:
            span = Span(Buffer.OUTPUT)
            receive = Combine(rank, span, span) if reduction else Recv(rank, span)
            plan = [[Send(rank, span) if send else receive]]
            places = {Buffer.OUTPUT: schedule.row(0, [len(array)])}
            self.remember(key, schedule.build(self, plan, places, reduction=reduction, eager=True))
        spec = Spec(f"a message {'to' if send else 'from'} it")
        call = Call(self, None, None).begin_outside_order(spec, rank, math.inf, id)
        call.tally = self.ledger[part_of]
        return call.start(Transfer(call, 0, self.cache[key], (array,)))

    # Frames

    def arrived(self, peer: "Peer", frame: Frame, placed: bool) -> None:
        call = self.calls.get(frame.call)
        if self.halted:
            peer.consumed(frame)
        elif call and frame.fingerprint == call.spec.fingerprint:
            call.arrived(peer, frame, placed)
        elif call or frame.call <= self.count or (frame.call >= _KEYED and self.find(frame.call)):
            if peer not in self:
                raise ProtocolError("a frame is for a group that its sender is not in")
            # A call that has ended has had all the frames that its twins would send.
            peer.consumed(frame)
            self._halt(frame.call, peer.rank)
        else:
            frame.unpin()
            self._early.setdefault(frame.call, {})[peer.rank, frame.step] = frame

    def place(self, peer: "Peer", frame: Frame, length: int) -> memoryview | None:
        call = self.calls.get(frame.call)
        if not call or self.halted or frame.fingerprint != call.spec.fingerprint:
            return None
        posted = call.posted.get((peer.rank, frame.step))
        if not posted or posted[1].mine or frame.kind not in (kinds.DATA, kinds.INVITED):
            return None
        target = posted[0].target(*posted[1:])
        return target if len(target) == length else None

    def _discard(self, early: dict[tuple[int, int], Frame]) -> None:
        for (sender, _), frame in early.items():
            self.engine.peer(sender).consumed(frame)
        early.clear()

    # Failure

    def _halt(self, id: int, sender: int) -> None:
        if not self.halted:
            self.halted = True
            self.engine.observer.disagreement(self, id, self._ranks.get(sender, self.rank))

    def fail(self, fault: Fault) -> None:
        """Fail the group on every rank, unless it has failed already."""
        if not self.fault:
            self.engine.announce_fault(self, fault)
            self.end(fault)

    def lose(self, loss: Fault) -> None:
        """Fail the group if the lost rank of the job, whose fate `loss` tells, is in it."""
        if (rank := self._ranks.get(loss.ranks[0])) is not None:
            self.end(Fault(loss.kind, (rank,), f"{self.name(rank)} {loss.text}"))

    def peer_left(self, peer: "Peer") -> None:
        if peer in self:
            rank = self.rank_of(peer)
            self.mailbox.peer_left()
            for call in list(self.calls.values()):
                transfers = [goal for goal in call.goals if isinstance(goal, Transfer)]
                if rank in call.awaited() and any(peer in t.awaited() for t in transfers):
                    call.deserted_by(peer)

    def close(self) -> None:
        """Close the group on this rank. A collective that is still running fails on all."""
        running = (call for call in self.calls.values() if call.partner is None and call.goals)
        if call := next(running, None):
            text = f"{self.name(self.rank)} closed the group during {call.describe()}"
            self.fail(Fault("aborted", (self.rank,), text))
        self.end(closed("the group has been closed"))

    def end(self, fault: Fault) -> None:
        """Make pending and later calls on this rank raise `fault`."""
        if self.fault:
            return
        self.fault, self.halted = fault, True
        for peer in self.peers or self.engine.peers.values():  # invitations may precede `open`
            peer.withdraw_offers(self.id)
        for call in list(self.calls.values()):
            call.stop(fault)
        while self._early:
            self._discard(self._early.popitem()[1])
        self.mailbox.clear()
        self.sending.clear()
        self.cache.clear()
        while self.at_end:
            self.at_end.pop()()
