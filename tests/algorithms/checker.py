"""A symbolic checker: runs every rank's rounds with no I/O and proves that the result is right.

A chunk holds a `_Value` that records whose operands went into it and how they were bracketed.
Rounds are first inspected one at a time, for steps that are out of bounds or race each other.
With races ruled out the outcome does not depend on timing, so one run speaks for all of them.
That run buffers nothing: a send finishes only once its receive has been posted.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ringcomm.algorithms.registry import Algorithm, Order
from ringcomm.algorithms.steps import Buffer, Combine, Copy, Recv, Round, Send, Span, Step, Team
from ringcomm.algorithms.supersteps import Get, Operand, Superstep


class PlanError(Exception):
    """An algorithm breaks a rule of the step language, or its own declaration."""


class Findings(NamedTuple):
    """What an algorithm was seen to do for one team."""

    order: Order
    redundant: bool


def check(algorithm: Algorithm, team: Team) -> Findings:
    """Raise `PlanError` unless the algorithm is right for this team, in place too."""
    programs = [list(algorithm.rounds(team, rank)) for rank in range(team.size)]
    try:
        found = _Run(algorithm, team, programs, in_place=False).finish()
        if algorithm.collective in ("all_reduce", "reduce"):
            _Run(algorithm, team, programs, in_place=True).finish()
        if found.order < algorithm.order:
            raise PlanError(f"declares order {algorithm.order.name} but keeps {found.order.name}")
        if found.redundant and not algorithm.redundant:
            raise PlanError("several ranks compute one element, but it is not declared redundant")
    except PlanError as error:
        error.add_note(f"in {algorithm.collective} {algorithm.name!r} for {team}")
        raise
    return found


@dataclass(eq=False, slots=True)
class _Value:
    """An expression. Equal expressions are the same object."""

    chunk: int
    ranks: int
    """A bit for each rank whose operand is in it."""
    order: Order = Order.LEFT_FOLD
    computed_by: int | None = None


def _members(ranks: int) -> list[int]:
    return [rank for rank in range(ranks.bit_length()) if ranks >> rank & 1]


def _layout(collective: str, team: Team, rank: int, count: int) -> tuple[range, range, range]:
    """The chunks that a rank's INPUT, OUTPUT and SCRATCH have."""
    every, own, none = range(count), range(rank, rank + 1), range(0)
    on_root = every if rank == team.root else none
    source, result = {
        "all_reduce": (every, every),
        "scan": (every, every),
        "reduce": (every, on_root),
        "exscan": (every, every if rank else none),
        "broadcast": (none, every),
        "all_gather": (own, every),
        "gather": (own, on_root),
        "reduce_scatter": (every, own),
        "scatter": (on_root, own),
        "all_to_all": (every, every),
        "barrier": (none, none),
    }[collective]
    return source, result, every


def _contributors(collective: str, team: Team, rank: int, chunk: int) -> int:
    """The ranks whose operands belong in a chunk of a rank's OUTPUT."""
    match collective:
        case "scan":
            return (2 << rank) - 1
        case "exscan":
            return (1 << rank) - 1
        case "broadcast" | "scatter":
            return 1 << team.root
        case "all_gather" | "gather" | "all_to_all":
            return 1 << chunk
    return (1 << team.size) - 1


def _accesses(step: Step) -> tuple[Span | None, Span | None]:
    """What a step reads and what it writes."""
    if isinstance(step, Send):
        return step.source, None
    if isinstance(step, Recv):
        return None, step.into
    return (step.mine if isinstance(step, Combine) else step.source), step.into


class _Rank:
    """One rank's buffers and its progress through its program."""

    def __init__(self, number: int, layout: tuple[range, ...], aliased: bool) -> None:
        self.number = number
        self.layout = layout
        self.aliased = aliased
        result: dict[int, _Value] = {}
        self.memory: tuple[dict[int, _Value], ...] = (result if aliased else {}, result, {})
        self.round = -1
        self.unfinished = 0
        self.heard = 1 << number

    def error(self, problem: str) -> PlanError:
        place = ", in place" if self.aliased else ""
        return PlanError(f"rank {self.number}, round {self.round}{place}: {problem}")

    def read(self, span: Span) -> list[_Value]:
        memory = self.memory[span.buffer]
        try:
            return [memory[chunk] for chunk in span.chunks]
        except KeyError:
            raise self.error(f"reads an unwritten chunk of {span}") from None

    def write(self, span: Span, values: list[_Value]) -> None:
        self.memory[span.buffer].update(zip(span.chunks, values, strict=True))

    def check_step(self, step: Step, size: int) -> None:
        if not isinstance(step, Copy) and (step.peer == self.number or not 0 <= step.peer < size):
            raise self.error(f"the peer of {step} is not another rank")
        read, written = _accesses(step)
        for span in filter(None, (read, written)):
            has = self.layout[span.buffer]
            if not has.start <= span.first < span.first + span.length <= has.stop:
                raise self.error(f"{step} names chunks that {span.buffer.name} lacks")
        if written and written.buffer is Buffer.INPUT:
            raise self.error(f"{step} writes to INPUT")
        if read and written and read[1:] != written[1:]:
            raise self.error(f"{step} changes chunk numbers")

    def check_races(self, steps: Round) -> None:
        writers: dict[tuple[int, int], int] = {}
        accesses = [_accesses(step) for step in steps]
        for index, (_, written) in enumerate(accesses):
            for cell in self._cells(written):
                if (other := writers.setdefault(cell, index)) != index:
                    raise self.error(f"{steps[other]} and {steps[index]} write the same chunk")
        for index, (step, (read, _)) in enumerate(zip(steps, accesses, strict=True)):
            snapshot = isinstance(step, Send) and step.snapshot
            for cell in self._cells(read):
                other = writers.get(cell, index)
                # A snapshot is taken after the round's copies and before its receives.
                if other != index and (not snapshot or isinstance(steps[other], Copy)):
                    raise self.error(f"{steps[other]} overwrites what {step} reads")

    def _cells(self, span: Span | None) -> Iterator[tuple[int, int]]:
        if span:
            memory = id(self.memory[span.buffer])
            for chunk in span.chunks:
                yield memory, chunk


