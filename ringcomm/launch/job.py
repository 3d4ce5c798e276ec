"""One node's share of a job: its ranks run until all have finished, or until too few are left."""

import contextlib
import math
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from ringcomm.config import BackendConfig
from ringcomm.errors import printable
from ringcomm.launch import register
from ringcomm.launch.console import Console
from ringcomm.launch.meeting import Layout, Meeting
from ringcomm.launch.register import Cause, Report, View
from ringcomm.launch.supervisor import MOMENT, SEARCH, Process, Supervisor, base_environment
from ringcomm.launch.trace import Trace
from ringcomm.support import processes
from ringcomm.world import WorldInfo

_TRACEBACK = "Traceback (most recent call last):"
_FOLLOWS = re.compile(r"\b(PeerLostError|AbortedError)\b")
_CHAINED = ("of the following exception:", "another exception occurred:")
_SHOWN_LINES = 20
_REPORT_SECONDS = 0.25


def _follows(words: str) -> bool:
    """Whether the last traceback, or one chained to it, only tells of another rank's failure."""
    before, _, last = words.rpartition(_TRACEBACK)
    return bool(_FOLLOWS.search(last)) or (before.rstrip().endswith(_CHAINED) and _follows(before))


def _explain(process: Process, badge: str) -> Cause:
    """A failed process's fate, with its last traceback or else its last few lines."""
    assert process.code
    words = process.last_words.decode(errors="replace")
    _, heading, after = words.rpartition(_TRACEBACK)
    lines = (heading + after).splitlines()[-_SHOWN_LINES if heading else -5 :]
    follows = process.code > 0 and _follows(words if heading else "".join(lines))
    text = "\n    ".join([process.fate(), *(line[-500:] for line in lines)])
    code = process.code if process.code > 0 else 128 - process.code
    return Cause(printable(text), code, follows, badge)


