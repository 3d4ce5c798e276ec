"""This process's place in the job, which it joins when it first needs to."""

import math
import os
import sys
import threading
from sys import _getframe

from ringcomm import sync
from ringcomm.config import BackendConfig
from ringcomm.engine import Communicator, Site
from ringcomm.mpi import deadlock
from ringcomm.mpi.constants import ERR_OTHER
from ringcomm.mpi.errors import MPIError

_FOREVER = 1e9
"""Seconds. Unlike infinity, this keeps the warning of a collective that has stalled."""
_HAS_TIMEOUT = bool(os.environ.get("RINGCOMM_TIMEOUT"))
MESSAGE_TIMEOUT = None if _HAS_TIMEOUT else math.inf

group: sync.ProcessGroup | None = None
is_finalized = False
_joining = threading.Lock()


def join() -> sync.ProcessGroup:
    global group
    with _joining:
        if group is None:
            if is_finalized:
                raise MPIError(ERR_OTHER, "MPI.Finalize has been called")
            group = sync.connect(config=BackendConfig(timeout=None if _HAS_TIMEOUT else _FOREVER))
            group.config.timeout = BackendConfig().timeout  # from now on, only leaving reads it
            deadlock.Detector(group._generation).start()
    return group


def world() -> Communicator:
    return join()._open


def leave(error: BaseException | None = None) -> None:
    global is_finalized
    is_finalized = True
    if group is not None:
        group.__exit__(None, error, None)


def abort(code: int, where: str) -> None:
    """End this process at once, and tell the other ranks why. The exit status is never 0."""
    try:
        print(text := f"MPI.Abort({code}) was called at {where}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        leave(RuntimeError(text))
    finally:
        os._exit(code % 256 or 1)


def site() -> Site | None:
    """The user's line, for the method that calls this."""
    try:
        frame = _getframe(2)
    except ValueError:  # nothing called that method but the interpreter, as it does at exit
        return None
    while frame.f_globals.get("__package__") in deadlock.LIBRARIES and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti
