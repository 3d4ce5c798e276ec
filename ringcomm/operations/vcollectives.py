"""The collectives whose pieces may differ in shape: arrays first, then objects."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from ringcomm.engine import Call, Communicator, Prepared, SlotMemory, Steps, then
from ringcomm.operations.checks import check_rank
from ringcomm.operations.conversion import contiguous, copied, copy, room_for
from ringcomm.operations.custom import Named
from ringcomm.operations.known_pieces import LongPieces, ShortPieces
from ringcomm.operations.labels import heading
from ringcomm.operations.pieces import is_short
from ringcomm.operations.shapes import LabelledPlan, exchange
from ringcomm.support import arrays, objects
from ringcomm.support.arrays import Array

T = TypeVar("T")
_LAYOUT = operator.attrgetter("dtype", "shape")
_IS_CONTIGUOUS = operator.attrgetter("flags.c_contiguous")


def _one_each(comm: Communicator, name: str, pieces: Any) -> list[Any]:
    if type(pieces) is list and len(pieces) == comm.size:
        return pieces
    if not hasattr(pieces, "__len__") or isinstance(pieces, str | Mapping):
        raise TypeError(f"{name} must be a list with an entry for each rank, not {pieces!r:.40}")
    if len(pieces) != comm.size:
        raise ValueError(f"{name} has {len(pieces)} entries for {comm.size} ranks")
    if isinstance(pieces, np.ndarray):
        return [pieces[rank, ...] for rank in range(comm.size)]
    return list(pieces)


def _everyone(comm: Communicator, root: int | None = None) -> dict[int, None]:
    """Every rank's piece is wanted, unless there is a `root` and this is not it."""
    return dict.fromkeys(range(comm.size) if root in (None, comm.rank) else ())


def _prepare(
    plan: LabelledPlan,
    sources: dict[int, Array],
    wanted: Mapping[int, Array | None],
    present: Callable[[list[Array]], T],
    key: str | None,
    timeout: float | None,
) -> Prepared[T]:
    """Give `sources` and take the `wanted` pieces, of which `present` makes the result."""

    async def work(call: Call) -> T:
        rooms = {n: None if each is None else room_for(each) for n, each in wanted.items()}
        targets = [room for room in rooms.values() if room is not None]
        found = await exchange(call, plan, await _apart_from(call, targets, sources), rooms)
        for target, room in zip(wanted.values(), rooms.values(), strict=True):
            if target is not None and room is not None and room is not target:
                await copy(call, target, room)
        return call.conclude(present, found)

    return plan, work, None, key, timeout


class _IntoTargets:
    """What is decided for a scatter or all-to-all whose pieces and targets have these `layouts`."""

    def __init__(
        self,
        comm: Communicator,
        collective: str,
        root: int | None,
        name: str | None,
        keyed: bool,
        *layouts: tuple[arrays.Dtype, arrays.Shape],
    ) -> None:
        count = 0 if root not in (None, comm.rank) else comm.size
        given = [arrays.Layout(*each) for each in layouts]
        self._pieces = dict(enumerate(given[:count]))
        self._wanted = dict(enumerate(given[count:], 0 if root is None else comm.rank))
        dtype = _common_dtype(given[:count]) if root is None else None
        self.plan = comm.plans[LabelledPlan, collective, collective, root, name, keyed, dtype]
        self._layouts = given
        self._fits_labels = all(heading(*each, self.plan.label).inline for each in given)
        """All that is sent as messages is then copied before anything is received."""
        self._slots: SlotMemory | None = None
        self._short: Callable[..., Steps] | None = None
        self._long: Callable[..., Steps] | None = None

    def prepare(
        self,
        sources: dict[int, Array],
        targets: dict[int, Array],
        result: T,
        key: str | None,
        timeout: float | None,
    ) -> Prepared[T]:
        """In the slots, such a call needs no coroutine unless its arrays must be copied first."""
        plan = self.plan
        if not self._slots and plan.compile and plan.comm.uses_slots:
            self._compile()
        arguments: Any = sources, targets, {}, False, self._short
        if self._short:
            return plan, arguments, result, key, timeout
        if not self._fits_labels and (
            not all(map(_IS_CONTIGUOUS, (*sources.values(), *targets.values())))
            or _may_overlap(targets.values(), sources.values())
        ):
            return _prepare(plan, sources, targets, lambda _: result, key, timeout)
        if self._slots:  # only the general program reads shared arrays, which beats CMA
            arguments = sources, targets, {}, False, not self._slots.heap.ranges and self._long
            return plan, arguments, result, key, timeout

        async def work(call: Call) -> T:
            await exchange(call, plan, sources, targets)
            return result

        return plan, work, None, key, timeout

    def _compile(self) -> None:
        plan, me, self._slots = self.plan, self.plan.comm.rank, self.plan.comm.slots
        if self._pieces and self._pieces[me] != self._wanted[me]:
            return
        known = plan.program, plan.comm.slots, self._pieces, self._wanted
        if all(is_short(each, plan.segment) for each in self._layouts):
            self._short = ShortPieces(*known).run
        elif all(map(plan.program.is_read_at_once, self._layouts)):
            self._long = LongPieces(*known).run


