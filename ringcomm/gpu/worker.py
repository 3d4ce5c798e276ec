"""A thread that does GPU work, so that no caller ever blocks on a GPU.

A work item runs a generator, which enqueues work on the GPU and yields what it must wait for.
Meanwhile other items run. The library needs the same order on all ranks, so the items that use it
start in the order of their sequence numbers, and enqueue all their collectives in their first step.

The thread also aborts the library's communicator, since NCCL allows no other call meanwhile. Only
if it stays inside torch, which may wait there for a lost rank, does a timer's thread do so.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ringcomm.engine import Call, Communicator, Completion, Fault, describe_exception
from ringcomm.gpu import hardware
from ringcomm.gpu.bootstrap import BootstrapStore, Startup
from ringcomm.gpu.invocation import Invocation
from ringcomm.rendezvous.generation import Generation
from ringcomm.support.system import monotonic

log = logging.getLogger("ringcomm")

GpuSteps = Generator[Callable[[], bool], None, Any]
"""Yields tests, and goes on once each has passed."""

_MIN_BACKOFF, _MAX_BACKOFF = 0.00002, 0.001
_AWAIT_CAUSE = 1.0
_RELEASE_TIMEOUT = 5.0
_STUCK_AFTER = 0.5


def finish(work: Any) -> GpuSteps:
    """Wait for a collective of the library's, and raise its error if it has one."""
    yield work.is_completed
    work.wait()


def drain(devices: Iterable[torch.device]) -> GpuSteps:
    """Wait until the GPUs have done what the running item has enqueued."""
    current = hardware.current.streams.current_stream
    for event in [hardware.record(current(device)) for device in devices]:
        yield event.query


class WorkItem:
    def __init__(self, purpose: str, events: Mapping[torch.device, Any]) -> None:
        """`events` has each GPU that the item uses, with the event that it follows, or `None`."""
        self.purpose, self.devices, self.events = purpose, [*events], dict(events)
        self.follows = any(event is not None for event in events.values())
        self.finished = Completion()
        """Also ends when the group does."""
        self.released = Completion()
        """Ends only once the GPU has let go of the item's tensors."""
        self.result: Any = None


