"""Working out whose fault a stall is, from what every rank says it is doing.

The rank that a call waits for is usually only waiting too. So a stalled rank asks all the others
for their `Engine.report` on that call, and the pure functions here read the answers.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ringcomm.engine import Fault
from ringcomm.errors import name_ranks

RankReport = Mapping[str, Any]
Reports = Mapping[int, RankReport | None]
"""By rank in the group; `None` for a rank that did not answer."""
Namer = Callable[[int], str]
_DETAILED = 8
_STRAGGLING = 1.0


class Survey(dict[int, RankReport | None]):
    """The `Reports` of one group, with those of the whole job. Empty if none could be had."""

    def __init__(
        self,
        job: Sequence[RankReport | None],
        members: Sequence[int],
        asker: int,
        silent_host: int | None = None,
    ) -> None:
        """`silent_host` is the rank of the job that hosts the server, if that does not answer."""
        super().__init__({rank: job[member] for rank, member in enumerate(members)} if job else {})
        self.job, self.members, self.asker, self.silent_host = job, members, asker, silent_host

    def awaits(self, rank: int) -> set[int]:
        """The ranks of the job that one of them waits for directly."""
        report = self.job[rank] or {}
        ranks = set(report.get("awaits", ()))
        if not report.get("posted"):
            return ranks
        # It may be polling its receives, but they excuse no lateness for a call that others made.
        return {r for r in ranks if "key" not in report and "call" not in (self.job[r] or {})}

    def reach(self, start: set[int], barred: set[int]) -> set[int]:
        """`start`, those that they wait for and so on, but never through `barred`."""
        reached = latest = start - barred
        while latest := set().union(*map(self.awaits, latest)) - reached - barred:
            reached = reached | latest
        return reached

    def name_all(self, ranks: set[int]) -> tuple[list[int], str]:
        """Those ranks of the job that are in the group, and a text that names the others too."""
        own = [rank for rank, member in enumerate(self.members) if member in ranks]
        texts = [name_ranks(own)] if own else []
        if others := ranks.difference(self.members):
            texts.append(f"{name_ranks(others)} of the job, outside this group,")
        return own, " and ".join(texts)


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


def explain(survey: Survey, awaited: list[int], call: str, name: Namer) -> tuple[list[int], str]:
    """Who is holding up a collective, and a text to follow 'waiting for'.

    The ranks are what a caller may exclude, so there are none if the reports prove no guilt.
    """
    if not survey:
        return _explain_blindly(survey, awaited, call, name)
    members = survey.members
    inside = {members[r] for r, each in survey.items() if each and _is_inside(each)}
    needed = {members[rank] for rank in awaited}.union(*map(survey.awaits, inside))
    # A rank that does not answer may have finished its part, unless another still needs it.
    absent = absentees(survey)
    if late := {members[r] for r in absent if survey[r] or members[r] in needed}:
        ends = _ends_of_waits(survey, late, inside | {members[survey.asker]})
    else:  # a rank that has made the call is at fault if it is needed, and waits for nothing
        ends = {rank for rank in needed if _is_idle(survey.job[rank] or {})}
        ends |= {rank for rank in needed & inside if not survey.awaits(rank)}
        ends = ends or {members[rank] for rank in absent}
    guilty, whom = survey.name_all(ends)
    if not absent:
        whom = whom or (name_ranks(awaited) if awaited else "the other ranks")
        return guilty, f"{whom} in {call}; every rank has made the call"
    shown = sorted(absent, key=lambda rank: rank not in guilty)[:_DETAILED]
    details = "".join(f"\n  {name(rank)} {_absence(survey[rank])}" for rank in shown)
    return guilty, f"{whom or name_ranks(absent)} in {call}{details}"


def blame_for_message(survey: Survey, partner: int) -> list[int]:
    """Who is holding up a send to `partner`, or a receive from it."""
    if not survey:
        return [partner]
    start, asker = survey.members[partner], survey.members[survey.asker]
    return survey.name_all(_ends_of_waits(survey, {start}, {asker}))[0]


def _explain_blindly(
    survey: Survey, awaited: list[int], call: str, name: Namer
) -> tuple[list[int], str]:
    if survey.silent_host in survey.members:
        host = survey.members.index(survey.silent_host)
        return [host], f"{name(host)} in {call}; it hosts the rendezvous, and does not answer"
    whom = name_ranks(awaited) if awaited else "the other ranks"
    guilty = awaited if len(survey.members) == 2 else []
    return guilty, f"{whom} in {call}; the other ranks could not be asked why"


def _is_inside(report: RankReport) -> bool:
    return "call" in report and report["call"] == report.get("doing")


def _is_idle(report: RankReport) -> bool:
    return not report.keys() & {"doing", "key"}


def _ends_of_waits(survey: Survey, start: set[int], victims: set[int]) -> set[int]:
    """The ranks that those in `start` wait for in the end, by their numbers in the job."""
    reached = survey.reach(start, victims)
    reports = {rank: survey.job[rank] or {} for rank in reached}
    if idle := {r for r, each in reports.items() if _is_idle(each)}:
        return idle
    # A rank that has posted receives, and waits for none of them, is at work on something else.
    if working := {r for r, each in reports.items() if each.get("posted") and "key" not in each}:
        return _furthest(survey, working, victims)
    # A wait for any rank or for a key is to blame only if no rank is idle.
    if open_ended := {r for r in reached if not (survey.awaits(r) or reports[r].get("collective"))}:
        return open_ended
    return set(filter(survey.awaits, _furthest(survey, start, victims)))  # they wait in a circle


def _furthest(survey: Survey, ranks: set[int], victims: set[int]) -> set[int]:
    """Those of `ranks` that wait for no other of them that is further along."""
    beyond = {rank: survey.reach({rank}, victims) & ranks for rank in ranks}
    return {rank for rank in ranks if all(rank in beyond[other] for other in beyond[rank])}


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
    if "key" in each:
        return f"has not made the call: it waits for the key {each['key']!r}"
    return f"has not made the call: its last was {each.get('last') or 'to connect'}"