def _prepare_gather(
    plan: LabelledPlan,
    model: Any,
    source: Array,
    root: int | None,
    key: str | None,
    timeout: float | None,
) -> Prepared[Any]:
    """Gather into new arrays. In the slots, that needs no coroutine either."""
    comm = plan.comm
    mine, wanted = {comm.rank: source}, _everyone(comm, root)
    is_direct = source.flags.c_contiguous or source.nbytes <= plan.segment
    if not (plan.compile and is_direct and comm.uses_slots):
        return _prepare(plan, mine, wanted, lambda got: _like(model, got) or None, key, timeout)
    found: dict[int, Array] = {}
    arguments: Any = mine, wanted, found, False, None
    like = arrays.to_tensor if arrays.is_tensor(model) else arrays.to_numpy
    return then(
        (plan, arguments, None, key, timeout),
        lambda _: [like(found[rank]) for rank in wanted] or None,
    )


def _common_dtype(pieces: Iterable[Array | arrays.Layout]) -> arrays.Dtype | None:
    dtypes = {piece.dtype for piece in pieces}
    return dtypes.pop() if len(dtypes) == 1 else None


def _like(model: Any, results: list[Array]) -> list[Any]:
    return [arrays.like(model, result) for result in results]


def _decode(results: list[Array]) -> list[Any]:
    return [objects.decode(result) for result in results]


async def _apart_from(
    call: Call, targets: Sequence[Array], sources: dict[int, Array]
) -> dict[int, Array]:
    """The sources, as copies where they are not contiguous or overlap a target."""
    given = {chunk: await contiguous(call, source) for chunk, source in sources.items()}
    if _may_overlap(targets, given.values()):
        for chunk, source in given.items():
            if any(np.may_share_memory(target, source) for target in targets):
                given[chunk] = await copied(call, source)
    return given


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


