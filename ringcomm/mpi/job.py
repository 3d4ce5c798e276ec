"""This process's place in the job, which it joins on first use, and its communicators."""

import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from sys import _getframe
from typing import Any

from ringcomm import sync
from ringcomm.config import BackendConfig
from ringcomm.engine import WORLD, Communicator, Site
from ringcomm.mpi import deadlock
from ringcomm.mpi.constants import ERR_COMM, ERR_OTHER, ERR_RANK
from ringcomm.mpi.handles import Handle, MPIError

_FOREVER = 1e9
"""Seconds. Unlike infinity, this keeps the warning of a collective that has stalled."""
_HAS_TIMEOUT = bool(os.environ.get("RINGCOMM_TIMEOUT"))
MESSAGE_TIMEOUT = None if _HAS_TIMEOUT else math.inf

group: sync.ProcessGroup | None = None
is_finalized = False
_joining = threading.Lock()


def world() -> Communicator:
    global group
    with _joining:
        if group is None:
            if is_finalized:
                raise MPIError(ERR_OTHER, "MPI.Finalize has been called")
            group = sync.connect(config=BackendConfig(timeout=None if _HAS_TIMEOUT else _FOREVER))
            group.config.timeout = BackendConfig().timeout  # from now on, only leaving reads it
            deadlock.Detector(group._generation).start()
    return group._open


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


class State:
    """An intercommunicator is one of the engine's communicators, with both groups in it."""

    local: "State | None" = None  # of an intercommunicator, this rank's own group
    grid: tuple[list[int], list[int]] | None = None  # the dimensions and periods

    def __init__(self, make: Callable[[], Communicator], name: str = "") -> None:
        """`make` is put off, so that `COMM_WORLD` can exist before this process has joined."""
        self._make, self.name = make, name
        self.attributes: dict[int, Any] = {}
        self.locks: dict[Any, Any] = {}
        self.subgroups: Counter[Any] = Counter()

    @classmethod
    def of(cls, comm: Communicator) -> "State":
        (state := cls(lambda: comm)).comm = comm
        return state

    @cached_property
    def comm(self) -> Communicator:
        return self._make()

    @cached_property
    def intra(self) -> Communicator:
        """For the calls that only an intracommunicator has here."""
        if self.local:
            raise NotImplementedError("ringcomm does not have this call on an MPI.Intercomm")
        return self.comm

    @cached_property
    def peers(self) -> range:
        """The engine's numbers for the ranks that a call can name."""
        return range(self.comm.size)

    @cached_property
    def hidden(self) -> "State":
        """The same ranks, for messages that the user's receives must not see."""
        return self.duplicate("hidden")

    def duplicate(self, origin: object) -> "State":
        twin = State.of(self.comm.derive(origin, range(self.comm.size)))
        twin.peers, twin.grid = self.peers, self.grid
        twin.local = self.local and self.local.duplicate((origin, twin.comm.id))
        return twin

    def peer(self, rank: int, error: int = ERR_RANK) -> int:
        if len(peers := self.peers) > rank >= 0:
            return peers[rank]
        raise MPIError(error, f"there is no rank {rank} among {len(peers)}")

    def __del__(self) -> None:
        """The engine frees it once what was begun in it has ended, so `Free` is optional."""
        if (comm := vars(self).get("comm")) and comm.id != WORLD and group:
            group._generation.engine.dropped.append(comm)


class CommBase(Handle[State]):
    _ERROR = ERR_COMM
