"""The subreaper: the parent process of the ranks, which ensures that none outlives the launcher.

A launcher that is killed cannot clean up, but its pipes close. So the ranks are children of this
small process, which reads requests from one pipe and writes events to another. When the first pipe
closes, it kills the ranks and everything that they started. Only the processes that clean up after
a rank get time to end by themselves.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from ringcomm.support import processes

_CLEAN_UP_SECONDS = 10.0


class Start(NamedTuple):
    rank: int
    command: list[str]
    environment: dict[str, str]
    task: bytes | None
    """If given, the process reads this from its input, and has a pipe for a result."""


class Signal(NamedTuple):
    rank: int
    number: int


class Started(NamedTuple):
    rank: int
    pid: int


class Wrote(NamedTuple):
    rank: int
    stream: str
    data: bytes


class Exited(NamedTuple):
    rank: int
    code: int
    """Negative for a signal."""
    result: bytes


ProcessEvent = Started | Wrote | Exited


def python_calling(module: str) -> list[str]:
    """The command that calls a module's `main`, and finds modules where this process does."""
    paths = "sys.path[:], sys.argv[1:] = sys.argv[1:], []"
    code = f"import sys; {paths}; from {module} import main; main()"
    return [sys.executable, "-c", code, *map(str, sys.path)]


def start_thread(function: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


class _Subreaper:
    def __init__(self, events: IO[bytes]) -> None:
        self._events, self._sending = events, threading.Lock()
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._starting = threading.Lock()
        self._threads: list[threading.Thread] = []
        start_thread(self._reap_orphans)

    def _send(self, event: ProcessEvent) -> None:
        with self._sending, contextlib.suppress(OSError):  # the launcher has gone
            pickle.dump(event, self._events)
            self._events.flush()

    def start(self, request: Start) -> None:
        result, their_end = os.pipe()
        stdin = None if request.rank == 0 else subprocess.DEVNULL
        try:
            with self._starting:
                process = self._ranks[request.rank] = processes.start_process(
                    request.command,
                    request.environment,
                    [their_end] if request.task else [],
                    stdin=subprocess.PIPE if request.task else stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
        except OSError as error:
            os.close(result)
            self._send(Wrote(request.rank, "stderr", os.fsencode(f"cannot start: {error}\n")))
            self._send(Exited(request.rank, 127, b""))
        else:
            self._send(Started(request.rank, process.pid))
            self._threads.append(start_thread(self._monitor, request, process, result))
        finally:
            os.close(their_end)

    def _monitor(self, request: Start, process: subprocess.Popen[bytes], result_fd: int) -> None:
        streams = {"stdout": process.stdout, "stderr": process.stderr}
        relays = [start_thread(self._relay, request.rank, *stream) for stream in streams.items()]
        self._threads += relays
        if process.stdin and request.task:
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(request.task)
        with open(result_fd, "rb") as pipe:
            result = pipe.read()
        code = process.wait()
        processes.signal_group(process.pid, processes.KILL)
        for relay in relays:
            relay.join(0.5)  # a child that left the group may be holding the pipe
        self._send(Exited(request.rank, code, result))

    def _relay(self, rank: int, stream: str, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._send(Wrote(rank, stream, data))

    def send_signal(self, rank: int, number: int) -> None:
        process = self._ranks.get(rank)
        if process and process.returncode is None:
            processes.signal_group(process.pid, number)

    def _orphans(self) -> set[int]:
        with self._starting:
            ranks = {p.pid for p in self._ranks.values() if p.returncode is None}
            return processes.children() - ranks

    def _reap_orphans(self) -> None:
        while True:
            time.sleep(5)
            for pid in self._orphans():
                processes.reap(pid)

    def kill_all(self) -> None:
        for rank in self._ranks:
            self.send_signal(rank, processes.KILL)
        for process in self._ranks.values():
            process.wait()
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while orphans := self._orphans():  # killing one makes its children our orphans
            spared = set(
                filter(processes.is_cleaner, orphans if time.monotonic() < deadline else ())
            )
            for pid in orphans:
                processes.reap(pid, kill=pid not in spared)
            time.sleep(0.01 if spared else 0)
        for thread in self._threads:
            thread.join(5)
            while thread.is_alive() and self._sending.locked():  # the output's reader is slow
                thread.join(5)


def main() -> None:
    # A scheduler may signal every process of a job. This one must go on relaying the ranks' output.
    # Ignoring the signals would not do, as the ranks would inherit that.
    for number in processes.stop_signals() + processes.warning_signals():
        signal.signal(number, lambda *_: None)
    processes.keep_exit_codes()
    processes.adopt_orphans()
    processes.raise_descriptor_limit()
    requests_fd, events_fd = processes.inherited_pipes()
    with contextlib.suppress(BrokenPipeError), open(events_fd, "wb") as events:
        subreaper = _Subreaper(events)
        try:
            with open(requests_fd, "rb") as requests:
                while True:
                    match pickle.load(requests):
                        case Start() as request:
                            subreaper.start(request)
                        case Signal(rank, number):
                            subreaper.send_signal(rank, number)
        except (EOFError, pickle.UnpicklingError):
            pass
        finally:
            subreaper.kill_all()
