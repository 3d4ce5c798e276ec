"""Moving pieces whose shapes the receivers do not know.

Each piece has a label with its layout. In the slots, the label and the data go together. With
messages, the same algorithm runs twice: first for the labels, and then for what did not fit them.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ringcomm import engine
from ringcomm.algorithms.selection import choose, select
from ringcomm.algorithms.steps import Buffer, Team
from ringcomm.engine import (
    HEAD,
    Arrival,
    Call,
    Communicator,
    PieceProgram,
    Pieces,
    Plan,
    Prepared,
    Program,
    SchedulePlan,
    Signature,
    SlotsPlan,
    write_label,
)
from ringcomm.operations.conversion import contiguous, copied, room_for
from ringcomm.operations.planning import ONE_WAY, Collective
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import EMPTY, Array

T = TypeVar("T")
_GATHERED = 16
TYPICAL = 4 * limits.MIB
"""The size that the second run's algorithm is chosen for, since no rank knows the real one."""


class Labelled:
    """What is decided for the public `operation`, which moves its pieces as `collective` does."""

    def __init__(
        self,
        comm: Communicator,
        collective: str,
        operation: str,
        root: int | None,
        name: str | None,
        keyed: bool,
        dtype: arrays.Dtype | None = None,
        op: object = None,
        labels: str | None = None,
    ) -> None:
        in_slots = select(collective, comm.topology, 0, name=name, keyed=keyed).in_slots
        name, kind = (
            None if in_slots else name,
            () if dtype is None else (arrays.dtype_name(dtype),),
        )
        signature = Signature.of(operation, *kind, op=op, root=root, algorithm=name, labels=labels)
        self.plan: Plan = _ByMessages(comm, signature, collective, root or 0, name, keyed)
        self._longest = float("inf")
        """The plan takes pieces up to this size as they are, whatever their strides and overlap."""
        if in_slots:

            def compile() -> Program:
                assert comm.slots
                return PieceProgram(comm.slots, collective, root or 0, self.plan.counters)

            self.plan = SlotsPlan(self.plan, compile, is_small=True)
            self._longest = PieceProgram.segment(comm, collective)

    def prepare(
        self,
        given: Mapping[int, Array],
        wanted: dict[int, Any],
        value: Any,
        finish: Callable[[Any], T] | None,
    ) -> Prepared[T]:
        """Give and take pieces, as `engine.Pieces` says. With no targets, `value` is `wanted`."""
        work: Pieces = given, wanted, None
        for each in given.values() if value is wanted else (*given.values(), *wanted.values()):
            if each.nbytes > self._longest:
                if _is_direct(given, wanted):
                    break
                body = partial(_through_copies, self.plan.run, work)
                return self.plan.composed, body, value, finish
        return self.plan, work, value, finish


def _is_direct(given: Mapping[int, Array], wanted: Mapping[int, Array | None]) -> bool:
    targets = [each for each in wanted.values() if each is not None]
    for each in *given.values(), *targets:
        if not each.flags.c_contiguous:
            return False
    return not (given and targets and _may_overlap(targets, given.values()))


def _may_overlap(targets: Iterable[Array], sources: Iterable[Array]) -> bool:
    """Pieces are often rows of one array, and then one look at that settles it."""
    pairs = itertools.product(_wholes(sources), _wholes(targets))
    return any(itertools.starmap(np.may_share_memory, pairs))


def _wholes(parts: Iterable[Array]) -> Iterable[Array]:
    wholes = {}
    for part in parts:
        whole = part.base if type(part.base) is np.ndarray else part
        wholes[id(whole)] = whole
    return wholes.values()


async def _through_copies(
    run: Callable[[Call, Pieces], Awaitable[None]], work: Pieces, call: Call
) -> None:
    """`run` on contiguous pieces and targets that do not overlap, and so on copies if need be."""
    sources, wanted, on_gpus = work
    rooms = {n: None if each is None else room_for(each) for n, each in wanted.items()}
    targets = [room for room in rooms.values() if room is not None]
    given = {chunk: await contiguous(call, source) for chunk, source in sources.items()}
    if targets and _may_overlap(targets, given.values()):
        for chunk, source in given.items():
            if any(np.may_share_memory(target, source) for target in targets):
                given[chunk] = await copied(call, source)
    await run(call, (given, rooms, on_gpus))
    for chunk, room in rooms.items():
        if wanted[chunk] is None:
            wanted[chunk] = room
        elif room is not None and room is not wanted[chunk]:
            await call.copy(wanted[chunk], room)


