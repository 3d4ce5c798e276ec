"""How calls match: by order, by key, in subgroups; and what happens when they are wrong."""

import asyncio
import inspect

import numpy as np
import pytest
import torch

from ringcomm import MismatchError, NotInitializedError, ProcessGroup
from ringcomm.testing import local_groups
from tests.operations.cases import both_transports, same
from tests.ranks import config, each, on_ranks


@both_transports
@pytest.mark.parametrize("early_limit", [0, 1 << 26])
async def test_thousands_in_flight_match_in_the_order_they_start(backend, early_limit):
    async def body(group):
        xs = [np.arange(n % 5 + 1) + n * (group.rank + 1) for n in range(2000)]
        calls = (group.all_reduce(x) if n % 3 else group.broadcast(x, 1) for n, x in enumerate(xs))
        for n, x in enumerate(await asyncio.gather(*calls)):
            ramp = np.arange(n % 5 + 1)
            same(x, 2 * ramp + 3 * n if n % 3 else ramp + 2 * n)

    await on_ranks(2, body, backend=backend, early_limit=early_limit)


@both_transports
async def test_keys_match_in_any_order_and_may_be_reused(backend):
    async def body(group):
        async def worker(n):
            for turn in range(3):
                total = await group.all_reduce(np.full(n * 900, n + turn), key=f"w{n}")
                same(total, np.full(n * 900, 3 * (n + turn)))
                assert await group.all_gather_object(n, key=f"w{n}") == [n] * 3

        order = np.random.default_rng(group.rank).permutation(12).tolist()
        await asyncio.gather(*map(worker, order), group.barrier())

    await on_ranks(3, body, backend=backend)


@both_transports
async def test_subgroups(backend):
    async def body(group):
        rank = group.rank
        picked, twin = await group.new_group([4, 0, 2]), await group.new_group([4, 0, 2])
        parity = await group.split(None if rank == 4 else rank % 2, key=-rank)
        assert (picked is None, parity is None) == (rank % 2 == 1, rank == 4)
        if parity:
            assert await parity.all_gather_object(rank) == [rank % 2 + 2, rank % 2] == parity.ranks
        if picked:
            assert (picked.rank, picked.world_size) == ([4, 0, 2].index(rank), 3)
            calls = [picked.all_reduce(np.array(rank)), twin.broadcast(np.array(rank))]
            step = 1 if rank else -1
            assert (await asyncio.gather(*calls[::step]))[::step] == [6, 4]
            if inner := await picked.new_group([2, 0]):
                await inner.send(np.array(rank), 1 - inner.rank)
                assert await inner.recv_any() == (1 - inner.rank, 6 - rank)
            await picked.close()
            with pytest.raises(NotInitializedError):
                await picked.barrier()
            await twin.barrier()
        assert await group.all_reduce(np.array(rank)) == 10

    await on_ranks(5, body, backend=backend)


@both_transports
@pytest.mark.parametrize("count", [1, 100_000])
async def test_objects(backend, count):
    def made_by(rank):
        return {"rank": rank, "nested": [(1, "é" * count * rank), None]}

    async def body(group):
        rank, everyone = group.rank, [*map(made_by, range(4))]
        assert await group.broadcast_object(made_by(rank), 2) == made_by(2)
        assert await group.all_gather_object(made_by(rank)) == everyone
        assert await group.gather_object(made_by(rank), 1) == (everyone if rank == 1 else None)
        assert await group.scatter_object(everyone if rank == 3 else None, 3) == made_by(rank)
        await group.send_object({"x": np.arange(count) + rank}, (rank + 1) % 4)
        x = (await group.recv_object((rank - 1) % 4))["x"]
        x -= (rank - 1) % 4
        same(x, np.arange(count))

    await on_ranks(4, body, backend=backend)


async def test_a_dtype_whose_description_outgrows_its_label():
    wide = np.dtype([(f"field_{n}", "i2") for n in range(200)])

    def piece(rank):
        return np.arange(200 * rank, dtype="i2").view(wide)

    for results in await on_ranks(3, lambda group: group.all_gather_v(piece(group.rank))):
        for rank, result in enumerate(results):
            same(result, piece(rank))


X = np.ones(4)
BAD_CALLS = [
    (TypeError, "broadcast_object", lambda g: g.broadcast([X, 3])),
    (TypeError, "not NoneType", lambda g: g.all_reduce([1.0, None])),
    (TypeError, "fixed size", lambda g: g.all_gather(np.array([None]))),
    (TypeError, "cannot reduce", lambda g: g.all_reduce(np.array(["a"]))),
    (TypeError, "dense", lambda g: g.all_reduce(torch.ones(2).to_sparse())),
    (ValueError, "read-only", lambda g: g.all_reduce(b"abc")),
    (ValueError, "read-only", lambda g: g.recv(1, out=b"abc")),
    (ValueError, "AVG", lambda g: g.all_reduce(np.arange(3), "avg")),
    (ValueError, "BAND", lambda g: g.scan(X, "band")),
    (ValueError, "unknown op", lambda g: g.all_reduce(X, "summ")),
    (TypeError, "op must", lambda g: g.all_reduce(X, 3)),
    (ValueError, "out is", lambda g: g.all_reduce(X, out=np.ones(4, "f4"))),
    (ValueError, "out is", lambda g: g.all_gather(X, out=np.ones(8))),
    (ValueError, "same keys", lambda g: g.all_reduce({"a": X}, out={"b": X})),
    (ValueError, "root=2", lambda g: g.broadcast(X, 2)),
    (ValueError, "root=-1", lambda g: g.reduce(X, -1)),
    (TypeError, "root", lambda g: g.reduce(X, "sum")),
    (ValueError, "no algorithm", lambda g: g.barrier(algorithm="ring")),
    (ValueError, "no algorithm", lambda g: g.all_gather_object(1, algorithm="tree")),
    (ValueError, "order", lambda g: g.all_reduce(X, algorithm="ring", deterministic=True)),
    (ValueError, "order", lambda g: g.all_reduce(X, np.hypot, algorithm="ring")),
    (ValueError, "identity", lambda g: g.exscan(X, lambda a, b: a)),
    (ValueError, "float32", lambda g: g.all_reduce(X, compress="bf16")),
    (ValueError, "compress", lambda g: g.all_reduce(X, compress="zip")),
    (ValueError, "counts", lambda g: g.reduce_scatter(X, counts=[1, 1])),
    (ValueError, "0-d", lambda g: g.reduce_scatter(np.array(1))),
    (ValueError, "entries", lambda g: g.all_to_all([X])),
    (TypeError, "pieces", lambda g: g.scatter(None)),
    (TypeError, "pickle", lambda g: g.broadcast_object(object())),
    (TypeError, "key", lambda g: g.barrier(key=1)),
    (ValueError, "timeout", lambda g: g.barrier(timeout=-1)),
    (ValueError, "timeout", lambda g: g.send(X, 1, timeout=float("nan"))),
    (ValueError, "dst", lambda g: g.send(X, 2)),
    (ValueError, "tag", lambda g: g.send(X, 1, -1)),
    (ValueError, "twice", lambda g: g.new_group([0, 0])),
    (TypeError, "color", lambda g: g.split(1.5)),
]


