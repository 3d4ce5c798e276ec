"""A thread that does GPU work, so that no caller ever blocks on a GPU.

A job is a generator. It enqueues work on the GPU and yields what it must wait for, and meanwhile
other jobs run. Jobs with a *ticket* use the communicator, which needs the same order on all ranks,
so they start in the order of their tickets and enqueue all their collectives in their first step.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

import torch

from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault, describe_exception
from ringcomm.engine.goal import Goal
from ringcomm.gpu import bootstrap, hardware
from ringcomm.gpu.request import Request
from ringcomm.rendezvous.generation import Generation
from ringcomm.support.system import monotonic

log = logging.getLogger("ringcomm")

Steps = Generator[Callable[[], bool], None, Any]
"""Yields tests, and goes on once each has passed."""

_SHORTEST_NAP, _LONGEST_NAP = 0.00002, 0.001
_AWAIT_VERDICT = 1.0
_LET_GO = 5.0


def finish(work: Any) -> Steps:
    """Wait for a collective of the library's, and raise its error if it has one."""
    yield work.is_completed
    work.wait()


def drain(devices: Iterable[torch.device]) -> Steps:
    """Wait until the GPUs have done what the running job has enqueued."""
    current = hardware.current.streams.current_stream
    for mark in [hardware.mark(current(device)) for device in devices]:
        yield mark.query


class Communicator(Protocol):
    def abort(self) -> None: ...
    def shutdown(self) -> None: ...


class Job:
    def __init__(self, call: Call, marks: Mapping[torch.device, Any]) -> None:
        """`marks` has each GPU that the job uses, with the event it must come after, or `None`."""
        self.call, self.devices, self.marks = call, [*marks], dict(marks)
        self.follows = any(mark is not None for mark in marks.values())
        self.finished = Goal()
        """Also ends when the group does."""
        self.released = Goal()
        """Reached only once the GPU has let go of the job's tensors."""
        self.result: Any = None


