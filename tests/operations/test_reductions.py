"""What reductions promise beyond the right sum: the same bits, the order, fusing, compressing."""

import array
import dataclasses
import pickle

import numpy as np
import pytest
import torch

from ringcomm import MismatchError, ReduceOp
from ringcomm.algorithms.registry import ALGORITHMS, Order
from ringcomm.testing import local_groups
from tests.operations.cases import (
    BF16,
    both_transports,
    dress,
    fake_hosts,
    fold,
    plain,
    same,
    tensor,
    values,
)
from tests.ranks import config, each, on_ranks

FLOATS = [*map(np.dtype, ["f2", "f4", "f8", "c8", "c16"]), BF16]


def noise(rank, dtype, count):
    rng = np.random.default_rng([rank, count])
    drawn = rng.normal(size=count) * 10.0 ** rng.integers(-2, 2, count)
    return (drawn + (1j * rng.normal(size=count) if dtype.kind == "c" else 0)).astype(dtype)


def with_specials(rank, dtype, count):
    """A third are NaNs, each with a payload of its own, and a third are zeros of either sign."""
    x, rng = noise(rank, dtype, count), np.random.default_rng([rank, count])
    reals = x.view(x.real.dtype) if dtype.kind == "c" else x
    lot = rng.integers(3, size=len(reals))
    reals[lot == 0], reals[lot == 1] = np.nan, -0.0 if rank % 2 else 0.0
    if dtype.char != "g":
        reals.view(f"u{reals.itemsize}")[lot == 0] |= rank + 1
    return x


@pytest.mark.parametrize(("size", "backend"), [(2, "cpu"), (5, "tcp")])
@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("g")], ids=str)
async def test_all_ranks_get_the_same_bits(size, backend, dtype):
    cases = [
        (algorithm, op, count, make)
        for algorithm, known in ALGORITHMS["all_reduce"].items()
        for op in ("sum", "product", "min", "max", "avg")
        for count in ((1, 2, 3, 37) if known.redundant else (37,))
        for make in ((noise, with_specials) if known.redundant else (with_specials,))
    ]

    async def body(group):
        results = []
        for algorithm, op, count, make in cases:
            x = make(group.rank, dtype, count)
            out = np.ones_like(x) if group.rank == 3 else None
            results.append(await group.all_reduce(x, op, out=out, algorithm=algorithm))
        return results

    by_rank = await on_ranks(size, body, backend=backend)
    for case, *results in zip(cases, *by_rank, strict=True):
        assert len({result.tobytes() for result in results}) == 1, case
        _, op, count, make = case
        if op in ("min", "max"):
            nans = np.any([np.isnan(make(rank, dtype, count)) for rank in range(size)], axis=0)
            assert np.array_equal(np.isnan(results[0]), nans)


@pytest.mark.parametrize(("size", "backend"), [(2, "tcp"), (3, "cpu"), (6, "tcp")])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
async def test_deterministic_is_the_left_fold(size, backend, dtype):
    async def body(group):
        rank = group.rank
        for op, count in [("sum", 1), ("sum", 40_001), ("avg", 99), ("product", 99)]:
            inputs = [noise(r, dtype, count) for r in range(size)]
            whole, x = fold(op, inputs), inputs[rank]
            same(await group.all_reduce(x.copy(), op), whole)
            same((await group.all_reduce([x.copy(), x[:1].copy()], op))[0], whole)
            same(await group.reduce_scatter(x, op), np.array_split(whole, size)[rank])
            same(await group.scan(x, op), fold(op, inputs[: rank + 1]))
            if (result := await group.reduce(x.copy(), 1, op)) is not None:
                same(result, whole)

    await on_ranks(size, body, backend=backend, deterministic=True, segment_size=16_384)


