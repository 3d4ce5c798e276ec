"""One rank's engine, as the control plane sees it: links come in, and ranks leave or are lost."""

import itertools
import logging
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ringcomm.engine.communicator import WORLD, Communicator
from ringcomm.engine.completion import Completion
from ringcomm.engine.connection import Connection, ConnectionEvent, ConnectionState
from ringcomm.engine.context import KEYED, ContextState, Tracer
from ringcomm.engine.dispatch import Dispatcher
from ringcomm.engine.endpoint import Endpoint, Observer, Settings
from ringcomm.engine.faults import Fault, closed, describe_exception
from ringcomm.engine.progress import locked
from ringcomm.engine.request import Request
from ringcomm.engine.signature import Record
from ringcomm.engine.waiting import Watch
from ringcomm.errors import ProtocolError
from ringcomm.support import gil, system, totals
from ringcomm.transport.frames import GOODBYE
from ringcomm.transport.link import Link
from ringcomm.transport.poller import Poller

log = logging.getLogger("ringcomm")
_DRAINED = 4096
"""The most reads that a lost rank's link is given to bring in what had arrived."""
_GOODBYE = GOODBYE, 0, 0, 0, 0, 0
_CLOSED_KEPT = 16
"""Ended subgroups that can still tell a stalled rank what they did. Older ones are freed."""
_FREED_KEPT = 1024
"""Freed subgroups of which this rank still knows that they have ended."""


