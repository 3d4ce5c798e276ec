"""The slots executor: collectives among the ranks of one host, through flags in shared memory.

Each rank has two slots and two flags, which it uses in turn. A *program* is a generator that writes
to its rank's slot, yields for a barrier, and then reads the slots of the others. At the barrier a
rank stores its flag and waits until all the others show the same value. Two slots are enough: a
rank writes to one again only after the next barrier, which all pass once they have read it.

A few bytes go through a second pair, the *short slots*, and leave the long ones on the side that
they were. So a small call between two large ones does not cost those their warm caches.

A flag holds the call's number and fingerprint, so ranks that disagree find out at once. Its two low
bits count the barriers, which tells a new flag from the one that was there before.

Calls use the slots in the order of their numbers. One that must wait is *parked*: the poller then
watches the flags, and the rank's peers ring its doorbell if it sleeps.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Final, Literal, Protocol

from ringcomm.engine.call import Call
from ringcomm.engine.completion import Completion
from ringcomm.engine.context import Context
from ringcomm.engine.progress import SLICE
from ringcomm.engine.slots.memory import SlotMemory
from ringcomm.engine.stats import Traffic
from ringcomm.support import gil, memory, system
from ringcomm.support.system import monotonic

_TRIES = range(200)
"""How often a flag is read before the first look at the clock: for about 5 microseconds."""
SHORT: Final = "short"
Pause = bool | Literal["short"]
Steps = Iterator[Pause]
"""A running program. It yields True for a barrier, or `SHORT` for one that only its short slots
need, and False wherever it may be interrupted."""


class Program(Protocol):
    traffic: Traffic

    def run(self, slots: SlotMemory, work: Any, /) -> Steps: ...


def flag_of(fingerprint: int) -> int:
    """A call's flag, before its number is mixed in. The low two bits are left free."""
    return fingerprint >> 5 << 3 | 4


class SlotTransfer(Completion):
    def __init__(self, slots: "Slots", owner: Call, steps: Steps, flag: int) -> None:
        self.slots, self.owner, self.steps, self.flag = slots, owner, steps, flag

    def end(self) -> None:
        self.steps = iter(())
        super().end()

    def awaited(self) -> set[int]:
        return set() if self.ended else self.slots.absent()


