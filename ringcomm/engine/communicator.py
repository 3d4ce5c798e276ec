"""A communicator: its plans, its calls, and the order in which they match."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from ringcomm.algorithms.steps import Buffer, Combine, Recv, Send, Span
from ringcomm.engine import schedule
from ringcomm.engine.call import Call, Prepared, Record, Site, Tracer, check_timeout
from ringcomm.engine.connection import Connection
from ringcomm.engine.endpoint import Endpoint
from ringcomm.engine.faults import Fault, closed
from ringcomm.engine.group import Group, GroupState
from ringcomm.engine.matching import Matching
from ringcomm.engine.plan import Plan, Signature, digest
from ringcomm.engine.point_to_point import Messages
from ringcomm.engine.progress import locked
from ringcomm.engine.request import Request
from ringcomm.engine.schedule import Sizes
from ringcomm.engine.stats import Counters, Stats
from ringcomm.engine.transfer import Transfer
from ringcomm.engine.waiting import Waiter
from ringcomm.errors import ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Frame

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Call numbers below _UNIQUE count the collectives without a key. Those from _UNIQUE belong to one
# rank alone, and those from _KEYED are hashes of keys.
_UNIQUE, _KEYED = 1 << 62, 1 << 63
_REMEMBERED = 1024
_CACHED = 512


class Plans(dict[tuple[Hashable, ...], Any]):
    """`plans[make, *description]` is `make(comm, *description)`, which is only called once."""

    def __init__(self, comm: "Communicator") -> None:
        self._comm = comm

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        made = key[0](self._comm, *key[1:])
        if len(self) >= _CACHED:
            self.clear()
        self[key] = made
        return made


class Communicator(Group):
    """Exists from the first mention of its context id, which may come before it is opened."""

    def __init__(
        self,
        endpoint: Endpoint,
        id: int,
        tracer: Tracer | None,
        lookup: Callable[[int], "Communicator"],
    ) -> None:
        """`lookup` gives the engine's communicator with some context id."""
        super().__init__(endpoint, id)
        self._lookup = lookup
        self.deterministic = endpoint.settings.deterministic
        self.plans = Plans(self)
        self.calls: dict[int, Call] = {}
        self.count = 0
        """The collectives without a key that this rank has started."""
        self.history: deque[tuple[Any, ...]] = deque(maxlen=_REMEMBERED)
        self.matching = Matching(endpoint)
        self.messages = Messages(self, self)
        self.windows: dict[int, Callable[[Connection, Frame], None]] = {}
        """What answers the one-sided requests for each window that is in an epoch."""
        self._stats, self._tracer = Stats(), tracer
        self._key_uses: dict[int, int] = {}
        self._unique = 0
        self.at_end.append(self._stop_everything)

    @locked
    def derive(self, id: int, ranks: Sequence[int]) -> "Communicator":
        """The communicator with context id `id`, of these `ranks` in this order."""
        comm = self._lookup(id)
        comm.open([self.members[rank] for rank in ranks])
        return comm

    # Preparing

    def sizes(self, *, cma: bool = False) -> Sizes:
        """How to cut a transfer. With `cma`, large messages are read in place if they can be."""
        settings, topology = self.endpoint.settings, self.topology
        window, large = topology.window * settings.streams, topology.cma_segment_size
        if cma and topology.single_copy and (settings.segment_size or large) >= topology.cma_from:
            return Sizes(settings.segment_size or large, window, topology.cma_from)
        return Sizes(settings.segment_size or topology.segment_size, window)

    # Running

    async def run(self, prepared: Prepared[T], waiter: Waiter, site: Site | None) -> T:
        return await self.start(prepared, waiter, site).complete(prepared)

    def start(self, prepared: Prepared[Any], waiter: Waiter, site: Site | None) -> Call:
        """Start a prepared call. The caller must `complete` what this returns."""
        plan, _, _, key, timeout = prepared
        return self.begin(plan, waiter, site, key, timeout)

    def begin(
        self, plan: Plan, waiter: Waiter, site: Site | None, key: str | None, timeout: float | None
    ) -> Call:
        """Take the next place in the order of the collectives, or in that of `key`."""
        if key is not None and not isinstance(key, str):
            raise TypeError(f"key must be a string, not {type(key).__name__}")
        timeout = self.timeout if timeout is None else check_timeout(timeout)
        if self.fault:
            raise self.fault.error()
        progress = self.progress
        with progress.lock:
            try:
                started = progress.clock()
                if plan.partner is not None:
                    id = self.unique_id()
                else:
                    id = self._next_id(key)
                    self.history.append((id, plan.signature, key, site, started))
                call = Call(self, self, plan, id, waiter, site, key, timeout, started)
                self._admit(call)
            except BaseException as error:
                progress.crash(error)
                raise
            if self._tracer:
                self._tracer.began(call)
        return call

    def _next_id(self, key: str | None) -> int:
        if key is None:
            self.count += 1
            return self.count
        base = digest(key)
        uses = self._key_uses[base] = self._key_uses.get(base, 0) + 1
        return _KEYED | (base + uses) % _KEYED

    def unique_id(self) -> int:
        """A call number that no other rank will use. Successive ones differ by one."""
        self._unique += 1
        return _UNIQUE | self.rank << 46 | self._unique

    def _admit(self, call: Call) -> None:
        self.calls[call.id] = call
        if call.id in self.matching.unexpected:
            sender = self.matching.dissenter(call.id, call.fingerprint)
            if sender is not None:
                rank = self.rank_of(sender)
                self.halt(call.id, self.rank if rank is None else rank)

    @locked
    def release(self, call: Call, error: BaseException | None) -> None:
        """End `call`. With an `error`, it is abandoned first."""
        if error is not None:
            call.abandon(error)
        self.calls.pop(call.id, None)
        call.ended = True
        if call.id in self.matching.unexpected:
            self.matching.discard(call.id)
        call.counters.calls += 1
        call.counters.seconds += self.progress.clock() - call.started
        if self._tracer:
            self._tracer.ended(call, error)

    def stream_ended(self, call: Call, transfer: Request) -> None:
        del self.calls[call.id]
        self.matching.discard(call.id)
        self.messages.sending.discard(transfer)

    @locked
    def stream(
        self,
        id: int,
        rank: int,
        array: Array,
        counters: Counters,
        *,
        send: bool,
        reduction: Reduction | None = None,
    ) -> Transfer:
        """Start one side of a transfer between two ranks, which goes on with no call waiting.

        `array` is bytes; or, where both sides give a `reduction`, elements that are reduced into.
        """
        plan = self.plans[_plan_stream, rank, send, len(array), reduction]
        call = Call(self, self, plan, id, None, None, None, math.inf, self.progress.clock())
        call.counters = counters
        self._admit(call)
        return call.launch(plan, (array,))

    def execute(self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        """Call `function` inside the engine, where requests' callbacks run, one at a time."""
        with self.progress.lock:
            return function(*args)

    def finish(self, request: Request) -> None:
        """End a request that the engine does not know of, unless it has ended."""
        with self.progress.lock:
            if not request.done:
                request.finish()

    def keep_progressing(self, change: int) -> None:
        """From a call with 1 to one with -1, the engine's thread makes progress without delay."""
        self.progress.pin(change)

    # Asking

    @locked
    def stats(self, reset: bool) -> dict[str, Any]:
        return self._stats.read(reset)

    def counters(self, operation: str) -> Counters:
        return self._stats[operation]

    @locked
    def find(self, id: int) -> Record | None:
        """The collective with this number, if it is running or ended not long ago."""
        if (call := self.calls.get(id)) and call.partner is None:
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

    def arrived(self, peer: Connection, frame: Frame, placed: bool) -> None:
        """Take a frame of a transfer."""
        id = frame.call
        if self.halted:
            peer.consumed(frame)
        elif not self.matching.deliver(key := (id, peer.rank, frame.tag), frame, placed):
            if call := self.calls.get(id):
                fits = frame.fingerprint == call.fingerprint
            else:  # a call that has ended has had all the frames that its peers would send
                fits = id > self.count and not (id >= _KEYED and self.find(id))
            if fits:
                self.matching.hold(key, frame)
            elif (sender := self.rank_of(peer.rank)) is None:
                raise ProtocolError("a frame is for a group that its sender is not in")
            else:
                peer.consumed(frame)
                self.halt(id, sender)

    # Ending

    def peer_left(self, member: int) -> None:
        if (rank := self.rank_of(member)) is not None:
            self.messages.peer_left()
            for call in list(self.calls.values()):
                if any(rank in request.awaited() for request in call.requests):
                    call.deserted_by(rank)

    @locked
    def close(self) -> None:
        """Close it on this rank. A collective that is still running fails on all ranks."""
        running = (call for call in self.calls.values() if call.partner is None and call.requests)
        if call := next(running, None):
            self.abort(f"closed the group during {call.describe()}")
        self.change(GroupState.CLOSED, closed("the group has been closed"))

    def _stop_everything(self, fault: Fault) -> None:
        for connection in self.peers.values() if self.members else ():
            connection.withdraw(self.id)
        for call in list(self.calls.values()):
            call.stop(fault)
        for id in list(self.matching.unexpected):
            self.matching.discard(id)
        self.messages.clear()
        self.plans.clear()


def _plan_stream(
    comm: Communicator, rank: int, send: bool, size: int, reduction: Reduction | None
) -> Plan:
    span = Span(Buffer.OUTPUT)
    receive = Combine(rank, span, span) if reduction else Recv(rank, span)
    rounds, places = [[Send(rank, span) if send else receive]], schedule.adjacent(0, [size])
    built = schedule.build(rounds, {Buffer.OUTPUT: places}, comm.sizes(), reduction=reduction)
    signature = Signature(f"a message {'to' if send else 'from'} it")
    return Plan(comm, signature, lambda: built, partner=rank)