class Worker:
    def __init__(self, generation: Generation, comm: Communicator) -> None:
        self._generation, self._comm = generation, comm
        self._library: Any = None
        """The library's communicator, once it has been made."""
        self._streams: dict[tuple[torch.device, bool], Any] = {}
        self._changed = threading.Condition()
        self._ready: list[tuple[WorkItem, GpuSteps]] = []
        self._sequenced: dict[int, tuple[WorkItem, GpuSteps]] = {}
        self._next_sequence = 0
        self._communicating: set[WorkItem] = set()
        self._stopped = self._clean = False
        self._running: dict[WorkItem, tuple[GpuSteps, Callable[[], bool]]] = {}
        self._failed: WorkItem | None = None
        """Once an item has failed, no other goes on until the group has failed too.

        The library may have skipped its collective, and would match the next one with the peers'.
        Or torch has aborted the communicator, and reports the other collectives on it as successes.
        """
        self._abort_lock = threading.Lock()
        """Keeps polling and aborting apart. torch's poll waits for an abort, and holds the GIL."""
        self._timer: threading.Timer | None = None
        self._startup: threading.Thread | None = None
        self._thread = threading.Thread(target=self._work, name="ringcomm-gpu", daemon=True)
        self._thread.start()

    # For callers

    def enqueue(self, item: WorkItem, steps: GpuSteps, sequence: int | None = None) -> None:
        """Start `steps` with no call waiting for them. Call this inside the engine."""
        if self._comm.fault:
            raise self._comm.fault.error()
        with self._changed:
            if sequence is None:
                self._ready.append((item, steps))
            else:
                self._sequenced[sequence] = item, steps
                self._communicating.add(item)
            while self._next_sequence in self._sequenced:
                self._ready.append(self._sequenced.pop(self._next_sequence))
                self._next_sequence += 1
            self._changed.notify()

    async def run(
        self, invocation: Invocation, steps: GpuSteps, sequence: int | None = None
    ) -> Any:
        item = WorkItem(invocation.call.describe(), invocation.events)
        return await self.complete(invocation.call, item, steps, sequence)

    async def complete(
        self, call: Call, item: WorkItem, steps: GpuSteps, sequence: int | None = None
    ) -> Any:
        """The result of `steps`. However this ends, the GPU is first given time to let go."""
        call.add(item.finished)
        self.enqueue(item, steps, sequence)
        try:
            await call.until(item.finished)
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                await call.linger(item.released, _RELEASE_TIMEOUT)
            raise
        return item.result

    def stop(self, fault: Fault) -> None:
        """The group has ended. Call this inside the engine."""
        self._clean = fault.kind == "closed" and not self._communicating
        if self._library and not self._clean:
            timer = threading.Timer(_STUCK_AFTER, self._abort)
            timer.name, timer.daemon = "ringcomm-abort", True
            with contextlib.suppress(RuntimeError):  # at exit, Python may start no thread
                timer.start()
                self._timer = timer
        with self._changed:
            for item, _ in [*self._ready, *self._sequenced.values()]:
                item.released.end()
            self._ready.clear()
            self._sequenced.clear()
            self._stopped = True
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    async def join(self) -> None:
        """This polls, since it also runs at exit, when executors take no more work."""
        deadline = monotonic() + _RELEASE_TIMEOUT
        while self.alive and monotonic() < deadline:
            await asyncio.sleep(_MAX_BACKOFF)
        if self.alive:
            log.warning(
                "a GPU library has not returned %g s after its group ended", _RELEASE_TIMEOUT
            )

    # On the thread

    def connect(self, name: int, ranks: Sequence[int], device: torch.device) -> Any:
        """The library's communicator of the group's `ranks`. The first item to use it makes it."""
        comm = self._comm
        if self._library is None and not comm.fault:
            self._store = BootstrapStore(self._generation, comm, f"ringcomm-{name:x}")
            self._store.barrier_of(len(ranks))
            place = [comm.members[rank] for rank in ranks], ranks.index(comm.rank), device
            make = partial(hardware.current.connect, self._store, *place, self._generation.config)
            self._startup = startup = Startup(make)
            self._library = startup.take(comm, lambda library: _quietly(library.abort))
        if comm.fault:
            raise comm.fault.error()
        return self._library

    def _work(self) -> None:
        backoff = _MIN_BACKOFF
        with torch.inference_mode():  # in which any tensor may be written to
            while self._await_work(backoff):
                backoff = _MIN_BACKOFF if self._poll() else min(1.5 * backoff, _MAX_BACKOFF)
        if self._clean and self._library:
            _quietly(self._library.shutdown)
            self._library = None
        self._abort()
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if startup := self._startup:
            self._startup = None
            startup.join(_STUCK_AFTER)
            if startup.is_alive():
                log.warning("a GPU library is still starting for a group that has ended")

    def _abort(self) -> None:
        with self._abort_lock:
            library, self._library = self._library, None
            if library:
                _quietly(library.abort)

    def _await_work(self, backoff: float) -> bool:
        with self._changed:
            if not self._ready:
                if self._stopped and not self._running:
                    return False
                self._changed.wait(backoff if self._running else None)
        return True

    def _poll(self) -> bool:
        """Start what is new, and go on with what can. False if nothing could."""
        if self._stopped and not self._clean:
            self._abort()
        with self._changed:
            new, self._ready = self._ready, []
        self._running |= {item: (self._drained(item, steps), lambda: True) for item, steps in new}
        return any([self._advance(item) for item in list(self._running)])  # noqa: C419 (every item)

    def _advance(self, item: WorkItem) -> bool:
        if self._failed not in (None, item) and not self._comm.fault:
            return False
        steps, test = self._running[item]
        try:
            with self._abort_lock:
                if not test():
                    return False
            self._enter_streams(item)
            self._running[item] = steps, next(steps)
        except StopIteration as stop:
            item.result = stop.value
            self._comm.execute(self._end, item)
        except Exception as error:
            item.devices = []  # the GPU may be what failed
            self._failed, self._running[item] = item, (self._fail(item, error), lambda: True)
        return True

    def _enter_streams(self, item: WorkItem) -> None:
        """Work on streams of our own, so that the caller's can run ahead meanwhile.

        An item that follows nothing of the caller's is not queued behind those that do.
        """
        streams = hardware.current.streams
        for device in item.devices:
            if (device, item.follows) not in self._streams:
                self._streams[device, item.follows] = streams.Stream(device)
            streams.set_stream(stream := self._streams[device, item.follows])
            if (event := item.events.pop(device, None)) is not None:
                event.wait(stream)

    def _drained(self, item: WorkItem, steps: GpuSteps) -> GpuSteps:
        """`steps`, and then the wait until the GPU has done what they enqueued."""
        result = yield from steps
        yield from drain(item.devices)
        return result

    def _fail(self, item: WorkItem, error: Exception) -> GpuSteps:
        """A library mostly fails because a peer has, and then that is the cause to report.

        Until the abort, `error`'s frames keep the memory of the kernels that the item has started.
        """
        comm, until = self._comm, monotonic() + _AWAIT_CAUSE
        yield lambda: bool(comm.fault) or monotonic() > until
        comm.abort(f"failed on its GPU in {item.purpose}: {describe_exception(error)}")
        self._abort()
        assert comm.fault
        comm.finish(item.finished, comm.fault)

    def _end(self, item: WorkItem) -> None:
        del self._running[item]
        self._communicating.discard(item)
        self._comm.finish(item.finished)
        item.released.end()


def _quietly(function: Callable[[], None]) -> None:
    try:
        function()
    except Exception as error:
        log.warning("a GPU communicator did not end cleanly: %s", error)