class _ByMessages(Plan):
    def __init__(
        self,
        comm: Communicator,
        signature: Signature,
        collective: str,
        root: int,
        name: str | None,
        keyed: bool,
    ) -> None:
        super().__init__(comm, signature)
        chunks = 1 if collective == "broadcast" else comm.size
        label = max(128, 2048 // chunks + 64)
        tables = [engine.adjacent(array, [label] * chunks) for array in (0, 1)]
        # A rank that only passes a piece on needs its label too, so scratch is the same table.
        places = dict.fromkeys(Buffer, tables[0])
        if collective == "all_to_all":
            places[Buffer.OUTPUT] = tables[1]
        first = choose(collective, comm.topology, label * chunks, name=name)
        table, starts = label * chunks, range(0, label * chunks, label)
        if collective == "all_to_all" and comm.topology.oversubscribed and 4 <= chunks <= _GATHERED:
            # All ranks get all labels, which takes far fewer messages than n squared.
            first, rows = choose("all_gather", comm.topology, 0), [table] * chunks
            places = dict.fromkeys(Buffer, engine.adjacent(1, rows))
            places[Buffer.INPUT] = engine.single(0, rows)
            table, starts = table * chunks, range(comm.rank * label, table * chunks, table)
        self.algorithm = choose(collective, comm.topology, TYPICAL, name=name)
        if collective in ("gather", "scatter"):
            first = self.algorithm  # only a rank on a piece's path learns its label
        self.root, self._label, self._chunks = root, label, chunks
        self._table = table
        """The bytes of labels that come in."""
        self._starts = starts
        """Where among them the label of each chunk lies."""

        def build() -> engine.Schedule:
            rounds = first.rounds(Team(comm.topology.hosts, root), comm.rank)
            schedule = engine.build_schedule(rounds, places, comm.sizes())
            schedule.check_root(collective, root, comm.rank, comm.size)
            if keyed and collective in ONE_WAY:
                schedule.synchronize(comm.rank, comm.size)
            return schedule

        self._labels = SchedulePlan(comm, signature, build)

    async def run(self, call: Call, work: Pieces) -> None:
        given, wanted, _ = work
        for each in *given.values(), *wanted.values():
            if each is not None and each.nbytes > self._label:  # the rest are copied anyway
                if not _is_direct(given, wanted):
                    return await _through_copies(self._exchange, work, call)
                break
        return await self._exchange(call, work)

    async def _exchange(self, call: Call, work: Pieces) -> None:
        (given, wanted, on_gpus), comm, label = work, self.comm, self._label
        collective, mine = self.algorithm.collective, np.zeros(label * self._chunks, np.uint8)
        theirs = np.zeros(self._table, np.uint8) if collective == "all_to_all" else mine
        outgoing = [EMPTY] * self._chunks
        for chunk, piece in given.items():
            outgoing[chunk] = write_label(mine.data[chunk * label : (chunk + 1) * label], piece)
        await self._labels.run(call, (mine, theirs))
        table = theirs.data
        if collective == "scatter" and not HEAD.unpack_from(table, self._starts[comm.rank])[0]:
            agreed = await self._all_agree(call, on_gpus is not None)  # the root gave blank labels
            if on_gpus is not None:
                return on_gpus.append(agreed)
            await self._labels.run(call, (mine, theirs))
        labels = [table[start : start + label] for start in self._starts]
        arrivals = {n: Arrival(labels[n], target, n) for n, target in wanted.items()}
        sizes = tuple([HEAD.unpack_from(each)[1] for each in labels])
        sent = tuple(map(len, outgoing)) if collective == "all_to_all" else sizes
        phase = call.reserve_phases(1)
        if any(sizes) or any(sent):
            incoming = [arrivals[n].rest if n in arrivals else x for n, x in enumerate(outgoing)]
            rests = comm.plans[_plan_rests, self.algorithm, self.root, sent, sizes]
            await call.until(rests.launch(call, outgoing + incoming, phase))
        return wanted.update({chunk: arrival.finish() for chunk, arrival in arrivals.items()})

    async def _all_agree(self, call: Call, yes: bool) -> bool:
        comm, votes = self.comm, np.empty(self.comm.size, np.uint8)
        voting = Collective(select("all_gather", comm.topology, 0, keyed=True), (1,) * comm.size)
        await voting.plan(comm, self.signature).run(call, (np.array([yes], np.uint8), votes))
        return bool(votes.all())


def _plan_rests(
    comm: Communicator, algorithm: Any, root: int, sent: tuple[int, ...], sizes: tuple[int, ...]
) -> Plan:
    """The second run, of the pieces that did not fit their labels."""
    rounds = algorithm.rounds(Team(comm.topology.hosts, root), comm.rank)
    places = {Buffer.INPUT: engine.apart(0, sent), Buffer.OUTPUT: engine.apart(len(sent), sizes)}
    known_to_all = algorithm.collective in ("broadcast", "all_gather")
    cut = comm.sizes(sum(sizes) if known_to_all else None)
    schedule = engine.build_schedule(rounds, places, cut, separate=True)
    return SchedulePlan(comm, Signature(algorithm.collective), lambda: schedule)
