"""A communicator: the order in which its collectives match, and all that they and messages use."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from ringcomm.engine.call import Call
from ringcomm.engine.completion import Completion
from ringcomm.engine.connection import Connection
from ringcomm.engine.context import Context, ContextState, Tracer
from ringcomm.engine.copying import Copy
from ringcomm.engine.endpoint import Endpoint
from ringcomm.engine.faults import FORKED, Fault, closed, giving_up
from ringcomm.engine.keys import Keys
from ringcomm.engine.matching import Key
from ringcomm.engine.messages.mailbox import Mailbox
from ringcomm.engine.plan_cache import Plans
from ringcomm.engine.progress import locked, refuse_nesting
from ringcomm.engine.signature import Record, Signature, Site, digest
from ringcomm.engine.slots.executor import Slots
from ringcomm.engine.transfer import stream_fault
from ringcomm.errors import ProtocolError
from ringcomm.support.arrays import Array
from ringcomm.support.signals import held
from ringcomm.transport.frames import CLOSED, Header

log = logging.getLogger("ringcomm")
WORLD = 0
"""The context id of the whole job."""
_REMEMBERED = 1024
_BEFORE_SLOTS = 8
"""A subgroup's first small calls go by messages, since many subgroups end soon after those."""


class Exposed(Protocol):
    """A window that is in an epoch."""

    def answer(self, peer: Connection, header: Header, payload: memoryview) -> None: ...
    def close(self) -> None: ...


