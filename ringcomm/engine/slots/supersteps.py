"""Laying supersteps over arrays and slots, as a program for the slots executor.

Arrays that are longer than a slot go a segment at a time. But if every rank's chunks lie in shared
arrays, nothing is put: the ranks read each other's arrays in place. They say at the first barrier
whether theirs do. One more barrier at the end then keeps each array unchanged until all have read.
"""

from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from ringcomm.algorithms.steps import Buffer, Span
from ringcomm.algorithms.supersteps import Operand, Superstep
from ringcomm.engine.schedule import Extent, Extents
from ringcomm.engine.slots.executor import SHORT, Pause, Steps
from ringcomm.engine.slots.memory import SHORT_SLOT, SlotMemory
from ringcomm.engine.stats import Traffic
from ringcomm.reductions import Kernel, Reduction
from ringcomm.support.arrays import EMPTY, Array
from ringcomm.support.memory import LONGEST_COPY

_STAGED, _UNREAD = -1, -2
"""In the place of an offset in the heap: the rank has put its chunks; or no rank reads them."""

Action = tuple[Kernel | None, int, int, int]
"""`kernel(a, b, into)` or, with none, a copy from `a` to `into`. The numbers are those of views."""


class Variant(NamedTuple):
    """Supersteps for every rank, and where their chunks lie."""

    supersteps: Callable[[int], Sequence[Superstep]]
    places: Mapping[Buffer, Extents]


@dataclass(slots=True)
class _CompiledStep:
    in_slots: list[tuple[Array, ...]]
    """The views of the slots, by side or by barrier. They come before those of the arrays."""
    puts: list[tuple[int, int]]
    actions: list[Action]
    barrier: Pause
    """False where the actions read arrays in place, and the barrier was passed beforehand."""

    def run(self, slots: SlotMemory, own: tuple[Array, ...]) -> Steps:
        views = self.in_slots[slots.barrier if self.barrier is SHORT else slots.side] + own
        for into, source in self.puts:
            views[into][...] = views[source]
        yield self.barrier
        for kernel, a, b, into in self.actions:
            if kernel is None:
                views[into][...] = views[a]
            else:
                slots.quietly(kernel, views[a], views[b], views[into])


@dataclass(slots=True)
class _FoldingStep(_CompiledStep):
    """Reduces 16-bit floats, whose operands must all meet in one `fold`. It has no actions."""

    fold: Callable[[Sequence[Array], Array], None]
    operands: list[int]
    into: int

    def run(self, slots: SlotMemory, own: Sequence[Array]) -> Steps:
        views = (*self.in_slots[slots.barrier if self.barrier is SHORT else slots.side], *own)
        for into, source in self.puts:
            views[into][...] = views[source]
        yield self.barrier
        self.fold([views[each] for each in self.operands], views[self.into])


class _Run(NamedTuple):
    """Segments that are all cut alike."""

    offsets: range
    cuts: list[tuple[int, int, int]] | None
    """The views of the arrays: which, from where and to where. `None` for the arrays themselves."""
    steps: list[_CompiledStep]


def _cut(arrays: Sequence[Array], cuts: list[tuple[int, int, int]], at: int) -> tuple[Array, ...]:
    return tuple([arrays[n][a + at : b + at] for n, a, b in cuts])


def _run_once(
    step: _CompiledStep, cuts: list[tuple[int, slice]], slots: SlotMemory, arrays: Any
) -> Steps:
    own: tuple[Array, ...] = ()
    for number, cut in cuts:
        own += (arrays[number][cut],)
    return step.run(slots, own)


