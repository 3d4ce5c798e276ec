"""Making subgroups. They share their parent's links, and differ only in their context id.

The id follows from a number that one of the ranks has never given out before.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ringcomm.engine import (
    ANY,
    Call,
    Communicator,
    Prepared,
    Receive,
    Request,
    Signature,
    array_content,
    digest,
    transmit,
)
from ringcomm.errors import AbortedError, MismatchError, PeerLostError
from ringcomm.operations import reducing
from ringcomm.operations.barriers import plan_barrier
from ringcomm.operations.checks import check_integer, check_options, check_rank
from ringcomm.operations.object_collectives import share

Rows = list[list[int]]
"""For some members, an unused number, the rank, and the list of members that it gave."""


def check_members(comm: Communicator, ranks: Iterable[int]) -> list[int]:
    members = [check_rank(comm, "ranks", rank) for rank in ranks]
    if len(set(members)) != len(members):
        raise ValueError(f"ranks={members} names a rank twice")
    if not members:
        raise ValueError("a group needs at least one rank")
    return members


def derive(parent: Communicator, members: Sequence[int], origin: object) -> Communicator | None:
    """The communicator that all `members` get for the same `origin`; `None` for other ranks."""
    if parent.is_closed and parent.final_fault:
        raise parent.final_fault.error()
    return parent.derive(origin, members) if parent.rank in members else None


def new_group(
    comm: Communicator, keyed: bool, ranks: Iterable[int], algorithm: str | None
) -> Prepared[Communicator | None]:
    members, number = check_members(comm, ranks), np.array(comm.unique_id())
    comm.plans[plan_barrier, algorithm, keyed]  # refuses a name that no barrier has
    plan, work, _, _ = reducing.all_reduce(comm, keyed, number, "max")
    signed = plan.signed(Signature.of("new_group", members, algorithm=algorithm))
    return signed, work, number, lambda number: derive(comm, members, int(number))


def split(
    comm: Communicator, keyed: bool, color: Any, key: int | None, algorithm: str | None
) -> Prepared[Communicator | None]:
    color = _check_color(color)
    place = comm.rank if key is None else check_integer("key", key)

    def choose(choices: list[Any]) -> Communicator | None:
        ranks = sorted([(each[1], rank) for rank, each in enumerate(choices) if each[0] == color])
        return None if color is None else derive(comm, [rank for _, rank in ranks], choices[0][2])

    return share(comm, keyed, "split", (color, place, comm.unique_id()), algorithm, choose)


def _check_color(color: Any) -> Any:
    if isinstance(color, np.bool_) or hasattr(color, "__index__"):
        return int(color)
    if isinstance(color, tuple):
        return tuple([each if isinstance(each, float) else _check_color(each) for each in color])
    if not (color is None or isinstance(color, str)):
        raise TypeError(f"color must be an integer, string, tuple or None, not {color!r:.40}")
    return color and str.__str__(color)


def new_group_of_members(
    comm: Communicator, ranks: Iterable[int], algorithm: str | None, key: str | None
) -> Request[Communicator | None]:
    """The lowest member hears the others' lists, and answers with its number and what differs.

    These are messages on a communicator that no user sees, so no outsider takes part.
    """
    check_options(key, None)
    if algorithm is not None:
        raise ValueError(f"algorithm={algorithm!r} does not apply: members_only has no choice")
    members, side = check_members(comm, ranks), comm if comm.final_fault else comm.aside()
    signature = Signature.of("new_group", members, members_only=True)
    tag, counters = digest(f"{sorted(members)}/{key}") >> 1, comm.counters["new_group"]

    def send(rank: int, rows: Rows) -> None:
        transmit(side.mailbox, rank, tag, array_content(np.array(rows)), False, counters)

    async def receive(call: Call, rank: int) -> Rows:
        while True:
            if lost := set(side.accept_losses()).intersection(members):
                raise side.lost[min(lost)].error()
            request = Receive(side.mailbox, "new_group", rank, tag)
            try:
                await call.until(request.as_part_of(call).posted())
                return request.value.tolist()  # type: ignore[no-any-return]
            except (PeerLostError, AbortedError):
                if not side.message_fault or side.final_fault:  # or else some rank is lost
                    raise

    async def work(call: Call) -> Rows | None:
        if comm.final_fault:
            raise comm.final_fault.error()
        if comm.rank not in members:
            return None
        (first, *others), mine = sorted(members), [comm.unique_id(), comm.rank, *members]
        if comm.rank != first:
            if side.unanswered[tag]:  # this call takes the place of one that has failed
                side.unanswered -= Counter([tag])
            else:
                send(first, [mine])
            call.undo.append(lambda: side.unanswered.update([tag]))
            rows = await receive(call, first)
            return rows if rows[1:] or rows[0][2:] == members else [*rows, mine]
        rows = [mine]
        for rank in others:
            rows += [row for row in await receive(call, rank) if row[2:] != members]
        for rank in others:
            send(rank, rows)
        return rows

    def finish(rows: Rows | None) -> Communicator | None:
        if rows and len(rows) > 1:
            lists = "; ".join(f"rank {rank} gave {given}" for _, rank, *given in rows)
            text = f"The members of new_group disagree on their order: {lists}"
            raise MismatchError(text, ranks=[row[1] for row in rows])
        return derive(comm, members, rows and rows[0][0])

    side.accept_losses() if not side.final_fault else None
    call = Call(side, signature, counters, work, ANY)
    call.finish = finish
    return call