class _Message(NamedTuple):
    source: Span
    values: list[_Value]
    heard: int


class _Run:
    """All ranks' programs, run to the end."""

    def __init__(
        self, algorithm: Algorithm, team: Team, programs: list[list[Round]], *, in_place: bool
    ) -> None:
        self._collective = algorithm.collective
        self._team = team
        self._plans = programs
        self._empty = self._collective == "barrier"
        count = algorithm.chunks(team)
        self._ranks = [self._start(rank, count, in_place) for rank in range(team.size)]
        self._ready = deque(self._ranks)
        self._sends: defaultdict[tuple[int, int], deque[_Message]] = defaultdict(deque)
        self._receives: defaultdict[tuple[int, int], deque[Recv | Combine]] = defaultdict(deque)
        self._expressions: dict[tuple[_Value, _Value], _Value] = {}
        self._redundant = False

    def _start(self, number: int, count: int, in_place: bool) -> _Rank:
        layout = _layout(self._collective, self._team, number, count)
        rank = _Rank(number, layout, aliased=in_place and bool(layout[Buffer.OUTPUT]))
        fills = self._collective == "broadcast" and number == self._team.root
        given = Buffer.OUTPUT if fills else Buffer.INPUT
        rank.memory[given].update({chunk: _Value(chunk, 1 << number) for chunk in layout[given]})
        return rank

    def finish(self) -> Findings:
        while self._ready:
            self._next_round(self._ready.popleft())
        if stuck := [f"rank {r.number} in round {r.round}" for r in self._ranks if r.unfinished]:
            raise PlanError(f"deadlock: {', '.join(stuck)}")
        orders = [order for rank in self._ranks for order in self._check_result(rank)]
        return Findings(min(orders, default=Order.LEFT_FOLD), self._redundant)

    def _next_round(self, rank: _Rank) -> None:
        rank.round += 1
        if rank.round == len(self._plans[rank.number]):
            return
        steps = self._plans[rank.number][rank.round]
        if not steps:
            raise rank.error("the round is empty")
        for step in steps:
            rank.check_step(step, len(self._ranks))
        if len(steps) > 1 and not self._empty:
            rank.check_races(steps)
        rank.unfinished = len(steps)
        for link in [self._post(rank, step) for step in steps]:
            while link and self._sends[link] and self._receives[link]:
                self._deliver(link)

    def _post(self, rank: _Rank, step: Step) -> tuple[int, int] | None:
        """Start a step, and return the sender and receiver that it concerns."""
        if isinstance(step, Copy):
            rank.write(step.into, rank.read(step.source))
            self._sent(rank)
            return None
        if isinstance(step, Send):
            values = [] if self._empty else rank.read(step.source)
            self._sends[rank.number, step.peer].append(_Message(step.source, values, rank.heard))
            return rank.number, step.peer
        self._receives[step.peer, rank.number].append(step)
        return step.peer, rank.number

    def _deliver(self, link: tuple[int, int]) -> None:
        (source, values, heard), step = self._sends[link].popleft(), self._receives[link].popleft()
        sender, rank = self._ranks[link[0]], self._ranks[link[1]]
        renumbered = source.first != step.into.first and self._collective != "all_to_all"
        if renumbered or source.length != step.into.length:
            raise rank.error(f"{step} meets a send of other chunks, {source}")
        if isinstance(step, Combine):
            mine = rank.read(step.mine)
            lefts, rights = (mine, values) if step.mine_first else (values, mine)
            values = [self._combine(rank, *pair) for pair in zip(lefts, rights, strict=True)]
        if not self._empty:
            rank.write(step.into, values)
        rank.heard |= heard
        self._sent(sender)
        self._sent(rank)

    def _sent(self, rank: _Rank) -> None:
        rank.unfinished -= 1
        if not rank.unfinished:
            self._ready.append(rank)

    def _combine(self, rank: _Rank, left: _Value, right: _Value) -> _Value:
        if twice := left.ranks & right.ranks:
            raise rank.error(f"counts ranks {_members(twice)} twice in chunk {left.chunk}")
        if known := self._expressions.get((left, right)):
            self._redundant |= known.computed_by != rank.number
            return known
        if left.ranks > right.ranks & -right.ranks:
            order = Order.ANY
        else:
            order = Order.LEFT_FOLD if right.ranks.bit_count() == 1 else Order.RANKS
        order = min(order, left.order, right.order)
        value = _Value(left.chunk, left.ranks | right.ranks, order, rank.number)
        self._expressions[left, right] = value
        return value

    def _check_result(self, rank: _Rank) -> Iterator[Order]:
        """Yield the order that each chunk of the result was reduced in."""
        if self._empty and (unheard := (1 << len(self._ranks)) - 1 & ~rank.heard):
            raise rank.error(f"leaves without hearing from ranks {_members(unheard)}")
        for chunk in rank.layout[Buffer.OUTPUT]:
            value = rank.memory[Buffer.OUTPUT].get(chunk)
            if value is None:
                raise rank.error(f"never writes chunk {chunk} of OUTPUT")
            origin = rank.number if self._collective == "all_to_all" else chunk
            wanted = _contributors(self._collective, self._team, rank.number, chunk)
            if (value.chunk, value.ranks) != (origin, wanted):
                raise rank.error(
                    f"ends with chunk {value.chunk} of ranks {_members(value.ranks)}"
                    f" in place of chunk {origin} of ranks {_members(wanted)}"
                )
            first = self._ranks[0].memory[Buffer.OUTPUT].get(chunk)
            if self._collective == "all_reduce" and value is not first:
                raise rank.error(f"reduces chunk {chunk} in another order than rank 0")
            yield value.order


