"""Contenders timed in interleaved rounds, so that a change in the machine's speed hits them all."""

import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from bench import tasks
from bench.crew import Crew


@dataclass(frozen=True)
class Entry:
    crew: Crew
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the call, such as `algorithm`."""


@dataclass(frozen=True)
class Pace:
    rounds: int
    seconds: float
    """The length of one contender's turn, which has at least one call."""
    typical: bool = False
    """A turn's figure is its median call, instead of the mean."""
    fewest: int = 3

    def is_done(self, rounds: int, elapsed: float, contenders: int) -> bool:
        """Slow calls overrun their turns. Those races stop early, after the `fewest` rounds."""
        overran = elapsed > 4 * self.rounds * self.seconds * contenders
        return rounds >= self.rounds or (overran and rounds >= self.fewest)


def race(
    entries: dict[str, Entry],
    pace: Pace,
    collective: str,
    nbytes: int,
    dtype: str = "float32",
    bits: int = 0,
) -> dict[str, float]:
    """Check each contender's result, then return the median seconds that its call takes."""
    for crew in {entry.crew for entry in entries.values()}:
        crew.ask(tasks.load, collective=collective, nbytes=nbytes, dtype=dtype, bits=bits)
    return race_loaded(entries, pace)


def race_loaded(entries: dict[str, Entry], pace: Pace) -> dict[str, float]:
    """The same, on the arrays that each crew already holds."""
    for name, entry in entries.items():
        entry.crew.ask(tasks.prepare, name=name, seconds=pace.seconds, options=entry.options)
    times: dict[str, list[float]] = {name: [] for name in entries}
    order, rounds, start = list(entries), 0, time.monotonic()
    while not pace.is_done(rounds, time.monotonic() - start, len(order)):
        for name in order:
            turn = {"name": name, "seconds": pace.seconds, "typical": pace.typical}
            times[name].append(entries[name].crew.ask(tasks.time_round, **turn)[0])
        order, rounds = order[1:] + order[:1], rounds + 1
    return {name: statistics.median(each) for name, each in times.items()}
