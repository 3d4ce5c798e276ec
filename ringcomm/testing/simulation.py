"""A whole job in one thread, on a simulated network and clock, with faults from a script."""

import asyncio
import contextlib
import gc
import inspect
import math
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from ringcomm.config import Configuration, check_range, resolve
from ringcomm.errors import ConfigurationError
from ringcomm.support.limits import WORLD_SIZE
from ringcomm.testing.clock import VirtualLoop
from ringcomm.testing.cluster import Cluster, RankProgram, ScriptedFault
from ringcomm.testing.network import Network, Pipe

Seconds = float | tuple[float, float]
"""A time, or the range that the seed draws it from."""


class Simulation:
    """Script faults, then `run` a program on every rank. The same seed gives the same run.

    A packet takes `latency` seconds, and on average `jitter` times that again. Each host sends and
    receives `bandwidth` bytes a second. Code takes no time.

    A fault happens `after` seconds from when its rank starts its `nth` call of the operation `at`;
    with no `at`, from when it has connected. Ranks keep their first number here, through regroups.
    """

    elapsed: float
    """Simulated seconds that the last run took."""
    fingerprint: str
    """A hash of every delivery in the last run: equal for runs that went the same way."""
    server_bytes: int
    """What the rendezvous server sent in the last run."""

    def __init__(
        self,
        ranks: int,
        *,
        seed: int = 0,
        latency: float = 50e-6,
        jitter: float = 0.5,
        bandwidth: float = 1.25e9,
        ranks_per_host: int = 1,
        config: Configuration = None,
        time_limit: float = 3600.0,
    ) -> None:
        check_range("ranks", ranks, 1, WORLD_SIZE)
        check_range("ranks_per_host", ranks_per_host, 1, WORLD_SIZE)
        self.ranks, self.seed = ranks, seed
        self.random = random.Random(f"script {seed}")
        """For a script's own choices, such as which rank to kill."""
        self._latency = _check("latency", latency)
        self._jitter = _check("jitter", jitter, zero=True)
        self._bandwidth = _check("bandwidth", bandwidth)
        self._limit = _check("time_limit", time_limit)
        self._config = resolve(config)
        self._per_host, self._numbered = ranks_per_host, ranks
        self._faults: list[ScriptedFault] = []
        self._durable = False

    # Scripting faults

    def kill(self, rank: int, *, at: str | None = None, nth: int = 1, after: Seconds = 0) -> None:
        """End `rank` as SIGKILL would. Its result is `Killed`."""
        self._add("kill", rank, at, nth, after, lambda c: c.processes[rank].kill())

    def kill_server(
        self, *, rank: int = 0, at: str | None = None, nth: int = 1, after: Seconds = 0
    ) -> None:
        """End the rendezvous server, when `rank` gets that far."""
        self._add("kill_server", rank, at, nth, after, lambda c: c.server.node.kill())

    def restart_server(
        self,
        seconds: Seconds = 0,
        *,
        rank: int = 0,
        at: str | None = None,
        nth: int = 1,
        after: Seconds = 0,
    ) -> None:
        """Kill the server when `rank` gets that far, and start it again `seconds` later.

        In a run with this fault the server stores its state, as with `ringcomm serve --state`.
        """
        lasts = self._draw("seconds", seconds)
        self._add("restart_server", rank, at, nth, after, lambda c: c.server.restart(lasts))
        self._durable = True

    def reset(self, rank: int, *, at: str | None = None, nth: int = 1, after: Seconds = 0) -> None:
        """Reset `rank`'s connection to the server. What was in flight on it is dropped."""
        self._add("reset", rank, at, nth, after, lambda c: c.server.reset(c.processes[rank].node))

    def partition(
        self,
        ranks: Iterable[int],
        seconds: Seconds | None = None,
        *,
        at: str | None = None,
        nth: int = 1,
        after: Seconds = 0,
    ) -> None:
        """Cut `ranks` off from the others and the server, when the first of them gets that far."""
        if not (side := list(ranks)):
            raise ConfigurationError("a partition needs at least one rank")
        for rank in side:
            check_range("rank", rank, 0, self._numbered - 1)
        inside, lasts = set(side), None if seconds is None else self._draw("seconds", seconds)

        def crosses(pipe: Pipe) -> bool:
            return (pipe.source.number in inside) != (pipe.target.number in inside)

        self._add("partition", side[0], at, nth, after, lambda c: c.network.block(crosses, lasts))

    def cut(
        self,
        rank: int,
        other: int,
        seconds: Seconds | None = None,
        *,
        at: str | None = None,
        nth: int = 1,
        after: Seconds = 0,
    ) -> None:
        """Keep two ranks from reaching each other, when `rank` gets that far.

        Both still reach the server and the other ranks.
        """
        check_range("other", other, 0, self._numbered - 1)
        if rank == other:
            raise ConfigurationError(f"a cut needs two ranks, but both are rank {rank}")
        ends, lasts = {rank, other}, None if seconds is None else self._draw("seconds", seconds)

        def joins_them(pipe: Pipe) -> bool:
            return {pipe.source.number, pipe.target.number} == ends

        self._add("cut", rank, at, nth, after, lambda c: c.network.cut(joins_them, lasts))

    def delay(
        self,
        rank: int,
        seconds: Seconds,
        *,
        at: str | None = None,
        nth: int = 1,
        after: Seconds = 0,
    ) -> None:
        """Make `rank` a straggler: its data is held up both ways, while its heartbeats go on."""
        lasts = self._draw("seconds", seconds)

        def is_its(pipe: Pipe) -> bool:
            return pipe.data and rank in (pipe.source.number, pipe.target.number)

        self._add("delay", rank, at, nth, after, lambda c: c.network.block(is_its, lasts))

    def throttle(
        self,
        rank: int,
        bandwidth: float,
        *,
        at: str | None = None,
        nth: int = 1,
        after: Seconds = 0,
    ) -> None:
        """Change the bandwidth of `rank`'s host, in bytes a second."""
        _check("bandwidth", bandwidth)

        def inject(cluster: Cluster) -> None:
            cluster.processes[rank].node.host.bandwidth = bandwidth

        self._add("throttle", rank, at, nth, after, inject)

    def join(
        self, *, rank: int = 0, at: str | None = None, nth: int = 1, after: Seconds = 0
    ) -> int:
        """Start a late joiner on a new host, when `rank` gets that far. Returns its number."""
        new = self._numbered

        def inject(cluster: Cluster) -> None:
            cluster.add(new, new).start(self._program, None, None)

        self._add("join", rank, at, nth, after, inject)
        self._numbered += 1
        return new

    def _add(
        self,
        what: str,
        rank: int,
        at: str | None,
        nth: int,
        after: Seconds,
        inject: Callable[[Cluster], object],
    ) -> None:
        check_range("rank", rank, 0, self._numbered - 1)
        check_range("nth", nth, 1, 1 << 62 if at else 1)
        wait = self._draw("after", after)
        moment = f"starts {at} number {nth}" if at else "connects"
        text = f"{what}, {wait:g} s after rank {rank} {moment}"
        self._faults.append(ScriptedFault(text, rank, at, nth, wait, inject))

    def _draw(self, name: str, seconds: Seconds) -> float:
        if isinstance(seconds, tuple):
            return self.random.uniform(*(_check(name, end, zero=True) for end in seconds))
        return _check(name, seconds, zero=True)

    # Running

    def run(
        self, fn: Callable[..., Awaitable[Any]], *args: Any, return_exceptions: bool = False
    ) -> list[Any]:
        """The results of `await fn(group, *args)` by rank, then those of the late joiners.

        Raises the first exception of any rank, unless `return_exceptions`; `TimeoutError` at the
        time limit; and `AssertionError` if a scripted fault never happened.
        """
        if not inspect.iscoroutinefunction(fn):
            raise TypeError("a simulated rank runs an `async def` function")
        if asyncio._get_running_loop():
            raise RuntimeError("a simulation has its own event loop: run it from a plain function")
        self._program: RankProgram = lambda group: fn(group, *args)
        with _fewer_collections(), asyncio.Runner(loop_factory=VirtualLoop) as runner:
            cluster, stuck = runner.run(self._run())
        try:
            self._raise_failure(cluster, stuck, return_exceptions)
        except BaseException as error:
            error.add_note(f"Simulation(seed={self.seed}) replays this")
            raise
        return [cluster.processes[number].result for number in range(self._numbered)]

    async def _run(self) -> tuple[Cluster, list[str]]:
        network = Network(random.Random(f"network {self.seed}"), self._latency, self._jitter)
        cluster = Cluster(network, self._bandwidth, self._config, self._faults, self._durable)
        for rank in range(self.ranks):
            cluster.add(rank, rank // self._per_host).start(self._program, rank, self.ranks)
        try:
            stuck = await cluster.wait(self._limit)
            self.elapsed, self.fingerprint = network.loop.time(), network.history.hexdigest()
            self.server_bytes = cluster.server.node.bytes_sent
        finally:
            await cluster.stop()
        return cluster, stuck

    def _raise_failure(self, cluster: Cluster, stuck: list[str], return_exceptions: bool) -> None:
        for process in [] if return_exceptions else cluster.failed:
            assert process.error
            process.error.add_note(f"raised on simulated rank {process.node.number}")
            raise process.error
        if stuck:
            heading = f"still running after {self._limit:g} simulated seconds:"
            raise TimeoutError("\n  ".join([heading, *stuck]))
        if cluster.pending_faults:
            lines = (fault.text for fault in cluster.pending_faults)
            raise AssertionError("\n  ".join(["scripted, but never happened:", *lines]))


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Most objects live as long as the run, and scanning them would take a fifth of its time."""
    youngest, *older = gc.get_threshold()
    gc.set_threshold(youngest and max(youngest, 100_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)


def _check(name: str, value: float, *, zero: bool = False) -> float:
    if not isinstance(value, int | float) or not (0 < value < math.inf or (zero and value == 0)):
        least = "zero or more" if zero else "above zero"
        raise ConfigurationError(f"{name} must be a finite number, {least}, not {value!r}")
    return value