def check_supersteps(
    collective: str, team: Team, programs: list[list[Superstep]], count: int
) -> Order:
    """The same for the slots executor: staged and read in place, with each aliasing of buffers."""
    if len({len(program) for program in programs}) != 1:
        raise PlanError("the ranks pass different numbers of barriers")
    algorithm = Algorithm(collective, "slots", lambda *_: iter(()), lambda _: count, "", "")
    runs = [
        _SlotRun(algorithm, team, programs, in_place=aliased).run(staged=True)
        for aliased in {False, collective in ("all_reduce", "reduce")}
    ]
    if count == team.size or collective != "all_reduce":  # one shot never reads in place
        aliased = collective in ("all_reduce", "reduce")
        runs.append(_SlotRun(algorithm, team, programs, in_place=aliased).run(staged=False))
    return min(runs)


class _SlotRun(_Run):
    def run(self, staged: bool) -> Order:
        for number, steps in enumerate(zip(*self._plans, strict=True)):
            slots = [self._put(*pair, number) for pair in zip(self._ranks, steps, strict=True)]
            written = {
                cell
                for rank, step in zip(self._ranks, steps, strict=True)
                for get in step.gets
                for cell in rank._cells(get.into)
            }
            for rank, step in zip(self._ranks, steps, strict=True):
                rank.heard = (1 << len(self._ranks)) - 1
                for get in step.gets:
                    self._get(rank, step, get, slots, written if not staged else set())
        return min((o for r in self._ranks for o in self._check_result(r)), default=Order.LEFT_FOLD)

    def _put(self, rank: _Rank, step: Superstep, number: int) -> dict[int, tuple[Span, _Value]]:
        rank.round = number
        slot = {span.first % step.width: (span, *rank.read(span)) for span in step.puts}
        if len(slot) != len(step.puts):
            raise rank.error("puts two chunks in one place")
        return slot

    def _get(self, rank: _Rank, step: Superstep, get: Get, slots, written) -> None:
        def read(source: Operand) -> _Value:
            if source.rank is None:
                return rank.read(source.span)[0]
            span, value = slots[source.rank].get(source.span.first % step.width, (None, None))
            if span != source.span:
                raise rank.error(f"gets {source}, which was not put")
            if source.rank == rank.number and len(self._ranks) == 2:
                raise rank.error("reads its own slot, which its one peer is about to write")
            owner = self._ranks[source.rank]
            if owner is not rank and written & set(owner._cells(span)):
                raise rank.error(f"reads {source} in place while that rank overwrites it")
            return value

        if get.into.first not in rank.layout[get.into.buffer] or get.into.buffer is Buffer.INPUT:
            raise rank.error(f"{get} writes where it may not")
        first, *rest = get.sources
        value = read(first)
        for source in rest:
            rank.write(get.into, [value := self._combine(rank, value, read(source))])
        rank.write(get.into, [value])
