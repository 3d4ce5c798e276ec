"""A job of one rank. It has nobody to find or to watch, so it needs no thread and no socket."""

import os
import time
from typing import Any, cast

from ringcomm import sync
from ringcomm.algorithms.selection import Place, Topology
from ringcomm.backend import TcpBackend
from ringcomm.config import Backend
from ringcomm.engine import Engine, Fault, Request, Settings
from ringcomm.rendezvous.generation import Generation
from ringcomm.support.system import monotonic
from ringcomm.tracing.recorder import Recorder
from ringcomm.transport.poller import new_poller

_GPU_THREADS_END = 5.0


class Solo:
    """Takes the place of the `Generation`, and is its engine's observer."""

    number = waiting = 0

    def __init__(self, backend: TcpBackend) -> None:
        config, places = backend.config, [Place("", 1, False, None)]
        settings = Settings(
            places=places,
            topology=Topology.of(places),
            timeout=config.timeout,
            deterministic=config.deterministic,
            early_limit=config.early_limit,
            segment_size=config.segment_size,
            streams=1,
            strict=config.strict,
            spin=False,
        )
        self.engine = Engine(
            0, settings, new_poller(), self, Recorder.if_asked(0, 0, os.urandom(32))
        )
        self.bridges: dict[int, Any] = {}
        self.membership = backend
        self.infos = [{"backend": str(Backend.CPU)}]
        """This backend has GPU tensors staged in host memory."""
        self._backend, self._has_thread = backend, False

    def group(self) -> sync.ProcessGroup:
        group = object.__new__(sync.ProcessGroup)
        group._set_up(self._backend)
        group._enter(cast(Generation, self))
        return group

    def keep_going(self) -> None:
        """Have a thread make progress from now on, as a message of the rank to itself may need."""
        if not self._has_thread:
            self._has_thread = True
            self.engine.start()

    def close(self) -> None:
        if not self.engine.closed:
            self.engine.close("the group has been closed")
            workers = [each for bridge in self.bridges.values() for each in bridge._workers]
            deadline = monotonic() + _GPU_THREADS_END
            while any(each.alive for each in workers) and monotonic() < deadline:
                time.sleep(0.001)
            self.engine.release()

    def failed(self, context: int | None, fault: Fault) -> None:
        """There is no other rank to tell."""

    def overdue(self, request: Request[Any]) -> None:
        request.time_out(request.timed_out(request.timeout))

    def dial(self, rank: int) -> None:
        raise AssertionError("a job of one rank has no peer")

    suspect = dial

    def disagreement(self, context: int, call: int, sender: int) -> None:
        self.dial(sender)
