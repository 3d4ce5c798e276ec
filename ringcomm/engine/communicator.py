"""A communicator: its plans, its calls, and the order in which they match."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from ringcomm.engine.call import Call, Prepared, Record, Site, Tracer, check_timeout, giving_up
from ringcomm.engine.connection import Connection
from ringcomm.engine.endpoint import Endpoint
from ringcomm.engine.faults import FORKED, Fault, closed
from ringcomm.engine.group import UNIQUE, Group, GroupState
from ringcomm.engine.keys import Keys
from ringcomm.engine.matching import Matching
from ringcomm.engine.plan import Plan, Steps
from ringcomm.engine.plan_cache import Plans, plan_stream
from ringcomm.engine.point_to_point import Messages
from ringcomm.engine.progress import locked
from ringcomm.engine.request import ENDED, EngineRequest
from ringcomm.engine.slots import Slots
from ringcomm.engine.stages import run_stages
from ringcomm.engine.stats import Counters, Stats
from ringcomm.engine.transfer import Transfer
from ringcomm.engine.waiting import Waiter
from ringcomm.errors import DistributedError, ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import CLOSED, Frame
from ringcomm.transport.link import Link

log = logging.getLogger("ringcomm")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_REMEMBERED = 1024


_Rest = Callable[[Call], None]
"""Hands a transfer that began inline, and must now wait, to its call."""


def _park(steps: Steps, flag: int, call: Call) -> None:
    if call.slots:
        call.transfer = call.slots.enqueue(call, steps, flag)
        call.slots.park()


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
        self._keys = Keys(self.calls)
        self._unique = 0
        self.slots: Slots | None = None
        self._unexpected_votes: list[tuple[Connection, Frame, Array | None]] = []

    def open(self, members: Sequence[int]) -> None:
        super().open(members)
        if self.topology.has_slots or self.topology.has_local_slots:
            local = self.topology.local_ranks(self.rank)
            if len(local) == 1 or self.fault:
                return
            self.slots = Slots(self, local, inline=not self._tracer)
            while self._unexpected_votes:
                self.slots.arrived(*self._unexpected_votes.pop(0))

    def change(self, state: GroupState, fault: Fault | None = None) -> bool:
        if self.slots:
            self.slots.catch_up()
        changed = super().change(state, fault)
        if self.slots:
            self.slots.park()
        return changed

    @locked
    def derive(self, id: int, ranks: Sequence[int]) -> "Communicator":
        """The communicator with context id `id`, of these `ranks` in this order."""
        comm = self._lookup(id)
        comm.open([self.members[rank] for rank in ranks])
        return comm

    def allocate(self, nbytes: int) -> Array | None:
        """Bytes that the other ranks on this host can read in place, if there can be such."""
        if nbytes and self.endpoint.settings.places[self.endpoint.rank].shared_memory:
            try:
                return self.endpoint.heap.allocate(nbytes)
            except OSError as error:
                log.warning("an array is not shared, which is slower: %s", error)
        return None

    # Running

    async def run(self, prepared: Prepared[T], waiter: Waiter, site: Site | None) -> T:
        call = self.start(prepared, waiter, site)
        return await call.complete(prepared) if call else prepared[2]  # type: ignore[return-value]

    def start(self, prepared: Prepared[Any], waiter: Waiter, site: Site | None) -> Call | None:
        """Take the next place in the order of the collectives, or in that of the call's key.

        A call on the caller's own memory begins inline. If it can end without waiting, this returns
        `None`, and has made no `Call`. Otherwise the caller must `complete` the call.
        """
        plan, work, _, key, timeout = prepared
        if timeout is not None or key is not None or self.fault:
            self._check(plan, key, timeout)
        progress, slots = self.progress, self.slots
        with progress.lock:
            try:
                if (started := progress.clock()) > progress.poll_due:
                    progress.poll_now(started)
                if plan.partner is None:
                    if key is None:
                        self.count = id = self.count + 1
                    else:
                        id = self._keys.next_number(key)
                    self.history.append((id, plan.signature, key, site, started))
                rest: _Rest | bool
                if plan.compile and slots and slots.idle and type(work) is tuple:
                    program, flag = plan.program, plan.flag ^ id << 3
                    plan.counters.runs[program.traffic] += 1
                    steps = program.run(slots, work)
                    rest = slots.advance(steps, flag, waiter) or partial(_park, steps, flag)
                elif type(work) is not tuple or self._tracer or self.halted:
                    rest = False
                elif plan.message:
                    rest = started <= waiter.due and plan.message.try_inline(work[0], waiter)
                else:
                    rest = not self._has_slots_for(plan) and self._run_inline(
                        plan, work, id, waiter
                    )
                if rest is True and ((now := progress.clock()) <= waiter.due or plan.message):
                    counters = plan.counters
                    counters.calls += 1
                    counters.seconds += now - started
                    return None
                id = id if plan.partner is None else self.unique_id()
                timeout = self.timeout if timeout is None else timeout
                call = Call(self, self, plan, id, waiter, site, key, timeout, started)
                self._admit(call)
                if rest is True:  # it has ended, but other tasks must run before it returns
                    call.transfer = ENDED
                elif slots and self._has_slots_for(plan) and not self.fault:
                    self._reserve(slots, call, type(work) is tuple and not plan.phases)
                if callable(rest):
                    rest(call)
            except BaseException as error:
                if slots:
                    slots.retract()
                progress.crash(error)
                raise
            if self._tracer:
                self._tracer.began(call)
        return call

    def check_options(self, key: object, timeout: object) -> None:
        if timeout is not None:
            check_timeout(timeout)
        if key is not None and not isinstance(key, str):
            raise TypeError(f"key must be a string, not {type(key).__name__}")

    def _check(self, plan: Plan, key: object, timeout: object) -> None:
        self.check_options(key, timeout)
        if fault := self.fault if plan.partner is None else self.message_fault:
            raise fault.error()

    def _has_slots_for(self, plan: Plan) -> bool:
        """Unless the ranks have found that the slots are not usable."""
        return bool((plan.compile or plan.phases) and self.slots and self.slots.usable is not False)

    def _run_inline(
        self, plan: Plan, arrays: tuple[Array, ...], id: int, waiter: Waiter
    ) -> _Rest | bool:
        """True if the transfer has ended, False if it has not begun, or else the rest of it."""
        matching = self.matching
        if plan.phases or not (schedule := plan.schedule).runs_inline:
            return False
        views = (
            (*arrays, np.empty(schedule.scratch, schedule.dtype)) if schedule.scratch else arrays
        )
        fingerprint, spin = plan.signature.fingerprint, waiter.may_spin(self.progress)
        run = run_stages(
            self, matching, schedule, views, plan.counters, id, fingerprint, 0, 0, spin
        )
        matching.inline = id
        waits = next(run, None)
        matching.inline = 0
        if waits:
            return lambda call: call.adopt(schedule, arrays, views, run, waits)
        if id in matching.unexpected:  # a frame is left over, so the calls differ
            return lambda call: call.adopt(schedule, arrays, views, run, ([], []))
        return True

    def _reserve(self, slots: Slots, call: Call, single: bool) -> None:
        call.slots = slots
        slots.reserve(call, single)
        if slots.usable is None:
            call.vote = slots.ask()
            call.add(call.vote)
            if gone := [rank for rank in call.vote.awaited() if self.peers[rank].gone]:
                call.on_departure(min(gone))

    @locked
    def name_after(self, call: Call) -> int:
        """Reserve the number of `call` for good, to name the subgroup or window that it makes."""
        if call.key is not None:
            self._keys.keep(call.key)
        return call.id

    def unique_id(self) -> int:
        """A call number that no other rank will use. Successive ones differ by one."""
        self._unique += 1
        return UNIQUE | self.rank << 46 | self._unique

    def _admit(self, call: Call) -> None:
        self.calls[call.id] = call
        if call.id in self.matching.unexpected:
            sender = self.matching.mismatched_rank(call.id, call.fingerprint)
            if sender is not None:
                rank = self.rank_of(sender)
                self.halt(call.id, self.rank if rank is None else rank)

    @locked
    def release(self, call: Call, error: BaseException | None) -> None:
        """End `call`. With an `error`, it is abandoned first."""
        if self.progress.inherited:
            return
        if error is not None:
            call.abandon(error)
        self.calls.pop(call.id, None)
        call.ended = True
        if call.slots:
            call.slots.release(call)
        if call.id in self.matching.unexpected:
            self.matching.discard(call.id)
        call.counters.calls += 1
        call.counters.seconds += self.progress.clock() - call.started
        if self._tracer:
            self._tracer.ended(call, error)

    def recover(self, call: Call | None, error: BaseException) -> None:
        """Clean up after `error` has left a blocking call, from whatever line.

        With no `call` it is not known how far that had come, so the group fails.
        """
        if not isinstance(error, DistributedError):
            self.progress.recover(error)
            if not call:
                text = f"{self.name(self.rank)} {giving_up('a call', error)}"
                end = self.fail if self.message_fault else self.revoke
                end(Fault("aborted", (self.rank,), text))
        if call and call.ended:
            call.abandon(error)
        elif call:
            self.release(call, error)

    def stream_ended(self, call: Call, transfer: EngineRequest) -> None:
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
        plan = self.plans[plan_stream, rank, send, len(array), reduction]
        call = Call(self, self, plan, id, None, None, None, math.inf, self.progress.clock())
        call.counters = counters
        self._admit(call)
        return call.launch_transfer(plan.schedule, (array,), False)

    def execute(self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        """Call `function` inside the engine, where requests' callbacks run, one at a time."""
        with self.progress.lock:
            return function(*args)

    def finish(self, request: EngineRequest) -> None:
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

    @property
    def uses_slots(self) -> bool:
        """Whether the ranks have agreed that the slots are usable."""
        return bool(self.slots and self.slots.usable)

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

    def arrived(self, peer: Connection, link: Link, frame: Frame, placed: bool) -> None:
        """Take a frame of a transfer."""
        id = frame.call
        if self.halted and not self.carries(id):
            peer.consumed(frame)
        elif not self.matching.deliver(key := (id, peer.rank, frame.tag), frame, placed):
            if call := self.calls.get(id):
                fits = frame.fingerprint == call.fingerprint
            else:  # a call that has ended has had all the frames that its peers would send
                fits = id == self.matching.inline or (
                    id > self.count and id not in self._keys.recent
                )
            link.keep(frame)
            if fits and self.matching.hold(key, frame):
                return
            if (sender := self.rank_of(peer.rank)) is None:
                raise ProtocolError("a frame is for a group that its sender is not in")
            peer.consumed(frame)
            self.halt(id, sender)

    def voted(self, peer: Connection, frame: Frame, memory: Array | None) -> None:
        """Take a SLOTS frame, with the memory that came with it."""
        if self.state is GroupState.UNOPENED:
            self._unexpected_votes.append((peer, frame, memory))
        elif self.slots and not self.fault:
            self.slots.arrived(peer, frame, memory)

    # Ending

    def disown(self) -> None:
        """In a forked child, make every call raise. Nothing is stopped, or told to other ranks."""
        self.state, self.halted, self.slots = GroupState.CLOSED, True, None
        self.fault = self.message_fault = self.final_fault = FORKED

    def peer_left(self, member: int) -> None:
        if (rank := self.rank_of(member)) is not None:
            self.messages.peer_left()
            for call in list(self.calls.values()):
                if any(rank in request.awaited() for request in call.requests):
                    call.on_departure(rank)

    @locked
    def close(self) -> None:
        """Close it on this rank. A collective that is still running fails on all ranks."""
        running = (call for call in self.calls.values() if call.partner is None and call.requests)
        if call := next(running, None):
            self.abort(f"closed the group during {call.describe()}")
        for sender in {key[1] for held in self.matching.unexpected.values() for key in held}:
            self.endpoint.connection(sender).send(Frame(CLOSED, self.id))
        self.change(GroupState.CLOSED, closed("the group has been closed"))

    def stop_calls(self) -> None:
        for connection in self.peers.values() if self.members else ():
            connection.withdraw(self.id, self.carries)
        for call in list(self.calls.values()):
            if fault := call.fault():
                call.stop(fault)
        for id, held in list(self.matching.unexpected.items()):
            if not self.carries(id) or any(sender in self.endpoint.losses for _, sender, _ in held):
                self.matching.discard(id)
        self.messages.interrupt()
        self.plans.clear()
        self._unexpected_votes.clear()
        if self.slots:
            self.slots.close()
