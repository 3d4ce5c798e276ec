"""Reading logs onto one clock, and finding who kept each collective waiting."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgpack

Convert = Callable[[int], float]
"""From a host's clock to the common one, both in nanoseconds."""


class Wait(NamedTuple):
    until: float
    ranks: list[int]
    came: bool


@dataclass(slots=True)
class Span:
    """One call on one rank."""

    text: str
    site: str
    generation: int
    start: float
    end: float | None = None
    error: str | None = None
    wait: Wait | None = None
    """For the last ranks to make the call."""
    late_since: float | None = None
    """On the last rank: when all the others had made it."""


@dataclass
class Track:
    """One process that the launcher started."""

    rank: int
    replacement: bool
    place: str = ""
    spans: list[Span] = field(default_factory=list)
    marks: list[tuple[float, str]] = field(default_factory=list)
    exited: float | None = None


class Timeline:
    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self._members: dict[tuple[str, int], list[int]] = {}
        self._tracks: dict[tuple[str, int], Track] = {}
        self._meetings: dict[tuple[str, int, int], dict[int, Span]] = defaultdict(dict)

    def add(self, track: Track, logs: Iterable[Path], convert: Convert) -> None:
        self.tracks.append(track)
        for path in logs:
            with path.open("rb") as file:
                self._read(track, msgpack.Unpacker(file), convert)
        track.spans.sort(key=lambda span: span.start)

    def _read(self, track: Track, records: Iterable[list[object]], convert: Convert) -> None:
        job, generation, rank = "", 0, 0
        running: dict[tuple[int, int], Span] = {}
        for record in records:
            match record:
                case ["began", int(time), int(context), int(call), str(text), str(site), shared]:
                    span = running[context, call] = Span(text, site, generation, convert(time))
                    track.spans.append(span)
                    if shared:
                        self._meetings[job, context, call][rank] = span
                case ["ended", int(time), int(context), int(call), str() | None as error]:
                    if (context, call) in running:
                        span = running.pop((context, call))
                        span.end, span.error = convert(time), error
                case ["group", _, int(context), list(members)]:
                    self._members[job, context] = members
                case ["joined", int(time), str(job), int(generation), int(rank), host, pid]:
                    self._tracks[job, rank], track.place = track, f"{host}, pid {pid}"
                    track.marks.append((convert(time), f"rank {rank} of generation {generation}"))
                case ["exited", int(time), str(text)]:
                    track.exited = convert(time)
                    track.marks.append((track.exited, text))

    def finish(self) -> None:
        """End the calls that their process did not, and work out the waits."""
        spans = [span for track in self.tracks for span in track.spans]
        ends = [*(s.end or s.start for s in spans), *(t.exited or 0.0 for t in self.tracks)]
        last = max(ends, default=0.0)
        for track in self.tracks:
            for span in (span for span in track.spans if span.end is None):
                span.end, span.error = max(span.start, track.exited or last), "never returned"
        for (job, context, _), met in self._meetings.items():
            self._blame(job, self._members[job, context], met)

    def _blame(self, job: str, members: list[int], met: dict[int, Span]) -> None:
        """Ranks are named as the launcher numbered them, as their tracks are."""
        missing = [self._tracks.get((job, rank)) for rank in members if rank not in met]
        absent = [track.rank for track in missing if track]
        *others, (last, straggler) = sorted(met.items(), key=lambda each: each[1].start)
        if absent:
            for span in (span for span in met.values() if span.error):
                span.wait = Wait(span.end or span.start, absent, came=False)
            return
        # A rank that returned before the last one came did not need it.
        held = [span for _, span in others if (span.end or 0.0) > straggler.start]
        for span in held:
            span.wait = Wait(straggler.start, [self._tracks[job, last].rank], came=True)
        if held:
            straggler.late_since = others[-1][1].start
