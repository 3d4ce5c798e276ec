"""The state of a group's messages between GPUs: their communicators, and those under way.

Each sender and receiver get a communicator of the library's, a *pair*, on first use. Only a message
that has the transfer locks of both ranks makes or uses it, so they agree on the order of its use.

Everything but the workers' steps runs inside the engine.
"""

import itertools
import secrets
from collections import defaultdict, deque
from collections.abc import Iterator
from enum import Enum, auto

import torch.distributed as dist
from torch import Tensor

from ringcomm.engine import Call, Communicator, Completion, Fault, describe_exception, handshake
from ringcomm.gpu.transfer_lock import goes_first, lasting_number, lock_of
from ringcomm.gpu.worker import GpuSteps, Worker, WorkItem, finish
from ringcomm.rendezvous.generation import Generation
from ringcomm.support.arrays import EMPTY, Array


class EndState(Enum):
    """Of one end of a message."""

    ANNOUNCED = auto()
    """The sender waits for the receiver's destination, and for its own copy of the tensor."""
    ASKING = auto()
    """The receiver waits for the sender's answer, and then allocates room."""
    STAGING = auto()
    """The sender copies the bytes to host memory, from where they go as a stream."""
    LOCKING = auto()
    """The library has been chosen, and the ends take the transfer locks of both ranks."""
    TRANSFERRING = auto()
    DONE = auto()


TRANSITIONS: dict[EndState, set[EndState]] = {
    EndState.ANNOUNCED: {EndState.STAGING, EndState.LOCKING, EndState.DONE},
    EndState.ASKING: {EndState.LOCKING, EndState.DONE},
    EndState.STAGING: {EndState.DONE},
    EndState.LOCKING: {EndState.TRANSFERRING, EndState.DONE},
    EndState.TRANSFERRING: {EndState.DONE},
    EndState.DONE: set(),
}
_COMMITTED = EndState.ASKING, EndState.LOCKING, EndState.TRANSFERRING
"""In these the other end may have chosen the library, and cannot finish without this one."""


class Pair:
    def __init__(self, worker: Worker, name: int, sender: int, receiver: int) -> None:
        self.worker, self.name, self._ranks = worker, name, (sender, receiver)
        self.sequence = itertools.count()

    def transfer(self, row: Tensor) -> GpuSteps:
        """Send or fill `row`. Between two ranks, a broadcast is a send on any torch backend."""
        library = self.worker.connect(self.name, self._ranks, row.device)
        options = dist.BroadcastOptions()
        options.rootRank = 0
        yield from finish(library.broadcast([row], options))


class _Room(Completion):
    def __init__(self, receiver: int) -> None:
        self._receiver = receiver

    def awaited(self) -> set[int]:
        return {self._receiver}


class SendBuffer:
    """Counts the bytes that wait on the GPU for one receiver though their `send` has returned."""

    def __init__(self, limit: int) -> None:
        self._limit = self._free = limit
        self._granted: dict[Completion, int] = {}
        self._waiting: deque[tuple[Completion, int]] = deque()

    def reserve(self, size: int, receiver: int) -> Completion:
        """Ends once there is room; never, for more than the whole buffer."""
        request = _Room(receiver)
        if size <= self._free:
            self._grant(request, size)
        elif size <= self._limit:
            self._waiting.append((request, size))
        return request

    def release(self, request: Completion) -> None:
        """The bytes have gone, and `request` has ended."""
        self._free += self._granted.pop(request, 0)
        while self._waiting and (self._waiting[0][0].ended or self._waiting[0][1] <= self._free):
            request, size = self._waiting.popleft()
            if not request.ended:
                self._grant(request, size)

    def _grant(self, request: Completion, size: int) -> None:
        self._free -= size
        self._granted[request] = size
        request.end()


