"""The agent of `ringcomm run`. One on each node starts, restarts and stops that node's ranks."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from ringcomm.errors import printable
from ringcomm.launch import supervisor
from ringcomm.launch.console import Console
from ringcomm.launch.registry_client import NodeLayout, RegistryClient
from ringcomm.launch.supervisor import RankProcess, Supervisor, base_environment
from ringcomm.launch.trace import TraceSession
from ringcomm.rendezvous.agents import Failure, JobStatus, NodeStatus
from ringcomm.support import processes
from ringcomm.world import WorldInfo

_TRACEBACK = "Traceback (most recent call last):"
_SHOWN_LINES = 20
_REPORT_INTERVAL = 0.25


def _describe_failure(process: RankProcess, worker_id: str) -> Failure:
    """How a process exited, with its last traceback or else its last few lines."""
    assert process.code
    stderr = process.stderr_tail.decode(errors="replace")
    _, heading, after = stderr.rpartition(_TRACEBACK)
    lines = (heading + after).splitlines()[-_SHOWN_LINES if heading else -5 :]
    text = "\n    ".join([process.exit_reason(), *(line[-500:] for line in lines)])
    code = process.code if process.code > 0 else 128 - process.code
    return Failure(printable(text), code, worker_id=worker_id)


class Agent:
    """The job succeeds if at least `min_ranks` of its ranks do."""

    _supervisor: Supervisor
    _registry: RegistryClient
    _status: JobStatus

    def __init__(
        self,
        command: list[str],
        layout: NodeLayout,
        variables: dict[str, str],
        min_ranks: int,
        max_restarts: int,
        prefix: bool,
        trace: Path | None = None,
        shutdown_timeout: float | None = None,
    ) -> None:
        self._shutdown_timeout = shutdown_timeout
        self._command, self._layout = command, layout
        self._environment = base_environment(layout.per_node, variables)
        self._min_ranks, self._restarts = min_ranks, max_restarts
        self._console = Console(layout.world_size, prefix=prefix)
        self._trace = trace and TraceSession(trace, layout.node, self._console.log)
        self._worlds: dict[int, WorldInfo] = {}
        self._launched = 0
        self._cancelled: set[int] = set()
        self._frozen_since: dict[str, float] = {}
        self._cause: Failure | None = None
        self._signals: list[int] = []
        self._reported = 0.0

    def run(self) -> int:
        """Returns the exit code."""
        processes.raise_descriptor_limit()
        if self._layout.node and not self._layout.rendezvous:
            self._console.log(f"looking for node 0 at {self._layout.master_addr}")
        with (
            self._trace or contextlib.nullcontext() as traces,
            RegistryClient(self._layout, traces, self._console.log) as self._registry,
            processes.handling(processes.stop_signals(), self._signals.append),
            self._trace.recording(self._registry.rpc) if self._trace else contextlib.nullcontext(),
            Supervisor(self._console) as self._supervisor,
            processes.handling(processes.warning_signals(), self._supervisor.signal_all),
        ):
            self._report()
            if self._status.started:
                self._console.log("the job is running; this node's ranks join at its next regroup")
            for rank in self._layout.ranks:
                self._start(rank, late=self._status.started)
            if cause := self._watch():
                self._stop_ranks(cause)
        if cause:
            self._console.log(cause.text)
        return cause.code if cause else 0

    def _stop_ranks(self, cause: Failure) -> None:
        timeout = self._shutdown_timeout
        if timeout is None:
            rank_failed = bool(cause.worker_id)  # otherwise some node's launcher was stopped
            timeout = (
                supervisor.FAILED_SHUTDOWN_TIMEOUT if rank_failed else supervisor.SHUTDOWN_TIMEOUT
            )
        number = self._signals[0] if self._signals else signal.SIGTERM
        self._supervisor.stop(number, timeout, abort=lambda: len(self._signals) > 1)

    def _start(self, rank: int, *, late: bool) -> None:
        self._launched += 1
        world = self._worlds[rank] = self._registry.world(rank)
        world.late = late
        world.worker_id = self._registry.worker_id(self._launched)
        variables = {"RINGCOMM_TOKEN": self._registry.token or "", **world.to_env()}
        if self._trace:
            variables |= self._trace.variables_for(rank)
        self._supervisor.start(rank, self._command, self._environment | variables)

    def _report(self) -> None:
        running = len(self._supervisor.running) if self._launched else self._layout.per_node
        report = NodeStatus(running + len(self._registry.finished), running > 0, self._cause)
        self._status, self._reported = self._registry.exchange(report), time.monotonic()

    def _exits(self, seconds: float = math.inf) -> Iterator[RankProcess | None]:
        """Poll while any node has ranks running. Yields each local exit, or `None` if idle."""
        deadline = time.monotonic() + seconds
        while self._status.busy and not self._signals and time.monotonic() < deadline:
            yield (process := self._supervisor.poll())
            if process or time.monotonic() > self._reported + _REPORT_INTERVAL:
                self._report()

    def _watch(self) -> Failure | None:
        """Returns the cause of the job's failure, if it fails."""
        for process in self._exits():
            if process and self._record_exit(process):
                self._recover(process)
            self._kill_stuck_ranks()
            if self._has_failed():
                break
        if not self._signals and self._has_failed():
            self._await_root_cause()
        if self._signals:
            name = signal.Signals(self._signals[0]).name
            self._console.log(f"stopping the ranks on {name}; another signal kills them")
            self._cause = Failure(f"node {self._layout.node} got {name}", 128 + self._signals[0])
            self._report()
            return self._cause._replace(text=f"stopped by {name}")
        return self._status.cause if self._has_failed() else None

    def _has_failed(self) -> bool:
        # The first rendezvous needs every rank.
        needed = self._min_ranks if self._status.started else self._layout.world_size
        return self._status.alive < needed

    def _record_exit(self, process: RankProcess) -> bool:
        """Returns whether the exit was a failure."""
        if self._trace and process.code:
            self._trace.record_exit(process.rank, process.exit_reason())
        if process.rank in self._cancelled:
            return False
        if not process.code:
            self._registry.finished.append(process.rank)
            return False
        self._cause = _describe_failure(process, self._worlds[process.rank].worker_id or "")
        return True

    def _recover(self, process: RankProcess) -> None:
        if self._restarts:
            self._supervisor.running[process.rank] = process  # so that the job does not fail yet
            self._report()
            del self._supervisor.running[process.rank]
            if self._status.running or not self._status.started:
                self._restarts -= 1
                self._console.log(f"{process.exit_reason()}; starting a replacement")
                self._start(process.rank, late=self._status.started)
                return
        if self._min_ranks < self._layout.world_size:
            self._console.log(process.exit_reason())

    def _kill_stuck_ranks(self) -> None:
        """Kill frozen ranks, and replacements whose group has ended. Neither would ever exit."""
        for rank in self._supervisor.running.keys() - self._cancelled:
            world, status, now = self._worlds[rank], self._status, time.monotonic()
            if world.worker_id in status.frozen:
                if (
                    now
                    > self._frozen_since.setdefault(world.worker_id, now) + supervisor.EXIT_TIMEOUT
                ):
                    self._frozen_since[world.worker_id] = math.inf
                    self._console.log(f"rank {rank} sends no heartbeat; killing it")
                    self._supervisor.send_signal(rank, processes.KILL)
            elif world.late and not status.running and world.worker_id not in status.admitted:
                self._console.log(f"the group ended before rank {rank}'s replacement was let in")
                self._cancelled.add(rank)
                self._supervisor.send_signal(rank, processes.KILL)

    def _await_root_cause(self) -> None:
        """Wait for a failure that is not secondary, and then let the other ranks exit."""
        self._report()
        for process in self._exits(supervisor.ROOT_CAUSE_TIMEOUT):
            if process:
                self._record_exit(process)
            if self._status.cause and not self._status.cause.secondary:
                break
        self._report()
        list(self._exits(supervisor.EXIT_TIMEOUT))
