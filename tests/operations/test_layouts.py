"""Arrays of any layout, which may differ from rank to rank, give what C-ordered ones give."""

import asyncio
import contextlib
import tracemalloc

import numpy as np
import pytest

from ringcomm.engine import copying
from ringcomm.operations import conversion
from tests.operations.cases import count_turns
from tests.ranks import on_ranks

SHAPE = 1100, 3, 350
LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=2)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
}


def data(rank):
    return np.random.default_rng(rank).integers(100, size=SHAPE).astype("f4")


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_an_array_exactly_once(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 60, size=rng.integers(1, 5))
    source = rng.random(shape).transpose(rng.permutation(len(shape)))[:: rng.choice([1, -1, 2])]
    target = np.zeros(source.shape, order=rng.choice(["C", "F"]))
    for into, part in copying._tiles(target, source):
        into += part
    assert np.array_equal(target, source)


@pytest.mark.parametrize("backend", ["cpu", "tcp"])
@pytest.mark.parametrize("layouts", [("F", "F"), ("F", "C"), ("strided", "reversed")], ids="-".join)
async def test_every_kind_of_call(backend, layouts):
    both = np.stack([data(0), data(1)])

    async def body(group):
        me = group.rank
        lay = LAYOUTS[layouts[me]]

        def mine():
            return lay(data(me))

        def room():
            return lay(np.zeros(SHAPE, "f4"))

        assert np.array_equal(await group.all_reduce(mine()), both.sum(0))
        assert np.array_equal(await group.all_reduce(mine(), "max", out=room()), both.max(0))
        assert np.array_equal(await group.all_reduce(mine(), key="k"), both.sum(0))
        assert np.array_equal((await group.all_reduce([mine()]))[0], both.sum(0))
        assert np.array_equal(await group.scan(mine()), both[: me + 1].sum(0))
        reduced = await group.reduce(mine(), 1)
        assert np.array_equal(reduced, both.sum(0)) if me else reduced is None
        assert np.array_equal(await group.broadcast(mine(), 1), both[1])
        assert np.array_equal(await group.all_gather(mine()), both)
        assert np.array_equal(await group.all_to_all([mine(), mine()], out=[room(), room()]), both)
        _, got = await asyncio.gather(group.send(mine(), 1 - me), group.recv(1 - me, out=room()))
        assert np.array_equal(got, both[1 - me])

    await on_ranks(2, body, backend=backend)


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 700_000), (5, 1, 200_000), (300_000, 3)])
def test_blocks_cover_an_array_in_c_order(shape):
    x = np.arange(np.prod(shape)).reshape(shape)
    parts = [x[index] for index in conversion.blocks(shape, x.itemsize)]
    assert all(part.flags.c_contiguous and part.nbytes <= 2 << 20 for part in parts)
    assert np.array_equal(np.concatenate(parts, axis=None), x.ravel())


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "reduce"])
async def test_ranks_whose_orders_differ_need_no_temporary_of_the_arrays_size(name):
    xs = [np.full((2048, 2048), rank + 1.0, order="CF"[rank]) for rank in range(2)]
    tracemalloc.start()
    try:
        await on_ranks(2, lambda group: getattr(group, name)(xs[group.rank]))
        assert tracemalloc.get_traced_memory()[1] < xs[0].nbytes / 2
    finally:
        tracemalloc.stop()
    expected = {"all_reduce": [3, 3], "broadcast": [1, 1], "reduce": [3, 2]}[name]
    assert [np.unique(x).item() for x in xs] == expected


CONVERSIONS = {
    "a list into out": lambda group, x: group.all_reduce([x], out=[np.empty_like(x)]),
    "a tied list": lambda group, x: group.all_reduce([x, x]),
    "another precision": lambda group, x: group.all_reduce(x.astype("f4"), compress="bf16"),
    "sendrecv in place": lambda group, x: group.sendrecv(x, *[1 - group.rank] * 2, out=x),
}


@pytest.mark.parametrize("call", CONVERSIONS.values(), ids=CONVERSIONS)
async def test_other_tasks_run_between_the_pieces_of_a_copy(call, monkeypatch):
    async def body(group):
        return await call(group, np.ones(4 << 20, "f2"))

    assert await count_turns(monkeypatch, body) >= 8  # one for each MiB


async def test_arrays_that_are_all_in_fortran_order_are_not_copied(monkeypatch):
    monkeypatch.delattr(copying, "_tiles")

    async def body(group):
        x = await group.all_reduce(np.asfortranarray(data(group.rank)))
        return await group.broadcast(x)

    assert np.array_equal(await on_ranks(2, body), [data(0) + data(1)] * 2)


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_send_keeps_its_place_while_it_converts(cancelled, monkeypatch):
    monkeypatch.setattr(copying.Copy.resume, "__defaults__", (0,))  # a tile at a time

    async def body(group):
        if group.rank:
            return await group.recv(0), await group.recv(0), await group.barrier()
        first = asyncio.create_task(group.send(x := np.asfortranarray(data(0)), 1))
        await group.send(np.arange(3), 1)
        assert not first.done()
        if cancelled:
            first.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await first
        x[...] = -1
        return await group.barrier()

    first, second, _ = (await on_ranks(2, body))[1]
    assert np.array_equal(first, data(0))
    assert list(second) == [0, 1, 2]


async def test_strings_of_no_length_keep_their_dtype():
    async def body(group):
        x, other = np.ndarray(3, "S0"), 1 - group.rank
        results = await group.all_gather(x), await group.sendrecv(x, other, other)
        return [each.dtype for each in results]

    assert await on_ranks(2, body) == [[np.dtype("S0")] * 2] * 2
