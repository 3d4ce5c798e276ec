"""One rank's engine: its peers and contexts, the turn that moves them, and news of failure."""

import contextvars
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import msgpack
import numpy as np

from ringcomm.algorithms.selection import Place
from ringcomm.engine import kinds
from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault, closed, describe_exception
from ringcomm.engine.goal import Goal
from ringcomm.engine.peer import Peer
from ringcomm.engine.progress import Progress
from ringcomm.engine.transfer import Transfer
from ringcomm.errors import ProtocolError
from ringcomm.transport.cma import Issuer
from ringcomm.transport.frames import Frame
from ringcomm.transport.link import Link
from ringcomm.transport.poller import Poller

log = logging.getLogger("ringcomm")
_DEFERRED_SECONDS = 0.0005


@dataclass(frozen=True)
class Settings:
    places: Sequence[Place]
    """Where each rank of the job runs."""
    timeout: float
    deterministic: bool
    early_limit: int
    segment_size: int | None
    streams: int
    spin: bool
    """Whether a waiting caller polls briefly before it sleeps. Useless if peers share its GIL."""


class Observer(Protocol):
    """What the engine asks of the world outside it. Called on any thread; must not block."""

    def dial(self, rank: int) -> None:
        """Bring about `attach` or `lose` for a rank of the job."""

    def failed(self, context: int | None, fault: Fault) -> None:
        """Tell every rank that a context has failed or, with no context, that a rank is lost."""

    def suspect(self, loss: Fault) -> None:
        """A rank has hung up: soon `lose` it, unless it had left before the link was used."""

    def overdue(self, call: Call) -> None:
        """A collective is past its deadline: soon fail its context, unless it ends first."""

    def disagreement(self, context: Context, call: int, sender: int) -> None:
        """A frame from `sender` does not fit this rank's call: soon fail the context."""


class Tap(Protocol):
    """Sees the calls that users make, under the engine's lock."""

    def began(self, call: Call) -> None: ...
    def ended(self, call: Call, error: BaseException | None) -> None: ...