class Worker:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.communicator: Communicator | None = None
        self._streams: dict[tuple[torch.device, bool], Any] = {}
        self._changed = threading.Condition()
        self._ready: list[tuple[Job, Steps]] = []
        self._ticketed: dict[int, tuple[Job, Steps]] = {}
        self._next_ticket = 0
        self._communicating: set[Job] = set()
        self._stopped = self._clean = False
        self._running: dict[Job, tuple[Steps, Callable[[], bool]]] = {}
        self._aborter: threading.Thread | None = None
        self._thread = threading.Thread(target=self._work, name="ringcomm-gpu", daemon=True)
        self._thread.start()

    # For callers

    def submit(self, job: Job, steps: Steps, ticket: int | None = None) -> None:
        with self._context.engine.lock:
            self.enqueue(job, steps, ticket)
            job.call.goals.append(job.finished)

    def enqueue(self, job: Job, steps: Steps, ticket: int | None = None) -> None:
        """As `submit`, for a job that its call does not wait for. Needs the engine's lock."""
        if self._context.fault:
            raise self._context.fault.error()
        with self._changed:
            if ticket is None:
                self._ready.append((job, steps))
            else:
                self._ticketed[ticket] = job, steps
                self._communicating.add(job)
            while self._next_ticket in self._ticketed:
                self._ready.append(self._ticketed.pop(self._next_ticket))
                self._next_ticket += 1
            self._changed.notify()

    async def run(self, request: Request, steps: Steps, ticket: int | None = None) -> Any:
        job = Job(request.call, request.marks)
        self.submit(job, steps, ticket)
        return await self.outcome(job)

    async def outcome(self, job: Job) -> Any:
        """The job's result. However this ends, the GPU is first given time to let go."""
        call = job.call
        assert call.waiter
        try:
            await call.wait(job.finished)
        except BaseException as error:
            if call.partner is None:
                with call.engine.lock:
                    call._abort(error)
            if not isinstance(error, GeneratorExit):
                await call.waiter.wait(call.engine, job.released, monotonic() + _LET_GO)
            raise
        return job.result

    def stop(self) -> None:
        """The group has ended. Needs the engine's lock."""
        assert self._context.fault
        self._clean = self._context.fault.kind == "closed" and not self._communicating
        if self.communicator and not self._clean:
            # The worker may be stuck inside the library, so another thread must abort.
            aborter = threading.Thread(
                target=_quietly, args=[self.communicator.abort], name="ringcomm-abort", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # at exit, Python may start no thread
                aborter.start()
                self._aborter = aborter
        with self._changed:
            for job, _ in [*self._ready, *self._ticketed.values()]:
                job.released.finish()
            self._ready.clear()
            self._ticketed.clear()
            self._stopped = True
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    async def join(self) -> None:
        """This polls, since it also runs at exit, when executors take no more work."""
        deadline = monotonic() + _LET_GO
        while self.alive and monotonic() < deadline:
            await asyncio.sleep(_LONGEST_NAP)
        if self.alive:
            log.warning("a GPU library has not returned %g s after its group ended", _LET_GO)

    # On the thread

    def connect(self, name: int, ranks: Sequence[int], device: torch.device) -> Any:
        """The communicator of the group's `ranks`. The job with the first ticket makes it."""
        context = self._context
        if self.communicator is None and not context.fault:
            self._store = bootstrap.Store(context, f"ringcomm-{name:x}")
            members = [context.peers[rank].rank for rank in ranks]
            config = cast(Generation, context.engine.observer).config
            self.communicator = hardware.current.connect(
                self._store, members, ranks.index(context.rank), device, config
            )
        if context.fault:
            raise context.fault.error()
        return self.communicator

    def _work(self) -> None:
        nap = _SHORTEST_NAP
        with torch.inference_mode():  # in which any tensor may be written to
            while self._await_work(nap):
                nap = _SHORTEST_NAP if self._turn() else min(1.5 * nap, _LONGEST_NAP)
        if self._aborter:
            self._aborter.join()
        elif self.communicator:
            _quietly(self.communicator.shutdown if self._clean else self.communicator.abort)
        self.communicator = None

    def _await_work(self, nap: float) -> bool:
        with self._changed:
            if not self._ready:
                if self._stopped and not self._running:
                    return False
                self._changed.wait(nap if self._running else None)
        return True

    def _turn(self) -> bool:
        """Start what is new, and go on with what can. False if nothing could."""
        with self._changed:
            new, self._ready = self._ready, []
        self._running |= {job: (self._drained(job, steps), lambda: True) for job, steps in new}
        return any([self._advance(job) for job in list(self._running)])  # noqa: C419 (every job)

    def _advance(self, job: Job) -> bool:
        steps, test = self._running[job]
        try:
            if not test():
                return False
            self._enter_streams(job)
            self._running[job] = steps, next(steps)
        except StopIteration as stop:
            job.result = stop.value
            self._end(job)
        except Exception as error:
            job.devices = []  # the GPU may be what failed
            self._running[job] = self._blame(job, describe_exception(error)), lambda: True
        return True

    def _enter_streams(self, job: Job) -> None:
        """Work on streams of our own, so that the caller's can run ahead meanwhile.

        A job that follows nothing of the caller's is not queued behind those that do.
        """
        streams = hardware.current.streams
        for device in job.devices:
            if (device, job.follows) not in self._streams:
                self._streams[device, job.follows] = streams.Stream(device)
            streams.set_stream(stream := self._streams[device, job.follows])
            if (mark := job.marks.pop(device, None)) is not None:
                mark.wait(stream)

    def _drained(self, job: Job, steps: Steps) -> Steps:
        """`steps`, and then the wait until the GPU has done what they enqueued."""
        result = yield from steps
        yield from drain(job.devices)
        return result

    def _blame(self, job: Job, reason: str) -> Steps:
        """A library mostly fails because a peer has, and then that is the cause to report."""
        context, until = self._context, monotonic() + _AWAIT_VERDICT
        yield lambda: bool(context.fault) or monotonic() > until
        text = f"{context.name(context.rank)} failed on its GPU in {job.call.describe()}: {reason}"
        with context.engine.lock:
            fault = Fault("aborted", (context.rank,), text)
            context.fail(fault)
            job.finished.stop(fault)

    def _end(self, job: Job) -> None:
        del self._running[job]
        with self._context.engine.lock:
            self._communicating.discard(job)
            if not job.finished.done:
                job.finished.finish()
            job.released.finish()


def _quietly(function: Callable[[], None]) -> None:
    try:
        function()
    except Exception as error:
        log.warning("a GPU communicator did not end cleanly: %s", error)
