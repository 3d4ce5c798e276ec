"""Logging and counting each join, loss and regroup, as a server sees it and as a rank does."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ringcomm.engine import Fault
from ringcomm.errors import name_ranks, printable
from ringcomm.support import totals

if TYPE_CHECKING:
    from ringcomm.rendezvous.member import Member

log = logging.getLogger("ringcomm")
served: Counter[str] = Counter()
"""The joins, departures, losses, regroups and commits that this process's servers have seen."""


def _line(text: str) -> str:
    """What a client has sent must not steer a terminal, or pose as another line of the log."""
    return printable(text).replace("\n", "\\n")


# On a server


def _note(job: str, member: "Member", what: str) -> None:
    if log.isEnabledFor(logging.INFO):
        who = f"pid {member.info.get('pid')} on {member.info.get('hostname')}"
        who = who if member.rank is None else f"rank {member.rank} ({who})"
        log.info("job %r: %s", job, _line(f"{who} {what}"))


def joined(job: str, member: "Member", is_late: bool) -> None:
    served["joins"] += 1
    _note(job, member, "joined, and waits for a regroup" if is_late else "joined")


def left(job: str, member: "Member") -> None:
    served["departures"] += 1
    _note(job, member, "left")


def lost(job: str, member: "Member", text: str) -> None:
    served["losses"] += 1
    _note(job, member, text)


def began(job: str, generation: int, before: int, previous: Sequence[int | None]) -> None:
    served["regroups"] += generation > 0
    how = f"regrouped, with {_change(before, previous)}" if generation else "began"
    log.info("job %r: %s: generation %d has %d ranks", job, how, generation, len(previous))


def _change(before: int, previous: Sequence[int | None]) -> str:
    new = previous.count(None)
    return f"{before + new - len(previous)} gone and {new} new"


# On a rank


def rank_joined(rank: int, generation: int, size: int) -> None:
    totals.count("joins")
    log.info("joined as rank %d of %d, in generation %d", rank, size, generation)


def rank_regrouped(rank: int, generation: int, before: int, previous: Sequence[int | None]) -> None:
    totals.count("regroups")
    text = "rank %d regrouped as rank %d of %d, in generation %d, with %s"
    log.info(text, previous[rank], rank, len(previous), generation, _change(before, previous))


def rank_heard_of_loss(rank: int, loss: Fault) -> None:
    totals.count("losses")
    log.info("rank %d heard that rank %d %s", rank, loss.ranks[0], _line(loss.text))


def rank_heard_of_leavers(rank: int, leavers: Sequence[int]) -> None:
    log.info("rank %d heard that %s left", rank, name_ranks(leavers))