@pytest.mark.parametrize(("size", "backend"), [(1, "tcp"), (2, "cpu"), (5, "tcp"), (8, "cpu")])
async def test_a_custom_op_gets_whole_arrays_in_rank_order(size, backend):
    inputs = [np.random.default_rng(r).integers(-3, 4, (size + 2, 3, 3)) for r in range(size)]
    prefixes = [np.broadcast_to(np.eye(3, dtype=int), inputs[0].shape)]
    for x in inputs:
        prefixes.append(prefixes[-1] @ x)

    @dataclasses.dataclass
    class Product:  # so not hashable
        identity: np.ndarray

        def __call__(self, a, b):
            a[...] = a @ b
            return a

    async def body(group):
        rank, op = group.rank, Product(np.eye(3, dtype=int))
        expected = {
            "all_reduce": prefixes[-1],
            "reduce": None if rank else prefixes[-1],
            "reduce_scatter": np.array_split(prefixes[-1], size)[rank],
            "scan": prefixes[rank + 1],
            "exscan": prefixes[rank],
        }
        for name, wanted in expected.items():
            fit = [a.name for a in ALGORITHMS[name].values() if a.order >= Order.RANKS]
            for algorithm in [None, *(a for a in fit if (name, a) != ("all_reduce", "ordered"))]:
                x = inputs[rank].copy()
                got = await getattr(group, name)(x, op=op, algorithm=algorithm)
                assert got is None if wanted is None else np.array_equal(got, wanted)
                assert got is x or np.array_equal(x, inputs[rank])
        same(await group.all_reduce(torch.tensor(inputs[rank]), torch.matmul), prefixes[-1])

    await on_ranks(size, body, backend=backend, segment_size=100)


async def test_ranks_may_differ_in_byte_order_but_never_get_wrong_numbers():
    async def body(group):
        x = np.array([1, 2], ["<i4", ">i4"][group.rank])
        assert (await group.all_reduce(x)).tolist() == [2, 4]
        with pytest.raises(MismatchError):
            await group.all_reduce(x, lambda a, b: a + b)

    await on_ranks(2, body)


async def test_buffers_odd_tensors_and_names_of_ops():
    async def body(group):
        floats, octets = array.array("f", [1, group.rank]), bytearray([group.rank, 200])
        assert await group.all_reduce(floats, "SUM") == array.array("f", [2, 1])
        assert await group.all_reduce(octets, ReduceOp.BXOR) == bytearray([1, 0])
        assert (await group.all_gather(b"ab")).tobytes() == b"abab"
        assert (await group.scan(np.float32(2), np.multiply)).item() == 2 << group.rank
        weight = torch.nn.Parameter(torch.full((2,), group.rank + 1.0))
        assert (await group.all_reduce(weight, "Avg")).tolist() == [1.5, 1.5]
        assert (await group.all_gather(torch.tensor([1j]).conj())).tolist() == [[-1j], [-1j]]
        large = np.full(3, 60_000, np.float16)
        assert (await group.all_reduce(large, "avg")).tolist() == [60_000] * 3
        unpickled = pickle.loads(pickle.dumps(np.ones(3, BF16)))
        mixed = unpickled if group.rank else tensor(np.ones(3, BF16))
        same(await group.all_reduce(mixed), np.full(3, 2, BF16))
        out = [tensor(np.zeros(3, BF16)) if group.rank else np.zeros(3, BF16)]
        same((await group.all_reduce([mixed], out=out))[0], np.full(3, 4, BF16))

    await on_ranks(2, body)


@both_transports
async def test_out_may_overlap_the_input(backend):
    async def body(group):
        rank, n = group.rank, 300
        base = np.arange(3.0 * n)
        total = 3 * base + 3
        x = np.append(base + rank, 0)
        same(await group.all_reduce(x[:-1], out=x[1:]), total)
        x = base + rank
        same(await group.reduce_scatter(x, out=x[:n]), total[rank * n :][:n])
        x = np.zeros((3, n))
        x[rank] = base[:n] + rank
        same(await group.all_gather(x[rank], out=x), base[:n] + np.arange(3)[:, None])
        x = (base + rank).reshape(3, n)
        await group.all_to_all(x, out=x)
        same(x, base[rank * n :][:n] + np.arange(3)[:, None])

    await on_ranks(3, body, backend=backend, segment_size=256)


