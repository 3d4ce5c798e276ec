"""Python's numbers and numpy's scalars may meet in one call, as `sum([])` and a real sum do."""

import numpy as np
import pytest

from tests.ranks import on_ranks


@pytest.mark.parametrize("kind", [np.int8, np.uint32, np.uint64, np.float16, np.float32])
async def test_zero_against_a_numpy_scalar(kind):
    async def body(group):
        x = kind(3) if group.rank else 0
        gathered, total = await group.all_gather(x), await group.all_reduce({"n": x})
        assert (gathered.dtype, gathered.tolist()) == (kind, [0, 3, 3])
        assert not group.rank or type(total["n"]) is kind
        return total["n"], await group.scan(x), await group.all_reduce(x, "prod")

    assert await on_ranks(3, body) == [(6, 0, 0), (6, 3, 0), (6, 6, 0)]


@pytest.mark.parametrize("kind", [np.float16, np.float32])
@pytest.mark.parametrize("op", ["sum", "avg", "product", "max"])
async def test_narrow_floats_give_what_arrays_of_them_do(kind, op):
    async def body(group):
        for x in np.random.default_rng(group.rank).normal(0, 99, 20).astype(kind):
            got, expected = await group.all_reduce(x, op), await group.all_reduce(np.array(x), op)
            assert repr(got) == repr(expected[()])

    await on_ranks(3, body)


async def test_a_gather_widens_for_a_number_that_does_not_fit():
    async def body(group):
        return (await group.all_gather(np.uint8(3) if group.rank else -300)).tolist()

    assert await on_ranks(2, body) == [[-300, 3]] * 2


async def test_numpy_bools_are_colours():
    async def body(group):
        return list((await group.split(np.int64(group.rank) > 0)).ranks)

    assert await on_ranks(3, body) == [[0], [1, 2], [1, 2]]


async def test_pythons_numbers_are_gathered_into_a_narrower_out_if_they_fit():
    async def body(group):
        with pytest.raises(OverflowError):
            await group.all_gather(300, out=np.zeros(2, "i1"))
        with pytest.raises(TypeError):
            await group.all_gather(0.5, out=np.zeros(2, "i8"))
        floats = await group.all_gather(group.rank + 0.5, out=np.zeros(2, "f4"))
        return [*floats, *await group.all_gather(group.rank, out=np.zeros(2, "u1"))]

    assert await on_ranks(2, body) == [[0.5, 1.5, 0, 1]] * 2