async def test_a_bad_argument_sends_nothing_and_leaves_the_group_usable():
    async with local_groups(2, config=config()) as groups:
        for kind, text, call in BAD_CALLS:
            with pytest.raises(kind, match=text):
                await call(groups[0])
            assert await each(groups, lambda g: g.all_reduce(np.array(g.rank + 1))) == [3, 3]
        for rank in (-1, 2):
            with pytest.raises(ValueError, match="not a rank"):
                groups[0].transport_to(rank)


def ones(dtype="f8", shape=4):
    return np.ones(shape, dtype)


MISMATCHES = {
    "operation": (lambda g, r: [g.all_reduce, g.all_gather][r](ones()), "all_reduce", "all_gather"),
    "dtype": (lambda g, r: g.all_reduce(ones(["f4", "i4"][r])), "float32", "int32"),
    "shape": (lambda g, r: g.all_reduce(ones(shape=[(2, 3), (3, 2)][r])), "[2, 3]", "[3, 2]"),
    "size": (lambda g, r: g.all_reduce(ones(shape=[0, 900_000][r])), "[0]", "[900000]"),
    "op": (lambda g, r: g.all_reduce(ones(), ["min", "max"][r]), "op=min", "op=max"),
    "two roots": (lambda g, r: g.broadcast(ones(), r), "root=0", "root=1"),
    "no root": (lambda g, r: g.reduce(ones(), 1 - r), "root=0", "root=1"),
    "two scatter": (lambda g, r: g.scatter([ones()] * 2, r), "root=0", "root=1"),
    "none gathers": (lambda g, r: g.gather_object(1, 1 - r), "root=0", "root=1"),
    "both wait": (lambda g, r: g.broadcast(ones(), 1 - r), "root=0", "root=1"),
    "counts": (lambda g, r: g.reduce_scatter(ones(), counts=[r, 4 - r]), "[0, 4]", "[1, 3]"),
    "names": (lambda g, r: g.all_reduce({"ab"[r]: ones()}), "'a'", "'b'"),
    "members": (lambda g, r: g.new_group([r]), "[0]", "[1]"),
}


@both_transports
@pytest.mark.parametrize("name", MISMATCHES)
@pytest.mark.usefixtures("patient")
async def test_calls_that_disagree_raise_on_both_ranks_and_show_both(backend, name):
    call, *shown = MISMATCHES[name]
    async with local_groups(2, config=config(backend=backend)) as groups:
        await each(groups, lambda group: group.barrier())
        for error in await each(groups, lambda g: call(g, g.rank), errors=True):
            assert isinstance(error, MismatchError)
            assert all(text in str(error) for text in [*shown, "test_calls.py"]), error
        with pytest.raises(MismatchError):
            await groups[0].barrier()


def test_operations_are_coroutine_methods_with_the_common_options():
    names = "all_reduce reduce broadcast all_gather gather all_gather_v gather_v scatter scan"
    names += " reduce_scatter all_to_all exscan barrier new_group broadcast_object"
    for name in (names + " all_gather_object gather_object scatter_object").split():
        method = getattr(ProcessGroup, name)
        assert inspect.iscoroutinefunction(method)
        assert {"timeout", "algorithm", "key"} <= inspect.signature(method).parameters.keys()


@pytest.mark.parametrize("odd", range(4))
@pytest.mark.parametrize("collective", ["all_reduce", "broadcast", "reduce", "gather", "scan"])
@pytest.mark.usefixtures("patient")
async def test_the_one_rank_that_differs_is_named_to_all(collective, odd):
    async def body(group):
        await getattr(group, collective)(np.ones(3, "f4" if group.rank == odd else "i4"))
        await group.barrier()

    for error in await on_ranks(4, body, errors=True):
        assert isinstance(error, MismatchError)
        assert odd in error.ranks


@pytest.mark.usefixtures("patient")
async def test_a_mismatch_waits_for_the_rank_that_breaks_the_tie():
    async def body(group):
        if group.rank == 2:
            await asyncio.sleep(0.2)
        await group.all_reduce(np.zeros(5 if group.rank == 1 else 4), algorithm="linear")

    errors = await on_ranks(3, body, errors=True)
    assert [(type(error), error.ranks) for error in errors] == [(MismatchError, [1])] * 3
