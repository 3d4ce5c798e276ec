"""Telling a process that runs from one that is stopped, without the help of its interpreter.

This file is also the watchdog's program, so it imports only the standard library.
"""

import contextlib
import os
import select
import signal
import socket
import struct
import sys
import time

INTERVAL = struct.Struct("d")
"""Comes with each socket that the watchdog is handed: the seconds between its bytes."""


def process_namespace() -> str | None:
    """Names the space of process ids. `None` if processes cannot be watched here."""
    if sys.platform != "linux":
        return sys.platform
    try:
        return None if _activity(os.getpid()) is None else os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _activity(pid: int) -> float | None:
    """A number that changes for as long as the process runs, or `None`."""
    if sys.platform == "win32":  # which has no signal that stops a process
        return time.monotonic()
    with contextlib.suppress(OSError, OverflowError):
        if sys.platform == "linux":
            # Its CPU time, as by `clock_getcpuclockid`. This moves even if the holder of the GIL
            # sleeps, because a thread that waits for the GIL wakes at every switch interval.
            return time.clock_gettime_ns(~pid << 3 | 2)
        import subprocess

        state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True).stdout
        if state.strip()[:1] not in b"TZ":
            return time.monotonic()
    return None


class ProcessWatch:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._seen: float | None = None

    def has_run(self) -> bool:
        """Whether the process has run since the last call. False on the first after `reset`."""
        before, self._seen = self._seen, _activity(self._pid)
        return None not in (before, self._seen) and before != self._seen

    def reset(self) -> None:
        self._seen = None


def hand_over(watchdog: socket.socket, fd: int, interval: float) -> None:
    socket.send_fds(watchdog, [INTERVAL.pack(interval)], [fd])


def _run_watchdog(pid: int) -> None:
    """While `pid` runs, write bytes to each socket that arrives on standard input."""
    import resource

    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
    # A scheduler may signal every process of a job. This one ends only with its input.
    for name in (
        "SIGINT",
        "SIGTERM",
        "SIGHUP",
        "SIGQUIT",
        "SIGUSR1",
        "SIGUSR2",
        "SIGXCPU",
        "SIGALRM",
    ):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    parent, watch = socket.socket(fileno=0), ProcessWatch(pid)
    intervals: dict[int, float] = {}
    due = None
    while True:
        timeout = None if due is None else max(0.0, due - time.monotonic())
        if select.select([parent], [], [], timeout)[0]:
            data, fds, _, _ = socket.recv_fds(parent, INTERVAL.size, 1)
            if not data:
                return
            intervals |= dict.fromkeys(fds, *INTERVAL.unpack(data))
            due = due or time.monotonic()
            continue
        for fd in list(intervals) if watch.has_run() else ():
            try:
                os.write(fd, b"\0")
            except BlockingIOError:  # the other end is busy too
                pass
            except OSError:
                del intervals[fd]
                os.close(fd)
        due = time.monotonic() + min(intervals.values()) if intervals else None


if __name__ == "__main__":
    _run_watchdog(int(sys.argv[1]))
