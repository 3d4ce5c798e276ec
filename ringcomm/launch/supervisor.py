"""What `ringcomm run` and `spawn` share: starting ranks, watching them, and ending a failed job.

When one rank fails, the others raise errors that name it. Those failures are *secondary*, and such
a rank often exits first. So the first exit does not show the root cause: the supervisor waits for
a failure that is not secondary, and then gives the other ranks a short time to exit by themselves.
"""

import contextlib
import math
import os
import pickle
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

from ringcomm.errors import DistributedError, name_ranks
from ringcomm.launch import subreaper
from ringcomm.launch.console import Console
from ringcomm.launch.subreaper import start_thread
from ringcomm.support import processes, system

EXIT_TIMEOUT = 1.0
"""Seconds that the other ranks have to end by themselves, once the cause is known."""
ROOT_CAUSE_TIMEOUT = 5.0
"""Seconds to wait for the cause while all failures are secondary."""
SHUTDOWN_TIMEOUT = 30.0
"""Seconds between passing a stop signal on to the ranks and killing them, as in torchrun."""
FAILED_SHUTDOWN_TIMEOUT = 5.0
"""The same, when the ranks are stopped because one of them has failed."""
INPUT_VARIABLE = "RINGCOMM_INPUT"
_POLL_INTERVAL = 0.05
_STDERR_TAIL_BYTES = 1 << 15
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def base_environment(local_world_size: int, given: dict[str, str]) -> dict[str, str]:
    """This process's variables and `given`, with thread limits unless the user set any."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "RINGCOMM_LATE": "0", **given}
    if not any(environment.get(name) for name in _THREAD_LIMITS):
        share = max(1, system.cpu_count() // local_world_size)
        environment |= dict.fromkeys(_THREAD_LIMITS, str(share))
    if "PYTHONBREAKPOINT" not in environment and (path := processes.input_path()):
        environment["PYTHONBREAKPOINT"] = "ringcomm.launch.debugger.set_trace"
        environment[INPUT_VARIABLE] = path
    return environment


@dataclass
class RankProcess:
    rank: int
    pid: int | None = None
    code: int | None = None
    """Negative for a signal; `None` while it runs."""
    stderr_tail: bytearray = field(default_factory=bytearray)
    """The end of its standard error."""
    result: bytes = b""

    def exit_reason(self) -> str:
        if self.code is None or self.code >= 0:
            return f"rank {self.rank} exited with code {self.code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"rank {self.rank} was killed by {names.get(-self.code, f'signal {-self.code}')}"


class _Flush(threading.Event):
    """Set once the requests that were queued before it have been written."""


class Supervisor:
    """A context manager. On exit, it kills the remaining ranks and all their descendants."""

    def __init__(self, console: Console) -> None:
        self.running: dict[int, RankProcess] = {}
        self._console = console
        self._events: queue.Queue[subreaper.ProcessEvent | None] = queue.Queue(64)
        self._subreaper_ended = False
        self._handlers = contextlib.ExitStack()

    def __enter__(self) -> Self:
        (their_requests, requests), (events, their_events) = os.pipe(), os.pipe()
        their_ends = [their_requests, their_events]
        self._requests = system.private(os.fdopen(requests, "wb"))
        try:
            command = subreaper.python_calling(subreaper.__name__)
            self._subreaper = processes.start_process(command, os.environ, their_ends)
        finally:
            for fd in their_ends:
                os.close(fd)
        self._pending = queue.SimpleQueue[subreaper.Start | subreaper.Signal | _Flush | None]()
        self._threads = start_thread(self._receive, events), start_thread(self._send)
        suspend = processes.SUSPEND
        if suspend and threading.current_thread() is threading.main_thread():
            unhandled = [suspend] if signal.getsignal(suspend) == signal.SIG_DFL else []
            self._handlers.enter_context(
                processes.handling(unhandled, lambda _: processes.suspend(self.signal_all))
            )
        return self

    def _send(self) -> None:
        with contextlib.suppress(OSError), self._requests:
            while request := self._pending.get():
                if isinstance(request, _Flush):
                    request.set()
                else:
                    pickle.dump(request, self._requests)
                    self._requests.flush()

    def _receive(self, fd: int) -> None:
        ended = contextlib.suppress(EOFError, pickle.UnpicklingError)
        with system.private(open(fd, "rb")) as events, ended:
            while True:
                self._events.put(pickle.load(events))
        self._events.put(None)

    def __exit__(self, *_: object) -> None:
        self._handlers.close()
        self._pending.put(None)
        while not self._subreaper_ended:
            with contextlib.suppress(OSError):  # our own output may be what broke
                self._handle(self._events.get())
        self._subreaper.wait()
        for thread in self._threads:
            thread.join()
        for process in self.running.values():  # there are none, unless the subreaper was killed
            if process.pid:
                processes.signal_group(process.pid, processes.KILL)
        self._console.finish()

    def start(
        self, rank: int, command: list[str], environment: dict[str, str], task: bytes | None = None
    ) -> None:
        self.running[rank] = RankProcess(rank)
        self._pending.put(subreaper.Start(rank, command, environment, task))

    def send_signal(self, rank: int, number: int) -> None:
        self._pending.put(subreaper.Signal(rank, number))

    def signal_all(self, number: int) -> None:
        """Returns once the subreaper has the request. Safe to call in a signal handler."""
        for rank in list(self.running):
            self.send_signal(rank, number)
        self._pending.put(flush := _Flush())
        flush.wait(1)

    def poll(self) -> RankProcess | None:
        """Wait briefly for one event and handle it. Returns the process that exited, if any."""
        try:
            ended = self._handle(self._events.get(timeout=_POLL_INTERVAL))
        except queue.Empty:
            ended = None
        self._console.show_overdue()
        if self._subreaper_ended:
            raise DistributedError("the ranks' parent process ended before they did")
        return ended

    def _handle(self, event: subreaper.ProcessEvent | None) -> RankProcess | None:
        match event:
            case None:
                self._subreaper_ended = True
            case subreaper.Started(rank, pid):
                self.running[rank].pid = pid
            case subreaper.Wrote(rank, stream, data):
                if stream == "stderr" and (process := self.running.get(rank)):
                    process.stderr_tail = (process.stderr_tail + data)[-_STDERR_TAIL_BYTES:]
                self._console.write(rank, stream, data)
            case subreaper.Exited(rank, code, result):
                process = self.running.pop(rank)
                process.code, process.result = code, result
                self._console.finish(rank)
                return process
        return None

    def exits(self, seconds: float = math.inf) -> Iterator[RankProcess]:
        """Each process as it ends, until none is left or the time is up."""
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline:
            if process := self.poll():
                yield process

    def find_cause(self, first: RankProcess, test: Callable[[RankProcess], bool]) -> RankProcess:
        """The first process to exit that passes `test`, counting `first`; or else `first`."""
        cause = next(filter(test, chain([first], self.exits(ROOT_CAUSE_TIMEOUT))), first)
        list(self.exits(EXIT_TIMEOUT))
        return cause

    def stop(
        self,
        number: int = signal.SIGTERM,
        timeout: float = FAILED_SHUTDOWN_TIMEOUT,
        abort: Callable[[], bool] = lambda: False,
    ) -> None:
        """Signal every rank and wait for them. Leaving the context kills those that remain."""
        self.signal_all(number)
        start = time.monotonic()
        while self.running and time.monotonic() < start + timeout and not abort():
            self.poll()
        if self.running:
            self._console.log(
                f"killing {name_ranks(sorted(self.running))}, still running"
                f" {time.monotonic() - start:.0f} s after {signal.Signals(number).name}"
            )