class SuperstepProgram:
    def __init__(
        self,
        slots: SlotMemory,
        staged: Variant,
        shared: Variant | None,
        reduction: Reduction | None,
        divisor: float,
    ) -> None:
        """With no `shared` variant, shared arrays are staged like any others."""
        self._slots, self._staged, self._shared = slots, staged, shared
        self._reduction, self._divisor = reduction, divisor
        self._dtype = reduction.dtype if reduction else EMPTY.dtype
        segment_size = slots.context.endpoint.settings.segment_size
        steps = staged.supersteps(slots.rank)
        longest = max(extent.size for extents in staged.places.values() for extent in extents)
        needed = longest * max(step.width for step in steps) * self._dtype.itemsize
        is_short = needed <= SHORT_SLOT and not shared
        room = SHORT_SLOT if is_short else slots.slot_size
        self._room = min(segment_size or room, room) // self._dtype.itemsize
        self._runs = self._compile(staged, steps, SHORT if is_short else True)
        self._interruptible = sum(len(run.offsets) for run in self._runs) > 1
        self._in_place: list[list[_Run]] = []
        self.traffic = self._count_traffic()
        self._stage: Callable[[SlotMemory, Any], Steps] = self._run_staged
        match self._runs:
            case [_Run(_, None, [step])]:  # one step on whole arrays needs no loop around it
                self._stage = step.run
            case [_Run(offsets, list(cuts), [step])] if len(offsets) == 1:
                self._stage = partial(_run_once, step, [(n, slice(a, b)) for n, a, b in cuts])
        self.run = self._run_either if shared else self._stage
        if shared:
            steps = shared.supersteps(slots.rank)
            self._in_place = [self._compile(shared, [step], False) for step in steps]
            buffers = sorted({span.buffer for step in steps for span in step.puts})
            self._exposed = [shared.places[buffer][0].array for buffer in buffers]
            self._unshared = (_STAGED if buffers else _UNREAD,) * 2
            sources = (s for step in steps for get in step.gets for s in get.sources)
            read = {(source.rank, source.span.buffer) for source in sources}
            self._read = [(r, buffer) for r, buffer in read if r is not None and r != slots.rank]
            self._theirs: tuple[tuple[int, ...] | None, list[Array]] = None, []
            """Where their arrays lay in the last call, and those arrays."""

    # Running

    def _run_staged(self, slots: SlotMemory, arrays: tuple[Array, ...]) -> Steps:
        for offsets, cuts, steps in self._runs:
            for at in offsets:
                own = arrays if cuts is None else _cut(arrays, cuts, at)
                for step in steps:
                    yield from step.run(slots, own)
                if self._interruptible:
                    yield False

    def _run_either(self, slots: SlotMemory, arrays: Sequence[Any]) -> Steps:
        """Each rank notes beside its flag where its input and output lie, if they are shared."""
        yield False  # which tells the executor that this is a long one
        words, notes = slots.words, slots.notes[slots.side]
        mine = self._locate(slots, arrays) if slots.heap.ranges else self._unshared
        if mine is self._unshared:
            next(staged := self._stage(slots, arrays))  # it puts, and stops at the barrier
        words[notes[slots.rank]], words[notes[slots.rank] + 1] = mine
        yield True
        for note in notes:
            if words[note] >= 0:
                break
        else:
            yield from staged
            return
        if _STAGED in [words[note] for note in notes]:  # the ranks differ, so all start again
            yield from self._stage(slots, arrays)
            return
        where = tuple([words[notes[rank] + buffer] for rank, buffer in self._read])
        if where != self._theirs[0]:
            self._theirs = where, (yield from self._map(slots, where))
        yield from self._run_in_place(slots, [arrays[0], arrays[-1], *self._theirs[1]])

    def _locate(self, slots: SlotMemory, arrays: Sequence[Array]) -> tuple[int, int]:
        """The offsets of the first and the last array that this rank's chunks are read from."""
        if not self._exposed or (first := slots.offset_of(arrays[self._exposed[0]])) is None:
            return self._unshared
        if self._exposed[0] == self._exposed[-1]:
            return first, first
        last = slots.offset_of(arrays[self._exposed[-1]])
        return self._unshared if last is None else (first, last)

    def _map(
        self, slots: SlotMemory, offsets: tuple[int, ...]
    ) -> Generator[bool, None, list[Array]]:
        """The input and output of each rank, for those that this rank reads."""
        assert self._shared
        theirs = [EMPTY] * (2 * slots.size)
        for (rank, buffer), offset in zip(self._read, offsets, strict=True):
            size = max(extent.start + extent.size for extent in self._shared.places[buffer])
            array = yield from slots.array_of(rank, offset, size * self._dtype.itemsize)
            theirs[2 * rank + buffer] = array.view(self._dtype)
        return theirs

    def _run_in_place(self, slots: SlotMemory, arrays: Sequence[Array]) -> Steps:
        for runs in self._in_place:
            for offsets, cuts, (step,) in runs:
                for at in offsets:
                    yield from step.run(slots, _cut(arrays, cuts or [], at))
            yield True

    # Compiling

    def _compile(self, variant: Variant, steps: Sequence[Superstep], barrier: Pause) -> list[_Run]:
        """`barrier` is what each step yields. Those that have none read arrays in place."""
        in_place = not barrier
        segment = max(1, self._room // max(step.width for step in steps))
        sizes = {extent.size for extents in variant.places.values() for extent in extents}
        if max(sizes) > segment:  # it takes several barriers anyway, so the copies matter more
            segment = min(segment, LONGEST_COPY // self._dtype.itemsize)
        # A segment is cut differently from the one before only where some chunk ends.
        edges = {0, max(1, *(-(-size // segment) for size in sizes))}
        edges |= {edge for size in sizes for edge in (size // segment, -(-size // segment))}
        runs = []
        for first, last in pairwise(sorted(edges)):
            builder = _StepBuilder(
                self._slots, variant.places, self._dtype, segment, first * segment
            )
            built = [builder.step(step, barrier, self._reduction, self._divisor) for step in steps]
            whole = not in_place and builder.uses_whole_arrays()
            offsets = range(first * segment, last * segment, segment)
            runs.append(
                _Run(offsets, None if whole else builder.cuts, builder.finish(built, whole))
            )
        return runs

    def _count_traffic(self) -> Traffic:
        """What one rank reads from the slot of another counts as sent by that one."""
        me, (supersteps, places) = self._slots.rank, self._staged
        sent, received = Counter[int](), Counter[int]()
        for reader in range(self._slots.size):
            for get in (get for step in supersteps(reader) for get in step.gets):
                for rank, span in get.sources:
                    nbytes = places[span.buffer][span.first].size * self._dtype.itemsize
                    if rank == me != reader:
                        sent[self._slots.ranks[reader]] += nbytes
                    elif reader == me and rank not in (None, me):
                        received[self._slots.ranks[rank or 0]] += nbytes
        return Traffic(sent, received)


class _StepBuilder:
    """Makes the steps of the segment that starts at `offset` in every chunk."""

    def __init__(
        self,
        slots: SlotMemory,
        places: Mapping[Buffer, Extents],
        dtype: Any,
        segment: int,
        offset: int,
    ) -> None:
        self._slots, self._places, self._dtype = slots, places, dtype
        self._segment, self._offset = segment, offset
        self.cuts: list[tuple[int, int, int]] = []

    def _length(self, extent: Extent) -> int:
        return max(0, min(extent.size - self._offset, self._segment))

    def _has_lone(self) -> bool:
        return any(self._length(extent) == 1 for each in self._places.values() for extent in each)

    def uses_whole_arrays(self) -> bool:
        extents = [extent for each in self._places.values() for extent in each]
        return all(not extent.start and extent.size <= self._segment for extent in extents)

    def step(
        self, step: Superstep, barrier: Pause, reduction: Reduction | None, divisor: float
    ) -> _CompiledStep:
        """Views of the arrays get negative numbers here, which `finish` replaces."""
        me, in_place, in_slots = self._slots.rank, not barrier, list[tuple[int, int, int]]()

        def view(source: Operand) -> int:
            rank, (buffer, chunk, _) = source
            extent = self._places[buffer][chunk]
            if rank is None or (in_place and rank != me):
                array = extent.array if rank is None else 2 + 2 * rank + buffer
                return ~_index(
                    self.cuts, (array, extent.start, extent.start + self._length(extent))
                )
            place = 0 if in_place else chunk % step.width
            return _index(in_slots, (rank, place, self._length(extent)))

        def is_empty(span: Span) -> bool:
            return not self._length(self._places[span.buffer][span.first])

        needed = {source.span for get in step.gets for source in get.sources if source.rank == me}
        spans = [s for s in step.puts if not is_empty(s) and (s in needed or not in_place)]
        puts = [(view(Operand(me, span)), view(Operand(None, span))) for span in spans]
        actions, (kernel, divide) = list[Action](), self._kernels(reduction, divisor)
        folding = None
        for get in (get for get in step.gets if not is_empty(get.into)):
            into, (first, *rest) = view(Operand(None, get.into)), map(view, get.sources)
            reduces = get.sources[0].span.buffer is Buffer.INPUT
            if reduction and reduction.folds and reduces:
                is_whole = len(self._places[Buffer.INPUT]) == 1  # or no other rank folds this chunk
                fold = partial(reduction.fold, divisor=divisor, portable=is_whole)
                folding = fold, [first, *rest], into
                continue
            actions += [(kernel, into if n else first, each, into) for n, each in enumerate(rest)]
            if not rest:
                actions.append((None, first, first, into))
            if divide and reduces:
                actions.append((divide, into, into, into))
        slots = self._slots.short_slots if barrier is SHORT else self._slots.slots
        # With a place for each reader, every other use of a side is transposed. A rank then writes
        # where it has read before, and need not take that memory out of another core's cache.
        transposed = [(place, rank, length) for rank, place, length in in_slots]
        layouts = 2 * [in_slots] + 2 * [transposed if step.width > 1 and not in_place else in_slots]
        views = [
            tuple(
                side[rank].view(self._dtype)[n * self._segment :][:size] for rank, n, size in each
            )
            for side, each in zip(slots, layouts, strict=True)
        ]
        if folding:
            return _FoldingStep(views, puts, actions, barrier, *folding)
        return _CompiledStep(views, puts, actions, barrier)

    def _kernels(
        self, reduction: Reduction | None, divisor: float
    ) -> tuple[Kernel | None, Kernel | None]:
        """Those that reduce and divide. Ranks may compute the same element, so bits must agree."""
        if not reduction:
            return None, None
        kernel = reduction.kernel(portable=True, lone=self._has_lone())
        return kernel, (lambda a, b, out: reduction.divide(out, divisor)) if divisor else None

    def finish(self, steps: list[_CompiledStep], whole: bool) -> list[_CompiledStep]:
        return [self._renumber(step, whole) for step in steps]

    def _renumber(self, step: _CompiledStep, whole: bool) -> _CompiledStep:
        def number(n: int) -> int:
            return n if n >= 0 else len(step.in_slots[0]) + (self.cuts[~n][0] if whole else ~n)

        puts = [(number(into), number(source)) for into, source in step.puts]
        if isinstance(step, _FoldingStep):
            operands = [*map(number, step.operands)]
            return replace(step, puts=puts, operands=operands, into=number(step.into))
        actions = [(f, number(a), number(b), number(into)) for f, a, b, into in step.actions]
        return _CompiledStep(step.in_slots, puts, actions, step.barrier)


def _index(items: list[tuple[int, int, int]], item: tuple[int, int, int]) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
