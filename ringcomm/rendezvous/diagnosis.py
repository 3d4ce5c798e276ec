"""Working out whose fault a stall is, from what every rank says it is doing.

The rank that a call waits for is usually only waiting too. So a stalled rank asks all the others
for their `Engine.report` on that call, and the pure functions here read the answers.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ringcomm.engine import Fault
from ringcomm.errors import name_ranks

RankReport = Mapping[str, Any]
Reports = Mapping[int, RankReport | None]
"""By rank in the group; `None` for a rank that did not answer."""
Namer = Callable[[int], str]
_DETAILED = 8
_STRAGGLING = 1.0


def mismatch(reports: Reports) -> Fault | None:
    """If the calls differ: a table of them, blaming those outside the largest agreeing set."""
    calls = {rank: each["fingerprint"] for rank, each in reports.items() if each and "call" in each}
    votes = Counter(calls.values()).most_common(2)
    if len(votes) < 2:
        return None
    majority = votes[0][0] if votes[0][1] > votes[1][1] else None
    rows: dict[str, list[int]] = {}
    for rank, each in sorted(reports.items()):
        rows.setdefault(each["call"] if each and rank in calls else _absence(each), []).append(rank)
    labels = {text: name_ranks(ranks) for text, ranks in rows.items()}
    width = max(map(len, labels.values())) + 1
    table = "".join(f"\n  {label + ':':<{width}} {text}" for text, label in labels.items())
    guilty = tuple(rank for rank, fingerprint in calls.items() if fingerprint != majority)
    return Fault("mismatch", guilty, f"The ranks' calls disagree:{table}")


def departure(reports: Reports, call: str, name: Namer) -> Fault | None:
    """If a rank that has not made the call never will."""
    for rank in absentees(reports):
        each = reports[rank] or {}
        if each.get("closed"):
            return Fault(
                "lost", (rank,), f"{name(rank)} closed the group instead of joining {call}"
            )
        if each.get("regrouping"):
            why = f", because the whole job failed: {each['cause']}" if each.get("cause") else ""
            text = f"{name(rank)} began to regroup instead of {call}{why}"
            return Fault("aborted", (rank,), text)
    return None


def absentees(reports: Reports) -> list[int]:
    return [rank for rank, each in sorted(reports.items()) if not (each and each.get("made"))]


def explain(reports: Reports, awaited: list[int], call: str, name: Namer) -> tuple[list[int], str]:
    """Who is holding up `call`, and a text to follow 'waiting for'."""
    if absent := absentees(reports):
        # One that is stuck in an earlier collective is most likely waiting for the same culprit.
        stuck = {rank for rank in absent if (reports[rank] or {}).get("collective")}
        guilty = [rank for rank in absent if rank not in stuck] or absent
        shown = sorted(absent, key=stuck.__contains__)[:_DETAILED]
        details = "".join(f"\n  {name(rank)} {_absence(reports[rank])}" for rank in shown)
        return guilty, f"{name_ranks(guilty)} in {call}{details}"
    whom = name_ranks(awaited) if awaited else "the other ranks"
    why = "every rank has made the call" if reports else "the other ranks could not be asked why"
    return awaited, f"{whom} in {call}; {why}"


def stragglers(reports: Reports) -> list[int]:
    """From reports on no call in particular: the ranks that the stalled ones wait for in the end.

    Where they wait for each other in a circle, that is everyone who is waited for.
    """
    stalled = {
        r: each for r, each in reports.items() if each and each.get("seconds", 0) >= _STRAGGLING
    }
    counts = {rank: dict(each["counts"]) for rank, each in reports.items() if each}
    silent = [rank for rank, each in reports.items() if not each]
    awaited: set[int] = set()
    for each in stalled.values():
        context, call = each.get("place", (None, 0))
        behind = [rank for rank in counts if counts[rank].get(context, call) < call]
        if each["doing"] == "regroup":
            behind = [rank for rank in counts if not (reports[rank] or {}).get("regrouping")]
        awaited.update(behind or silent or each["awaits"])
    return sorted(awaited - stalled.keys() or awaited)


def _absence(each: RankReport | None) -> str:
    if each is None:
        return "does not answer"
    if each.get("made"):
        return "made the call too long ago to say what it was"
    if "doing" in each:
        return f"has not made the call: it has been in {each['doing']} for {each['seconds']:.1f} s"
    return f"has not made the call: its last was {each.get('last') or 'to connect'}"
