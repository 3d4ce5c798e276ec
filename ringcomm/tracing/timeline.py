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
    arrived: bool


@dataclass(slots=True)
class TracedCall:
    """One call on one rank."""

    text: str
    site: str
    generation: int
    start: float
    end: float | None = None
    error: str | None = None
    wait: Wait | None = None
    """How long this rank waited for the last ranks to make the call."""
    late_since: float | None = None
    """On the last rank: when all the others had made it."""


@dataclass
class Track:
    """One process that the launcher started."""

    rank: int
    replacement: bool
    location: str = ""
    calls: list[TracedCall] = field(default_factory=list)
    marks: list[tuple[float, str]] = field(default_factory=list)
    exited: float | None = None


class Timeline:
    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self._members: dict[tuple[str, int], list[int]] = {}
        self._tracks: dict[tuple[str, int], Track] = {}
        self._collectives: dict[tuple[str, int, int], dict[int, TracedCall]] = defaultdict(dict)

    def add(self, track: Track, logs: Iterable[Path], convert: Convert) -> None:
        self.tracks.append(track)
        for path in logs:
            with path.open("rb") as file:
                self._read(track, msgpack.Unpacker(file), convert)
        track.calls.sort(key=lambda call: call.start)

    def _read(self, track: Track, records: Iterable[list[object]], convert: Convert) -> None:
        job, generation, rank = "", 0, 0
        running: dict[tuple[int, int], TracedCall] = {}
        for record in records:
            match record:
                case ["began", int(time), int(group), int(number), str(text), str(site), shared]:
                    call = running[group, number] = TracedCall(
                        text, site, generation, convert(time)
                    )
                    track.calls.append(call)
                    if shared:
                        self._collectives[job, group, number][rank] = call
                case ["ended", int(time), int(group), int(number), str() | None as error]:
                    if (group, number) in running:
                        call = running.pop((group, number))
                        call.end, call.error = convert(time), error
                case ["group", _, int(group), list(members)]:
                    self._members[job, group] = members
                case ["joined", int(time), str(job), int(generation), int(rank), host, pid]:
                    self._tracks[job, rank], track.location = track, f"{host}, pid {pid}"
                    track.marks.append((convert(time), f"rank {rank} of generation {generation}"))
                case ["exited", int(time), str(text)]:
                    track.exited = convert(time)
                    track.marks.append((track.exited, text))

    def finish(self) -> None:
        """Give an end to the calls that never returned, and work out the waits."""
        calls = [call for track in self.tracks for call in track.calls]
        ends = [*(s.end or s.start for s in calls), *(t.exited or 0.0 for t in self.tracks)]
        last = max(ends, default=0.0)
        for track in self.tracks:
            for call in (call for call in track.calls if call.end is None):
                call.end, call.error = max(call.start, track.exited or last), "never returned"
        for (job, group, _), by_rank in self._collectives.items():
            self._find_waits(job, self._members[job, group], by_rank)

    def _find_waits(self, job: str, members: list[int], by_rank: dict[int, TracedCall]) -> None:
        """Fill in the waits of one collective. Ranks are named by the launcher's numbers."""
        missing = [self._tracks.get((job, rank)) for rank in members if rank not in by_rank]
        absent = [track.rank for track in missing if track]
        *others, (last, straggler) = sorted(by_rank.items(), key=lambda each: each[1].start)
        if absent:
            for call in (call for call in by_rank.values() if call.error):
                call.wait = Wait(call.end or call.start, absent, arrived=False)
            return
        # A rank that returned before the last one arrived did not need it.
        delayed = [call for _, call in others if (call.end or 0.0) > straggler.start]
        for call in delayed:
            call.wait = Wait(straggler.start, [self._tracks[job, last].rank], arrived=True)
        if delayed:
            straggler.late_since = others[-1][1].start
