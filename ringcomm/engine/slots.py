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

from collections import deque
from collections.abc import Sequence

from ringcomm.engine.connection import INLINE_SPIN
from ringcomm.engine.faults import Fault, describe_exception
from ringcomm.engine.group import Group
from ringcomm.engine.plan import Steps
from ringcomm.engine.progress import SLICE
from ringcomm.engine.request import EngineRequest
from ringcomm.engine.slot_memory import SlotMemory
from ringcomm.engine.transfer import Owner
from ringcomm.engine.waiting import Waiter
from ringcomm.support import memory, system
from ringcomm.support.system import monotonic

_TRIES = range(200)
"""How often a flag is read before the first look at the clock: for about 5 microseconds."""


class SlotTransfer(EngineRequest):
    __slots__ = ("flag", "owner", "slots", "steps")

    def __init__(self, slots: "Slots", owner: Owner, steps: Steps, flag: int) -> None:
        self.done, self.fault, self.wake = False, None, None
        self.slots, self.owner, self.steps, self.flag = slots, owner, steps, flag

    def stop(self, fault: Fault) -> None:
        if not self.done:
            self.steps = iter(())
            self.owner.transfer_ended(self)
            super().stop(fault)

    def awaited(self) -> set[int]:
        return self.slots.absent()


class Slots(SlotMemory):
    def __init__(self, group: Group, ranks: Sequence[int], inline: bool) -> None:
        """Without `inline`, as when calls are traced, every program runs as part of a `Call`."""
        super().__init__(group, ranks)
        self._inline, self.idle = inline, False
        """Whether a call may run at once: the memory is there, and no earlier call needs it."""
        self._queue: dict[Owner, deque[SlotTransfer]] = {}
        self._single: set[Owner] = set()  # those that give their place up with their first transfer
        self._waiting_for = 0  # the flag of the barrier that this rank is in, or 0
        self._awaited: Sequence[tuple[int, int]] = ()  # the flags of the others in it
        fence, self._reorders = memory.Fence(), memory.REORDERS
        self._acquire, self._release = fence.acquire, fence.release
        self._tries = () if group.topology.oversubscribed else _TRIES
        self._watched = False

    def advance(self, steps: Steps, flag: int, waiter: Waiter | None) -> bool:
        """Run a program from where it stands. False if it must wait, or has had its time.

        It spins at a barrier only on behalf of a `waiter`.
        """
        words, until = self.words, 0.0
        for step in steps:
            if not step:
                if step is None or monotonic() > (until := until or monotonic() + SLICE):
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
                if words[word] != expected and not self._spin(word, expected, waiter):
                    self._waiting_for, self._awaited = expected, theirs
                    return False
            if self._reorders:
                memory.full_barrier()
        return True

    def _spin(self, word: int, expected: int, waiter: Waiter | None) -> bool:
        if not (waiter and waiter.may_spin(self.group.progress)):
            return False
        words = self.words
        for _ in self._tries:
            if words[word] == expected:
                return True
        limit = monotonic() + INLINE_SPIN
        while monotonic() < limit:
            system.yield_cpu()
            if words[word] == expected:
                return True
        return False

    # The queue

    def reserve(self, owner: Owner, single: bool) -> None:
        """Give a call its place. It keeps that until it ends or, if `single`, its transfer does."""
        self._queue[owner], self.idle = deque(), False
        if single:
            self._single.add(owner)

    def enqueue(self, owner: Owner, steps: Steps, flag: int) -> SlotTransfer:
        transfer = SlotTransfer(self, owner, steps, flag)
        self._queue.get(owner, deque()).append(transfer)  # it has no place if the group has ended
        owner.add(transfer)
        return transfer

    def begin(self, transfer: SlotTransfer, waiter: Waiter | None) -> None:
        """Run `transfer` now, if it is the first."""
        if self._first() is transfer and not self.group.halted:
            self._run(waiter)

    def release(self, owner: Owner) -> None:
        if self._queue.pop(owner, None) is not None:
            self._single.discard(owner)
            self.park()

    def decided(self) -> None:
        if not self.usable:
            self._queue.clear()
            self._single.clear()
        self.park()

    def _first(self) -> SlotTransfer | None:
        for transfers in self._queue.values():
            return transfers[0] if transfers else None
        return None

    def _run(self, waiter: Waiter | None) -> None:
        """Go on with the first transfer, whose barrier has been passed if it was in one."""
        transfer = self._first()
        assert transfer
        self.owner = owner = transfer.owner
        self._waiting_for = 0
        try:
            ended = self.advance(transfer.steps, transfer.flag, waiter)
        except Exception as error:  # such as no memory for a result
            self.group.abort(f"failed in {owner.describe()}: {describe_exception(error)}")
            return
        except BaseException:
            self.retract()
            raise
        finally:
            self.owner = None
        if ended and not transfer.done:
            self._queue[owner].popleft()
            if owner in self._single:
                self._single.remove(owner)
                del self._queue[owner]
            owner.transfer_ended(transfer)
            transfer.finish()
        self.park()

    def park(self) -> None:
        """Leave the first transfer to the poller, if there is one."""
        group = self.group
        self.idle = self._inline and bool(self.usable) and not (self._queue or group.halted)
        transfer = None if group.halted else self._first()
        if transfer:
            self._watched = True
            group.progress.poller.watch(self)
            if gone := [rank for rank in self.absent() if group.peers[rank].gone]:
                transfer.owner.on_departure(min(gone))
        elif self._watched:
            self._watched = False
            group.progress.poller.unwatch(self)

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
        group, transfer = self.group, self._first()
        if group.halted or not transfer:
            self.park()
            return False
        if self.absent():
            if (rank := self._mismatched_rank()) is not None:
                group.halt(transfer.owner.id, rank)
            self._last = min(self.absent(), default=self._last)
            return rank is not None
        if self._waiting_for:
            transfer.owner.waited_for(self._last)
            if self._reorders:
                memory.full_barrier()
        self._run(None)
        return True

    def arm(self, armed: bool) -> None:
        self.parked[self.rank] = armed
        self._acquire(False)
        self._release()

    def catch_up(self) -> None:
        """Before the communicator fails: a barrier that all ranks had reached still counts.

        Not if this rank is the lost one, since its engine may have been interrupted halfway.
        """
        endpoint = self.group.endpoint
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
        self._single.clear()
        self._waiting_for = 0
        self.park()
        super().close()
