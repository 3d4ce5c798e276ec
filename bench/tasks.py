"""What a pool's ranks can be asked to do. Every task that makes a collective checks its result."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ringcomm.cli.benchmark.timing import Trial
from ringcomm.cli.benchmark.workload import Workload

TICK = 0.001


@dataclass
class Rank:
    library: Any
    rank: int
    ranks: int
    align: Callable[[], None]
    shared: bool
    """Whether the arrays come from `group.empty`."""
    work: Any = None
    trials: dict[str, Trial] = field(default_factory=dict)


async def load(state: Rank, collective: str, nbytes: int, dtype: str, bits: int) -> None:
    """Make the arrays that the next trials share, in place of the last ones."""
    state.trials, state.work = {}, None
    work = state.work = Workload(collective, nbytes, dtype, state.rank, state.ranks, bits)

    async def share(array: Any) -> Any:
        """Every rank asks for the whole size, though only a root may use all of it."""
        whole = await state.library.group.empty((work.nbytes // array.itemsize,), array.dtype)
        return whole[: array.size].reshape(array.shape)

    if state.shared and nbytes:
        in_place, work.x = work.out is work.x, await share(work.x)
        work.out = work.x if in_place else await share(work.out)


async def prepare(state: Rank, name: str, seconds: float, options: dict[str, Any]) -> None:
    library = _Pieces(state.library) if "pieces" in options else state.library
    trial = state.trials[name] = Trial(library, state.work, state.align, **options)
    await trial.warm_up(seconds)


async def time_round(state: Rank, name: str, seconds: float) -> float:
    trial = state.trials[name]
    median = await trial.time(seconds)
    _require_right(trial.wrong, f"{name} {state.work.collective}")
    return median


async def chosen_algorithm(state: Rank) -> str:
    return str(state.library.group.algorithm_for(state.work.collective, state.work.nbytes))


class _Pieces:
    """All-reduces the array as many small ones: `fused`, `in turn` or `in flight` together."""

    is_async = True

    def __init__(self, library: Any) -> None:
        self.group, self.barrier, self.maximum = library.group, library.barrier, library.maximum

    def bind(self, work: Workload, *, pieces: int, how: str) -> Any:
        parts, all_reduce = np.array_split(work.x, pieces), self.group.all_reduce

        async def call() -> None:
            if how == "fused":
                await all_reduce(parts)
            elif how == "in flight":
                await asyncio.gather(*map(all_reduce, parts))
            else:
                for part in parts:
                    await all_reduce(part)

        return call


async def watch_call(state: Rank, options: dict[str, Any]) -> dict[str, float]:
    """One call, with the memory that it adds and the longest that it holds up another task."""
    library = _Pieces(state.library) if options else state.library
    call = library.bind(state.work, **options)
    state.work.clear()
    await library.barrier()
    with _peak_memory() as added, _ticking() as longest_wait:
        await call()
        figures = {"wait": longest_wait(), "memory": added()}
    await library.barrier()
    _require_right(state.work.count_wrong(), state.work.collective)
    return figures


async def idle(state: Rank, seconds: float) -> float:
    """The share of a core that this rank uses while rank 0 is `seconds` late for a barrier."""
    await state.library.barrier()
    start = time.process_time()
    if state.rank == 0:
        await asyncio.sleep(seconds)
    await state.library.barrier()
    return (time.process_time() - start) / seconds


def _require_right(wrong: int, what: str) -> None:
    if wrong:
        raise AssertionError(f"{what}: {wrong} elements differ from numpy's answer")


@contextlib.contextmanager
def _peak_memory() -> Iterator[Callable[[], int]]:
    """Bytes by which the kernel's high-water mark of resident memory, shared included, rises."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to what is resident now
    before = peak()
    yield lambda: peak() - before


@contextlib.contextmanager
def _ticking() -> Iterator[Callable[[], float]]:
    """Seconds by which a task that wants to run every `TICK` has been late, at worst."""
    last, longest = time.perf_counter(), 0.0

    def lap() -> float:
        nonlocal last, longest
        now = time.perf_counter()
        last, longest = now, max(longest, now - last - TICK)
        return longest

    async def tick() -> None:
        while True:
            await asyncio.sleep(TICK)
            lap()

    ticker = asyncio.create_task(tick())
    try:
        yield lap
    finally:
        ticker.cancel()
