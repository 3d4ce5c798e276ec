"""Starting and ending, and the small functions that packages call as they load."""

import math
import socket
import sys
import threading
import time
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from typing import Any

from ringcomm.mpi import job
from ringcomm.mpi.communicators import COMM_SELF
from ringcomm.mpi.constants import ERR_DIMS, SUBVERSION, THREAD_MULTIPLE, VERSION
from ringcomm.mpi.errors import MPIError
from ringcomm.mpi.memory import buffer

Wtime, Get_processor_name = time.perf_counter, socket.gethostname
_attached: list[Any] = []


def Init() -> None:
    job.join()


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    job.join()
    return THREAD_MULTIPLE


def Is_initialized() -> bool:
    """True from the start, unless `mpi4py.rc.initialize` is false."""
    return bool(job.group or getattr(sys.modules.get("mpi4py.rc"), "initialize", True))


def Finalize() -> None:
    for keyval in reversed([*COMM_SELF._open.attributes]):
        COMM_SELF.Delete_attr(keyval)
    job.leave()


def Is_finalized() -> bool:
    return job.is_finalized


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


@cache
def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "ringcomm", tuple(map(int, metadata.version("ringcomm").split(".")[:3]))


def Get_library_version() -> str:
    return f"ringcomm {metadata.version('ringcomm')}"


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Alloc_mem(size: int, info: Any = None) -> buffer:
    return buffer.allocate(size)


def Attach_buffer(buf: Any) -> None:
    """Buffered sends make their own copies, so this is only kept for `Detach_buffer`."""
    _attached[:] = [buf]


def Detach_buffer() -> Any:
    return _attached.pop() if _attached else None


def _needless(argument: Any) -> None:
    """Memory is freed when it is dropped, nothing profiles, and a failed rank ends the job."""


Free_mem = Pcontrol = _set_abort_status = _needless


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fill in the zeros of `dims` with lengths that are as even as can be, the largest first."""
    given = [*map(int, dims)] if hasattr(dims, "__len__") else [0] * int(dims)  # type: ignore[arg-type]
    rest, remainder = divmod(nnodes, math.prod(filter(None, given)))
    if remainder or rest < 1 or (free := _factors(rest, given.count(0), rest)) is None:
        raise MPIError(ERR_DIMS, f"{nnodes} ranks do not make a grid of {given}")
    return [length or free.pop(0) for length in given]


def _factors(product: int, count: int, most: int) -> list[int] | None:
    if not count:
        return [] if product == 1 else None
    for first in range(1, min(most, product) + 1):
        if (
            not product % first
            and (rest := _factors(product // first, count - 1, first)) is not None
        ):
            return [first, *rest]
    return None
