"""Results on both routes."""

import asyncio
import math
import random

import numpy as np
import pytest
import torch

from ringcomm import Backend
from tests.gpu import tour
from tests.gpu.stand_in import LIBRARY, gpu, host, on_own_card
from tests.gpu.tour import data, same
from tests.ranks import on_ranks


def strided(tensor):
    """The same values, with gaps between them."""
    return gpu(torch.stack([tensor, tensor], -1))[..., 0]


@pytest.mark.parametrize("put", [gpu, strided])
@pytest.mark.parametrize("size", [1, 2, 3])
async def test_every_operation(cards, size, put):
    body = on_own_card(lambda group: tour.everything(group, put, host))
    assert await on_ranks(size, body) == [LIBRARY] * size
    pair_ends = 2 * size * (size > 1)
    assert [library.ended for library in cards.libraries] == ["shut down"] * (size + pair_ends)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("put", [gpu, strided])
@pytest.mark.parametrize("backend", [Backend.TCP, Backend.CPU])
async def test_every_operation_staged(cards, backend, put):
    body = on_own_card(lambda group: tour.everything(group, put, host))
    routes = await on_ranks(3, body, backend=backend)
    assert routes == [f"staged: rank 0 asked for Backend.{backend.name}"] * 3
    assert not cards.libraries


async def test_what_the_library_has_runs_on_it_and_the_rest_does_not(cards):
    async def body(group):
        await tour.staged(group, gpu, host)
        await group.all_reduce(gpu([1.0]), deterministic=True)
        await group.all_reduce(np.ones(3))
        await group.all_reduce(torch.ones(3))
        assert (cards.libraries, group.gpu_route) == ([], None)
        await group.barrier()
        await tour.reductions(group, gpu, host)
        await tour.movements(group, gpu, host)

    await on_ranks(2, on_own_card(body))
    gather, exchange = "_allgather_base", "alltoall_base"
    assert cards.libraries[0].calls == [
        *["allreduce"] * 2 + ["_reduce_scatter_base"] * 2 + ["reduce"],
        *(gather, exchange, gather, "broadcast", gather),
        *[exchange] * 6,
    ]


async def test_every_dtype_and_op(cards):
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    integers = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    cases = [(d, op) for d in floats + integers for op in ("sum", "product", "min", "max")]
    cases += [(d, "avg") for d in floats]
    cases += [(torch.complex64, op) for op in ("sum", "avg", "product")]

    async def body(group):
        for seed, (dtype, op) in enumerate(cases):
            shape = random.Random(seed).choice([(1,), (4,), (7, 2), (2, 1, 3)])
            await tour.reductions(group, gpu, host, op, dtype=dtype, shape=shape, seed=seed)
        for dtype in (torch.int16, torch.bfloat16, torch.float8_e5m2, torch.complex128, torch.bool):
            await tour.movements(group, gpu, host, dtype)

    await on_ranks(2, on_own_card(body))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
async def test_nan_propagates_and_a_half_average_does_not_overflow(cards, dtype):
    nan, inf = math.nan, math.inf
    parts = torch.tensor([[nan, 1, -inf, -2.5, -nan], [1, nan, inf, -1.5, inf]], dtype=dtype)

    async def body(group):
        for op in ("min", "max"):
            same(host(await group.all_reduce(gpu(parts[group.rank]), op)), tour.fold(op, parts))
        large = torch.tensor(60000, dtype=dtype)
        same(host(await group.all_reduce(gpu(large), "avg")), large)

    await on_ranks(2, on_own_card(body))
    assert cards.libraries[0].calls == ["allreduce"] * 3


