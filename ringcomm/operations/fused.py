"""All-reduce of many arrays as one call, and of arrays that travel in another precision.

Both go through *buckets*: a bucket is packed and converted while earlier ones are on the wire.
Large arrays that need no converting are not copied.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ringcomm.algorithms.registry import Order
from ringcomm.algorithms.selection import must_widen, select
from ringcomm.engine import Call, Communicator, Completion, Plan, Prepared, Signature, digest
from ringcomm.operations import two_level
from ringcomm.operations.barriers import plan_barrier
from ringcomm.operations.checks import check_out, with_labels
from ringcomm.operations.containers import named_items
from ringcomm.operations.conversion import copied
from ringcomm.operations.planning import Collective
from ringcomm.operations.precision import Precision, is_direct, load, store
from ringcomm.reductions import Function, ReduceOp
from ringcomm.support import arrays, limits, overlap
from ringcomm.support.arrays import Array, Layout

_BUCKET = 2 * limits.MIB
_ALONE = 256 * limits.KIB
_IN_FLIGHT = 4


class Options(NamedTuple):
    op: ReduceOp | Function
    compress: str | None
    deterministic: bool | None
    algorithm: str | None


class _Bucket(NamedTuple):
    precision: Precision
    parts: list[tuple[int, int, int]]
    """Which array, from which element to which."""
    plan: Plan


def all_reduce(
    comm: Communicator, keyed: bool, x: Any, out: Any, options: Options
) -> Prepared[Any]:
    names, items = named_items(x)
    sources = targets = [arrays.view(item, writable=out is None) for item in items]
    if out is not None:
        out_names, outs = named_items(out)
        if out_names != names or len(outs) != len(items):
            raise ValueError("out must hold the same keys, or as many arrays, as x")
        triples = zip(outs, sources, items, strict=True)
        targets = [check_out(each, s.dtype, s.shape, item) for each, s, item in triples]
    layouts = tuple((each.dtype, each.shape) for each in sources)
    plan, buckets, precisions = comm.plans[_plan, names, layouts, options, keyed]
    if pairs := overlap.overlapping(targets):
        for i, j in pairs if out is not None else ():
            if _relation(sources[i], sources[j]) != _relation(targets[i], targets[j]):
                raise overlap.refusal(i, j)
        # On a rank where they are not tied, the two may differ, and so then would their results.
        ties = f"with arrays {', '.join(map(str, pairs[:3]))} tied #{digest(str(pairs)):x}"
        plan = plan.signed(plan.signature.adding(ties))
    tied = {later for _, later in pairs} if len(buckets) > 1 else ()

    async def work(call: Call) -> Any:
        if out is not None:
            for source, target in zip(await _spared(call, sources, targets), targets, strict=True):
                await call.copy(target, source.view(target.dtype))
        works = [await copied(call, each) if n in tied else each for n, each in enumerate(targets)]
        rows = [
            await load(call, each, p.given.dtype) for each, p in zip(works, precisions, strict=True)
        ]
        await _reduce(call, buckets, rows)
        for target, work, row in zip(targets, works, rows, strict=True):
            if work is not target or not is_direct(target):
                await store(call, target, row)
        return x if out is None else out

    return with_labels(plan, *items).composed, work, None, None


def check_compress(compress: object) -> None:
    if compress not in (None, "bf16"):
        raise ValueError(f"unknown compress={compress!r}: use 'bf16'")


async def _spared(call: Call, sources: list[Array], targets: list[Array]) -> list[Array]:
    """The sources, as copies where writing any of the targets may change them."""
    bounds = sorted(map(byte_bounds, targets))
    reaches = list(itertools.accumulate((stop for _, stop in bounds), max, initial=0))

    def overlaps(start: int, stop: int) -> bool:
        return reaches[bisect.bisect_left(bounds, (stop, 0))] > start

    return [await copied(call, each) if overlaps(*byte_bounds(each)) else each for each in sources]


def _relation(one: Array, other: Array) -> object:
    """Equal for two pairs of arrays that overlap in the same way."""
    return byte_bounds(one)[0] - byte_bounds(other)[0], one.strides, other.strides


def _plan(
    comm: Communicator,
    names: tuple[Any, ...] | None,
    layouts: tuple[tuple[arrays.Dtype, arrays.Shape], ...],
    options: Options,
    keyed: bool,
) -> tuple[Plan, list[_Bucket], list[Precision]]:
    sources = [Layout(*each) for each in layouts]
    op, compress, deterministic, name = options
    if deterministic is None:
        deterministic = comm.deterministic
    if not isinstance(op, ReduceOp):
        raise ValueError("a custom op takes one array, uncompressed")
    check_compress(compress)
    if compress and deterministic:
        raise ValueError("compress rounds each rank's values, so it cannot be deterministic")
    widen = must_widen("all_reduce", comm.topology, name, keyed)
    precisions = [Precision.of(op, s.dtype, widen, bool(compress)) for s in sources]
    if compress and sources and not any(each.dtype.type is np.float32 for each in sources):
        raise ValueError(
            f"compress='bf16' is for float32, not {arrays.dtype_name(sources[0].dtype)}"
        )
    order = Order.LEFT_FOLD if deterministic else Order.ANY
    select("all_reduce", comm.topology, 0, order, name, keyed)
    described = [str(Layout(s.dtype.newbyteorder("="), s.shape)) for s in sources]
    if names:
        described = [f"{n!r}: {each}" for n, each in zip(names, described, strict=True)]
    text = ", ".join(described)
    if len(described) > 6:
        text = f"{', '.join(described[:3])}, ... {len(described)} arrays #{digest(text):x}"
    named = {"compress": compress, "deterministic": deterministic or None, "algorithm": name}
    signature, buckets = Signature.of("all_reduce", f"[{text}]", op=op, **named), []
    filled = list(_fill(sources, precisions))
    for precision, parts in filled:
        size, reduction = sum(stop - start for _, start, stop in parts), precision.carried
        nbytes = size * reduction.dtype.itemsize
        order = precision.order(deterministic, name)
        choice = select("all_reduce", comm.topology, nbytes, order, name, keyed, reduction.folds)
        divisor = comm.size if op is ReduceOp.AVG else 0
        whole = Collective(choice, size, 0, True, reduction, divisor=divisor)
        # Several buckets are under way at once, which one in two levels cannot be.
        plan = (
            two_level.plan(comm, signature, whole)
            if len(filled) == 1
            else whole.plan(comm, signature)
        )
        buckets.append(_Bucket(precision, parts, plan))
    if not buckets:  # so that the ranks still compare their calls
        precision = Precision.of(ReduceOp.SUM, np.dtype(np.uint8), False, False)
        buckets.append(_Bucket(precision, [], plan_barrier(comm, None, keyed, signature)))
    plan = buckets[0].plan.signed(signature)
    plan.is_small &= len(buckets) == 1
    return plan, buckets, precisions


def _fill(
    sources: list[Layout], precisions: list[Precision]
) -> Iterator[tuple[Precision, list[tuple[int, int, int]]]]:
    filling: dict[Precision, tuple[int, list[tuple[int, int, int]]]] = {}
    for number, (source, precision) in enumerate(zip(sources, precisions, strict=True)):
        size = math.prod(source.shape)
        if source.nbytes >= _ALONE and not precision.converts:
            yield precision, [(number, 0, size)]
            continue
        start = 0
        while start < size:
            room, parts = filling.pop(precision, (_BUCKET // source.dtype.itemsize, []))
            stop = min(size, start + room)
            parts.append((number, start, stop))
            room, start = room - (stop - start), stop
            if room:
                filling[precision] = room, parts
            else:
                yield precision, parts
    yield from ((precision, parts) for precision, (_, parts) in filling.items())


async def _reduce(call: Call, buckets: list[_Bucket], rows: list[Array]) -> None:
    running: deque[tuple[Completion, _Bucket, list[Array], Array]] = deque()

    async def finish(transfer: Completion, *packed: Any) -> None:
        await call.until(transfer)
        _unpack(*packed)

    for bucket in buckets:
        parts = [rows[number][start:stop] for number, start, stop in bucket.parts]
        packed = np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else arrays.EMPTY
        packed = bucket.precision.encode(packed)
        if len(buckets) == 1:
            await bucket.plan.run(call, (packed, arrays.EMPTY))
            _unpack(bucket, parts, packed)
            return
        running.append((bucket.plan.launch(call, (packed,)), bucket, parts, packed))
        if len(running) == _IN_FLIGHT:
            await finish(*running.popleft())
        await call.pause()
    while running:
        await finish(*running.popleft())


def _unpack(bucket: _Bucket, parts: list[Array], packed: Array) -> None:
    if len(parts) == 1:
        bucket.precision.decode(packed, parts[0])
        return
    packed, start = bucket.precision.decode(packed), 0
    for part in parts:
        part[:] = packed[start : start + len(part)]
        start += len(part)
