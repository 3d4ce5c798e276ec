"""The sender's and the receiver's end of a message, which follow `engine.handshake`.

The library only ever sees memory of our own: a copy at the sender, fresh memory at the receiver.
So either call can be given up at any moment, and the transfer never has to be.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ringcomm.engine import SYNCHRONOUS, Chain, Completion, Envelope, Fault, send_envelope
from ringcomm.engine import handshake as parts
from ringcomm.gpu import hardware, tensors
from ringcomm.gpu.invocation import Invocation
from ringcomm.gpu.point_to_point import End, EndState, Manager, Pair
from ringcomm.gpu.worker import GpuSteps, WorkItem, drain
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array

_BLOCK = 512  # the least that torch allocates on a GPU


class SendRequest(End):
    def __init__(self, manager: Manager, invocation: Invocation, dst: int, tag: int, sync: bool):
        comm, call, x = manager.comm, invocation.call, invocation["x"]
        stream, destination = parts.reserve(comm) | SYNCHRONOUS * sync, parts.nothing()
        self.matched = [comm.mailbox.expect_match(stream, dst)] if sync else []
        send_envelope(comm.mailbox, dst, tag, tensors.layout_of(x), False, stream, parts.ON_GPU)
        super().__init__(
            manager, call, parts.Handshake(comm, call.counters, dst, stream), EndState.ANNOUNCED
        )
        self._row: Tensor | None = None
        self._copied, self._abandoned, self._buffer = Completion(), False, manager.buffers[dst]
        self.streams: list[Completion] = []
        """What takes it through host memory, if it goes that way and its `send` must wait."""
        self._asked = self.handshake.receive(parts.DESTINATION, destination)
        self.buffered = self._buffer.reserve(max(_BLOCK, x.nbytes), dst)
        """Ends once the message may wait here for its receiver, or has left the GPU."""
        self.start(self._send(invocation.location, destination))

    def copy(self, x: Tensor, item: WorkItem) -> GpuSteps:
        row = tensors.raw(x)
        row = row.clone() if tensors.shares_memory(row, x) else row
        yield from drain([x.device])
        self.comm.execute(self._keep, row, item)

    def _keep(self, row: Tensor, item: WorkItem) -> None:
        self._row = None if self.ended else row
        self.comm.finish(item.finished)  # at once, since the group may now be closed
        self._copied.end()

    def abandon(self) -> None:
        """It is still delivered, but `close` no longer waits for its receiver."""
        self._abandoned = True
        self.comm.mailbox.untrack(*self.streams)

    def flush(self) -> None:
        if self.change(EndState.STAGING):
            self._asked.stop(Fault("closed", (), "its sender is closing"))

    def _send(self, here: Array, destination: Array) -> Iterator[Completion]:
        yield self._asked
        yield self._copied  # before answering, so that no lock waits for the caller's stream
        dst, row = self.handshake.partner, self._row
        assert row is not None
        if self.comm.has_left(dst):
            self.stop(self.comm.departure(dst, self.purpose))
        elif self.state is EndState.ANNOUNCED and (
            pair := self.manager.pair_to(dst, here, destination)
        ):
            yield from self._by_library(row, pair)
        else:
            yield from self._by_host(row)

    def _by_library(self, row: Tensor, pair: Pair) -> Iterator[Completion]:
        self.change(EndState.LOCKING)
        answer = parts.nothing()
        answer[0] = pair.name
        self.handshake.send(parts.ANSWER, answer)
        yield from self.lock_both(parts.SENDER_READY, parts.RECEIVER_READY)
        yield self.transfer(pair, row)
        self.handshake.send(parts.SENT, EMPTY)
        yield from self.expect(parts.ACKNOWLEDGEMENT)

    def _by_host(self, row: Tensor) -> Iterator[Completion]:
        self.change(EndState.STAGING)
        answer = self.handshake.send(parts.ANSWER, parts.nothing())
        yield (item := self.run(self.manager.worker, row, _download(row))).released
        streams: list[Completion] = [answer, self.handshake.send(parts.BODY, item.result)]
        for stream in () if self._abandoned else streams:
            self.comm.mailbox.track(stream)
        if not self.buffered.ended:
            self.streams = streams

    def end(self) -> None:
        super().end()
        self._row = None
        if self.fault:  # the other messages that wait for room fail in the same way
            self.buffered.stop(self.fault)
        else:
            self.comm.finish(self.buffered)
            self._buffer.release(self.buffered)


class ReceiveRequest(End):
    """It becomes its envelope's route, where a later receive finds it if this one gives up."""

    def __init__(self, manager: Manager, invocation: Invocation, envelope: Envelope):
        counters, here = invocation.call.counters, invocation.location
        handshake, answered, answer = parts.ask(manager.comm.mailbox, envelope, counters, here)
        super().__init__(manager, invocation.call, handshake, EndState.ASKING)
        self.row: Tensor | None = None
        """The bytes, if the library has brought them."""
        envelope.route, self._nbytes = self, envelope.layout.nbytes
        self.start(self._receive(invocation["out"], answered, answer))

    def _receive(self, model: Tensor, answered: Completion, answer: Array) -> Iterator[Completion]:
        yield answered  # if it fails, the sender has left, and reading the stream will say so
        if name := int(answer[0]):
            pair = self.manager.pair_from(self.handshake.partner, name)
            # Allocating may wait for every kernel on the GPU, so it comes before ours can start.
            yield (room := self.run(pair.worker, model, _allocate(model, self._nbytes))).released
            self.change(EndState.LOCKING)
            yield from self.lock_both(parts.RECEIVER_READY, parts.SENDER_READY)
            yield self.transfer(pair, room.result)
            yield from self.expect(parts.SENT)  # our kernel also ends if the sender's is aborted
            self.row = room.result
            yield self.handshake.send(parts.ACKNOWLEDGEMENT, EMPTY)

    def download(self, envelope: Envelope) -> Completion:
        def steps() -> Iterator[Completion]:
            yield self
            if self.row is not None and not self.comm.fault:
                yield (
                    item := self.run(self.manager.worker, self.row, _download(self.row))
                ).released
                envelope.data = item.result
            if self.comm.fault:
                downloading.stop(self.comm.fault)
            envelope.route = None

        downloading = Chain()
        downloading.follow(steps())
        return downloading


def _allocate(model: Tensor, nbytes: int) -> GpuSteps:
    yield from ()
    return model.new_empty(nbytes, dtype=torch.uint8)


def _download(row: Tensor) -> GpuSteps:
    host = hardware.current.pinned(row)
    host.copy_(row, non_blocking=True)
    yield from drain([row.device])
    return arrays.view(host)