class Job:
    """The job succeeds if at least `min_ranks` of its ranks do."""

    _supervisor: Supervisor
    _meeting: Meeting
    _view: View

    def __init__(
        self,
        command: list[str],
        layout: Layout,
        variables: dict[str, str],
        min_ranks: int,
        max_restarts: int,
        prefix: bool,
        trace: Path | None = None,
    ) -> None:
        self._command, self._layout = command, layout
        self._environment = base_environment(layout.per_node, variables)
        self._min_ranks, self._restarts = min_ranks, max_restarts
        self._console = Console(layout.world_size, prefix=prefix)
        self._trace = trace and Trace(trace, layout.node, self._console.say)
        self._worlds: dict[int, WorldInfo] = {}
        self._started = self._succeeded = 0
        self._dismissed: set[int] = set()
        self._frozen_since: dict[str, float] = {}
        self._cause: Cause | None = None
        self._signals: list[int] = []
        self._reported = 0.0

    def run(self) -> int:
        """Returns the exit code."""
        processes.raise_descriptor_limit()
        if self._layout.node:
            self._console.say(f"looking for node 0 at {self._layout.master_addr}")
        with (
            self._trace or contextlib.nullcontext() as traces,
            Meeting(self._layout, BackendConfig(), traces) as self._meeting,
            self._catching_signals(),
            self._trace.recording(self._meeting.ask) if self._trace else contextlib.nullcontext(),
            Supervisor(self._console) as self._supervisor,
        ):
            self._report()
            for rank in self._layout.ranks:
                self._start(rank, late=False)
            cause = self._watch()
            if cause:
                number = self._signals[0] if self._signals else signal.SIGTERM
                self._supervisor.stop(number, hurry=lambda: len(self._signals) > 1)
        if cause:
            self._console.say(cause.text)
        return cause.code if cause else 0

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in processes.stop_signals():
                before = signal.signal(number, lambda number, _: self._signals.append(number))
                stack.callback(signal.signal, number, before)
            yield

    def _start(self, rank: int, *, late: bool) -> None:
        self._started += 1
        world = self._worlds[rank] = self._meeting.world(rank)
        world.late, world.badge = late, register.badge(self._layout.node, self._started)
        variables = {"RINGCOMM_TOKEN": self._meeting.token or "", **world.to_env()}
        if self._trace:
            variables |= self._trace.variables_for(rank)
        self._supervisor.start(rank, self._command, self._environment | variables)

    def _report(self) -> None:
        running = len(self._supervisor.running)
        if not self._started:
            running = self._layout.per_node
        report = Report(running + self._succeeded, running > 0, self._cause)
        self._view, self._reported = self._meeting.exchange(report), time.monotonic()

    def _exits(self, seconds: float = math.inf) -> Iterator[Process | None]:
        """Like the supervisor's, for all nodes. `None` is a turn in which nothing ended here."""
        deadline = time.monotonic() + seconds
        while self._view.busy and not self._signals and time.monotonic() < deadline:
            yield (process := self._supervisor.poll())
            if process or time.monotonic() > self._reported + _REPORT_SECONDS:
                self._report()

    def _watch(self) -> Cause | None:
        """Returns the cause of the job's failure, if it fails."""
        for process in self._exits():
            if process and self._note(process):
                self._recover(process)
            self._dismiss_hopeless()
            if self._has_failed():
                break
        if not self._signals and self._has_failed():
            self._search()
        if self._signals:
            name = signal.Signals(self._signals[0]).name
            self._console.say(f"stopping the ranks on {name}; another signal kills them")
            self._cause = Cause(f"node {self._layout.node} got {name}", 128 + self._signals[0])
            self._report()
            return self._cause._replace(text=f"stopped by {name}")
        return self._view.cause if self._has_failed() else None

    def _has_failed(self) -> bool:
        # Until the ranks have met, every one of them is awaited.
        needed = self._min_ranks if self._view.began else self._layout.world_size
        return self._view.alive < needed

    def _note(self, process: Process) -> bool:
        """Take note of an exit. Returns whether it was a failure."""
        if self._trace and process.code:
            self._trace.note_end(process.rank, process.fate())
        if process.rank in self._dismissed:
            return False
        if not process.code:
            self._succeeded += 1
            return False
        self._cause = _explain(process, self._worlds[process.rank].badge or "")
        return True

    def _recover(self, process: Process) -> None:
        if self._restarts:
            self._supervisor.running[process.rank] = process  # it counts while we ask
            self._report()
            del self._supervisor.running[process.rank]
            if self._view.running or not self._view.began:
                self._restarts -= 1
                self._console.say(f"{process.fate()}; starting a replacement")
                self._start(process.rank, late=self._view.began)
                return
        if self._min_ranks < self._layout.world_size:
            self._console.say(process.fate())

    def _dismiss_hopeless(self) -> None:
        """End what would wait for ever: frozen ranks, and replacements that came too late."""
        for rank in self._supervisor.running.keys() - self._dismissed:
            world, now = self._worlds[rank], time.monotonic()
            if world.badge in self._view.frozen:
                if now > self._frozen_since.setdefault(world.badge, now) + MOMENT:
                    self._frozen_since[world.badge] = math.inf
                    self._console.say(f"rank {rank} sends no heartbeat; killing it")
                    self._supervisor.send_signal(rank, processes.KILL)
            elif world.late and not self._view.running and world.badge not in self._view.seated:
                self._console.say(f"the group ended before rank {rank}'s replacement was let in")
                self._dismissed.add(rank)
                self._supervisor.send_signal(rank, processes.KILL)

    def _search(self) -> None:
        """Wait for a failure that does not merely follow another, and then a moment more."""
        self._report()
        for process in self._exits(SEARCH):
            if process:
                self._note(process)
            if self._view.cause and not self._view.cause.follows:
                break
        self._report()
        list(self._exits(MOMENT))
