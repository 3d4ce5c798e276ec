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
"""Comes with each socket that the watchdog is handed: the seconds between its bytes.

With no socket, it tells the watchdog that its parent's interpreter runs.
"""
SESSION_VARIABLE = "RINGCOMM_WATCHDOG"
"""For a rank's watchdog, in JSON: the interval, the member's id and key, and the servers."""
MAGIC, MEMBER, NONCE_BYTES = b"RINGLIVE", struct.Struct("<Q32s"), 32
"""What a watchdog says to a server in place of a greeting: `MAGIC`, then the id and a proof."""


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


def proof(key: bytes, nonce: bytes) -> bytes:
    import hmac

    return hmac.digest(key, MAGIC + nonce, "sha256")


def _vouch(server: tuple[str, int], member: int, key: bytes, timeout: float) -> None:
    with contextlib.suppress(OSError), socket.create_connection(server, timeout) as sock:
        sock.sendall(MAGIC)
        with sock.makefile("rb") as reader:
            greeting = reader.read(len(MAGIC) + 3 + NONCE_BYTES)
        sock.sendall(MEMBER.pack(member, proof(key, greeting[-NONCE_BYTES:])))


def _run_watchdog(pid: int) -> None:
    """While `pid` runs, write bytes to each socket that arrives on standard input.

    A rank that holds the GIL cannot replace a connection, or find a standby. So while it is silent,
    also dial each server for it.
    """
    import json
    import resource
    import threading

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
    period, member, key, servers = json.loads(os.environ.get(SESSION_VARIABLE, '[0, 0, "", []]'))
    due = heard = time.monotonic()
    while True:
        periods = [*intervals.values(), *[period] * bool(servers)]
        timeout = max(0.0, due - time.monotonic()) if periods else None
        if select.select([parent], [], [], timeout)[0]:
            data, fds, _, _ = socket.recv_fds(parent, INTERVAL.size, 1)
            if not data:
                return
            intervals |= dict.fromkeys(fds, *INTERVAL.unpack(data))
            heard = time.monotonic()
            continue
        due = time.monotonic() + min(periods)
        if not watch.has_run():
            continue
        for host, port in servers if time.monotonic() > heard + 1.5 * period else ():
            arguments = (host, port), member, bytes.fromhex(key), 2 * period
            threading.Thread(target=_vouch, args=arguments, daemon=True).start()
        for fd in list(intervals):
            try:
                os.write(fd, b"\0")
            except BlockingIOError:  # the other end is busy too
                pass
            except OSError:
                del intervals[fd]
                os.close(fd)


if __name__ == "__main__":
    _run_watchdog(int(sys.argv[1]))
