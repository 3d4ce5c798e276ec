"""Small collectives of a group that has several ranks on some of its several hosts.

The ranks of each host meet in their slots. One of them, its *leader*, takes part in the same
collective among the leaders, by messages. The root of a collective leads its own host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ringcomm.algorithms.selection import SLOTS, Choice, Medium, choose
from ringcomm.engine import Call, Plan, Signature
from ringcomm.operations.planning import Collective
from ringcomm.support.arrays import EMPTY, Array

_LOCAL_PHASES = {
    "all_reduce": ("reduce", "broadcast"),
    "reduce": ("reduce", None),
    "broadcast": (None, "broadcast"),
    "barrier": ("barrier", "barrier"),
}


def executors(whole: Collective) -> tuple[Any, ...]:
    """As a `Plan` takes them: with the phases, if the collective is to run in two levels."""
    return *whole.executors(), _Phases(whole) if whole.choice.two_levels else None


class _Phases:
    def __init__(self, whole: Collective) -> None:
        comm, self._name = whole.comm, whole.choice.algorithm.collective
        hosts, local = comm.topology.hosts, comm.topology.local_ranks(comm.rank)
        leaders = {host: rank for rank, host in reversed(list(enumerate(hosts)))}
        leader = (leaders := leaders | {hosts[whole.root]: whole.root})[hosts[comm.rank]]
        self._in_scratch = self._name == "reduce" and comm.rank != whole.root

        def phase(name: str | None, ranks: list[int], root: int, part: Collective) -> Plan | None:
            if not name or comm.rank not in ranks or len(ranks) == 1:
                return None
            topology = comm.topology._replace(
                hosts=tuple(hosts[rank] for rank in ranks),
                medium=Medium.MEMORY if ranks is local else Medium.NETWORK,
            )
            choice = Choice(SLOTS, ranks is local, choose(name, topology, whole.nbytes))
            part = part._replace(choice=choice, root=ranks.index(root), ranks=ranks)
            return Plan(comm, Signature(self._name), *part.executors())

        first, last = _LOCAL_PHASES[self._name]
        if self._in_scratch:
            whole = whole._replace(in_place=False)
        self._first = phase(first, local, leader, whole._replace(partial=True))
        across = whole._replace(in_place=True) if self._first else whole
        self._across = phase(self._name, sorted(leaders.values()), whole.root, across)
        in_bytes = whole._replace(size=whole.nbytes, in_place=True, reduction=None)
        self._last = phase(last, local, leader, in_bytes)

    async def __call__(self, call: Call, arrays: Sequence[Array]) -> None:
        result = arrays[0] if self._name == "broadcast" else arrays[-1]
        if self._in_scratch:
            result = np.empty_like(arrays[0]) if self._first and self._across else EMPTY
        arrays = arrays[0], result
        number = call.phases
        for plan, given in (
            (self._first, arrays),
            (self._across, (result, result) if self._first else arrays),
            (self._last, (result.view(np.uint8),) * 2),
        ):
            if plan:
                await call.run(plan, given)
            call.phases = number = number + 1  # also for a phase that sent no message here
