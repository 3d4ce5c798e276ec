"""Writing part of a file while processes on other hosts write the parts beside it."""

import os
import sys
from pathlib import Path


def write_range(path: Path, offset: int, data: memoryview) -> None:
    """Write exactly these bytes of an existing file.

    Linux's NFS client widens a write to whole pages, which would undo a neighbour's bytes. It does
    not while a range of the file is locked, or if writes are synchronous, which is slower.
    """
    if not data.nbytes:  # a lock of length 0 would reach to the end of the file
        return
    with path.open("r+b") as file:
        if _lock(file.fileno(), offset, data.nbytes):
            file.seek(offset)
            file.write(data)
            return
    with open(os.open(path, os.O_WRONLY | os.O_DSYNC), "wb") as file:
        file.seek(offset)
        file.write(data)


def _lock(fd: int, offset: int, length: int) -> bool:
    """False if the file system has no locks. The lock ends when the file is closed."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(fd, fcntl.LOCK_EX, length, offset)
        except OSError:
            return False
    return True