class Slots(SlotMemory):
    def __init__(self, context: Context, ranks: Sequence[int]) -> None:
        super().__init__(context, ranks)
        self.idle = False
        """Whether a call may run at once: the memory is there, and no earlier call needs it."""
        self._queue: OrderedDict[Call, deque[SlotTransfer]] = OrderedDict()
        self._waiting_for = 0  # the flag of the barrier that this rank is in, or 0
        self._awaited: Sequence[tuple[int, int]] = ()  # the flags of the others in it
        self._reorders, (self._acquire, self._release) = memory.REORDERS, memory.new_fence()
        is_alone = context.progress.spins and not context.topology.oversubscribed
        self._tries = _TRIES if is_alone else range(1)
        self._watched = self._is_hurried = False

    def advance(self, steps: Steps, flag: int, spin: float) -> bool:
        """Run a program from where it stands. False if it must wait, or has had its time."""
        words, until = self.words, 0.0
        for step in steps:
            if not step:
                if not until:
                    until = monotonic() + SLICE
                    self._hurry()
                elif monotonic() > until:
                    return False
                continue
            if step is True:
                self.side = self.side + 1 & 3
            mine, theirs, count, self.barrier = self.barriers[self.barrier]
            if self._reorders:
                memory.full_barrier()
            words[mine] = expected = flag | count
            self._acquire(False)
            self._release()
            if words[0] or words[1]:  # a byte for each rank that is parked
                self.wake_parked()
            for word, _ in theirs:
                for _ in self._tries:
                    if words[word] == expected:
                        break
                else:
                    if not self._spin(word, expected, spin):
                        self._waiting_for, self._awaited = expected, theirs
                        return False
            if self._reorders:
                memory.full_barrier()
        if self._is_hurried:
            self._relax()
        return True

    def _hurry(self) -> None:
        """A thread that computes keeps an offered core for milliseconds, at every barrier."""
        self._is_hurried, progress = True, self.context.progress
        keeps_core = progress.yield_after and gil.others_compute()
        progress.yield_cpu = (lambda: None) if keeps_core else system.yield_cpu
        gil.hurry(self)

    def _relax(self) -> None:
        self._is_hurried, self.context.progress.yield_cpu = False, system.yield_cpu
        gil.relax(self)

    def _spin(self, word: int, expected: int, spin: float) -> bool:
        words, progress = self.words, self.context.progress
        limit = monotonic() + min(spin, progress.longest_spin)
        while monotonic() < limit:
            progress.yield_cpu()
            if words[word] == expected:
                return True
        return False

    # The queue

    def reserve(self, call: Call) -> None:
        """Give a call its place, which it keeps until it ends. Its body waits for the vote."""
        self._queue[call], call.slots, self.idle = deque(), self, False
        if self.usable is None:
            call.after(vote := self.ask())
            if gone := [rank for rank in vote.awaited() if self.context.peers[rank].gone]:
                call.on_departure(min(gone))

    def enqueue(self, owner: Call, steps: Steps, flag: int) -> SlotTransfer:
        transfer = SlotTransfer(self, owner, steps, flag)
        self._queue.get(owner, deque()).append(transfer)  # it has no place if the group has ended
        owner.add(transfer)
        return transfer

    def begin(self, transfer: SlotTransfer, spin: float) -> None:
        """Run `transfer` now, if it is the first."""
        if self._first() is transfer and not self.context.halted:
            self._run(transfer, spin)

    def release(self, owner: Call) -> None:
        if self._queue.pop(owner, None) is not None:
            self.park()

    def decided(self) -> None:
        while self._queue and not self.usable:
            self._queue.popitem()[0].slots = None
        self.park()

    def _first(self) -> SlotTransfer | None:
        for transfers in self._queue.values():
            return transfers[0] if transfers else None
        return None

    def _run(self, transfer: SlotTransfer, spin: float) -> None:
        """Go on with the first transfer, whose barrier has been passed if it was in one."""
        self._waiting_for = 0
        try:
            ended = self.advance(transfer.steps, transfer.flag, spin)
        except BaseException as error:  # such as no memory for a result
            self.retract()
            transfer.owner.give_up(error)
            if isinstance(error, Exception):
                return
            raise
        if ended and not transfer.ended:
            self._queue[transfer.owner].popleft()
            transfer.end()
        self.park()

    def park(self) -> None:
        """Leave the first transfer to the poller, if there is one."""
        context = self.context
        self.idle = context.is_plain and bool(self.usable) and not self._queue
        transfer = None if context.halted else self._first()
        if transfer:
            self._watched = True
            context.progress.poller.watch(self)
            if gone := [rank for rank in self.absent() if context.peers[rank].gone]:
                transfer.owner.on_departure(min(gone))
        elif self._watched:
            context.progress.poller.unwatch(self)
            self._watched = False  # last, so that after Ctrl-C `close` still unwatches

    # While a transfer is parked

    def absent(self) -> set[int]:
        """The ranks that have not come to the barrier that this rank is in."""
        expected, words = self._waiting_for, self.words
        return {rank for word, rank in self._awaited if expected and words[word] != expected}

    def _mismatched_rank(self) -> int | None:
        for word, rank in self._awaited if self._waiting_for else ():
            difference = self.words[word] ^ self._waiting_for
            if difference and not difference & 3:
                return rank
        return None

    def ready(self) -> bool:
        return not self.absent() or self._mismatched_rank() is not None

    def poll(self) -> bool:
        context, transfer = self.context, self._first()
        if context.halted or not transfer:
            self.park()
            return False
        if absent := self.absent():
            if (rank := self._mismatched_rank()) is not None:
                context.halt(transfer.owner.id, rank)
            self._last = min(absent)
            return rank is not None
        if self._waiting_for:
            transfer.owner.waited_for(self._last)
            if self._reorders:
                memory.full_barrier()
        self._run(transfer, 0.0)
        return True

    def arm(self, armed: bool) -> None:
        self.parked[self.rank] = armed
        self._acquire(False)
        self._release()

    def catch_up(self) -> None:
        """Before the communicator fails: a barrier that all ranks had reached still counts.

        Not if this rank is the lost one, since its engine may have been interrupted halfway.
        """
        endpoint = self.context.endpoint
        if self._waiting_for and not (self.absent() or endpoint.rank in endpoint.losses):
            self.poll()

    def retract(self) -> None:
        """Take back this rank's last flag, because its caller is about to get its arrays back.

        A peer may be reading one of them in place. It must not then pass the last barrier, and
        take what it has read for a result. Safe to call twice.
        """
        if self.slots:
            mine, _, count, _ = self.barriers[self.barrier - 1]
            self.words[mine] = count ^ 2
            self.invalidate()

    def close(self) -> None:
        if self._waiting_for:
            self.retract()
        self._queue.clear()
        self._waiting_for = 0
        self._relax()
        self.park()
        super().close()
