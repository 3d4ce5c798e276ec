"""What differs between operating systems: clocks, cores, polling, sockets and forking."""

import asyncio
import contextlib
import errno
import importlib.machinery
import importlib.util
import io
import math
import os
import select
import signal
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ringcomm.support.event import Event

HAS_EPOLL = hasattr(select, "epoll")
READABLE, WRITABLE = 0x1, 0x4
HAS_SENDMSG = hasattr(socket.socket, "sendmsg")
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
"""A flag for sending, so that a lost peer cannot kill a process that has SIGPIPE's default."""
HAS_LOCAL_ADDRESSES = sys.platform == "linux"
_LONGEST_WAIT = 0.1 if sys.platform.startswith("win") else 3600.0
"""On Windows, Ctrl-C ends no `select`, and before Python 3.14 no wait for a lock either."""
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _real_clock() -> Callable[[], float]:
    """From a `time` module of its own. freezegun replaces the usual one's clocks in all modules."""
    spec = importlib.machinery.BuiltinImporter.find_spec("time")
    assert spec
    importlib.machinery.BuiltinImporter.exec_module(own := importlib.util.module_from_spec(spec))
    # Before Python 3.13, Windows' monotonic clock moves in steps of 16 ms: too coarse to spin by.
    return own.perf_counter if sys.platform.startswith("win") else own.monotonic  # type: ignore[no-any-return]


monotonic = _real_clock()
yield_cpu: Callable[[], object] = getattr(os, "sched_yield", partial(time.sleep, 0))


def cpu_mask() -> int:
    """The CPUs that this process may run on, with one bit for each."""
    if hasattr(os, "sched_getaffinity"):
        return sum(1 << cpu for cpu in os.sched_getaffinity(0))
    return (1 << (os.cpu_count() or 1)) - 1


