"""Scalars, nested metrics and objects in reductions."""

import math
import operator
from collections import Counter, namedtuple

import numpy as np
import pytest

import ringcomm
from ringcomm import MismatchError
from ringcomm.testing import Simulation
from tests.operations.cases import both_transports
from tests.ranks import on_ranks

Pair = namedtuple("Pair", "low high")
UFUNCS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
SCALARS = [
    [1.5, -2.25, 4.0],
    [1.0, math.nan, 2.0],
    [2**40 + 1, -3, 5],
    [False, True, True],
    [1 + 2j, 3j, -1 + 0j],
    *(list(np.array([1, 40, 3], dtype)) for dtype in ("f8", "f4", "f2", "i1", "u8", "?")),
]


def exactly(got, expected):
    assert repr(got) == repr(expected)


async def check_scalars(group):
    rank = group.rank
    for values in SCALARS:
        for op, ufunc in UFUNCS.items():
            x, kind, array = values[rank], type(values[0]), np.array(values)
            if array.dtype == bool and op in ("sum", "product"):  # they count
                kind, array = int if kind is bool else np.int64, array.astype(np.int64)
            prefixes = list(map(kind, ufunc.accumulate(array, dtype=array.dtype)))
            exactly(await group.all_reduce(x, op), prefixes[-1])
            exactly(await group.reduce(x, 1, op), prefixes[-1] if rank == 1 else None)
            exactly(await group.scan(x, op), prefixes[rank])
            before = await group.exscan(x, op)
            exactly(before if rank else kind(ufunc(before, x)), prefixes[max(0, rank - 1)])
    assert await group.all_reduce(float(rank), "avg") == 1
    assert await group.scan(float(rank), "avg") == rank / 2
    assert await group.all_reduce(1 << rank, "bor") == 7
    assert await group.all_reduce(rank + 1, lambda a, b: 10 * a + b, key="digits") == 123
    return group.stats()["operations"]["reduce"]["calls"]


@both_transports
async def test_a_scalar_gives_one_of_its_kind(backend):
    assert await on_ranks(3, check_scalars, backend=backend) == [44] * 3


def test_so_it_does_in_simulated_subgroups():
    async def body(group):
        return await check_scalars(await group.split(group.rank % 2))

    assert Simulation(6).run(body) == [44] * 6