class Engine(Endpoint):
    def __init__(
        self,
        rank: int,
        settings: Settings,
        poller: Poller,
        observer: Observer,
        tracer: Tracer | None = None,
    ) -> None:
        super().__init__(rank, settings, poller, observer)
        self.progress.crash, self._tracer = self._crash, tracer
        self.clock, self.poll = poller.clock, self.progress.poll
        self.communicators: dict[int, Communicator] = {}
        self.dropped: deque[Communicator] = deque()
        """The subgroups that their user has let go of. A finalizer may add to this."""
        self._draining: set[int] = set()
        self._ended: OrderedDict[int, None] = OrderedDict()
        self._freed: OrderedDict[int, tuple[int, Fault]] = OrderedDict()
        """How many collectives each had started, and why it ended."""
        self.leaving: Completion | None = None
        self.add_to_report: Callable[[], dict[str, Any]] = dict
        self.world = self.communicator(WORLD)
        self.world.open(range(len(settings.places)))
        system.disown_in_children(self)
        totals.watch(self)

    @property
    def closed(self) -> bool:
        return self.progress.closed

    def start(self) -> None:
        """Start the thread that makes progress while no caller does."""
        self.progress.start()

    @locked
    def tick(self) -> None:
        """Look after what no caller does. The control plane calls this a few times a second."""
        gil.relax_all()
        self.free_dropped()
        progress = self.progress
        if (now := self.clock()) >= progress.first_deadline:
            progress.first_deadline = math.inf
            for request in [each for comm in self.all_communicators() for each in comm.requests]:
                if request.errand and not any(type(each) is Watch for each in request.wakers):
                    progress.submit(request.attend)
                if request.is_detached and request.deadline <= now and not request.ended:
                    request.expire()
                if request.is_detached and not request.ended:
                    progress.first_deadline = min(progress.first_deadline, request.deadline)

    # Communicators

    def communicator(self, id: int) -> Communicator:
        """Needs the lock."""
        if comm := self.communicators.get(id):
            return comm
        comm = Communicator(self, id, self._tracer, self.communicator)
        if id in self._freed:  # a late frame meets an ended stand-in, which gives its credit back
            comm.count, fault = self._freed[id]
            comm.change(
                ContextState.CLOSED if fault.kind == "closed" else ContextState.FAILED, fault
            )
        else:
            self.communicators[id] = comm
        return comm

    @locked
    def find(self, id: int) -> Communicator:
        return self.communicator(id)

    @locked
    def all_communicators(self) -> list[Communicator]:
        return list(self.communicators.values())

    @locked
    def free(self, comm: Communicator) -> None:
        """Close a communicator. Once some more have been, it is forgotten."""
        comm.close()
        if comm.side:
            self.free(comm.side)
        if comm.id != WORLD and comm.id in self.communicators:
            self._ended[comm.id] = None
        if len(self._ended) > _CLOSED_KEPT:
            old = self.communicators.pop(self._ended.popitem(last=False)[0])
            assert old.final_fault
            old.counters.add_to_totals()
            self._freed[old.id] = old.count, old.final_fault
            self.forget_notices(old.id)
        if len(self._freed) > _FREED_KEPT:
            self._freed.popitem(last=False)

    @locked
    def free_dropped(self) -> None:
        """A subgroup that was dropped is closed once all that was begun in it has ended."""
        for _ in range(len(self.dropped)):
            comm = self.dropped.popleft()
            self.dropped.append(comm) if comm.requests or comm.mailbox.sending else self.free(comm)

    @locked
    def revoke(self, context: int, fault: Fault) -> None:
        """The server says that a communicator has failed, which this rank need not be in."""
        (comm := self.communicator(context)).revoke(fault)
        if not comm.members:
            self.free(comm)

    @locked
    def keep_subgroups(self, stay: Callable[[Sequence[int]], object], why: str) -> None:
        """Close every communicator, except for the subgroups whose members `stay`."""
        for comm in list(self.communicators.values()):
            if comm in (self.world, self.world.side) or (comm.members and not stay(comm.members)):
                comm.change(ContextState.CLOSED, closed(why))

    @locked
    def add_to_totals(self) -> None:
        for comm in self.communicators.values():
            comm.counters.add_to_totals()

    # Connections

    @locked
    def attach(self, rank: int, link: Link) -> None:
        peer = self.connection(rank)
        if self.closed or not peer.change(ConnectionEvent.ATTACH):
            link.stream.close()
            return
        link.open(Dispatcher(self, peer), self.progress.poller)
        peer.attach(link)
        if len(peer.links) == 1:
            self.tell(peer)
        if self.leaving:
            link.send(_GOODBYE)

    def link_ended(self, peer: Connection, link: Link, error: Exception | None) -> None:
        if link not in peer.links:
            return
        peer.links.remove(link)
        peer.ring = None
        if isinstance(error, ProtocolError):
            self._on(peer, ConnectionEvent.LOSS, f"broke the protocol: {error}", "protocol")
            return
        how = f"broke ({error})" if error else "ended without a goodbye"
        text = f"was lost: it has probably died, since its connection {how}"
        self._on(peer, ConnectionEvent.GOODBYE if self.leaving else ConnectionEvent.HANG_UP, text)
        if not peer.links:
            self._on(peer, ConnectionEvent.DRAINED)

    @locked
    def peer_left(self, rank: int, wrote: bool) -> None:
        """The server says that `rank` has left, and whether it `wrote` to this one."""
        peer = self.connection(rank)
        if wrote or peer.frames_heard:
            text = f"was lost: it left, but its last messages may not have reached rank {self.rank}"
            self._on(peer, ConnectionEvent.LEFT_AFTER_SENDING, text)
        else:
            self._on(peer, ConnectionEvent.LEFT_SILENT)

    @locked
    def no_answer(self, rank: int, text: str = "") -> None:
        """Give up on a rank that hung up, or that could not be dialled as `text` tells."""
        peer = self.connection(rank)
        self._on(peer, ConnectionEvent.NO_ANSWER, peer.suspicion or text)

    def _on(
        self, peer: Connection, event: ConnectionEvent, text: str = "", kind: str = "lost"
    ) -> None:
        """Apply `event`, and act on the new state. `text` tells why, should the peer be lost."""
        if peer.after(event) is ConnectionState.LOST:
            self.lose(Fault(kind, (peer.rank,), text))
        elif (state := peer.change(event)) is ConnectionState.SUSPECTED:
            peer.suspicion = text
            self.observer.suspect(peer.rank)
        elif state is ConnectionState.LEFT:
            for comm in list(self.communicators.values()):
                comm.peer_left(peer.rank)
        self._check_left()

    def lose(self, loss: Fault) -> None:
        """Fail every communicator that has the lost rank. The text follows that rank's name."""
        if len(loss.ranks) != 1 or not 0 <= loss.ranks[0] < len(self.settings.places):
            raise ProtocolError("a report of a lost rank names none of this job")
        with self.progress.lock:
            if (rank := loss.ranks[0]) not in self._draining and loss.kind != "protocol":
                self._take_what_came(rank)
            if rank in self.losses or self.closed:
                return
            # Peers disconnect from a lost rank. If this one is lost, it must not report them.
            if self.rank not in self.losses:
                self.announce(loss, None, None)
            self.losses[rank] = loss
            for comm in list(self.communicators.values()):
                comm.lose(loss)
            self.connection(rank).change(ConnectionEvent.LOSS)
            self._check_left()

    def _take_what_came(self, rank: int) -> None:
        """News of a loss may overtake the lost rank's last messages, which must not be dropped."""
        self._draining.add(rank)
        for link in [*self.connection(rank).links] * (self.rank not in self.losses):
            for _ in range(_DRAINED):
                if link.closed or link.parsing or not link.poll():
                    break

    @locked
    def exclude(self, text: str) -> None:
        """The job goes on without this rank. Later calls say so, whatever had failed before."""
        self.lose(Fault("lost", (self.rank,), text))
        for comm in self.communicators.values():
            if comm.members and comm.state is ContextState.FAILED:
                fault = Fault("lost", (comm.rank,), f"{comm.name(comm.rank)} {text}")
                comm.fault = comm.message_fault = comm.final_fault = fault

    def _crash(self, error: BaseException) -> None:
        if isinstance(error, Exception) and self.rank not in self.losses:
            log.error("rank %d's engine failed", self.rank, exc_info=error)
        self.lose(Fault("aborted", (self.rank,), f"was stopped by {describe_exception(error)}"))
        self._disconnect()

    def _disconnect(self) -> None:
        for peer in self.connections.values():
            peer.change(ConnectionEvent.CLOSE)
        self._check_left()

    # What the control plane asks

    @locked
    def unacknowledged(self) -> list[int]:
        """The ranks that may not know of a message from this one, had their link broken."""
        return [rank for rank, peer in self.connections.items() if peer.unacknowledged]

    @locked
    def ping(self) -> dict[int, int]:
        """Ask the peers in use for a sign of life. Returns how many frames each has sent so far."""
        dialling = ConnectionState.DIALLING
        peers = [each for each in self.connections.values() if each.links or each.state is dialling]
        for peer in () if self.leaving else peers:
            peer.ping()
        return {peer.rank: peer.frames_heard for peer in peers}

    @locked
    def arrivals(self) -> dict[int, list[Any]]:
        """For each peer that is dialled or linked over TCP, what any byte from it changes."""
        return {
            rank: [peer.frames_heard, sum([link.arrived for link in peer.links])]
            for rank, peer in self.connections.items()
            if peer.state is ConnectionState.DIALLING
            or (peer.links and peer.links[0].transport == "tcp")
        }

    def awaits_pong(self, rank: int) -> bool:
        return self.connections[rank].awaits_pong

    @locked
    def drain(self, ranks: Iterable[int]) -> Callable[[], bool]:
        """Ping `ranks`. The function tells whether all that they had sent by then has arrived."""
        peers = [self.connection(rank) for rank in ranks]
        for peer in peers:
            peer.ping()
        return lambda: all(peer.is_drained or peer.gone for peer in peers)

    @locked
    def credits(self) -> dict[int, int]:
        """For each rank that this one has dealt with, a number that changes as it sends there."""
        return {rank: peer.credit for rank, peer in self.connections.items()}

    def is_working(self) -> bool:
        """Whether a callback or a user's function is running on a worker, or is about to."""
        return self.progress.workers.is_busy()

    def is_inside(self) -> bool:
        """Whether this thread is in the middle of the engine's work, as a signal handler may be."""
        return self.progress.is_inside()

    def sleep_of(self, thread: int) -> tuple[object, int]:
        """What that thread sleeps on, if it does, and how often any caller has polled."""
        return self.progress.sleep_of(thread)

    @locked
    def running(self, most: int) -> list[Request[Any]]:
        """The calls that wait for other ranks: of each communicator, the `most` oldest."""
        return [
            each
            for comm in self.communicators.values()
            if not comm.final_fault
            for each in itertools.islice(comm.requests, most)
            if each.partner is not None or each.parts
        ]

    @locked
    def under_way(self, comm: Communicator) -> list[Request[Any]]:
        return list(comm.requests)

    @locked
    def report(self, context: int | None, id: int) -> dict[str, Any]:
        """What this rank is doing, and what it knows of one call. Ranks are those of the job."""
        comms = self.communicators.values()
        pending = [call for comm in comms for call in comm.requests]
        waits = [call for call in pending if not call.is_only_posted()]
        asked = [c for c in waits if c.partner is None and (c.context.id, c.id) == (context, id)]
        calls = asked or waits or pending
        oldest = min(calls, key=lambda call: call.started, default=None)
        ends = (Record(*comm.history[-1]) for comm in comms if comm.history)
        latest = max(ends, key=lambda record: record.started, default=None)
        answer: dict[str, Any] = {"last": latest and latest.describe(), **self.add_to_report()}
        if oldest:
            label = oldest.context.id != context and oldest.context.label
            answer["doing"] = oldest.describe() + (f" of {label}" if label else "")
            answer["seconds"] = self.clock() - oldest.started
            answer["collective"] = oldest.partner is None
            answer["awaits"] = [*{c.context.members[r] for c in calls for r in c.waits_for()}]
            answer["posted"] = not waits
            if oldest.partner is None and oldest.key is None:
                answer["place"] = oldest.context.id, oldest.id
        if context is None:
            answer["counts"] = [(comm.id, comm.count) for comm in comms if comm.members]
        elif (comm := self.communicators.get(context)) and comm.members:
            call = comm.find(id)
            answer["made"] = bool(call) or id <= comm.count
            answer["closed"] = comm.state is ContextState.CLOSED
            if call:
                answer["call"], answer["fingerprint"] = call.describe(), call.signature.fingerprint
        elif context in self._freed:  # of a call with a key, nothing is known
            answer["made"], answer["closed"] = id <= self._freed[context][0] or id >= KEYED, True
        return answer

    # Leaving

    @locked
    def leave(self) -> Completion:
        """Say goodbye. The request ends once every peer has read all it was sent, and hung up."""
        if not self.leaving:
            self.leaving = Completion()
            for peer in list(self.connections.values()):
                for link in peer.links:
                    link.send(_GOODBYE)
            self._check_left()
        return self.leaving

    def _check_left(self) -> None:
        if self.leaving and not self.leaving.ended:
            peers, dialling = self.connections.values(), ConnectionState.DIALLING
            if not any(peer.links or peer.state is dialling for peer in peers):
                self.leaving.end()

    @locked
    def close(self, why: str) -> None:
        """Drop everything at once. Calls then raise `why`, unless their group had failed."""
        if not self.closed:
            self.leave()  # or a peer that is slower to regroup would take this for a death
            for comm in list(self.communicators.values()):
                comm.change(ContextState.CLOSED, closed(why))
            self._disconnect()
            self.progress.close()

    def disown(self) -> None:
        self.progress.disown()
        for comm in self.communicators.values():
            comm.disown()

    def note_closer(self) -> None:
        """This thread will wait for `release`, which therefore must not wait for it."""
        self.progress.note_closer()

    def release(self) -> None:
        """Free the thread and the descriptors of a closed engine. This waits for its sleepers."""
        self.progress.stop()
        self.add_to_totals()
        self.heap.close()

    def release_loop(self) -> None:
        """Take a closed engine's descriptor from the running loop, if that has it."""
        if self.closed:
            self.progress.unwatch()
