"""A `ProcessGroup` as the timing loop sees it. Every call goes through the public async API."""

from functools import partial
from typing import Any

import numpy as np

from ringcomm.cli.benchmark.timing import Repeat
from ringcomm.cli.benchmark.workload import ROOT, Workload
from ringcomm.group import ProcessGroup


class GroupCalls:
    def __init__(self, group: ProcessGroup) -> None:
        self.group = group

    def bind(self, work: Workload, **options: Any) -> Repeat:
        arguments, keywords = _arguments(work)
        call = partial(getattr(self.group, work.collective), *arguments, **keywords, **options)
        returns_new = work.collective in ("scan", "exscan")

        async def repeat(calls: int) -> Any:
            for _ in range(calls - 1):
                await call()
            result = await call()
            return result if returns_new else None

        return repeat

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
