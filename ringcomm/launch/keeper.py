"""The process between a launcher and its ranks, which sees to it that none of them outlives it.

A launcher that is killed cannot clean up, but its pipes close. So the ranks are children of this
small process, which takes orders from one pipe and sends events down another. When the orders end,
for whatever reason, it kills the ranks and everything that they started.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from ringcomm.support import processes


class Start(NamedTuple):
    rank: int
    command: list[str]
    environment: dict[str, str]
    task: bytes | None
    """If given, the process reads this from its input, and has a pipe for a report."""


class Signal(NamedTuple):
    rank: int
    number: int


class Started(NamedTuple):
    rank: int
    pid: int


class Output(NamedTuple):
    rank: int
    stream: str
    data: bytes


class Ended(NamedTuple):
    rank: int
    code: int
    """Negative for a signal."""
    report: bytes


Event = Started | Output | Ended


def python_calling(module: str) -> list[str]:
    """The command that calls a module's `main`, and finds modules where this process does."""
    paths = "sys.path[:], sys.argv[1:] = sys.argv[1:], []"
    code = f"import sys; {paths}; from {module} import main; main()"
    return [sys.executable, "-c", code, *map(str, sys.path)]


def _thread(function: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


class _Keeper:
    def __init__(self, events: IO[bytes]) -> None:
        self._events, self._sending = events, threading.Lock()
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._starting = threading.Lock()
        self._threads: list[threading.Thread] = []
        _thread(self._bury_orphans)

    def _send(self, event: Event) -> None:
        with self._sending, contextlib.suppress(OSError):  # nobody is left to tell
            pickle.dump(event, self._events)
            self._events.flush()

    def start(self, order: Start) -> None:
        report, their_end = os.pipe()
        plain = None if order.rank == 0 else subprocess.DEVNULL
        try:
            with self._starting:
                process = self._ranks[order.rank] = processes.start_process(
                    order.command,
                    order.environment,
                    [their_end] if order.task else [],
                    stdin=subprocess.PIPE if order.task else plain,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
        except OSError as error:
            os.close(report)
            self._send(Output(order.rank, "stderr", os.fsencode(f"cannot start: {error}\n")))
            self._send(Ended(order.rank, 127, b""))
        else:
            self._send(Started(order.rank, process.pid))
            self._threads.append(_thread(self._attend, order, process, report))
        finally:
            os.close(their_end)

    def _attend(self, order: Start, process: subprocess.Popen[bytes], report_fd: int) -> None:
        streams = {"stdout": process.stdout, "stderr": process.stderr}
        relays = [_thread(self._relay, order.rank, *stream) for stream in streams.items()]
        self._threads += relays
        if process.stdin and order.task:
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(order.task)
        with open(report_fd, "rb") as pipe:
            report = pipe.read()
        code = process.wait()
        processes.signal_group(process.pid, processes.KILL)
        for relay in relays:
            relay.join(0.5)  # a child that left the group may be holding the pipe
        self._send(Ended(order.rank, code, report))

    def _relay(self, rank: int, stream: str, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._send(Output(rank, stream, data))

    def signal(self, rank: int, number: int) -> None:
        process = self._ranks.get(rank)
        if process and process.returncode is None:
            processes.signal_group(process.pid, number)

    def _orphans(self) -> set[int]:
        with self._starting:
            return processes.children() - {
                p.pid for p in self._ranks.values() if p.returncode is None
            }

    def _bury_orphans(self) -> None:
        while True:
            time.sleep(5)
            for pid in self._orphans():
                processes.reap(pid)

    def kill_all(self) -> None:
        for rank in self._ranks:
            self.signal(rank, processes.KILL)
        for process in self._ranks.values():
            process.wait()
        while orphans := self._orphans():  # each one's death hands us its own children
            for pid in orphans:
                processes.reap(pid, kill=True)
        for thread in self._threads:
            thread.join(5)


def main() -> None:
    processes.adopt_orphans()
    processes.raise_descriptor_limit()
    orders_fd, events_fd = processes.inherited_pipes()
    with contextlib.suppress(BrokenPipeError), open(events_fd, "wb") as events:
        keeper = _Keeper(events)
        try:
            with open(orders_fd, "rb") as orders:
                while True:
                    match pickle.load(orders):
                        case Start() as order:
                            keeper.start(order)
                        case Signal(rank, number):
                            keeper.signal(rank, number)
        except (EOFError, pickle.UnpicklingError):
            pass
        finally:
            keeper.kill_all()
