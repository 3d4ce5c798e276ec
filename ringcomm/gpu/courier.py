"""What a group keeps for its messages between GPUs: their communicators, and those under way.

Each sender and receiver get a communicator of their own, a *channel*, on first use. It is made and
used only by a transfer that has the `turns` of both, so they agree on the order of its transfers.

All but jobs runs under the engine's lock.
"""

import itertools
import secrets
from collections import defaultdict, deque
from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor

from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault, describe_exception
from ringcomm.engine.goal import Goal
from ringcomm.gpu import turns
from ringcomm.gpu.worker import Job, Steps, Worker, finish
from ringcomm.operations.held import Line
from ringcomm.support.arrays import EMPTY, Array


class Channel:
    def __init__(self, context: Context, name: int, sender: int, receiver: int) -> None:
        self.name, self._ends, self.worker = name, (sender, receiver), Worker(context)
        self.tickets = itertools.count()

    def carry(self, row: Tensor) -> Steps:
        """Send or fill `row`. Between two ranks, a broadcast is a send on any torch backend."""
        library = self.worker.connect(self.name, self._ends, row.device)
        options = dist.BroadcastOptions()
        options.rootRank = 0
        yield from finish(library.broadcast([row], options))


class Allowance:
    """The bytes that may wait here for one receiver though their `send` has returned."""

    def __init__(self, limit: int) -> None:
        self._limit = self._free = limit
        self._granted: dict[Goal, int] = {}
        self._waiting: deque[tuple[Goal, int]] = deque()

    def ask(self, cost: int) -> Goal:
        """Reached once there is room; never, for more than the whole allowance."""
        goal = Goal()
        if cost <= self._free:
            self._grant(goal, cost)
        elif cost <= self._limit:
            self._waiting.append((goal, cost))
        return goal

    def give_back(self, goal: Goal) -> None:
        """The bytes have gone, and `goal` has ended."""
        self._free += self._granted.pop(goal, 0)
        while self._waiting and (self._waiting[0][0].done or self._waiting[0][1] <= self._free):
            goal, cost = self._waiting.popleft()
            if not goal.done:
                self._grant(goal, cost)

    def _grant(self, goal: Goal, cost: int) -> None:
        self._free -= cost
        self._granted[goal] = cost
        goal.finish()


class Courier:
    def __init__(self, context: Context, worker: Worker) -> None:
        self.context, self.worker, limit = context, worker, context.engine.settings.early_limit
        self.errands: dict[Errand, None] = {}
        self.turns = turns.Turns.of(context.engine)
        self.allowances = defaultdict[int, Allowance](lambda: Allowance(limit))
        """By receiver."""
        self._channels: dict[object, Channel] = {}

    @property
    def workers(self) -> list[Worker]:
        return [channel.worker for channel in self._channels.values()]

    def channel_to(self, receiver: int, mine: Array, theirs: Array) -> Channel | None:
        """Given both ends' whereabouts; `None` if the library cannot link them."""
        (library, gpu), (their_library, their_gpu) = mine.tolist(), theirs.tolist()
        if library != their_library or gpu == their_gpu:
            return None
        key, context = (receiver, gpu, their_gpu), self.context
        if key not in self._channels:
            self._channels[key] = Channel(context, 1 + secrets.randbits(63), context.rank, receiver)
        return self._channels[key]

    def channel_from(self, sender: int, name: int) -> Channel:
        if name not in self._channels:
            self._channels[name] = Channel(self.context, name, sender, self.context.rank)
        return self._channels[name]

    def flush(self) -> None:
        """The group is about to close."""
        for errand in list(self.errands):
            errand.hurry()

    def stop(self) -> None:
        """The group has ended."""
        context, fault = self.context, self.context.fault
        assert fault
        begun = next((errand for errand in self.errands if errand.binding), None)
        if begun and fault.kind == "closed" and not context.engine.closed:
            text = f"{context.name(context.rank)} closed the group during {begun.call.describe()}"
            context.engine.announce_fault(context, Fault("aborted", (context.rank,), text))
        for errand in list(self.errands):
            errand.stop(fault)
        for worker in self.workers:
            worker.stop()


class Errand(Goal):
    """One end's part in a message, which goes on whatever becomes of the call that began it.

    Its script yields goals, and is resumed by the thread that reaches each. Meanwhile the engine's
    thread drives, since the other end may be waiting for this one, and `close` waits.
    """

    def __init__(self, courier: Courier, call: Call, line: Line) -> None:
        super().__init__()
        self.courier, self.call, self.line = courier, call, line
        self.binding = False
        """Whether the other end may have chosen the library, for which it needs this one."""

    def start(self, script: Iterator[Goal]) -> None:
        self.courier.errands[self] = None
        self.call.context.sending.add(self)
        self.call.engine.progress.pin(1)
        self._script = script
        self._go_on()

    def hurry(self) -> None:
        """Stop waiting for what may never come."""

    def run(self, worker: Worker, model: Tensor, steps: Steps, ticket: int | None = None) -> Job:
        """Start a job on `model`'s GPU. If that fails, so does the group."""
        job = Job(self.call, {model.device: None})
        worker.enqueue(job, steps, ticket)
        return job

    def expect(self, part: int) -> Iterator[Goal]:
        """Wait for a word that the other end is bound to say."""
        yield (word := self.line.hear(part, EMPTY))
        if word.fault:
            self.call.context.fail(word.fault)
            raise word.fault.error()

    def meet(self, mine: int, theirs: int) -> Iterator[Goal]:
        """Take the turns of both ends, which say so in these parts. Ours is kept to the end."""
        peers = self.call.context.peers
        first = turns.goes_first(self.call.engine.rank, peers[self.line.partner].rank)
        if not first:
            yield from self.expect(theirs)
        yield self.courier.turns.take(self)
        self.line.say(mine, EMPTY)
        if first:
            yield from self.expect(theirs)

    def transfer(self, channel: Channel, row: Tensor) -> Goal:
        """After `meet`: reached once the library has sent or filled `row`."""
        return self.run(channel.worker, row, channel.carry(row), next(channel.tickets)).released

    def _go_on(self) -> None:
        context = self.call.context
        try:
            while not (self.done or context.fault):
                if (goal := next(self._script, None)) is None:
                    self.finish()
                elif not goal.done:
                    goal.wake = self._go_on
                    return
        except Exception as error:
            what = f"{self.call.describe()}: {describe_exception(error)}"
            text = f"{context.name(context.rank)} failed in {what}"
            context.fail(Fault("aborted", (context.rank,), text))

    def finish(self) -> None:
        if not self.done:
            del self.courier.errands[self]
            self.call.context.sending.discard(self)
            self.call.engine.progress.pin(-1)
            self._script = iter(())
            self.courier.turns.leave(self)
            super().finish()
            self.ended()

    def ended(self) -> None:
        """Called once, however it ends."""
