"""Making subgroups. They share their parent's links, and differ only in their context's number."""

from collections.abc import Iterable, Sequence
from typing import Any

from ringcomm.engine.call import Call, Spec, digest
from ringcomm.engine.context import Context
from ringcomm.operations.common import check_integer, check_rank
from ringcomm.operations.moving import agree
from ringcomm.operations.uneven import share


def check_members(context: Context, ranks: Iterable[int]) -> list[int]:
    members = [check_rank(context, "ranks", rank) for rank in ranks]
    if len(set(members)) != len(members):
        raise ValueError(f"ranks={members} names a rank twice")
    return members


def derive(parent: Context, members: Sequence[int], origin: object) -> Context | None:
    """The context that all of `members` get for the same `origin`; `None` for other ranks."""
    if parent.rank not in members:
        return None
    engine = parent.engine
    with engine.lock:
        if parent.fault:
            raise parent.fault.error()
        context = engine.context(digest(f"{parent.id}/{origin}/{members}"))
        context.open([parent.peers[rank].rank for rank in members])
    return context


async def new_group(
    call: Call, ranks: Iterable[int], algorithm: str | None, key: str | None, timeout: float | None
) -> Context | None:
    members = check_members(call.context, ranks)
    if not members:
        raise ValueError("a group needs at least one rank")
    await agree(call, Spec.of("new_group", members, algorithm=algorithm), algorithm, key, timeout)
    return derive(call.context, members, call.id)


async def split(
    call: Call, color: Any, key: int | None, algorithm: str | None, timeout: float | None
) -> Context | None:
    if hasattr(color, "__index__"):
        color = int(color)
    elif not (color is None or isinstance(color, str | tuple)):
        raise TypeError(f"color must be an integer, string, tuple or None, not {color!r:.40}")
    place = call.context.rank if key is None else check_integer("key", key)
    choices = await share(call, "split", (color, place), algorithm, None, timeout)
    if color is None:
        return None
    fellows = sorted((at, rank) for rank, (theirs, at) in enumerate(choices) if theirs == color)
    return derive(call.context, [rank for _, rank in fellows], call.id)