class Manager:
    def __init__(self, generation: Generation, comm: Communicator, worker: Worker) -> None:
        self._generation, self.comm, self.worker = generation, comm, worker
        self.active: dict[End, None] = {}
        self.used = False
        """Whether this rank has sent or received a GPU tensor in the group."""
        self.lock = lock_of(generation)
        limit = generation.engine.settings.early_limit
        self.buffers = defaultdict[int, SendBuffer](lambda: SendBuffer(limit))
        """By receiver."""
        self._pairs: dict[object, Pair] = {}

    @property
    def workers(self) -> list[Worker]:
        return [pair.worker for pair in self._pairs.values()]

    def locks_first(self, partner: int) -> bool:
        """Whether this rank's transfer lock is taken before that of `partner`."""
        members = self.comm.members[self.comm.rank], self.comm.members[partner]
        return goes_first(*(lasting_number(self._generation, each) for each in members))

    def pair_to(self, receiver: int, mine: Array, theirs: Array) -> Pair | None:
        """Given both ends' locations; `None` if the library cannot link them."""
        (library, gpu), (their_library, their_gpu) = mine.tolist(), theirs.tolist()
        if library != their_library or gpu == their_gpu:
            return None
        name = 1 + secrets.randbits(63)
        return self._pair((receiver, gpu, their_gpu), name, self.comm.rank, receiver)

    def pair_from(self, sender: int, name: int) -> Pair:
        return self._pair(name, name, sender, self.comm.rank)

    def _pair(self, key: object, name: int, sender: int, receiver: int) -> Pair:
        if key not in self._pairs:
            self._pairs[key] = Pair(Worker(self._generation, self.comm), name, sender, receiver)
        return self._pairs[key]

    def flush(self) -> None:
        """The group is about to close, so messages with no receive yet go through host memory."""
        for end in list(self.active):
            end.flush()

    def stop(self, fault: Fault) -> None:
        """The group has ended."""
        comm = self.comm
        if self.used:  # these messages do not outlast a loss, so no rank may go on without them
            comm.revoke(fault)
        committed = next((end for end in self.active if end.state in _COMMITTED), None)
        if committed and fault.kind == "closed" and not self._generation.engine.closed:
            text = f"{comm.name(comm.rank)} closed the group during {committed.purpose}"
            comm.announce(Fault("aborted", (comm.rank,), text))
        for end in list(self.active):
            end.stop(fault)
        for worker in self.workers:
            worker.stop(fault)


class End(Completion):
    """One end of a message, which goes on whatever becomes of the call that began it.

    Its protocol is a generator of requests, and is resumed by the thread that ends each. Meanwhile
    the engine's thread makes progress, since the other end may be waiting, and `close` waits.
    """

    def __init__(
        self, manager: Manager, call: Call, handshake: handshake.Handshake, state: EndState
    ) -> None:
        self.manager, self.comm, self.purpose = manager, manager.comm, call.describe()
        self.handshake, self.state = handshake, state

    def start(self, protocol: Iterator[Completion]) -> None:
        self.manager.active[self] = None
        self.comm.mailbox.track(self)
        self.comm.claim(1)
        self._protocol = protocol
        self._resume()

    def change(self, state: EndState) -> bool:
        """Enter `state`, if `TRANSITIONS` allows that."""
        if allowed := state in TRANSITIONS[self.state]:
            self.state = state
        return allowed

    def end(self) -> None:
        if self.change(EndState.DONE):
            del self.manager.active[self]
            self.comm.mailbox.untrack(self)
            self.comm.claim(-1)
            self._protocol = iter(())
            self.manager.lock.release(self)
            super().end()

    def flush(self) -> None:
        """Stop waiting for a receive, which may never be posted."""

    def run(
        self, worker: Worker, model: Tensor, steps: GpuSteps, sequence: int | None = None
    ) -> WorkItem:
        """Start `steps` on `model`'s GPU. If they fail, so does the group."""
        worker.enqueue(item := WorkItem(self.purpose, {model.device: None}), steps, sequence)
        return item

    def expect(self, part: int) -> Iterator[Completion]:
        """Wait for a part of the handshake that the other end is bound to send."""
        yield (received := self.handshake.receive(part, EMPTY))
        if received.fault:
            self.comm.fail(received.fault)
            raise received.fault.error()

    def lock_both(self, mine: int, theirs: int) -> Iterator[Completion]:
        """Each end takes its rank's lock and says so in these parts. It keeps it until DONE."""
        first = self.manager.locks_first(self.handshake.partner)
        if not first:
            yield from self.expect(theirs)
        yield self.manager.lock.acquire(self, self.comm)
        self.handshake.send(mine, EMPTY)
        if first:
            yield from self.expect(theirs)

    def transfer(self, pair: Pair, row: Tensor) -> Completion:
        """Ends once the library has sent or filled `row`."""
        self.change(EndState.TRANSFERRING)
        return self.run(pair.worker, row, pair.transfer(row), next(pair.sequence)).released

    def _resume(self) -> None:
        try:
            while not (self.ended or self.comm.fault):
                if (request := next(self._protocol, None)) is None:
                    self.end()
                elif not request.ended:
                    request.then(self._resume)
                    return
        except Exception as error:
            if not self.ended:  # or else the group has ended already
                self.comm.abort(f"failed in {self.purpose}: {describe_exception(error)}")
