"""Transfers that one side starts alone: it sends a request, and the owner's engine answers.

A request names an exposed array and a direction. Both ends then run an ordinary stream, so it is
pipelined and under flow control like any other. Everything here needs the engine's lock.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ringcomm.engine import kinds
from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault
from ringcomm.engine.goal import Goal
from ringcomm.engine.peer import Peer
from ringcomm.engine.transfer import Transfer
from ringcomm.errors import ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Frame

_NAMES = "window.gather", "window.scatter_accumulate"


class Exposed(NamedTuple):
    source: Array
    """The bytes that a pull reads."""
    total: Array
    """The numbers that a push is added to."""
    reduction: Reduction


class Traffic:
    """One rank's requests and answers during one epoch of the window called `number`."""

    def __init__(self, context: Context, number: int, exposed: Sequence[Exposed]) -> None:
        self._context, self._number, self._exposed = context, number, exposed
        self._watchers: dict[Goal, Callable[[], bool]] = {}
        self._fault: Fault | None = None
        self.running: dict[Transfer, int] = {}
        """With the rank at the other end."""
        self.pushes_received = 0
        context.handlers[number] = self._answer

    def close(self) -> None:
        del self._context.handlers[self._number]

    def request(self, owner: int, index: int, array: Array, *, push: bool) -> Transfer:
        """Add `array` to `owner`'s exposed array number `index`; or else fill it from that."""
        context = self._context
        stream = context.unique_id()
        request = Frame(kinds.REQUEST, context.id, stream, self._number, index << 1 | push)
        context.peers[owner].send(request)
        reduction = self._exposed[index].reduction if push else None
        transfer = context.stream(
            stream, owner, array, send=push, reduction=reduction, part_of=_NAMES[push]
        )
        return self._track(owner, transfer)

    def _answer(self, peer: Peer, request: Frame) -> None:
        context, (index, push) = self._context, divmod(request.fingerprint, 2)
        if index >= len(self._exposed) or peer not in context or request.call in context.calls:
            raise ProtocolError("a request does not fit its window")
        rank, (source, total, reduction) = context.rank_of(peer), self._exposed[index]
        if push:
            transfer = context.stream(
                request.call, rank, total, send=False, reduction=reduction, part_of=_NAMES[push]
            )
            self.pushes_received += 1
        else:
            transfer = context.stream(request.call, rank, source, send=True, part_of=_NAMES[push])
        self._track(rank, transfer)

    def _track(self, rank: int, transfer: Transfer) -> Transfer:
        self.running[transfer] = rank
        if transfer.done:
            self._ended(transfer)
        else:
            transfer.wake = partial(self._ended, transfer)
        return transfer

    def _ended(self, transfer: Transfer) -> None:
        del self.running[transfer]
        transfer.wake = None
        self._fault = self._fault or transfer.fault
        self._review()

    def watch(self, call: Call, reached: Callable[[], bool]) -> Goal:
        """A goal for `call` to wait on. Any number of calls may so wait for the same transfers."""
        goal = Goal()
        call.goals.append(goal)
        self._watchers[goal] = reached
        self._review()
        return goal

    def _review(self) -> None:
        for goal, reached in list(self._watchers.items()):
            if fault := self._fault or self._context.fault:
                goal.stop(fault)
            elif reached():
                goal.finish()
            if goal.done:
                del self._watchers[goal]