def all_gather_v(
    comm: Communicator,
    x: Any,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[list[Any]]:
    """Every rank's `x`, as a list. The shapes may differ."""
    source = arrays.view(x)
    plan = comm.plans[
        LabelledPlan, "all_gather", "all_gather_v", None, algorithm, key is not None, source.dtype
    ]
    return _prepare_gather(plan, x, source, None, key, timeout)


def gather_v(
    comm: Communicator,
    x: Any,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[list[Any] | None]:
    """As `all_gather_v` on `root`; `None` elsewhere."""
    source = arrays.view(x)
    root = check_rank(comm, "root", root)
    plan = comm.plans[
        LabelledPlan, "gather", "gather_v", root, algorithm, key is not None, source.dtype
    ]
    return _prepare_gather(plan, x, source, root, key, timeout)


def scatter(
    comm: Communicator,
    pieces: Any,
    root: int = 0,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """The root's `pieces[rank]`. The shapes may differ. Off the root, pass `None`."""
    root = check_rank(comm, "root", root)
    given = _one_each(comm, "pieces", pieces) if comm.rank == root else []
    sources, keyed = dict(enumerate(map(arrays.view, given))), key is not None
    if out is not None:
        target = arrays.view(out, writable=True)
        layouts = map(_LAYOUT, (*sources.values(), target))
        into: _IntoTargets = comm.plans[_IntoTargets, "scatter", root, algorithm, keyed, *layouts]
        return into.prepare(sources, {comm.rank: target}, out, key, timeout)
    plan = comm.plans[LabelledPlan, "scatter", "scatter", root, algorithm, keyed, None]
    wanted, model = {comm.rank: None}, given[root] if given else None
    return _prepare(plan, sources, wanted, lambda got: arrays.like(model, got[0]), key, timeout)


def all_to_all(
    comm: Communicator,
    pieces: Any,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[list[Any]]:
    """A list whose entry `r` is rank `r`'s `pieces[rank]`. The shapes may differ."""
    given, keyed = _one_each(comm, "pieces", pieces), key is not None
    sources = dict(enumerate(map(arrays.view, given)))
    if out is None:
        dtype = _common_dtype(sources.values())
        plan = comm.plans[LabelledPlan, "all_to_all", "all_to_all", None, algorithm, keyed, dtype]
        return _prepare(plan, sources, _everyone(comm), partial(_like, given[0]), key, timeout)
    outs = _one_each(comm, "out", out)
    targets = {rank: arrays.view(each, writable=True) for rank, each in enumerate(outs)}
    layouts = map(_LAYOUT, (*sources.values(), *targets.values()))
    into: _IntoTargets = comm.plans[_IntoTargets, "all_to_all", None, algorithm, keyed, *layouts]
    return into.prepare(sources, targets, out if isinstance(out, list) else outs, key, timeout)


def broadcast_object(
    comm: Communicator,
    obj: Any = None,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """The root's `obj`: plain data, arrays included. Nothing is ever pickled."""
    root = check_rank(comm, "root", root)
    plan = comm.plans[
        LabelledPlan, "broadcast", "broadcast_object", root, algorithm, key is not None
    ]
    if comm.rank == root:
        return _prepare(plan, {0: objects.encode(obj)}, {}, lambda _: obj, key, timeout)
    return _prepare(plan, {}, {0: None}, lambda got: _decode(got)[0], key, timeout)


def all_gather_object(
    comm: Communicator,
    obj: Any,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[list[Any]]:
    """Every rank's `obj`, as a list."""
    return share(comm, "all_gather_object", obj, algorithm, key, timeout)


def all_reduce_object(
    comm: Communicator,
    obj: Any,
    op: Callable[[Any, Any], Any] = operator.add,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """`op(op(obj0, obj1), obj2)` and so on, which every rank works out from its own copies.

    With `op=min` on `(value, rank)` this is MPI's MINLOC. Cancelling it fails the group.
    """
    if not callable(op):
        raise TypeError(f"op must be a function of two objects, such as min, not {op!r}")
    names = "all_gather", "all_reduce_object"
    plan = comm.plans[LabelledPlan, *names, None, algorithm, key is not None, None, Named.of(op)]
    mine = {comm.rank: objects.encode(obj)}
    return then(_prepare(plan, mine, _everyone(comm), _decode, key, timeout), partial(reduce, op))


def share(
    comm: Communicator,
    operation: str,
    obj: Any,
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> Prepared[list[Any]]:
    """`all_gather_object` under the name of another `operation`."""
    plan = comm.plans[LabelledPlan, "all_gather", operation, None, algorithm, key is not None]
    mine = {comm.rank: objects.encode(obj)}
    return _prepare(plan, mine, _everyone(comm), _decode, key, timeout)


def gather_object(
    comm: Communicator,
    obj: Any,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[list[Any] | None]:
    """As `all_gather_object` on `root`; `None` elsewhere."""
    root = check_rank(comm, "root", root)
    plan = comm.plans[LabelledPlan, "gather", "gather_object", root, algorithm, key is not None]
    mine = {comm.rank: objects.encode(obj)}
    return _prepare(
        plan, mine, _everyone(comm, root), lambda got: _decode(got) or None, key, timeout
    )


def scatter_object(
    comm: Communicator,
    objs: Sequence[Any] | None = None,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """The root's `objs[rank]`. Off the root, pass `None`."""
    root = check_rank(comm, "root", root)
    given = _one_each(comm, "objs", objs) if comm.rank == root else []
    plan = comm.plans[LabelledPlan, "scatter", "scatter_object", root, algorithm, key is not None]
    sources = {rank: objects.encode(obj) for rank, obj in enumerate(given)}
    return _prepare(plan, sources, {comm.rank: None}, lambda got: _decode(got)[0], key, timeout)
