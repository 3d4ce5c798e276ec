"""Making subgroups. They share their parent's links, and differ only in their context id."""

from collections.abc import Iterable, Sequence
from typing import Any

from ringcomm.engine import Call, Communicator, Prepared, Signature, digest
from ringcomm.operations.checks import check_integer, check_rank
from ringcomm.operations.data_movement import plan_barrier
from ringcomm.operations.vcollectives import share
from ringcomm.support.arrays import EMPTY


def check_members(comm: Communicator, ranks: Iterable[int]) -> list[int]:
    members = [check_rank(comm, "ranks", rank) for rank in ranks]
    if len(set(members)) != len(members):
        raise ValueError(f"ranks={members} names a rank twice")
    return members


def derive(parent: Communicator, members: Sequence[int], origin: object) -> Communicator | None:
    """The communicator that all `members` get for the same `origin`; `None` for other ranks."""
    if parent.rank not in members:
        return None
    if parent.fault:
        raise parent.fault.error()
    return parent.derive(digest(f"{parent.id}/{origin}/{members}"), members)


def new_group(
    comm: Communicator,
    ranks: Iterable[int],
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> Prepared[Communicator | None]:
    members = check_members(comm, ranks)
    if not members:
        raise ValueError("a group needs at least one rank")
    plan = plan_barrier(
        comm, algorithm, key is not None, Signature.of("new_group", members, algorithm=algorithm)
    )

    async def work(call: Call) -> Communicator | None:
        await call.run(plan, (EMPTY,))
        return derive(comm, members, comm.name_after(call))

    return plan, work, None, key, timeout


def split(
    comm: Communicator, color: Any, key: int | None, algorithm: str | None, timeout: float | None
) -> Prepared[Communicator | None]:
    if hasattr(color, "__index__"):
        color = int(color)
    elif not (color is None or isinstance(color, str | tuple)):
        raise TypeError(f"color must be an integer, string, tuple or None, not {color!r:.40}")
    place = comm.rank if key is None else check_integer("key", key)
    sharing = share(comm, "split", (color, place), algorithm, None, timeout)

    async def work(call: Call) -> Communicator | None:
        choices = enumerate(await call.perform(sharing))
        ranks = sorted((at, rank) for rank, (theirs, at) in choices if theirs == color)
        return None if color is None else derive(comm, [rank for _, rank in ranks], call.id)

    return sharing[0], work, None, None, timeout
