"""An agent's part in `--trace`: gathering its ranks' logs on node 0, on node 0's clock.

Clocks are compared as NTP does it, at the start and at the end: of several round trips the
quickest is taken, and node 0's reading is put at its middle. Between the two, drift is linear.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from ringcomm.errors import ConfigurationError, RendezvousError
from ringcomm.rendezvous.commands import ClientCommand, Reply
from ringcomm.support import limits
from ringcomm.tracing import VARIABLE, chrome, clock
from ringcomm.tracing.timeline import Timeline, Track

Rpc = Callable[..., Any]
_ROUND_TRIPS = 32
_CHUNK = 4 * limits.MIB


class ClockSample(NamedTuple):
    time: int
    offset: int
    """What to add to this host's clock."""
    error: int


def _sample_clock(rpc: Rpc) -> ClockSample:
    def once() -> ClockSample:
        start, theirs, end = clock(), rpc("trace"), clock()
        middle = (start + end) // 2
        return ClockSample(middle, theirs - middle, end - middle)

    return min((once() for _ in range(_ROUND_TRIPS)), key=lambda reading: reading.error)


class NodeLogs(NamedTuple):
    """One node's clock samples, and the rank of each process that it started, in order."""

    ranks: list[int]
    first: ClockSample = ClockSample(0, 0, 0)
    last: ClockSample = ClockSample(0, 0, 0)

    def convert(self, time: int) -> float:
        first, last = self.first, self.last
        drift = (last.offset - first.offset) / max(1, last.time - first.time)
        return time + first.offset + drift * (time - first.time)


class TraceUpload(ClientCommand):
    """A piece of one `log`, or a node's `logs`, or neither. The answer is node 0's clock."""

    log: list[int] | None = None
    data: bytes = b""
    node: int = 0
    logs: list[Any] | None = None


class LogCollector:
    """The logs on this node: its own and, on node 0, those that the others send."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.nodes: dict[int, NodeLogs] = {}
        self.last_received = 0.0

    def folder(self, node: int, process: int) -> Path:
        folder = self._folder / f"{node}-{process}"
        folder.mkdir(exist_ok=True)
        return folder

    def receive(self, upload: TraceUpload) -> Reply:
        self.last_received = time.monotonic()
        match upload:
            case TraceUpload(log=[node, process, number]):
                with (self.folder(node, process) / str(number)).open("ab") as file:
                    file.write(upload.data)
            case TraceUpload(node=node, logs=[[*ranks], [*first], [*last]]):
                self.nodes[node] = NodeLogs(ranks, ClockSample(*first), ClockSample(*last))
        return upload.answer(clock())


class TraceSession:
    """A context manager that writes the file when it is left, however the job ended."""

    def __init__(self, path: Path, node: int, log: Callable[[str], None]) -> None:
        self._path, self._node, self._log = path, node, log
        self._ranks: list[int] = []
        self._latest: dict[int, Path] = {}

    def __enter__(self) -> LogCollector:
        try:  # now, rather than after hours of training
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise ConfigurationError(f"cannot write {self._path}: {error.strerror}") from None
        self._folder = tempfile.TemporaryDirectory(prefix="ringcomm-trace-")
        self._collector = LogCollector(Path(self._folder.name))
        return self._collector

    def variables_for(self, rank: int) -> dict[str, str]:
        self._latest[rank] = self._collector.folder(self._node, len(self._ranks))
        self._ranks.append(rank)
        return {VARIABLE: str(self._latest[rank])}

    def record_exit(self, rank: int, reason: str) -> None:
        (self._latest[rank] / "exit").write_bytes(msgpack.packb(("exited", clock(), reason)))

    @contextlib.contextmanager
    def recording(self, rpc: Rpc) -> Iterator[None]:
        """Enter before the ranks start. On exit, the logs go to node 0 if it can be reached."""
        self._collector.nodes[self._node] = NodeLogs(self._ranks)
        first = None
        with self._keeping_logs_on_error():
            first = _sample_clock(rpc) if self._node else None
        yield
        if first:
            with self._keeping_logs_on_error():
                self._upload(rpc, NodeLogs(self._ranks, first, _sample_clock(rpc)))

    @contextlib.contextmanager
    def _keeping_logs_on_error(self) -> Iterator[None]:
        try:
            yield
        except RendezvousError as error:
            self._log(f"{self._path} will hold this node's ranks only: {error}")

    def _upload(self, rpc: Rpc, logs: NodeLogs) -> None:
        for process in range(len(self._ranks)):
            for number, path in enumerate(self._collector.folder(self._node, process).iterdir()):
                with path.open("rb") as file:
                    while data := file.read(_CHUNK):
                        rpc("trace", log=[self._node, process, number], data=data)
        rpc("trace", node=self._node, logs=logs)
        del self._collector.nodes[self._node]

    def __exit__(self, *_: object) -> None:
        with self._folder:
            if any(logs.ranks for logs in self._collector.nodes.values()):
                try:
                    self._write()
                    self._log(f"wrote {self._path}; open it at ui.perfetto.dev")
                except OSError as error:
                    self._log(f"cannot write {self._path}: {error.strerror}")

    def _write(self) -> None:
        timeline, nodes = Timeline(), self._collector.nodes
        for node, logs in nodes.items():
            for process, rank in enumerate(logs.ranks):
                track = Track(rank, replacement=logs.ranks.index(rank) < process)
                timeline.add(track, self._collector.folder(node, process).iterdir(), logs.convert)
        timeline.finish()
        error = max(max(logs.first.error, logs.last.error) for logs in nodes.values())
        with self._path.open("w", encoding="utf-8") as file:
            chrome.write(timeline, file, {"nodes": sorted(nodes), "clock_error_us": error / 1000})
