"""A collective measured at one size after another."""

import statistics
from dataclasses import dataclass

from ringcomm.cli.benchmark.calls import GroupCalls
from ringcomm.cli.benchmark.timing import Trial
from ringcomm.cli.benchmark.units import bus_factor
from ringcomm.cli.benchmark.workload import ROUND_TRIP, Workload
from ringcomm.group import ProcessGroup


@dataclass(frozen=True)
class Point:
    """What was measured at one size. Bandwidths are in GB/s, of 10^9 bytes."""

    bytes: int
    algorithm: str
    seconds: float
    algbw: float
    busbw: float
    wrong: int
    """The most elements that differed from numpy's answer on any rank."""

    @classmethod
    def of(cls, work: Workload, algorithm: str, seconds: float, wrong: int) -> "Point":
        algbw = work.nbytes / seconds / 1e9
        busbw = algbw * bus_factor(work.collective, work.ranks)
        return cls(work.nbytes, algorithm, seconds, algbw, busbw, wrong)


@dataclass(frozen=True)
class Sweep:
    collective: str
    sizes: list[int]
    dtype: str
    algorithm: str | None
    rounds: int
    seconds: float
    """How long each round lasts."""

    async def measure(self, group: ProcessGroup, nbytes: int) -> Point:
        """The median over the rounds of the median call. Each round's last result is checked."""
        work = Workload(self.collective, nbytes, self.dtype, group.rank, group.world_size)
        trial = Trial(GroupCalls(group), work, algorithm=self.algorithm)
        await trial.warm_up(self.seconds)
        times = [await trial.time(self.seconds) for _ in range(self.rounds)]
        if self.collective == ROUND_TRIP:
            algorithm = "round trip"
        else:
            algorithm = self.algorithm or group.algorithm_for(self.collective, work.nbytes)
        return Point.of(work, algorithm, statistics.median(times), trial.wrong)
