"""GPU tensors that share memory get what host arrays get: the same results, or the same error."""

import pytest
import torch

from ringcomm import MismatchError
from tests.gpu.stand_in import gpu, host, on_own_card
from tests.ranks import on_ranks

pytestmark = pytest.mark.parametrize("backend", ["auto", "tcp"])
VIEWS = {
    "the same elements": lambda x: [x[:], x[:]],
    "some elements": lambda x: [x[:2], x[1:]],
    "a row and a column": lambda x: [x[1], x[:, 1]],
}


def matrix(rank):
    return torch.arange(9.0).view(3, 3) + 100 * rank


async def test_tied_tensors_are_reduced_once(cards, backend):
    async def body(group):
        for views in VIEWS.values():
            x, expected = gpu(matrix(group.rank)), matrix(group.rank)
            await group.all_reduce(views(x))
            for part, total in zip(views(expected), views(matrix(0) + matrix(1)), strict=True):
                part.copy_(total)
            assert host(x).equal(expected)

    await on_ranks(2, on_own_card(body), backend=backend)


async def test_large_tensors_may_be_tied_though_their_storages_differ(cards, backend):
    async def body(group):
        x = gpu(torch.ones(1 + (1 << 20)))
        alias = torch.from_dlpack(torch.to_dlpack(x[1:])).as_subclass(type(x))
        await group.all_reduce([x[:-1], alias])
        return host(x).min().item(), host(x).max().item()

    assert await on_ranks(2, on_own_card(body), backend=backend) == [(2, 2)] * 2


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
async def test_tensors_that_are_tied_on_one_rank_only_are_a_mismatch(cards, backend, views):
    def body(group):
        parts = views(gpu(matrix(group.rank)))
        return group.all_reduce([part.clone() for part in parts] if group.rank else parts)

    for error in await on_ranks(2, on_own_card(body), errors=True, backend=backend):
        assert type(error) is MismatchError
        assert "tied" in str(error)


async def test_ties_match_those_of_host_arrays(cards, backend):
    async def body(group):
        x = gpu(matrix(0)) if group.rank else matrix(0)
        await group.all_reduce([x[:2], x[1:]], deterministic=True)
        return x.tolist()

    assert await on_ranks(2, on_own_card(body), backend=backend) == [(2 * matrix(0)).tolist()] * 2


async def test_outputs_that_would_overwrite_each_other_are_refused(cards, backend):
    async def body(group):
        z = gpu([1j])
        for outs in [*(views(gpu(matrix(0))) for views in VIEWS.values()), [z, z.conj()]]:
            apart = [out.clone() for out in outs]
            with pytest.raises(ValueError, match="outputs 0 and 1 share memory"):
                await group.all_reduce(apart, out=outs)
            with pytest.raises(ValueError, match="outputs 0 and 1 share memory"):
                await group.all_to_all(apart, out=outs)

    await on_ranks(2, on_own_card(body), backend=backend)


async def test_a_broadcast_fills_tied_tensors_only_with_values_that_agree(cards, backend):
    async def body(group):
        x = gpu(matrix(group.rank))
        await group.broadcast([x[:2], x[1:]])
        assert host(x).equal(matrix(0))
        await group.broadcast([x[:2], x[1:] if group.rank else -x[1:]])

    _, error = await on_ranks(2, on_own_card(body), errors=True, backend=backend)
    assert type(error) is ValueError
    assert "outputs 0 and 1 share memory" in str(error)


async def test_tied_tensors_in_an_object_share_memory_on_arrival(cards, backend):
    async def body(group):
        x = gpu(matrix(0))
        state = {"in": x.detach(), "out": x.detach(), "row": x[1]}
        await group.send_object(state, 1 - group.rank)
        for got in await group.recv_object(1 - group.rank), *await group.all_gather_object(state):
            assert got["out"].equal(matrix(0))
            assert got["row"].equal(matrix(0)[1])
            assert got is state or got["in"].data_ptr() == got["out"].data_ptr()

    await on_ranks(2, on_own_card(body), backend=backend)
