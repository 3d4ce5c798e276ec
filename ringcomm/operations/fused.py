"""All-reduce of many arrays as one call, and of arrays that travel in another precision.

Both go through *buckets*: a bucket is packed and converted while earlier ones are on the wire.
Large arrays that need no converting are not copied.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ringcomm.algorithms.registry import Order
from ringcomm.algorithms.selection import choose
from ringcomm.engine.call import Call, Spec, digest
from ringcomm.engine.context import Context
from ringcomm.engine.goal import Goal
from ringcomm.engine.schedule import Schedule
from ringcomm.operations.common import check_out, lay_out
from ringcomm.operations.numeric import Precision, is_direct, numbers, store
from ringcomm.reductions import Function, ReduceOp
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import Array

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
    schedule: Schedule


async def all_reduce(
    call: Call, x: Any, out: Any, options: Options, key: str | None, timeout: float | None
) -> Any:
    names, items = _items(x)
    sources = targets = [arrays.view(item, writable=out is None) for item in items]
    if out is not None:
        out_names, outs = _items(out)
        if out_names != names or len(outs) != len(items):
            raise ValueError("out must hold the same keys, or as many arrays, as x")
        targets = [check_out(o, s.dtype, s.shape) for o, s in zip(outs, sources, strict=True)]
    request = "fused", names, tuple((each.dtype, each.shape) for each in sources), options
    spec, buckets, precisions = call.context.cache.get(request) or call.context.remember(
        request, _prepare(call.context, names, sources, options)
    )
    with call.collective(spec, key, timeout):
        if out is not None:
            for source, target in zip(sources, targets, strict=True):
                target[...] = source.view(target.dtype)
        tied = _tied(targets) if len(buckets) > 1 else ()
        works = [each.copy() if n in tied else each for n, each in enumerate(targets)]
        rows = [numbers(each, p.given.dtype) for each, p in zip(works, precisions, strict=True)]
        await _reduce(call, buckets, rows)
        for target, work, row in zip(targets, works, rows, strict=True):
            if work is not target or not is_direct(target):
                store(target, row)
    return x if out is None else out


def _tied(targets: list[Array]) -> set[int]:
    """Those that may overlap an earlier one in memory, as tied weights do: reduce their copies."""
    tied, reached = set(), 0
    for (start, stop), number in sorted((byte_bounds(x), n) for n, x in enumerate(targets)):
        if start < reached:
            tied.add(number)
        reached = max(reached, stop)
    return tied


def _items(x: Any) -> tuple[tuple[Any, ...] | None, list[Any]]:
    """A dict goes by its keys, whatever order the ranks filled it in."""
    if isinstance(x, Mapping):
        names = tuple(sorted(x, key=repr))
        return names, [x[name] for name in names]
    items = list(x) if isinstance(x, list | tuple) else [x]
    if any(isinstance(item, np.generic) for item in items):
        raise TypeError("a list to all-reduce holds arrays, not numbers")
    return None, items


def _prepare(
    context: Context, names: tuple[Any, ...] | None, sources: list[Array], options: Options
) -> tuple[Spec, list[_Bucket], list[Precision]]:
    op, compress, deterministic, name = options
    if deterministic is None:
        deterministic = context.deterministic
    if not isinstance(op, ReduceOp):
        raise ValueError("a custom op takes one array, uncompressed")
    if compress not in (None, "bf16"):
        raise ValueError(f"unknown compress={compress!r}: use 'bf16'")
    if compress and deterministic:
        raise ValueError("compress rounds at every step, so it cannot be deterministic")
    precisions = [Precision.of(op, s.dtype, deterministic, bool(compress)) for s in sources]
    if compress and sources and not any(each.dtype.type is np.float32 for each in sources):
        raise ValueError(
            f"compress='bf16' is for float32, not {arrays.dtype_name(sources[0].dtype)}"
        )
    order = Order.LEFT_FOLD if deterministic else Order.ANY
    choose("all_reduce", context.topology, 0, order, name)
    buckets = []
    for precision, parts in _fill(sources, precisions):
        size = sum(stop - start for _, start, stop in parts)
        nbytes = size * precision.carried.dtype.itemsize
        algorithm = choose("all_reduce", context.topology, nbytes, order, name)
        schedule = lay_out(context, algorithm, size, in_place=True, reduction=precision.carried)
        buckets.append(_Bucket(precision, parts, schedule))
    if not buckets:  # so that the ranks still compare their calls
        precision = Precision.of(ReduceOp.SUM, np.dtype(np.uint8), False, False)
        schedule = lay_out(context, choose("barrier", context.topology, 0), 0, in_place=True)
        buckets.append(_Bucket(precision, [], schedule))
    layouts = [str(arrays.Layout(s.dtype.newbyteorder("="), s.shape)) for s in sources]
    listed = (
        [f"{n!r}: {each}" for n, each in zip(names, layouts, strict=True)] if names else layouts
    )
    text = ", ".join(listed)
    if len(listed) > 6:
        text = f"{', '.join(listed[:3])}, ... {len(listed)} arrays #{digest(text):x}"
    named = {"compress": compress, "deterministic": deterministic or None, "algorithm": name}
    return Spec.of("all_reduce", f"[{text}]", op=op, **named), buckets, precisions


def _fill(
    sources: list[Array], precisions: list[Precision]
) -> Iterator[tuple[Precision, list[tuple[int, int, int]]]]:
    filling: dict[Precision, tuple[int, list[tuple[int, int, int]]]] = {}
    for number, (source, precision) in enumerate(zip(sources, precisions, strict=True)):
        if source.nbytes >= _ALONE and not precision.converts:
            yield precision, [(number, 0, source.size)]
            continue
        start = 0
        while start < source.size:
            room, parts = filling.pop(precision, (_BUCKET // source.itemsize, []))
            stop = min(source.size, start + room)
            parts.append((number, start, stop))
            room, start = room - (stop - start), stop
            if room:
                filling[precision] = room, parts
            else:
                yield precision, parts
    yield from ((precision, parts) for precision, (_, parts) in filling.items())


async def _reduce(call: Call, buckets: list[_Bucket], rows: list[Array]) -> None:
    assert call.waiter
    flying: deque[tuple[Goal, _Bucket, list[Array], Array]] = deque()
    for bucket in buckets:
        parts = [rows[number][start:stop] for number, start, stop in bucket.parts]
        packed = np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else arrays.EMPTY
        packed = bucket.precision.encode(packed)
        flying.append((call.launch(bucket.schedule, (packed,)), bucket, parts, packed))
        if len(flying) == _IN_FLIGHT:
            await _land(call, *flying.popleft())
        await call.waiter.pause()
    while flying:
        await _land(call, *flying.popleft())


async def _land(
    call: Call, transfer: Goal, bucket: _Bucket, parts: list[Array], packed: Array
) -> None:
    await call.wait(transfer)
    if len(parts) == 1:
        bucket.precision.decode(packed, parts[0])
        return
    packed, start = bucket.precision.decode(packed), 0
    for part in parts:
        part[:] = packed[start : start + len(part)]
        start += len(part)