class Engine:
    """Methods need `lock` held, except `turn`."""

    def __init__(self, rank: int, settings: Settings, poller: Poller, observer: Observer) -> None:
        self.rank, self.settings, self.poller, self.observer = rank, settings, poller, observer
        self.lock = threading.Lock()
        self.clock = poller.clock
        self.tap: Tap | None = None
        self.peers: dict[int, Peer] = {}
        self.contexts: dict[int, Context] = {}
        self._freed: set[int] = set()
        self.losses: dict[int, Fault] = {}
        self.leaving: Goal | None = None
        self.closed = False
        self.progress = Progress(self)
        self.tickets = Issuer()
        self._news: list[tuple[Context | None, Fault]] = []
        self._deferred = _Deferred(poller)
        poller.add(self._deferred)
        # Overflow gives inf, as on a GPU, whatever `np.seterr` says on the thread that drives.
        arithmetic = contextvars.Context()
        arithmetic.run(np.seterr, all="ignore")
        self.quietly = arithmetic.run

    def peer(self, rank: int) -> Peer:
        if rank not in self.peers:
            self.peers[rank] = Peer(self, rank)
        return self.peers[rank]

    def context(self, id: int) -> Context:
        if id in self._freed:  # a late frame meets a closed stand-in, and gives its credit back
            stand_in = Context(self, id)
            stand_in.end(closed("the group has been closed"))
            return stand_in
        if id not in self.contexts:
            self.contexts[id] = Context(self, id)
        return self.contexts[id]

    def free(self, id: int) -> None:
        """Forget all of a closed context but its number."""
        self.contexts.pop(id, None)
        self._freed.add(id)

    def turn(self) -> bool:
        """Do a bounded amount of whatever can be done now. False if there was nothing."""
        with self.lock:
            if self.closed:
                return False
            try:
                if self._deferred.transfers:  # first, or what they are about to need comes early
                    self._deferred.readable()
                    self.poller.dispatch()
                    return True
                return self.poller.dispatch()
            except BaseException as error:
                self.crash(error)
                if not isinstance(error, Exception):
                    raise
                return True

    def defer(self, transfer: Transfer) -> None:
        """Go on with `transfer` in a later turn."""
        self._deferred.transfers[transfer] = None
        self._deferred.ring()

    def attach(self, rank: int, link: Link) -> None:
        peer = self.peer(rank)
        if self.closed or peer.severed:
            link.stream.close()
            return
        link.open(peer, self.poller)
        first = not peer.links
        peer.attach(link)
        if first:
            for context, fault in self._news:
                self._tell(peer, context, fault)
        if self.leaving:
            link.send(Frame(kinds.GOODBYE))

    # Failure. News spreads over the links as well as through the observer, so that it arrives
    # before the teller's own connections end, and arrives even with no rendezvous server.

    def announce_fault(self, context: Context | None, fault: Fault) -> None:
        self._news.append((context, fault))
        for peer in self.peers.values():
            if peer.links:
                self._tell(peer, context, fault)
        self.observer.failed(context.id if context else None, fault)

    def _tell(self, peer: Peer, context: Context | None, fault: Fault) -> None:
        payload = memoryview(msgpack.packb(fault.encode()))
        if context is None:
            peer.send(Frame(kinds.LOSS, payload=payload))
        elif peer in context:
            peer.send(Frame(kinds.FAULT, context.id, payload=payload))

    def lose(self, loss: Fault) -> None:
        """Fail every context that holds the lost rank. The text follows that rank's name."""
        if len(loss.ranks) != 1 or not 0 <= loss.ranks[0] < len(self.settings.places):
            raise ProtocolError("a report of a lost rank names none of this job")
        rank = loss.ranks[0]
        if rank in self.losses or self.closed:
            return
        if self.rank not in self.losses:  # all hang up on a lost rank, through no fault of theirs
            self.announce_fault(None, loss)
        self.losses[rank] = loss
        for context in list(self.contexts.values()):
            context.lose(loss)
        self.peer(rank).cut_off()
        self._check_left()

    def crash(self, error: BaseException) -> None:
        """An exception cut through the state machine, which cannot be trusted from here on."""
        if isinstance(error, Exception):
            log.error("rank %d's engine failed", self.rank, exc_info=error)
        self.lose(Fault("aborted", (self.rank,), f"was stopped by {describe_exception(error)}"))
        for peer in self.peers.values():
            peer.cut_off()
        self._check_left()

    # Leaving

    def peer_left(self, rank: int) -> None:
        """A rank has left cleanly. A link that it has used must still end with its goodbye."""
        peer = self.peer(rank)
        peer.leaving |= not peer.frames_heard
        if not (peer.links or peer.gone):
            peer.cut_off()
            for context in list(self.contexts.values()):
                context.peer_left(peer)
            self._check_left()

    def leave(self) -> Goal:
        """Say goodbye. Reached once every peer has read all that it was sent, and hung up."""
        if not self.leaving:
            self.leaving = Goal()
            for peer in list(self.peers.values()):
                for link in peer.links:
                    link.send(Frame(kinds.GOODBYE))
            self._check_left()
        return self.leaving

    def _check_left(self) -> None:
        leaving, peers = self.leaving, self.peers.values()
        if leaving and not (leaving.done or any(peer.links or peer.dialling for peer in peers)):
            leaving.finish()

    def close(self, fault: Fault) -> None:
        """Drop everything at once. Calls raise `fault`, unless their group had failed already."""
        if self.closed:
            return
        self.closed = True
        for context in list(self.contexts.values()):
            context.end(fault)
        for peer in self.peers.values():
            peer.cut_off()
        self._check_left()
        self.progress.interrupt()

    def release(self) -> None:
        """Free the descriptors of a closed engine. Call without the lock; waits for sleepers."""
        self.progress.stop()
        self._deferred.close()
        self.poller.close()


class _Deferred:
    """Work that is ready, posing as a ready socket so that every kind of waiter wakes for it."""

    def __init__(self, poller: Poller) -> None:
        self._alarm, self._clock = poller.new_alarm(), poller.clock
        self.ring, self.close = self._alarm.ring, self._alarm.close
        self.transfers: dict[Transfer, None] = {}

    def fileno(self) -> int:
        return self._alarm.fileno()

    def writable(self) -> None:
        """It is never polled for writing."""

    def readable(self) -> None:
        transfers, stop = self.transfers, self._clock() + _DEFERRED_SECONDS
        batch, self.transfers = iter(transfers), {}
        for transfer in batch:
            transfer.resume()
            if self._clock() > stop:
                self.transfers = dict.fromkeys(batch) | self.transfers
                break
        if not self.transfers:
            self._alarm.readable()
