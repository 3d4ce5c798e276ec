"""What a call writes to: memory of its own, under the right labels, and known to autograd."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ringcomm import MismatchError
from ringcomm.support import overlap
from tests.ranks import on_ranks


def test_overlap_is_found_exactly():
    random, memory = np.random.default_rng(0), np.zeros(400, np.uint8)

    def some():
        shape, strides = random.integers(4, size=3), random.integers(-9, 10, size=3)
        start = random.integers(100, 300)
        array = as_strided(memory[start : start + 2].view("u2"), shape, strides)
        firsts = [start + strides @ index for index in np.ndindex(*shape)]
        return array, [first + byte for first in firsts for byte in (0, 1)]

    for count in range(24):
        arrays, places = zip(*[some() for _ in range(count + 1)], strict=True)
        for array, own in zip(arrays, places, strict=True):
            assert overlap.overlaps_itself(array) == (len(set(own)) < len(own))
        pairs = itertools.combinations(range(count + 1), 2)
        assert overlap.overlapping(arrays) == [
            (i, j) for i, j in pairs if set(places[i]) & set(places[j])
        ]


async def test_outputs_that_share_memory_are_refused():
    async def body(group):
        x, room = np.ones(4), np.zeros(8)
        repeated, sliding = as_strided(room, (4,), (0,)), as_strided(room, (2, 4), (8, 8))
        for refused in [
            lambda: group.all_reduce(repeated),
            lambda: group.all_reduce(x, out=repeated),
            lambda: group.all_reduce([x, x + 1], out=[room[:4], room[3:7]]),
            lambda: group.all_gather(x, out=sliding),
            lambda: group.reduce_scatter(room, out=repeated),
            lambda: group.broadcast(repeated, 1 - group.rank),
            lambda: group.scatter([x, x], out=repeated),
            lambda: group.all_to_all([x, x], out=[np.empty(4)] * 2),
            lambda: group.all_to_all([x, x], out=sliding),
            lambda: group.recv(0, out=repeated),
        ]:
            with pytest.raises(ValueError, match="share memory"):
                await refused()
        await group.all_to_all([x * group.rank] * 2, out=[room[::2], room[1::2]])
        assert room.tolist() == [0, 1] * 4
        return (await group.all_reduce([x, x[:2]], out=[room[:4], room[:2]]))[0].tolist()

    assert await on_ranks(2, body) == [[2] * 4] * 2


async def test_tied_arrays_must_get_equal_results():
    async def body(group):
        a, b = np.full(3, group.rank + 1), np.full(3, group.rank + 1)
        await group.broadcast({"in": a, "out": a if group.rank else b})
        assert set(a) == {1}
        if group.rank:
            with pytest.raises(ValueError, match="share memory"):
                await group.broadcast([a, a])
        else:
            await group.broadcast([a, b + 1])
        await group.barrier()
        with pytest.raises(MismatchError, match="tied"):
            await group.all_reduce([a, a if group.rank else b])

    await on_ranks(2, body)


async def test_a_tensor_that_is_written_gets_a_new_version_and_one_that_is_read_does_not():
    torch = pytest.importorskip("torch")

    async def body(group):
        me, x, y = group.rank, torch.ones(2), torch.ones(2)
        for call, written in [
            (lambda: group.all_reduce(x), [True, False]),
            (lambda: group.all_reduce({"n": 1, "x": [x]}), [True, False]),
            (lambda: group.all_reduce(x, out=y), [False, True]),
            (lambda: group.reduce(x), [me == 0, False]),
            (lambda: group.broadcast([x]), [me == 1, False]),
            (lambda: group.all_gather(x[0], out=y), [False, True]),
            (lambda: group.all_to_all(x, out=y), [False, True]),
            (lambda: group.sendrecv(x, 1 - me, 1 - me, out=y), [False, True]),
        ]:
            before = x._version, y._version
            await call()
            assert [x._version > before[0], y._version > before[1]] == written
        window = await group.window({"w": x})
        async with window.epoch():
            pass
        assert window.accumulated["w"]._version
        with torch.inference_mode():
            fixed = torch.ones(2)
        return (await group.all_reduce(fixed)).tolist()

    assert await on_ranks(2, body) == [[2, 2]] * 2


async def test_labels_are_compared_wherever_positions_are_matched():
    pd = pytest.importorskip("pandas")

    def labelled(index):
        return pd.Series([1.0, 2.0], list(index))

    for call in [
        lambda group, x: group.all_reduce(x, out=np.empty(2)),
        lambda group, x: group.all_reduce(x, np.fmax, out=np.empty(2)),
        lambda group, x: group.all_reduce([x], out=[np.empty(2)]),
        lambda group, x: group.reduce(x, out=np.empty(2)),
        lambda group, x: group.reduce_scatter(x),
        lambda group, x: group.all_gather(x),
        lambda group, x: group.gather(x),
        lambda group, x: group.scan({"n": 1, "deep": [x]}),
    ]:

        async def body(group, call=call):
            await call(group, labelled("ab"))
            await call(group, labelled("ba" if group.rank else "ab"))
            await group.barrier()

        for error in await on_ranks(2, body, errors=True):
            assert isinstance(error, MismatchError)
            assert "index ['b', 'a']" in str(error)

    async def refusals(group):
        with pytest.raises(TypeError, match="not a DataFrame"):
            await group.scatter_object(pd.DataFrame({"a": [1]}))
        window = await group.window({"w": np.zeros(2)})
        async with window.epoch():
            with pytest.raises(TypeError, match="would lose its index"):
                await window.scatter_accumulate("w", labelled("ab"))

    await on_ranks(1, refusals)


@pytest.mark.parametrize("call", ["all_gather", "gather", "all_gather_v", "gather_v"])
async def test_a_table_s_shards_are_gathered_only_if_their_columns_agree(call):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(
        {"a": [1, 2, 3, 4], "b": [5, 6, 7, 8]}, [*"wxyz"] if "_v" in call else None
    )

    async def body(group):
        shard = table.iloc[2 * group.rank :][:2]
        got = await getattr(group, call)(shard)
        assert group.rank or np.array_equal(np.concatenate(got), table)
        await group.barrier()
        await getattr(group, call)(shard[["b", "a"]] if group.rank else shard)
        await group.barrier()

    for error in await on_ranks(2, body, errors=True):
        assert isinstance(error, MismatchError)
        assert "columns ['b', 'a']" in str(error)


async def test_an_out_with_other_labels_is_refused():
    pd = pytest.importorskip("pandas")

    class Writable(pd.Series):
        def __array__(self, *_, **__):
            return self._values

    async def body(group):
        with pytest.raises(ValueError, match="out has index"):
            await group.all_reduce(Writable([1, 2], [*"ab"]), out=Writable([0, 0], [*"ba"]))

    await on_ranks(1, body)


async def test_a_container_may_change_once_its_call_has_started():
    async def body(group):
        x, y, room = np.ones(2), np.ones(2), np.zeros((2, 2))
        rows = [*room]
        for start, given, expected in [
            (group.start.all_reduce, {"n": 1, "m": [2.0]}, {"n": 2, "m": [4.0]}),
            (group.start.all_gather_object, [1], [[1], [1]]),
            (group.start.scatter_object, [7, 7], 7),
            (lambda counts: group.start.reduce_scatter(x[:, None], counts=counts), [1, 1], 2),
            (group.start.broadcast_object, {"a": [1, {2}]}, {"a": [1, {2}]}),
            (group.start.all_reduce, [x], [x]),
            (group.start.broadcast, {"y": y}, {"y": y}),
            (lambda out: group.start.all_to_all([x, y], out=out), [*rows], rows),
        ]:
            request = start(given)
            given.clear()
            assert await request == expected
        request = group.start.broadcast_object(given := {"a": [1, ([2],)]})
        given["a"][1][0][0] = 3
        assert await request == {"a": [1, ([2],)]}
        given = {"y": [y]}
        assert await group.start.broadcast(given) is given
        return room.tolist()

    assert await on_ranks(2, body) == [[[2, 2]] * 2, [[1, 1]] * 2]


async def test_numpy_s_bools_count_as_objects_too():
    async def body(group):
        totals = [await group.all_reduce_object(np.True_, op) for op in ("sum", sum, np.add)]
        return [*totals, await group.all_reduce_object(np.True_)]

    assert await on_ranks(3, body) == [[3] * 4] * 3


async def test_compiled_functions_of_one_collection_are_refused():
    torch = pytest.importorskip("torch")

    async def body(group):
        for op in torch.median, torch.any, torch.std, torch.Tensor.nansum:
            with pytest.raises(TypeError, match="works on one collection"):
                await group.all_reduce(torch.ones(2), op)
        return await group.all_reduce(1)

    assert await on_ranks(2, body) == [2, 2]
