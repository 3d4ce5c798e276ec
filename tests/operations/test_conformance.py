"""Every collective and algorithm against numpy, on random dtypes, ops, shapes and layouts."""

from types import SimpleNamespace

import numpy as np
import pytest

from ringcomm import spawn
from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.testing import local_groups
from tests.engine.probes import needs_single_copy
from tests.operations.cases import (
    NUMERIC,
    OTHER,
    any_kind,
    any_op,
    any_shape,
    dress,
    fake_hosts,
    fold,
    pick,
    plain,
    same,
    values,
    worlds,
)
from tests.ranks import config, each


async def all_reduce(group, c, x, blank, **options):
    expected = fold(c.op, c.inputs)
    out = blank(expected)
    result = await group.all_reduce(x, c.op, out=out, **options)
    assert result is (x if out is None else out)
    same(result, expected)
    return out is not None


async def reduce(group, c, x, blank, **options):
    expected = fold(c.op, c.inputs)
    out = blank(expected)
    result = await group.reduce(x, c.root, c.op, out=out, **options)
    if group.rank != c.root:
        assert result is None
        return True
    assert result is (x if out is None else out)
    same(result, expected)
    return out is not None


async def reduce_scatter(group, c, x, blank, **options):
    if not x.ndim:
        return True
    cuts = sorted(np.random.default_rng(c.root).integers(len(x) + 1, size=group.world_size - 1))
    counts = np.diff([0, *cuts, len(x)]).astype(int) if c.root % 2 else None
    pieces = np.array_split(fold(c.op, c.inputs), group.world_size if counts is None else cuts)
    out = blank(pieces[group.rank])
    result = await group.reduce_scatter(x, c.op, counts=counts, out=out, **options)
    assert out is None or result is out
    same(result, pieces[group.rank], c.kind)
    return True


async def scan(group, c, x, blank, **options):
    same(await group.scan(x, c.op, **options), fold(c.op, c.inputs[: group.rank + 1]), c.kind)
    return True


async def exscan(group, c, x, blank, **options):
    result = await group.exscan(x, c.op, **options)
    if group.rank:
        same(result, fold(c.op, c.inputs[: group.rank]), c.kind)
    else:
        same(fold(c.op.replace("avg", "sum"), [plain(result), c.inputs[0]]), c.inputs[0])
    return True


async def broadcast(group, c, x, blank, **options):
    assert await group.broadcast(x, c.root, **options) is x
    same(x, c.inputs[c.root])


async def all_gather(group, c, x, blank, **options):
    expected = np.stack(c.inputs, dtype=c.inputs[0].dtype)
    out = blank(expected)
    result = await group.all_gather(x, out=out, **options)
    assert out is None or result is out
    same(result, expected, c.kind)
    mine = c.kind(c.uneven[group.rank])
    for got, piece in zip(await group.all_gather_v(mine, **options), c.uneven, strict=True):
        same(got, piece, c.kind)
    return True


async def gather(group, c, x, blank, **options):
    expected = np.stack(c.inputs, dtype=c.inputs[0].dtype)
    result = await group.gather(x, c.root, out=blank(expected), **options)
    results = await group.gather_v(c.kind(c.uneven[group.rank]), c.root, **options)
    if group.rank != c.root:
        assert (result, results) == (None, None)
        return True
    same(result, expected, c.kind)
    for got, piece in zip(results, c.uneven, strict=True):
        same(got, piece, c.kind)
    return True


async def scatter(group, c, x, blank, **options):
    pieces = [*map(c.kind, c.uneven)] if group.rank == c.root else None
    out = blank(c.uneven[group.rank])
    result = await group.scatter(pieces, c.root, out=out, **options)
    assert out is None or result is out
    same(result, c.uneven[group.rank], c.kind if pieces or out is not None else np.asarray)


async def all_to_all(group, c, x, blank, **options):
    def piece(src, dst):
        rng = np.random.default_rng([src, dst])
        return values(rng, c.inputs[0].dtype, c.uneven[(src + 2 * dst) % len(ranks)].shape)

    ranks = range(group.world_size)
    expected = [piece(src, group.rank) for src in ranks]
    out = [blank(each) for each in expected]
    pieces = [c.kind(piece(group.rank, dst)) for dst in ranks]
    results = await group.all_to_all(pieces, out=None if out[0] is None else out, **options)
    for got, given, wanted in zip(results, out, expected, strict=True):
        assert given is None or got is given
        same(got, wanted, c.kind)


async def barrier(group, c, x, blank, **options):
    c.to_come.remove(group.rank)
    assert await group.barrier(**options) is None
    assert not c.to_come


async def check(groups, settings, collective, algorithm, seed):
    """A body returns true if its `x` must be untouched."""
    rng = np.random.default_rng(seed)
    reduces = "reduce" in collective or "scan" in collective
    dtype = pick(rng, NUMERIC if reduces else NUMERIC + OTHER)
    op, shape = any_op(rng, dtype), any_shape(rng, settings)
    ranks = range(groups[0].world_size)
    c = SimpleNamespace(op=op, root=pick(rng, ranks), to_come={group.rank for group in groups})
    c.inputs = [values(rng, dtype, shape, op) for _ in ranks]
    c.uneven = [values(rng, dtype, any_shape(rng, settings)) for _ in ranks if not reduces]
    c.kind = any_kind(rng, dtype)

    async def body(group):
        x, with_out = dress(rng, c.inputs[group.rank], c.kind), rng.integers(2)

        def blank(like):
            return dress(rng, np.zeros_like(like), c.kind) if with_out else None

        if await globals()[collective](group, c, x, blank, algorithm=algorithm):
            same(x, c.inputs[group.rank])

    try:
        await each(groups, body)
    except Exception as error:
        error.add_note(f"{collective} by {algorithm}, {op} of {dtype}{shape} {c.kind}, seed {seed}")
        raise


async def check_all(groups, settings, seed, repeats):
    for collective, algorithms in ALGORITHMS.items():
        for algorithm in [None, *algorithms] * repeats:
            await check(groups, settings, collective, algorithm, seed := seed + 1)


@pytest.mark.both_loops
@worlds
async def test_every_algorithm_agrees_with_numpy(size, hosts, settings, monkeypatch, request):
    fake_hosts(monkeypatch, hosts)
    seed = sum(request.node.name.encode()) * 10_000
    async with local_groups(size, config=config(**settings)) as groups:
        await check_all(groups, settings, seed, repeats=max(1, 10 // size))


@needs_single_copy
@pytest.mark.parametrize(("size", "backend"), [(2, "cpu"), (3, "tcp")])
def test_so_they_do_between_processes(size, backend):
    """Only there does a waiting rank poll its links, which is another path through the engine."""

    async def body(group):
        await check_all([group], {}, seed=size, repeats=4)
        return group.rank

    assert spawn(body, size, config=config(backend=backend)) == list(range(size))
