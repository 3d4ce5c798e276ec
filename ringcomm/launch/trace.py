"""A launcher's part in `--trace`: gathering its ranks' logs on node 0, on node 0's clock.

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
from ringcomm.rendezvous.member import Request
from ringcomm.support import limits
from ringcomm.tracing import VARIABLE, chrome, clock
from ringcomm.tracing.timeline import Timeline, Track
from ringcomm.transport.channel import Message

Ask = Callable[..., Any]
_ROUND_TRIPS = 32
_CHUNK = 4 * limits.MIB


class Reading(NamedTuple):
    time: int
    offset: int
    """What to add to this host's clock."""
    error: int


def _compare(ask: Ask) -> Reading:
    def once() -> Reading:
        start, theirs, end = clock(), ask("trace"), clock()
        middle = (start + end) // 2
        return Reading(middle, theirs - middle, end - middle)

    return min((once() for _ in range(_ROUND_TRIPS)), key=lambda reading: reading.error)


class Share(NamedTuple):
    """What one node has to show. Its `n`-th process's logs are in the subfolder `n`."""

    ranks: list[int]
    first: Reading = Reading(0, 0, 0)
    last: Reading = Reading(0, 0, 0)

    def convert(self, time: int) -> float:
        first, last = self.first, self.last
        drift = (last.offset - first.offset) / max(1, last.time - first.time)
        return time + first.offset + drift * (time - first.time)


class Inbox:
    """The logs on this node: its own and, on node 0, those that the others send."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.shares: dict[int, Share] = {}
        self.heard = 0.0

    def folder(self, node: int, process: int) -> Path:
        folder = self._folder / f"{node}-{process}"
        folder.mkdir(exist_ok=True)
        return folder

    def hear(self, request: Request, message: Message) -> None:
        self.heard = time.monotonic()
        match message:
            case {"log": [int(node), int(process), int(number)], "data": bytes(data)}:
                with (self.folder(node, process) / str(number)).open("ab") as file:
                    file.write(data)
            case {"node": int(node), "share": [[*ranks], [*first], [*last]]}:
                self.shares[node] = Share(ranks, Reading(*first), Reading(*last))
        request.answer(clock())


class Trace:
    """A context manager that writes the file when it is left, however the job ended."""

    def __init__(self, path: Path, node: int, say: Callable[[str], None]) -> None:
        self._path, self._node, self._say = path, node, say
        self._ranks: list[int] = []
        self._latest: dict[int, Path] = {}

    def __enter__(self) -> Inbox:
        try:  # now, rather than after hours of training
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise ConfigurationError(f"cannot write {self._path}: {error.strerror}") from None
        self._folder = tempfile.TemporaryDirectory(prefix="ringcomm-trace-")
        self._inbox = Inbox(Path(self._folder.name))
        return self._inbox

    def variables_for(self, rank: int) -> dict[str, str]:
        self._latest[rank] = self._inbox.folder(self._node, len(self._ranks))
        self._ranks.append(rank)
        return {VARIABLE: str(self._latest[rank])}

    def note_end(self, rank: int, fate: str) -> None:
        (self._latest[rank] / "exit").write_bytes(msgpack.packb(("exited", clock(), fate)))

    @contextlib.contextmanager
    def recording(self, ask: Ask) -> Iterator[None]:
        """Around the ranks' lives. A node that cannot hand its logs over keeps them."""
        self._inbox.shares[self._node] = Share(self._ranks)
        first = None
        with self._or_alone():
            first = _compare(ask) if self._node else None
        yield
        if first:
            with self._or_alone():
                self._hand_over(ask, Share(self._ranks, first, _compare(ask)))

    @contextlib.contextmanager
    def _or_alone(self) -> Iterator[None]:
        try:
            yield
        except RendezvousError as error:
            self._say(f"{self._path} will hold this node's ranks only: {error}")

    def _hand_over(self, ask: Ask, share: Share) -> None:
        for process in range(len(self._ranks)):
            for number, path in enumerate(self._inbox.folder(self._node, process).iterdir()):
                with path.open("rb") as file:
                    while data := file.read(_CHUNK):
                        ask("trace", log=[self._node, process, number], data=data)
        ask("trace", node=self._node, share=share)
        del self._inbox.shares[self._node]

    def __exit__(self, *_: object) -> None:
        with self._folder:
            if any(share.ranks for share in self._inbox.shares.values()):
                try:
                    self._write()
                    self._say(f"wrote {self._path}; open it at ui.perfetto.dev")
                except OSError as error:
                    self._say(f"cannot write {self._path}: {error.strerror}")

    def _write(self) -> None:
        timeline, shares = Timeline(), self._inbox.shares
        for node, share in shares.items():
            for process, rank in enumerate(share.ranks):
                track = Track(rank, replacement=share.ranks.index(rank) < process)
                timeline.add(track, self._inbox.folder(node, process).iterdir(), share.convert)
        timeline.finish()
        error = max(max(share.first.error, share.last.error) for share in shares.values())
        with self._path.open("w", encoding="utf-8") as file:
            chrome.write(timeline, file, {"nodes": sorted(shares), "clock_error_us": error / 1000})