def back_to_back(group):
    for n in range(500):
        assert group.all_reduce(n + group.rank / 2) == 2 * n + 0.5
        pieces = group.all_gather_v(np.full(n % 3 + group.rank, n))
        assert [piece.tolist() for piece in pieces] == [[n] * (n % 3), [n] * (n % 3 + 1)]
    for count in 2_000, 400_000:  # a small piece runs inline, and then meets one that is not
        pieces = group.all_gather_v(np.arange(count if group.rank else 2))
        assert list(map(np.sum, pieces)) == [1, count * (count - 1) // 2]


def test_a_rank_that_runs_ahead_disturbs_no_result():
    ringcomm.spawn(back_to_back, 2)


async def test_numbers_that_differ_in_kind_give_the_widest():
    async def body(group):
        rank = group.rank
        exactly(await group.all_reduce([0, 0.5][rank]), 0.5)
        exactly(await group.all_reduce([0, 0.5][rank], "avg"), 0.25)
        exactly(await group.all_reduce({"n": [True, 2][rank]}), {"n": 3})
        assert await group.all_reduce([1, np.float64(0.5)][rank]) == 1.5
        assert await group.all_reduce([1, np.float32(0.5)][rank]) == 1.5
        await group.all_reduce([1, np.array(0.5, np.float32)][rank])

    errors = await on_ranks(2, body, errors=True)
    assert [type(error) for error in errors] == [MismatchError] * 2
    assert "float32" in str(errors[0])


async def test_an_int_that_does_not_fit_raises_on_every_rank():
    async def body(group):
        rank, most = group.rank, 2**63 - 1
        for call in group.all_reduce, group.reduce, group.scan, group.exscan:
            with pytest.raises(OverflowError, match="that rank 2 gave"):
                await call(2**63 if rank == 2 else 1)
            with pytest.raises(OverflowError, match="the sum of"):
                await call({"fine": np.ones(2), "n": [most, 1, 0][rank]})
            with pytest.raises(OverflowError, match="the product of"):
                await call(-(2**32), op="product")
        assert await group.all_reduce([most, 1, -1][rank]) == most
        assert await group.exscan([-most, -1, -1][rank]) == [0, -most, -most - 1][rank]
        assert await group.all_reduce_object(2**70) == 3 * 2**70
        with pytest.raises(ValueError, match="AVG of int64"):
            await group.all_reduce(1, "avg")

    await on_ranks(3, body)


@both_transports
async def test_metrics_nest_and_their_arrays_act_as_they_would_alone(backend):
    def metrics(n):
        range_ = Pair(np.float32(n), [np.full(2, n), np.full(3, n / 2)])
        return {"seen": 64 * n, "loss": n / 4, "range": range_, "none": ()}

    async def body(group):
        rank = group.rank
        exactly(await group.all_reduce({"loss": 0.25, "seen": 64}), {"loss": 0.5, "seen": 128})
        x = metrics(rank + 1)
        exactly(await group.scan(x), metrics([1, 3][rank]))
        exactly(await group.exscan(x), metrics(rank))
        exactly(x, metrics(rank + 1))
        exactly(await group.reduce(metrics(rank + 1), 1), metrics(3) if rank else None)
        result = await group.all_reduce(dict(reversed(x.items())) if rank else x)
        exactly({name: result[name] for name in x}, metrics(3))
        assert (x["seen"], result["range"].high[0] is x["range"].high[0]) == (64 * (rank + 1), True)
        flat = {"w": np.ones(2)}
        assert await group.all_reduce(flat) is flat
        with pytest.raises(TypeError, match="out= is for arrays"):
            await group.all_reduce(1.0, out=np.zeros(()))
        with pytest.raises(TypeError, match="not str"):
            await group.all_reduce({"name": "run", "loss": 1.0})
        with pytest.raises(MismatchError, match="'accuracy': number"):
            await group.all_reduce({["loss", "accuracy"][rank]: 1.0})

    await on_ranks(2, body, backend=backend)


@both_transports
async def test_objects_are_folded_from_the_left(backend):
    async def body(group):
        rank, mine = group.rank, [group.rank]
        assert await group.all_reduce_object(mine, operator.iadd) == [0, 1, 2]
        assert mine == [rank]
        assert await group.all_reduce_object((abs(rank - 1.2), rank), min) == (abs(1 - 1.2), 1)
        with pytest.raises(TypeError, match="unsupported operand"):
            await group.all_reduce_object(None)
        assert await group.all_reduce_object(mine, "sum") == [0, 1, 2]
        with pytest.raises(ValueError, match="unknown op"):
            await group.all_reduce_object(1, "summ")
        assert await group.all_reduce_object(Counter(a=1, b=rank)) == Counter(a=3, b=3)
        with pytest.raises(MismatchError, match="op=max"):
            await group.all_reduce_object(1, min if rank else max)

    await on_ranks(3, body, backend=backend)


def _overflow_then_go_on(group):
    for _ in range(20):  # some of these end inline
        with pytest.raises(OverflowError):
            group.all_reduce(2**62)
        assert group.all_reduce(1) == 2
    return group.rank


def test_a_blocking_group_is_usable_after_a_result_that_raises():
    assert ringcomm.spawn(_overflow_then_go_on, 2) == [0, 1]


@both_transports
async def test_bools_count_and_numpys_integers_are_numbers(backend):
    async def body(group):
        exactly(await group.all_reduce(True), 3)
        exactly(await group.all_reduce(np.True_), np.int64(3))
        exactly(await group.all_reduce({"hits": [group.rank > 0]}), {"hits": [2]})
        exactly(await group.all_reduce(group.rank > 0, "max"), True)
        exactly(await group.all_reduce(np.int8(100)), np.int64(300))
        assert await group.all_reduce(np.int32(5) if group.rank else 0) == 10

    await on_ranks(3, body, backend=backend)


@both_transports
async def test_scalars_can_be_broadcast_and_gathered(backend):
    async def body(group):
        for values in SCALARS:
            x, everyones = values[group.rank], np.array(values)
            exactly(await group.broadcast(x, 2), values[2])
            np.testing.assert_array_equal(await group.all_gather(x), everyones)
            gathered = await group.gather(x, 1)
            np.testing.assert_array_equal(gathered, everyones if group.rank == 1 else None)
        exactly(await group.broadcast(None if group.rank else 1.5), 1.5)
        exactly(await group.all_gather(0.5 if group.rank else 0), np.array([0, 0.5, 0.5]))

    await on_ranks(3, body, backend=backend)


@both_transports
@pytest.mark.parametrize("key", [None, "k"])
async def test_broadcast_fills_the_arrays_of_a_container_in_one_call(backend, key):
    def weights(rank):
        rng = np.random.default_rng(rank)
        layers = [rng.random(n) for n in (0, 1, 40_000, *[30_000] * 10)]
        others = {"strided": rng.random((6, 4)).T[::2], "names": np.array([f"rank {rank}"])}
        return {"layers": layers, **dict([*others.items()][:: 1 if rank else -1])}

    async def body(group):
        mine = weights(group.rank)
        assert await group.broadcast(mine, 1, key=key) is mine
        np.testing.assert_equal(mine, weights(1))
        assert await group.broadcast([], key=key) == []
        assert group.stats()["operations"]["broadcast"]["calls"] == 2
        with pytest.raises(MismatchError, match="'a'"):
            await group.broadcast({"ab"[group.rank > 0]: np.ones(1)}, key=key)

    await on_ranks(3, body, backend=backend)