async def test_lists_dicts_tied_tensors_and_compression(cards):
    async def body(group):
        big = gpu(torch.ones(1 << 20))
        x = {"a": gpu([1, 2]), "b": gpu([0.5]), "c": gpu([[3]]), "big": big, "tied": big}
        x = dict(sorted(x.items(), reverse=bool(group.rank)))
        assert await group.all_reduce(x) is x
        assert [x[name].tolist() for name in "abc"] == [[2, 4], [1.0], [[6]]]
        assert host(big).unique().tolist() == [2]
        assert (await group.all_reduce(gpu([1.001]), compress="bf16")).tolist() == [2]
        assert group.gpu_route == LIBRARY
        mixed = [gpu([1.0]), np.ones(1) if group.rank else gpu([1.0], torch.float64)]
        assert [each.tolist() for each in await group.all_reduce(mixed)] == [[2], [2]]
        assert group.gpu_route == "staged: the arrays of rank 1 are not all on one GPU"

    await on_ranks(2, on_own_card(body))


@pytest.mark.parametrize("backend", [Backend.AUTO, Backend.TCP])
async def test_autograd_and_inference_tensors(cards, backend):
    async def body(group):
        weight = gpu([1.0]).requires_grad_()
        assert (await group.all_reduce(weight)).tolist() == [2]
        with torch.inference_mode():
            frozen = gpu([1.0])
        assert (await group.all_reduce(frozen)).tolist() == [2]
        assert (await group.all_reduce(gpu([1j]).conj())).tolist() == [-2j]
        for new in (await group.all_gather(weight), *await group.all_gather_v(weight)):
            assert not new.requires_grad
            new.mul_(weight).sum().backward()

    await on_ranks(2, on_own_card(body), backend=backend)


@pytest.mark.both_loops
async def test_calls_in_flight_match_by_order_and_by_key(cards):
    """Keyed calls start in another order on each rank, among host, staged and library calls."""

    async def body(group):
        async def keyed(n):
            await asyncio.sleep(random.Random(n * 7 + group.rank).random() / 50)
            return await group.all_reduce(gpu(data(group.rank, seed=n)), key=str(n))

        def plain(n):
            x = data(group.rank, seed=n)
            return group.all_reduce(
                gpu(x) if n % 3 else x, algorithm="ring" if n % 3 == 1 else None
            )

        results = await asyncio.gather(*((keyed if n % 2 else plain)(n) for n in range(36)))
        for n, result in enumerate(results):
            assert result.tolist() == sum(data(r, seed=n) for r in range(3)).tolist()

    await on_ranks(3, on_own_card(body))


async def test_a_staged_call_matches_one_on_host_arrays(cards):
    async def body(group):
        x = gpu([1.0, 2.0]) if group.rank else np.array([1, 2], np.float32)
        return (await group.scan(x)).tolist()

    assert await on_ranks(2, on_own_card(body)) == [[1, 2], [2, 4]]


async def test_subgroups_and_generations_have_communicators_of_their_own(cards):
    async def body(group):
        await group.all_reduce(gpu([0]))
        if pair := await group.new_group([2, 0]):
            assert (await pair.all_gather(gpu(group.rank))).tolist() == [2, 0]
            await pair.close()
        after = await group.regroup(3)
        assert after.gpu_route is None
        return (await after.all_reduce(gpu([1]))).item()

    assert await on_ranks(3, on_own_card(body)) == [3] * 3
    assert [library.ended for library in cards.libraries] == ["shut down"] * 8


async def test_metrics_may_hold_gpu_tensors(cards):
    async def body(group):
        x = gpu([1.0, 2.0])
        scanned = await group.scan([1, x])
        assert (scanned[0], host(scanned[1])[1]) == (group.rank + 1, 2 * group.rank + 2)
        result = await group.all_reduce({"seen": 3, "loss": [x]})
        assert (result["seen"], result["loss"][0] is x, host(x).tolist()) == (6, True, [2, 4])

    await on_ranks(2, on_own_card(body))


async def test_a_started_call_takes_the_same_route(cards):
    async def body(group):
        x = gpu([1.0, 2.0])
        assert await group.start.all_reduce(x) is x
        return host(x).tolist(), group.gpu_route

    assert await on_ranks(2, on_own_card(body)) == [([2, 4], LIBRARY)] * 2