@both_transports
async def test_lists_and_dicts_are_reduced_as_one_call(backend):
    layouts = [("f4", (5,)), ("i8", ()), (">f8", (3, 4)), ("f4", (0,)), (BF16, (9,))]
    layouts += [("f4", (100_000,))] + [("f4", (50_001,))] * 30

    def make(rank):
        rng = np.random.default_rng(rank)
        return [values(rng, np.dtype(dtype), shape) for dtype, shape in layouts]

    totals = [fold("sum", column) for column in zip(*map(make, range(3)), strict=True)]

    async def body(group):
        rng, mine = np.random.default_rng(group.rank), make(group.rank)
        listed, out = [dress(rng, x) for x in mine], [dress(rng, np.zeros_like(x)) for x in mine]
        named = {f"w{n}": mine[n].copy() for n in rng.permutation(len(mine))}
        assert await group.all_reduce(listed) is listed
        assert await group.all_reduce(mine, out=out) is out
        assert await group.all_reduce(named) is named
        for n, (total, original) in enumerate(zip(totals, make(group.rank), strict=True)):
            for got in listed[n], out[n], named[f"w{n}"]:
                same(got, total)
            same(mine[n], original)
        assert (await group.all_reduce([]), await group.all_reduce({})) == ([], {})

    await on_ranks(3, body, backend=backend)


@pytest.mark.parametrize("count", [10, 50_000, 1_000_000])
async def test_tied_arrays_in_a_list_are_reduced_once(count):
    async def body(group):
        x, filler = np.arange(count, dtype="f4") + group.rank, np.ones((70, 50_000), "f4")
        await group.all_reduce([x, *filler, x[count // 2 :], torch.from_numpy(x)])
        same(x, np.arange(count, dtype="f4") * 2 + 1)

    await on_ranks(2, body)


@pytest.mark.parametrize(("size", "backend"), [(2, "cpu"), (5, "tcp")])
async def test_compress_halves_the_bytes_within_its_error_bound(size, backend):
    inputs = [noise(rank, np.dtype("f4"), 30_001) for rank in range(size)]
    exact, scale = np.sum(inputs, 0, np.float64), np.sum(np.abs(inputs), 0, np.float64)

    def sent(groups):
        return sum(peer["bytes_sent"] for g in groups for peer in g.stats()["peers"].values())

    async with local_groups(size, config=config(backend=backend)) as groups:

        async def run(op, **options):
            before = sent(groups)
            results = await each(
                groups, lambda g: g.all_reduce(inputs[g.rank].copy(), op, **options)
            )
            assert len({plain(result).tobytes() for result in results}) == 1
            return results[0], sent(groups) - before

        for algorithm in ALGORITHMS["all_reduce"]:
            total, half = await run("sum", compress="bf16", algorithm=algorithm)
            assert np.all(np.abs(total - exact) <= ((1 + 2**-8) ** size - 1) * scale)
            assert 2 * half == (await run("sum", algorithm=algorithm))[1]
        mean, _ = await run("avg", compress="bf16")
        assert np.all(np.abs(mean * size - exact) <= ((1 + 2**-8) ** (size + 1) - 1) * scale)


@pytest.mark.parametrize("count", [1, 17])
async def test_a_lone_nan_has_the_same_bits_everywhere(count):
    async def body(group):
        x = np.full(count, -np.nan if group.rank else np.nan, "f4")
        return (await group.all_reduce(x, algorithm="recursive_doubling")).tobytes()

    assert len(set(await on_ranks(2, body, segment_size=64))) == 1


async def test_data_crosses_between_hosts_once(monkeypatch):
    fake_hosts(monkeypatch, hosts := "ababab")
    x = np.arange(600_000)

    async def body(group):
        same(await group.all_reduce(x.copy()), 6 * x)
        peers = group.stats()["peers"].items()
        return sum(each["bytes_sent"] for r, each in peers if hosts[r] != hosts[group.rank])

    assert sum((await on_ranks(6, body))[::2]) == x.nbytes


async def test_a_tensor_can_still_be_resized_after_a_call():
    """As FSDP frees a parameter. `Tensor.numpy` would forbid it."""

    async def body(group):
        x = torch.arange(6.0).reshape(2, 3)
        await group.all_reduce(x.T)
        assert x.tolist() == [[0, 2, 4], [6, 8, 10]]
        x.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            await group.all_reduce(x)

    await on_ranks(2, body)
