"""What `ringcomm run` and `spawn` share: starting ranks, watching them, and ending a failed job.

One failure causes others, and a follower often exits before the rank that it followed. So the
first exit does not settle who is to blame: the others get a moment to end by themselves, and a
longer one while every failure so far only points at some other rank.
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
from typing import Self

from ringcomm.errors import DistributedError
from ringcomm.launch import keeper
from ringcomm.launch.console import Console
from ringcomm.support import processes, system

MOMENT = 1.0
"""Seconds that the other ranks have to end by themselves, once the cause is known."""
SEARCH = 5.0
"""Seconds to wait for the cause when only followers have failed."""
GRACE = 5.0
"""Seconds between asking a rank to stop and killing it."""
_TICK = 0.05
_LAST_WORDS = 1 << 15
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def base_environment(local_world_size: int, given: dict[str, str]) -> dict[str, str]:
    """This process's variables and `given`, with the cores shared out unless the user chose."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "RINGCOMM_LATE": "0", **given}
    if not any(environment.get(name) for name in _THREAD_LIMITS):
        share = max(1, system.cpu_count() // local_world_size)
        environment |= dict.fromkeys(_THREAD_LIMITS, str(share))
    return environment


@dataclass
class Process:
    rank: int
    pid: int | None = None
    code: int | None = None
    """Negative for a signal; `None` while it runs."""
    last_words: bytearray = field(default_factory=bytearray)
    """The end of its standard error."""
    report: bytes = b""

    def fate(self) -> str:
        if self.code is None or self.code >= 0:
            return f"rank {self.rank} exited with code {self.code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"rank {self.rank} was killed by {names.get(-self.code, f'signal {-self.code}')}"


class Supervisor:
    """A context manager. When it is left, no process that it started, or that they did, remains."""

    def __init__(self, console: Console) -> None:
        self.running: dict[int, Process] = {}
        self._console = console
        self._events: queue.Queue[keeper.Event | None] = queue.Queue(64)
        self._keeper_ended = False

    def __enter__(self) -> Self:
        (their_orders, orders), (events, their_events) = os.pipe(), os.pipe()
        self._orders = system.private(os.fdopen(orders, "wb"))
        try:
            command = keeper.python_calling(keeper.__name__)
            self._keeper = processes.start_process(
                command, os.environ, [their_orders, their_events]
            )
        finally:
            os.close(their_orders)
            os.close(their_events)
        self._outbox: queue.SimpleQueue[keeper.Start | keeper.Signal | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._receive, args=[events], daemon=True),
            threading.Thread(target=self._send, daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        return self

    def _send(self) -> None:
        with contextlib.suppress(OSError), self._orders:
            while order := self._outbox.get():
                pickle.dump(order, self._orders)
                self._orders.flush()

    def _receive(self, fd: int) -> None:
        ended = contextlib.suppress(EOFError, pickle.UnpicklingError)
        with system.private(open(fd, "rb")) as events, ended:
            while True:
                self._events.put(pickle.load(events))
        self._events.put(None)

    def __exit__(self, *_: object) -> None:
        self._outbox.put(None)
        while not self._keeper_ended:
            with contextlib.suppress(OSError):  # our own output may be what broke
                self._handle(self._events.get())
        self._keeper.wait()
        for thread in self._threads:
            thread.join()
        for process in self.running.values():  # there are none, unless the keeper was killed
            if process.pid:
                processes.signal_group(process.pid, processes.KILL)
        self._console.finish()

    def start(
        self, rank: int, command: list[str], environment: dict[str, str], task: bytes | None = None
    ) -> None:
        self.running[rank] = Process(rank)
        self._outbox.put(keeper.Start(rank, command, environment, task))

    def send_signal(self, rank: int, number: int) -> None:
        self._outbox.put(keeper.Signal(rank, number))

    def poll(self) -> Process | None:
        """Pass output on for an instant. Returns the process that ended in it, if one did."""
        try:
            ended = self._handle(self._events.get(timeout=_TICK))
        except queue.Empty:
            ended = None
        self._console.show_overdue()
        if self._keeper_ended:
            raise DistributedError("the process that keeps the ranks ended before they did")
        return ended

    def _handle(self, event: keeper.Event | None) -> Process | None:
        match event:
            case None:
                self._keeper_ended = True
            case keeper.Started(rank, pid):
                self.running[rank].pid = pid
            case keeper.Output(rank, stream, data):
                if stream == "stderr" and (process := self.running.get(rank)):
                    process.last_words = (process.last_words + data)[-_LAST_WORDS:]
                self._console.write(rank, stream, data)
            case keeper.Ended(rank, code, report):
                process = self.running.pop(rank)
                process.code, process.report = code, report
                self._console.finish(rank)
                return process
        return None

    def exits(self, seconds: float = math.inf) -> Iterator[Process]:
        """Each process as it ends, until none is left or the time is up."""
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline:
            if process := self.poll():
                yield process

    def find_cause(self, first: Process, is_cause: Callable[[Process], bool]) -> Process:
        """The process whose failure led to that of `first`, which may be `first` itself."""
        cause = first if is_cause(first) else next(filter(is_cause, self.exits(SEARCH)), first)
        list(self.exits(MOMENT))
        return cause

    def stop(self, number: int = signal.SIGTERM, hurry: Callable[[], bool] = lambda: False) -> None:
        """Signal every rank and wait a while. Leaving the context kills those that remain."""
        for rank in self.running:
            self.send_signal(rank, number)
        deadline = time.monotonic() + GRACE
        while self.running and time.monotonic() < deadline and not hurry():
            self.poll()
