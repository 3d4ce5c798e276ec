"""Shared memory, and reading the memory of another process. Both need Linux."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

HAS_MEMFD = sys.platform == "linux" and hasattr(os, "memfd_create")
_COPY = 512 * 1024


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Copy between two flat byte views of one length, which must not overlap.

    On AMD processors, glibc 2.36 takes a slower way for a copy as large as the L2 cache.
    With 1 MiB of that, two halves take a quarter to a third less time than the whole.
    """
    while len(source) > _COPY:
        target[:_COPY] = source[:_COPY]
        target, source = target[_COPY:], source[_COPY:]
    target[:] = source


def create_shared_memory(size: int) -> int:
    """The descriptor of memory that has no name, so it ends with the processes that hold it."""
    if not HAS_MEMFD:
        raise OSError("this system has no memfd_create")
    fd = os.memfd_create("ringcomm")
    try:
        os.fchmod(fd, 0o600)
        os.posix_fallocate(fd, 0, size)  # running out later, on first touch, would be SIGBUS
    except OSError:
        os.close(fd)
        raise
    return fd


# Reading another process's memory

_IOVEC = struct.Struct("PN")


def read_process(pid: int, parts: Sequence[tuple[int, int, int]]) -> bool:
    """On Linux, copy each `(address here, address there, length)` in order. False if one is gone.

    Raises `PermissionError` if this process may not read that one.
    """
    here = b"".join([_IOVEC.pack(address, length) for address, _, length in parts])
    there = b"".join([_IOVEC.pack(address, length) for _, address, length in parts])
    copied = _process_vm_readv()(pid, here, len(parts), there, len(parts), 0)
    if copied < 0 and (number := ctypes.get_errno()) in (errno.EPERM, errno.EACCES):
        raise PermissionError(number, os.strerror(number))
    return copied == sum([length for _, _, length in parts])


@cache
def _process_vm_readv() -> Callable[..., int]:
    function = ctypes.CDLL(None, use_errno=True).process_vm_readv
    vectors = ctypes.c_char_p, ctypes.c_ulong
    function.argtypes = ctypes.c_int, *vectors, *vectors, ctypes.c_ulong
    function.restype = ctypes.c_ssize_t
    return function


_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def readers() -> str | None:
    """Equal for the processes of one host that can expect to read each other's memory.

    `None` if this one cannot: Yama lets it read only its descendants, or a filter bars the call.
    """
    word = ctypes.c_uint64()
    try:
        if _YAMA.exists() and _YAMA.read_text().strip() != "0":
            return None
        if not read_process(os.getpid(), [(ctypes.addressof(word), ctypes.addressof(word), 8)]):
            return None
        spaces = (os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("pid", "user"))
        return "/".join(map(str, (*spaces, os.getgid())))
    except OSError:
        return None