class Communicator(Context):
    """Exists from the first mention of its context id, which may come before it is opened."""

    slots: Slots | None = None
    parent: int | None = None
    side: "Communicator | None" = None
    """What `aside` has made."""
    unanswered: Counter[int]
    """Only in such a one: by tag, the questions that were sent by calls which then failed."""

    def __init__(
        self,
        endpoint: Endpoint,
        id: int,
        tracer: Tracer | None,
        lookup: Callable[[int], "Communicator"],
    ) -> None:
        """`lookup` gives the engine's communicator with some context id."""
        super().__init__(endpoint, id, tracer)
        self._lookup, self.deterministic = lookup, endpoint.settings.deterministic
        self.plans, self.mailbox, self.keys = Plans(self), Mailbox(self), Keys()
        self.calls: dict[int, Call] = {}
        """By number, the collectives that have not ended."""
        self.count = 0
        """The collectives without a key that this rank has started."""
        self.history: deque[tuple[Any, ...]] = deque(maxlen=_REMEMBERED)
        self.windows: dict[int, Exposed] = {}
        self._unexpected_votes: list[tuple[Connection, bool, Array | None]] = []

    def change(self, state: ContextState, fault: Fault | None = None) -> bool:
        if self.slots:
            self.slots.catch_up()
        changed = super().change(state, fault)
        if self.slots:
            self.slots.park()
        if self.side and self.final_fault:
            self.side.change(self.state, self.final_fault)
        return changed

    @locked
    def derive(self, origin: object, ranks: Sequence[int]) -> "Communicator":
        """The communicator of these `ranks` that they all get for the same `origin`."""
        generation = self.endpoint.settings.generation
        comm = self._lookup(digest(f"{generation}/{self.id}/{origin}/{list(ranks)}"))
        comm.parent = self.id
        comm.open([self.members[rank] for rank in ranks])
        return comm

    @locked
    def aside(self) -> "Communicator":
        """One of the same ranks, for messages that the user's receives must not see."""
        if not self.side:
            self.side = self.derive("aside", range(self.size))
            self.side.unanswered = Counter()
        return self.side

    def allocate(self, nbytes: int) -> Array | None:
        """Bytes that the other ranks on this host can read in place, if there can be such."""
        if self.progress.is_inside():
            raise refuse_nesting()
        if nbytes and self.endpoint.settings.places[self.endpoint.rank].shared_memory:
            try:
                return held(self.endpoint.heap.allocate, nbytes)  # a handler may need its lock
            except OSError as error:
                log.warning("an array is not shared, which is slower: %s", error)
        return None

    # For plans, inside the engine

    def share_heap(self) -> None:
        """Offer this rank's heap to the ranks that it is linked to, and take theirs."""
        for peer in self.peers.values():
            if peer.links:
                peer.links[0].share_heap(self.endpoint.heap.fd)

    def take_place(
        self, signature: Signature, key: str | None, site: Site | None
    ) -> tuple[Any, ...]:
        """The `Record` of the next collective. Raises the group's fault."""
        if (now := self.progress.clock()) > self.progress.poll_due:
            self.progress.poll_now()
        if self.fault:
            raise self.fault.error()
        if key is None:
            self.count = id = self.count + 1
        else:
            id = self.keys.next_number(key)
        self.history.append(record := (id, signature, key, site, now))
        return record

    def wants_slots(self, is_small: bool, number: int | None = None) -> bool:
        """Whether the next call, or that `number`, is to use the slots. All ranks agree on it."""
        if self.slots:
            return self.slots.usable is not False
        is_early = is_small and self.id != WORLD and (number or self.count + 1) <= _BEFORE_SLOTS
        return not is_early and len(self.topology.local_ranks(self.rank)) > 1

    def admit(self, call: Call, timeout: float | None, in_slots: bool, is_small: bool) -> None:
        """Take in a collective, whose body then first waits for whatever must come before it."""
        call.admit(timeout)
        self.calls[call.id] = call
        call.at_end(partial(self._release, call))
        if (sender := self.matching.mismatched_rank(call.id, call.fingerprint)) is not None:
            rank = self.rank_of(sender)
            self.halt(call.id, self.rank if rank is None else rank)
        if call.key is not None and (earlier := self.keys.queue(call.key, call)):
            call.after(earlier)
        if in_slots and not self.fault and self.wants_slots(is_small, call.id):
            if not self.slots:
                self.slots = Slots(self, self.topology.local_ranks(self.rank))
                while self._unexpected_votes:
                    self.slots.arrived(*self._unexpected_votes.pop(0))
            self.slots.reserve(call)

    def _release(self, call: Call) -> None:
        del self.calls[call.id]
        self.matching.discard(call.id)

    # For other code

    def give_up(self, error: BaseException, signature: Signature, site: Site | None) -> None:
        """`error` has left a collective that has no `Call`: it had ended, or not begun."""
        self.abort(giving_up(Record(0, signature, None, site, 0.0).describe(), error))

    def execute(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` inside the engine, as another thread must to act on a completion."""
        with self.progress.lock:
            return function(*args)

    def claim(self, change: int) -> None:
        """Between `claim(1)` and `claim(-1)` the engine's thread makes progress, whoever waits."""
        self.progress.claim(change)

    def start_copy(self, target: Array, source: Array) -> Copy:
        """Call this inside the engine."""
        return Copy(self.progress, target, source)

    def finish(self, completion: Completion, fault: Fault | None = None) -> None:
        """From any thread, end a completion that the engine does not know of."""
        with self.progress.lock:
            completion.stop(fault) if fault else completion.end()

    def finish_soon(self, completion: Completion) -> None:
        """As `finish`, for a thread that may be inside another engine, and so must not wait."""
        if self.progress.is_inside():
            completion.end()
        elif not completion.ended:
            self.progress.submit(partial(self.finish, completion))

    @locked
    def stats(self, reset: bool) -> dict[str, Any]:
        return self.counters.read(reset)

    @property
    def uses_slots(self) -> bool:
        """Whether the ranks have agreed that the slots are usable."""
        return bool(self.slots and self.slots.usable)

    @locked
    def find(self, id: int) -> Record | None:
        """The collective with this number, if it is running or ended not long ago."""
        if call := self.calls.get(id):
            return Record(id, call.signature, call.key, call.site, call.started)
        return next((Record(*each) for each in reversed(self.history) if each[0] == id), None)

    @locked
    def has_left(self, rank: int) -> bool:
        return self.peers[rank].gone

    @locked
    def transport_to(self, rank: int) -> str:
        if links := self.peers[rank].links:
            return links[0].transport
        places = self.endpoint.settings.places
        mine, theirs = places[self.endpoint.rank], places[self.members[rank]]
        shared = mine.shared_memory and theirs.shared_memory and mine.host == theirs.host
        return "shm" if shared else "tcp"

    # Frames

    def hold(self, peer: Connection, key: Key, header: Header, payload: memoryview) -> None:
        """Take a frame of a transfer that no posted receive fits."""
        id, matching = key[0], self.matching
        if call := self.calls.get(id) or self.streams.get(id):
            fits = header[6] == call.fingerprint
        else:  # a call that has ended has had all the frames that its peers would send
            fits = id == matching.inline or id > self.count
        if fits and matching.hold(key, header, payload):
            return
        if (sender := self.rank_of(peer.rank)) is None:
            raise ProtocolError("a frame is for a group that its sender is not in")
        peer.consumed(header)
        self.halt(id, sender)

    def voted(self, peer: Connection, yes: bool, memory: Array | None) -> None:
        """Take a SLOTS frame, with the memory that came with it."""
        if self.slots and not self.fault:
            self.slots.arrived(peer, yes, memory)
        elif not self.fault:
            self._unexpected_votes.append((peer, yes, memory))

    # Ending

    def disown(self) -> None:
        """In a forked child, make every call raise. Nothing is stopped, or told to other ranks."""
        self.state, self.halted, self.is_plain, self.slots = ContextState.CLOSED, True, False, None
        self.fault = self.message_fault = self.final_fault = FORKED
        self.lost = {}
        for request in self.requests:
            request.ended, request.fault = True, FORKED

    def peer_left(self, member: int) -> None:
        if (rank := self.rank_of(member)) is not None:
            self.mailbox.peer_left(rank)
            for each in [*self.streams.values(), *self.calls.values()]:
                if not each.ended and rank in each.awaited():
                    each.on_departure(rank)

    @locked
    def close(self) -> None:
        """Close it on this rank. A collective that is still running fails on all ranks."""
        if call := next((call for call in self.calls.values() if call.parts), None):
            self.abort(f"closed the group during {call.describe()}")
        for sender in {key[1] for keys in self.matching.unexpected.values() for key in keys}:
            self.endpoint.connection(sender).signal(CLOSED, self.id)
        self.change(ContextState.CLOSED, closed("the group has been closed"))

    def stop_calls(self) -> None:
        for connection in self.peers.values() if self.members else ():
            connection.withdraw(self.id, self.carries)
        assert self.message_fault
        self.mailbox.interrupt(self.message_fault)
        for id, transfer in list(self.streams.items()):
            if fault := stream_fault(self, id, transfer.rank):
                transfer.stop(fault)
        for call in [each for each in self.requests if isinstance(each, Call)]:
            if fault := call.hindrance():
                call.stop(fault)
        for id, keys in list(self.matching.unexpected.items()):
            if not self.carries(id) or any(sender in self.endpoint.losses for _, sender, _ in keys):
                self.matching.discard(id)
        for window in list(self.windows.values()):
            window.close()
        self.plans.clear()
        self._unexpected_votes.clear()
        if self.slots:
            self.slots.close()
