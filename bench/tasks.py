"""What a pool's ranks can be asked to do. Every task that makes a collective checks its result."""

import asyncio
import contextlib
import math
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
    work: Any = None
    trials: dict[str, Trial] = field(default_factory=dict)
    memory: list[Any] = field(default_factory=lambda: [np.empty(0, np.uint8)] * 2)
    """Behind the input and the output. Kept, as faulting in new pages takes longer than a call."""


async def load(state: Rank, collective: str, nbytes: int, dtype: str, bits: int) -> None:
    """Make the arrays that the next trials share, in place of the last ones."""
    state.trials, state.work = {}, None
    slots = iter(range(2))

    def empty(shape: tuple[int, ...], kind: np.dtype[Any]) -> Any:
        slot, size = next(slots), math.prod(shape) * kind.itemsize
        if len(state.memory[slot]) < size:
            state.memory[slot] = np.empty(size, np.uint8)
        return state.memory[slot][:size].view(kind).reshape(shape)

    state.work = Workload(collective, nbytes, dtype, state.rank, state.ranks, bits, empty)


async def prepare(state: Rank, name: str, seconds: float, options: dict[str, Any]) -> None:
    library = state.library
    if "pieces" in options:
        library = _Pieces(library)
    trial = state.trials[name] = Trial(library, state.work, **options)
    _require_right(await trial.check(), f"{name} {state.work.collective}")
    await trial.warm_up(seconds)


async def time_round(state: Rank, name: str, seconds: float, typical: bool = False) -> float:
    return await state.trials[name].time(seconds, typical=typical)


async def chosen_algorithm(state: Rank) -> str:
    return str(state.library.group.algorithm_for(state.work.collective, state.work.nbytes))


class _Pieces:
    """All-reduces the array as many small ones: `fused`, `in turn` or `in flight` together."""

    def __init__(self, library: Any) -> None:
        self.group, self.barrier, self.maximum = library.group, library.barrier, library.maximum

    def bind(self, work: Workload, *, pieces: int, how: str) -> Any:
        parts, all_reduce = np.array_split(work.x, pieces), self.group.all_reduce

        async def repeat(calls: int) -> None:
            for _ in range(calls):
                if how == "fused":
                    await all_reduce(parts)
                elif how == "in flight":
                    await asyncio.gather(*map(all_reduce, parts))
                else:
                    for part in parts:
                        await all_reduce(part)

        return repeat


async def watch_call(state: Rank, options: dict[str, Any]) -> dict[str, float]:
    """One call, with the memory that it adds and the longest that it holds up another task."""
    library = _Pieces(state.library) if options else state.library
    repeat = library.bind(state.work, **options)
    state.work.clear()
    await library.barrier()
    with _peak_memory() as added, _ticking() as longest_wait:
        await repeat(1)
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
