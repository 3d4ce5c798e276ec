"""Contenders timed in interleaved rounds, so that a change in the machine's speed hits them all."""

import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from bench import tasks
from bench.pool import Pool


@dataclass(frozen=True)
class Contender:
    pool: Pool
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the call, such as `algorithm`."""


@dataclass(frozen=True)
class Budget:
    rounds: int
    seconds: float
    """The length of one contender's turn, which has at least one call."""
    fewest: int = 3

    def is_done(self, rounds: int, elapsed: float, contenders: int) -> bool:
        """If slow calls overrun their turns, the comparison stops after the `fewest` rounds."""
        overran = elapsed > 4 * self.rounds * self.seconds * contenders
        return rounds >= self.rounds or (overran and rounds >= self.fewest)


def time_all(
    contenders: dict[str, Contender],
    budget: Budget,
    collective: str,
    nbytes: int,
    dtype: str = "float32",
    bits: int = 0,
) -> dict[str, float]:
    """The seconds that each contender's median call takes. A wrong result raises."""
    for pool in {contender.pool for contender in contenders.values()}:
        pool.ask(tasks.load, collective=collective, nbytes=nbytes, dtype=dtype, bits=bits)
    return time_loaded(contenders, budget)


def time_loaded(contenders: dict[str, Contender], budget: Budget) -> dict[str, float]:
    """The same, on the arrays that each pool already holds."""
    for name, contender in contenders.items():
        contender.pool.ask(
            tasks.prepare, name=name, seconds=budget.seconds, options=contender.options
        )
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, rounds, start = list(contenders), 0, time.monotonic()
    while not budget.is_done(rounds, time.monotonic() - start, len(order)):
        for name in order:
            turn = {"name": name, "seconds": budget.seconds}
            times[name].append(contenders[name].pool.ask(tasks.time_round, **turn)[0])
        order, rounds = order[1:] + order[:1], rounds + 1
    return {name: statistics.median(each) for name, each in times.items()}
