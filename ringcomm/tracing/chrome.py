"""Drawing a timeline in the Trace TraceEvent Format, which Perfetto and chrome://tracing open.

Times are whole microseconds. A viewer rounds fractions, after which slices that touch can overlap,
and it drops a slice that overlaps another without nesting in it.
"""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from ringcomm.errors import name_ranks
from ringcomm.tracing.timeline import Timeline, TracedCall, Track

TraceEvent = dict[str, Any]
_SHORTEST_WAIT = 500_000
"""Nanoseconds below which a wait is only the usual unevenness, and is not drawn."""
_LATE_ROW = 0


def write(timeline: Timeline, file: TextIO, notes: dict[str, object]) -> None:
    origin = min((time for track in timeline.tracks for time, _ in track.marks), default=0.0)
    tracks = sorted(timeline.tracks, key=lambda track: (track.rank, track.replacement))
    file.write(f'{{"otherData": {json.dumps(notes)}, "traceEvents": [')
    separator = "\n"
    threads: dict[tuple[int, int], int] = {}  # numbered through all processes, as viewers expect
    for pid, track in enumerate(tracks, 1):
        for event in _events(track, pid):
            event["ts"] = _microseconds(event.get("ts", origin)) - _microseconds(origin)
            thread = threads.setdefault((pid, event["tid"]), len(tracks) + len(threads) + 1)
            event |= {"pid": pid, "tid": thread}
            file.write(separator + json.dumps(event))
            separator = ",\n"
    file.write("\n]}\n")


def _events(track: Track, pid: int) -> Iterator[TraceEvent]:
    name = f"rank {track.rank}{', replacement' if track.replacement else ''}"
    yield _meta("process_name", 1, name=f"{name} ({track.location})" if track.location else name)
    yield _meta("process_sort_index", 1, sort_index=pid)
    yield _meta("thread_name", _LATE_ROW, name="holds up the others")
    for time, text in track.marks:
        yield {"ph": "i", "s": "p", "name": text, "ts": time, "tid": 1}
    # Slices in one row must nest, so calls that overlap get a row each.
    busy_until: list[float] = []
    late_until = 0.0
    for call in track.calls:
        row = next((i for i, end in enumerate(busy_until) if end <= call.start), len(busy_until))
        if row == len(busy_until):
            busy_until.append(0.0)
            yield _meta("thread_name", row + 1, name="calls")
        busy_until[row] = call.end or call.start
        yield from _call(call, row + 1)
        if call.late_since is not None:
            since = max(call.late_since, late_until)
            if call.start - since > _SHORTEST_WAIT:
                title, late_until = f"late for {_operation(call)}", call.start
                yield _slice(title, "late", since, call.start, _LATE_ROW) | {"cname": "terrible"}


def _call(call: TracedCall, row: int) -> Iterator[TraceEvent]:
    end = call.end or call.start
    details = {"call": call.text, "at": call.site, "generation": call.generation}
    event = _slice(_operation(call), "call", call.start, end, row) | {"args": details}
    if call.error:
        details["error"] = call.error
        event |= {"name": f"{event['name']} (failed)", "cname": "bad"}
    yield event
    if (wait := call.wait) and (wait.until - call.start > _SHORTEST_WAIT or not wait.arrived):
        title = f"waiting for {name_ranks(wait.ranks)}{'' if wait.arrived else ', absent'}"
        yield _slice(title, "wait", call.start, wait.until, row) | {"cname": "grey"}


def _operation(call: TracedCall) -> str:
    return call.text.partition("(")[0]


def _slice(name: str, category: str, start: float, end: float, row: int) -> TraceEvent:
    length = _microseconds(end) - _microseconds(start)
    return {"ph": "X", "name": name, "cat": category, "ts": start, "dur": length, "tid": row}


def _microseconds(nanoseconds: float) -> int:
    return round(nanoseconds / 1000)


def _meta(what: str, row: int, /, **args: object) -> TraceEvent:
    return {"ph": "M", "name": what, "tid": row, "args": args}