def cpu_count() -> int:
    """How many CPUs this process can keep busy, given its affinity and its container's quota."""
    return min([cpu_mask().bit_count(), *map(math.ceil, _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """The limits, in CPUs, on this process's control group and on the groups that contain it."""
    try:
        memberships = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers:  # cgroup v2
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _CGROUPS / controllers, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group at the root, and none of the folders that `path` names.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join((root / folder / f).read_text() for f in files).split()
                if quota.isdecimal():  # no limit is "max" or "-1"
                    yield int(quota) / int(period)


def new_event_loop() -> asyncio.AbstractEventLoop:
    """A loop that has `add_reader`: uvloop's where it exists."""
    try:
        import uvloop
    except ImportError:
        loop = asyncio.SelectorEventLoop()
        loop.time = monotonic  # type: ignore[method-assign]
        return loop
    return uvloop.new_event_loop()


def green_threads() -> str | None:
    """The library that has replaced this process's threads or its polling, if one has."""
    gevent, eventlet = map(sys.modules.get, ("gevent.monkey", "eventlet.patcher"))
    if gevent and any(map(gevent.is_module_patched, ("threading", "select"))):
        return "gevent"
    is_patched = eventlet and any(map(eventlet.is_monkey_patched, ("thread", "select")))
    return "eventlet" if is_patched else None


def new_epoll() -> "select.epoll":
    """Where `HAS_EPOLL`. Its events have the numbers `READABLE` and `WRITABLE`."""
    return select.epoll()


def wait_for_io(readers: Iterable[int], writers: Iterable[int], timeout: float | None) -> None:
    """Sleep until one of the descriptors is ready. It may return earlier."""
    timeout = _LONGEST_WAIT if timeout is None else min(timeout, _LONGEST_WAIT)
    if not hasattr(select, "poll"):
        with contextlib.suppress(OSError):  # another thread closed one: the caller looks again
            select.select(list(readers), list(writers), [], timeout)
        return
    masks = dict.fromkeys(readers, select.POLLIN)
    for fd in writers:
        masks[fd] = masks.get(fd, 0) | select.POLLOUT
    poll = select.poll()
    for fd, mask in masks.items():
        poll.register(fd, mask)
    poll.poll(timeout * 1000)


def wait_for(event: Event) -> None:
    """`event.wait()`, which Ctrl-C interrupts on every system."""
    while not event.wait(_LONGEST_WAIT):
        pass


class _Owner(io.FileIO):
    """Closes its descriptor when it is dropped at the latest, and does not warn of that."""

    __del__ = io.FileIO.close


def owned(opener: Callable[..., int], *args: Any) -> io.FileIO:
    """A file for the descriptor that `opener(*args)` returns, which must be a function in C.

    No Python code runs between the two, so Ctrl-C cannot leave the descriptor without an owner.
    """
    return next(map(_Owner, starmap(opener, [args]), ["r+"]))


def is_out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def block_sigpipe() -> None:
    """Make this thread's writes to a closed connection only raise, those of OpenSSL included."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


def without_sigpipe(transfer: Callable[[Any], int], data: bytes | memoryview) -> int:
    """Call OpenSSL, which cannot be given `NO_SIGPIPE`. Python's default is to ignore SIGPIPE."""
    if not hasattr(signal, "sigwait") or signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
        return transfer(data)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return transfer(data)
    finally:
        if signal.SIGPIPE not in mask:
            if signal.SIGPIPE in signal.sigpending():
                signal.sigwait([signal.SIGPIPE])
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def pass_on_interruption(error: OSError) -> None:
    """Raise `error` if a signal handler did, as a watchdog's does, and not the system call."""
    if error.errno is None and not isinstance(error, BlockingIOError | ConnectionError):
        raise error


def allow_rebinding(sock: socket.socket) -> None:
    """Let a listener take a port whose last connections are still in TIME_WAIT."""
    if os.name == "posix":  # on Windows the same option takes over a port that is in use
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def enable_keepalive(sock: socket.socket) -> None:
    """Notice a dead host after about two minutes of silence, not the default two hours."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
    for option, value in ((idle, 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def disable_pacing(sock: socket.socket) -> None:
    """Use Reno, for connections over loopback. Only fully effective before listen or connect.

    Where the default is BBR, its timers pace those too, and make large transfers up to twice
    as slow. A system that refuses keeps its own choice.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A free port for another process to listen on. Linux hands it to nobody else meanwhile."""
    with socket.socket() as sock:
        allow_rebinding(sock)
        sock.bind(("127.0.0.1", 0))
        port = sock.getsockname()[1]
        if sys.platform != "linux":  # elsewhere, holding it would shut that process out too
            sock.close()
        yield port


def interface_addresses(name: str) -> list[str]:
    """On Linux, the addresses of a network interface that other hosts could dial."""
    if sys.platform != "linux":
        return []
    import fcntl

    found, get_address = [], 0x8915  # SIOCGIFADDR
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
        request = struct.pack("40s", os.fsencode(name))
        found.append(socket.inet_ntoa(fcntl.ioctl(sock, get_address, request)[20:24]))
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/net/if_inet6").read_text().splitlines():
            digits, _, _, scope, _, owner = line.split()
            if owner == name and scope != "20":  # link-local
                found.append(socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits)))
    return found


# Local sockets


@cache
def boot_id() -> str:
    """On Linux, a random name for this run of the kernel. Elsewhere it is empty."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def host_identity() -> str:
    """Equal for the processes that count as one host: the same kernel and network namespace."""
    with contextlib.suppress(OSError):
        if boot := boot_id():
            return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def same_kernel(host: str, other: str) -> bool:
    """Whether two results of `host_identity` are known to come from one machine."""
    boot, _, _ = host.rpartition("/")
    return bool(boot) and other.startswith(f"{boot}/")


def local_socket(kind: int = socket.SOCK_STREAM) -> socket.socket:
    return socket.socket(socket.AF_UNIX, kind)


def local_sockets() -> str:
    """The kernel's table of them."""
    return Path("/proc/net/unix").read_text(errors="replace")


def user_id() -> int:
    return os.geteuid()


def local_address(name: str) -> str:
    """An address in the abstract namespace, which leaves no file behind."""
    return f"\0ringcomm-{name}"


def send_descriptors(sock: socket.socket, data: bytes, fds: list[int]) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds)
    sock.sendmsg([data], [rights], NO_SIGPIPE)


def receive_files(sock: socket.socket, length: int, most: int) -> tuple[bytes, list[io.FileIO]]:
    """Up to `length` bytes, which end with those that the descriptors were sent with, if any."""
    came: list[Any] = []
    files: list[io.FileIO] = []
    room, flags = socket.CMSG_LEN(4 * most), socket.MSG_CMSG_CLOEXEC
    try:
        # An assignment could be cut off by Ctrl-C, while `extend` stores the result at once.
        came.extend(map(sock.recvmsg, [length], [room], [flags]))
        files.extend(map(_Owner, _descriptors_in(came)))
        return came[0][0], files
    except BaseException:
        for fd in _descriptors_in(came)[len(files) :]:
            os.close(fd)
        raise


def _descriptors_in(messages: list[Any]) -> list[int]:
    return [fd for each in messages for _, _, fds in each[1] for fd in memoryview(fds).cast("i")]


def same_user(sock: socket.socket) -> bool:
    """Whether the process at the other end of a local socket runs as this one's user."""
    return _credentials(sock)[1] == os.geteuid()


def process_at(sock: socket.socket) -> int:
    """The process at the other end of a local socket; 0 if it is in another pid namespace."""
    return _credentials(sock)[0]


def _credentials(sock: socket.socket) -> tuple[int, ...]:
    layout = struct.Struct("iII")
    return layout.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))


# Fork


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


Held = TypeVar("Held", bound=HasDescriptor)
_private: "weakref.WeakSet[HasDescriptor]" = weakref.WeakSet()


def private(held: Held) -> Held:
    """Keep `held` from forked children, whose copy of a socket would hide this process's death."""
    _private.add(held)
    return held


def duplicate(fd: int) -> io.FileIO:
    """A second, private descriptor for the same thing."""
    return private(owned(os.dup, fd))


def _disown_after_fork() -> None:
    # Replaced rather than closed: the objects still hold their numbers, and will close them.
    null = os.open(os.devnull, os.O_RDWR)
    for held in list(_private):
        with contextlib.suppress(OSError, ValueError):
            os.dup2(null, held.fileno(), inheritable=False)
    os.close(null)
    _private.clear()
    for each in list(_inherited):
        each.disown()


def at_fork(**callbacks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, where there is that."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**callbacks)


def after_fork(callback: Callable[[], None]) -> None:
    """Call `callback` in every child that this process forks."""
    at_fork(after_in_child=callback)


class Inherited(Protocol):
    def disown(self) -> None:
        """Called in a forked child, where any lock may be held by a thread that is gone."""


_inherited: "weakref.WeakSet[Inherited]" = weakref.WeakSet()
disown_in_children = _inherited.add

after_fork(_disown_after_fork)
