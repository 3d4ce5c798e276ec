"""The two ends of a held message, which talk as `operations.held` describes.

The library only ever sees memory of our own: a copy at the sender, fresh memory at the receiver.
So either call can be given up at any moment, and the transfer never has to be.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ringcomm.engine import faults
from ringcomm.engine.call import Call
from ringcomm.engine.goal import Goal
from ringcomm.engine.mailbox import Letter
from ringcomm.gpu import hardware, tensors
from ringcomm.gpu.courier import Channel, Courier, Errand
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Job, Steps, drain
from ringcomm.operations import held
from ringcomm.operations.held import ANSWER, BODY, RECEIPT, RECEIVER_SET, SENDER_SET, WISH, Line
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array

_BLOCK = 512  # the least that torch allocates on a GPU


class Parcel(Errand):
    """The sender's end."""

    def __init__(self, courier: Courier, request: Request, line: Line, here: Array) -> None:
        super().__init__(courier, request.call, line)
        self._row: Tensor | None = None
        self._packed, self._abandoned, self._hurried = Goal(), False, False
        self._allowance = courier.allowances[line.partner]
        self.streams: list[Goal] = []
        """What takes it through host memory, if it goes that way and its `send` must wait."""
        wish = held.nothing()
        self._wished = line.hear(WISH, wish)
        self.cleared = self._allowance.ask(max(_BLOCK, request["x"].nbytes))
        """Reached once it may wait here for its receiver, or has left the GPU."""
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
        yield self._packed  # before answering, so that no turn waits for the caller's stream
        dst, row = self.line.partner, self._row
        assert row is not None
        if (peer := self.call.context.peers[dst]).gone:
            self.stop(self.call.desertion(peer))
        elif not self._hurried and (channel := self.courier.channel_to(dst, here, wish)):
            yield from self._by_library(row, channel)
        else:
            yield from self._by_host(row)

    def _by_library(self, row: Tensor, channel: Channel) -> Iterator[Goal]:
        answer, self.binding = held.nothing(), True
        answer[0] = channel.name
        self.line.say(ANSWER, answer)
        yield from self.meet(SENDER_SET, RECEIVER_SET)
        sent = self.transfer(channel, row)
        yield from self.expect(RECEIPT)
        yield sent

    def _by_host(self, row: Tensor) -> Iterator[Goal]:
        answer = self.line.say(ANSWER, held.nothing())
        yield (job := self.run(self.courier.worker, row, _download(row))).released
        streams: list[Goal] = [answer, self.line.say(BODY, job.result)]
        if not self._abandoned:
            self.call.context.sending.update(each for each in streams if not each.done)
        if not self.cleared.done:
            self.streams = streams

    def ended(self) -> None:
        self._row = None
        if self.fault:  # so will all that wait for room
            self.cleared.stop(self.fault)
            return
        if not self.cleared.done:
            self.cleared.finish()
        self._allowance.give_back(self.cleared)


class Pickup(Errand):
    """The receiver's end."""

    def __init__(self, courier: Courier, request: Request, letter: Letter, here: Array) -> None:
        line, answered, answer = held.ask(request.call, letter, here)
        super().__init__(courier, request.call, line)
        self.row: Tensor | None = None
        """The bytes, if the library has brought them."""
        self.binding, self._nbytes = True, letter.layout.nbytes
        self.start(self._fetch(request["out"], answered, answer))

    def _fetch(self, model: Tensor, answered: Goal, answer: Array) -> Iterator[Goal]:
        yield answered  # if it fails, the sender has left, and reading the stream will say so
        if name := int(answer[0]):
            channel = self.courier.channel_from(self.line.partner, name)
            # Allocating may wait for every kernel on the GPU, so it comes before ours can start.
            yield (room := self.run(channel.worker, model, _room(model, self._nbytes))).released
            yield from self.meet(RECEIVER_SET, SENDER_SET)
            yield self.transfer(channel, room.result)
            self.row = room.result
            yield self.line.say(RECEIPT, EMPTY)

    async def unload(self, call: Call) -> Array | None:
        await call.wait(self)
        if self.row is None:
            return None
        job, call.timeout = Job(call, {self.row.device: None}), math.inf
        self.courier.worker.submit(job, _download(self.row))
        data: Array = await self.courier.worker.outcome(job)
        return data


def _room(model: Tensor, nbytes: int) -> Steps:
    yield from ()
    return model.new_empty(nbytes, dtype=torch.uint8)


def _download(row: Tensor) -> Steps:
    host = hardware.current.pinned(row)
    host.copy_(row, non_blocking=True)
    yield from drain([row.device])
    return arrays.view(host)
