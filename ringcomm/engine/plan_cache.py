"""What the engine gives to those who make plans: their cache, and the sizes to cut transfers to."""

from collections.abc import Hashable
from typing import Any, Protocol

from ringcomm.algorithms.selection import Medium
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Send, Span
from ringcomm.engine import schedule
from ringcomm.engine.group import Group
from ringcomm.engine.plan import Plan, Signature
from ringcomm.engine.schedule import NEVER, Sizes
from ringcomm.reductions import Reduction
from ringcomm.support import limits

_CACHED = 512
_STAGED = 64 * limits.KIB + 1


class HasStats(Protocol):
    def stats(self, reset: bool) -> object: ...


class Plans(dict[tuple[Hashable, ...], Any]):
    """`plans[make, *description]` is `make(comm, *description)`, which is only called once."""

    def __init__(self, comm: HasStats) -> None:
        self._comm = comm

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        made = key[0](self._comm, *key[1:])
        if len(self) >= _CACHED:
            self.clear()
            self._comm.stats(False)  # which lets go of what the old plans had counted
        self[key] = made
        return made


def sizes_for(group: Group, nbytes: int | None = 0, *, cma: bool = False, trips: int = 1) -> Sizes:
    """How to cut a transfer of `nbytes` in all, which is `None` if it only makes one hop.

    With `cma`, large messages are read in place if they can be.
    """
    settings, topology = group.endpoint.settings, group.topology
    segment = settings.segment_size or topology.segment_size(nbytes, settings.streams, trips)
    window, large = topology.window(segment) * settings.streams, topology.cma_segment_size
    inline = NEVER if topology.medium is Medium.MEMORY else _STAGED
    if cma and topology.single_copy and (settings.segment_size or large) >= topology.cma_from:
        return Sizes(settings.segment_size or large, window, inline, topology.cma_from)
    return Sizes(segment, window, inline)


def plan_stream(comm: Any, rank: int, send: bool, size: int, reduction: Reduction | None) -> Plan:
    """That of one side of a transfer between two ranks."""
    span = Span(Buffer.OUTPUT)
    receive = Combine(rank, span, span) if reduction else Recv(rank, span)
    rounds, places = [[Send(rank, span) if send else receive]], schedule.adjacent(0, [size])
    cut = sizes_for(comm, None)
    built = schedule.build(rounds, {Buffer.OUTPUT: places}, cut, reduction=reduction)
    signature = Signature(f"a message {'to' if send else 'from'} it")
    return Plan(comm, signature, lambda: built, partner=rank)
