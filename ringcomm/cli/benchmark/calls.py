"""A `ProcessGroup` as the timing loop sees it. Every call goes through the public async API."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ringcomm.cli.benchmark.workload import ROOT, ROUND_TRIP, Workload
from ringcomm.group import ProcessGroup


class GroupCalls:
    is_async = True

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group

    def bind(self, work: Workload, **options: Any) -> Callable[[], Any]:
        if work.collective == ROUND_TRIP:
            return self._round_trip(work)
        arguments, keywords = _arguments(work)
        keywords |= {name: value for name, value in options.items() if value is not None}
        return partial(getattr(self.group, work.collective), *arguments, **keywords)

    def _round_trip(self, work: Workload) -> Callable[[], Any]:
        x, out, peer = work.x, work.out, work.rank ^ 1
        send, recv = self.group.send, self.group.recv

        async def ping() -> None:
            await send(x, peer)
            await recv(peer, out=out)

        async def pong() -> None:
            await recv(peer, out=out)
            await send(out, peer)

        return pong if work.rank % 2 else ping

    async def barrier(self) -> None:
        await self.group.barrier()

    async def maximum(self, value: float) -> float:
        values = np.array([value], np.float64)
        await self.group.all_reduce(values, "max")
        return float(values[0])


def _arguments(work: Workload) -> tuple[list[Any], dict[str, Any]]:
    x, out, is_root = work.x, work.out, work.rank == ROOT
    match work.collective:
        case "barrier":
            return [], {}
        case "all_gather":
            return [x], {"out": out}
        case "reduce_scatter":
            return [x.reshape(-1)], {"out": out}
        case "gather":
            return [x], {"out": out if is_root else None}
        case "scatter":
            return [list(x) if is_root else None], {"out": out}
        case "all_to_all":
            return [list(x)], {"out": list(out)}
    return [x], {}
