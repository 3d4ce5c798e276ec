"""The two ends of a held message, which talk as `operations.held` describes.

The library only ever sees memory of our own: a copy at the sender, fresh memory at the receiver.
So either call can be given up at any moment, and the transfer never has to be.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ringcomm import arrays
from ringcomm.arrays import EMPTY, Array
from ringcomm.engine import faults
from ringcomm.engine.call import Call
from ringcomm.engine.goal import Goal
from ringcomm.engine.mailbox import Letter
from ringcomm.gpu import hardware, tensors
from ringcomm.gpu.courier import Channel, Courier, Errand
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Job, Steps, drain
from ringcomm.operations import held
from ringcomm.operations.held import ANSWER, BODY, RECEIPT, WISH, Line

_BLOCK = 512  # the least that torch allocates on a GPU


class Parcel(Errand):
    """The sender's end."""

    def __init__(self, courier: Courier, request: Request, line: Line, here: Array) -> None:
        super().__init__(courier, request.call)
        self._line, self._cost = line, max(_BLOCK, request["x"].nbytes)
        self._row: Tensor | None = None
        self._packed, self._abandoned, self._hurried = Goal(), False, False
        self.counted = False
        """Whether it is among the bytes that may wait here for their receiver."""
        self.cleared = Goal()
        """Reached once it is counted, or has left the GPU."""
        self.streams: list[Goal] = []
        """What takes it through host memory, if it goes that way."""
        wish = held.nothing()
        self._wished = line.hear(WISH, wish)
        self._count()
        self.start(self._hand_over(here, wish))

    def pack(self, x: Tensor, job: Job) -> Steps:
        row = tensors.raw(x)
        row = row.clone() if tensors.shares_memory(row, x) else row
        yield from drain([x.device])
        with self.call.engine.lock:
            self._row = None if self.done else row
            job.finished.finish()  # at once, since the group may now be closed
            self._packed.finish()

    def abandon(self) -> None:
        """It is still delivered, but `close` no longer waits for its receiver."""
        self._abandoned = True
        self.call.context.sending.difference_update(self.streams)

    def hurry(self) -> None:
        self._hurried = True
        self._wished.stop(faults.closed("its sender is closing"))

    def _hand_over(self, here: Array, wish: Array) -> Iterator[Goal]:
        yield self._wished
        yield self._packed  # before answering, so that no kernel waits for the caller's stream
        dst, row = self._line.partner, self._row
        assert row is not None
        if (peer := self.call.context.peers[dst]).gone:
            self.stop(self.call.desertion(peer))
        elif not self._hurried and (channel := self.courier.channel_to(dst, here, wish)):
            yield from self._by_library(row, channel)
        else:
            yield from self._by_host(row)

    def _by_library(self, row: Tensor, channel: Channel) -> Iterator[Goal]:
        answer, self.binding = held.nothing(), True
        answer[0], answer[1] = channel.name, channel.tickets
        job = self.run(channel.worker, row, channel.carry(row), channel.tickets)
        channel.tickets += 1
        self._line.say(ANSWER, answer)
        yield (receipt := self._line.hear(RECEIPT, EMPTY))
        if receipt.fault:
            self.call.context.fail(receipt.fault)
        yield job.released

    def _by_host(self, row: Tensor) -> Iterator[Goal]:
        answer = self._line.say(ANSWER, held.nothing())
        yield (job := self.run(self.courier.worker, row, _download(row))).released
        self.streams = [answer, self._line.say(BODY, job.result)]
        if not self._abandoned:
            self.call.context.sending.update(each for each in self.streams if not each.done)

    def _count(self) -> None:
        holding, dst = self.courier.held, self._line.partner
        if not self.counted and holding[dst] + self._cost <= self.call.engine.settings.early_limit:
            holding[dst] += self._cost
            self.counted = True
            self.cleared.finish()

    def ended(self) -> None:
        self._row = None
        if self.fault:
            self.cleared.stop(self.fault)
        elif not self.cleared.done:
            self.cleared.finish()
        if self.counted:
            self.courier.held[self._line.partner] -= self._cost
            if not self.call.context.fault:
                for other in self.courier.errands:
                    if isinstance(other, Parcel):
                        other._count()


class Pickup(Errand):
    """The receiver's end."""

    def __init__(self, courier: Courier, request: Request, letter: Letter, here: Array) -> None:
        super().__init__(courier, request.call)
        self.row: Tensor | None = None
        """The bytes, if the library has brought them."""
        self.binding, self._nbytes = True, letter.layout.nbytes
        self.start(self._fetch(request["out"], *held.ask(self.call, letter, here)))

    def _fetch(self, model: Tensor, line: Line, answered: Goal, answer: Array) -> Iterator[Goal]:
        yield answered  # if it fails, the sender has left, and reading the stream will say so
        name, ticket = answer.tolist()
        if name:
            channel = self.courier.channel_from(line.partner, name)
            job = self.run(channel.worker, model, _take(channel, model, self._nbytes), ticket)
            yield job.released
            self.row = job.result
            yield line.say(RECEIPT, EMPTY)

    async def unload(self, call: Call) -> Array | None:
        await call.wait(self)
        if self.row is None:
            return None
        job, call.timeout = Job(call, {self.row.device: None}), math.inf
        self.courier.worker.submit(job, _download(self.row))
        data: Array = await self.courier.worker.outcome(job)
        return data


def _take(channel: Channel, model: Tensor, nbytes: int) -> Steps:
    row = model.new_empty(nbytes, dtype=torch.uint8)
    yield from channel.carry(row)
    return row


def _download(row: Tensor) -> Steps:
    host = hardware.current.pinned(row)
    host.copy_(row, non_blocking=True)
    yield from drain([row.device])
    return arrays.view(host)
