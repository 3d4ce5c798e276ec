"""Shared memory, and reading the memory of another process. Both need Linux."""

import ctypes
import errno
import io
import mmap
import os
import platform
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ringcomm.support.inheritance import keep_for_children
from ringcomm.support.system import owned

HAS_MEMFD = sys.platform == "linux" and hasattr(os, "posix_fallocate")
REORDERS = platform.machine().lower() not in ("x86_64", "amd64")
"""Whether the processor may reorder two stores or two loads, as Arm may and x86 may not."""
_FIXED = 0x10  # MAP_FIXED
LONGEST_COPY = 512 * 1024
"""The bytes to copy at once; `copy_bytes` says why."""
_CLOSE_ON_EXEC, _REMOVE = 1, 9  # MFD_CLOEXEC and MADV_REMOVE


def full_barrier() -> None:
    """Order all earlier loads and stores before all later ones, on any processor.

    Python has no fence, but Linux's scheduler is documented to make a full one.
    """
    os.sched_yield()


def new_fence() -> tuple[Callable[[bool], object], Callable[[], object]]:
    """Two functions. `first(False)` and then `second()` keep later loads behind earlier stores.

    On x86 taking a lock does that, as any atomic instruction does. It is taken without blocking,
    since an exception may have come between the last two calls. On Arm a lock is not enough.
    """
    lock = threading.Lock()

    def barrier_and_release() -> None:
        full_barrier()
        lock.release()

    return lock.acquire, barrier_and_release if REORDERS else lock.release


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Copy between two flat byte views of one length, which must not overlap.

    On AMD processors, glibc 2.36 takes a slower way for a copy as large as the L2 cache.
    With 1 MiB of that, two halves take a quarter to a third less time than the whole.
    """
    while len(source) > LONGEST_COPY:
        target[:LONGEST_COPY] = source[:LONGEST_COPY]
        target, source = target[LONGEST_COPY:], source[LONGEST_COPY:]
    target[:] = source


def create_shared_memory(size: int) -> io.FileIO:
    """A file in memory that has no name, so it ends with the processes that hold it."""
    if not (HAS_MEMFD and hasattr(_libc(), "memfd_create")):  # glibc has it from 2.27
        raise OSError("this system has no memfd_create")
    # Pythons that were built for an old C library, such as conda's, have no `os.memfd_create`.
    try:
        file = owned(_libc().memfd_create, b"ringcomm", _CLOSE_ON_EXEC)
    except ValueError:  # the descriptor is -1
        raise _last_error() from None
    try:
        os.fchmod(file.fileno(), 0o600)
        if size:
            reserve_pages(file.fileno(), size)
    except BaseException:
        file.close()
        raise
    return file


def reserve_pages(fd: int, size: int) -> None:
    """Raises `OSError` now if there is no room, where a later write would get SIGBUS."""
    os.posix_fallocate(fd, 0, size)


def path_of(fd: int) -> str:
    """By which another process of this user can open the same file."""
    return f"/proc/{os.getpid()}/fd/{fd}"


def address_of(array: Any) -> int:
    """That of a contiguous numpy array. ctypes is quicker, but takes only what may be written."""
    if array.flags.writeable and array.nbytes:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    return int(array.ctypes.data)


@dataclass
class Range:
    """Where a mapping lies, in this process and in its file."""

    address: int
    offset: int
    size: int
    mapping: Callable[[], object]
    """A weak reference. Unlike a finalizer, it cannot be skipped by Ctrl-C or at exit."""

    @property
    def freed(self) -> bool:
        return self.mapping() is None


class Mapping:
    """Part of a file of shared memory, for `np.asarray`. It is unmapped with its last view.

    Unlike `mmap.mmap` it keeps no descriptor open. With `on_free` it owns its pages. Those are
    then freed too and reported to that function, but only once no forked child can have a view.
    """

    def __init__(
        self, fd: int, size: int, offset: int = 0, on_free: Callable[[Range], object] | None = None
    ) -> None:
        # This owns the addresses from the start, so a KeyboardInterrupt below leaks no mapping.
        self._reserved = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        address = address_of(np.frombuffer(self._reserved, np.uint8))
        self.range = Range(address, offset, size, weakref.ref(self))
        self.replace(0, fd, offset, size)
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        if on_free:
            weakref.finalize(self, _free, self.range, os.getpid(), on_free).atexit = False
            keep_for_children(self)

    def replace(self, start: int, fd: int, offset: int, size: int) -> None:
        """From byte `start` of the mapping, show `size` bytes at `offset` in the file instead."""
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _FIXED
        if _libc().mmap(self.range.address + start, size, access, flags, fd, offset) == -1:
            raise _last_error()


def _free(mapped: Range, owner: int, on_free: Callable[[Range], object]) -> None:
    if owner == os.getpid():  # a forked child must not free its parent's pages
        _libc().madvise(mapped.address, mapped.size, _REMOVE)
        on_free(mapped)


@cache
def _libc() -> ctypes.CDLL:
    libc, memory = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = *memory, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.madvise.argtypes = *memory, ctypes.c_int
    return libc


def _last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))


# Reading another process's memory

_IOVEC = struct.Struct("PN")


def read_process(pid: int, parts: Sequence[tuple[int, int, int]]) -> bool:
    """On Linux, copy each `(address here, address there, length)` in order. False if one is gone.

    Raises `PermissionError` if this process may not read that one.
    """
    here, there, total = b"", b"", 0
    for mine, theirs, length in parts:
        here, there = here + _IOVEC.pack(mine, length), there + _IOVEC.pack(theirs, length)
        total += length
    copied = _process_vm_readv()(pid, here, len(parts), there, len(parts), 0)
    if copied < 0 and (number := ctypes.get_errno()) in (errno.EPERM, errno.EACCES):
        raise PermissionError(number, os.strerror(number))
    return copied == total


@cache
def _process_vm_readv() -> Callable[..., int]:
    function = _libc().process_vm_readv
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
    except (OSError, AttributeError):  # the C library may lack the call
        return None
