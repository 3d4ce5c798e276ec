"""What a call promises for host arrays holds for GPU tensors: matching, requests and ownership."""

import asyncio
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import ringcomm
from ringcomm import AbortedError
from ringcomm.testing import local_groups
from tests.gpu.stand_in import CARD, ON_RIG, gpu, host, on_own_card
from tests.ranks import config, on_ranks

both_routes = pytest.mark.parametrize("backend", ["auto", "tcp"])


def start(group, name, *args, **kwargs):
    CARD.set(group.rank)
    return getattr(group.start, name)(*args, **kwargs)


@both_routes
@pytest.mark.parametrize("dst", [0, 1])
@pytest.mark.parametrize("strict", [False, True])
async def test_a_synchronous_send_ends_only_once_it_is_matched(cards, backend, dst, strict):
    async with local_groups(2, config=config(backend=backend, strict=strict)) as groups:
        for out in gpu([0]), np.zeros(1, np.int64):
            sending = start(groups[0], "send", gpu([7]), dst, sync=not strict)
            await groups[dst].probe(0)
            await asyncio.sleep(0.02)
            assert not sending.done()
            assert (await start(groups[dst], "recv", 0, out=out)).tolist() == [7]
            await sending


@both_routes
async def test_any_tag_status_and_cancel(cards, backend):
    async with local_groups(2, config=config(backend=backend)) as (sender, receiver):
        withdrawn = start(receiver, "recv", 0, tag=None, out=(unused := gpu([0, 0])))
        assert withdrawn.cancel()
        with pytest.raises(AbortedError, match="cancelled"):
            await withdrawn
        assert (withdrawn.cancelled(), withdrawn.status) == (True, None)
        await start(sender, "send", gpu([1, 2]), 1, tag=5)
        await start(sender, "send", np.array([3, 4]), 1, tag=3)
        assert await receiver.probe() == (0, 5, False, 16)
        first = start(receiver, "recv", 0, tag=None, out=gpu([0, 0]))
        assert not first.cancel()
        assert ((await first).tolist(), first.status) == ([1, 2], (0, 5, False, 16))
        second = start(receiver, "recv_any", tag=None, out=gpu([0, 0]))
        assert ((await second)[1].tolist(), second.status) == ([3, 4], (0, 3, False, 16))
        assert unused.tolist() == [0, 0]


@both_routes
async def test_a_strict_sendrecv_swaps_two_tensors_and_cannot_be_withdrawn(cards, backend):
    async with local_groups(2, config=config(backend=backend, strict=True)) as groups:
        first = start(groups[0], "sendrecv", gpu([1]), 1, 1, tag=2, out=gpu([0]))
        assert not first.cancel()
        second = start(groups[1], "sendrecv", gpu([2]), 0, 0, tag=2, out=gpu([0]))
        assert [(await each).item() for each in (first, second)] == [2, 1]
        assert first.status == (1, 2, False, 8)


@both_routes
async def test_a_broadcast_fills_lists_and_dicts(cards, backend):
    async def body(group):
        n = 5 * group.rank
        x = {"w": [gpu([n]), gpu([[n + 0.5]])], "steps": np.array([n]), "b": gpu([n + 1])}
        assert await group.broadcast(x, 1) is x
        pair = [gpu([n]), gpu([-n])]
        assert await group.broadcast(pair, 1) is pair
        return [each.item() for each in (*map(host, x["w"]), x["steps"], x["b"], *pair)]

    results = await on_ranks(2, on_own_card(body), backend=backend)
    assert results == [[5, 5.5, 5, 6, 5, -5]] * 2


@both_routes
async def test_a_container_may_change_once_its_call_has_started(cards, backend):
    async def body(group):
        async def emptied(name, given, *args, **kwargs):
            request = start(group, name, given, *args, **kwargs)
            given.clear()
            return await request

        a, b = gpu([1]), gpu([2])
        assert await emptied("all_reduce", {"a": a, "b": b}) == {"a": a, "b": b}
        assert (a.item(), b.item()) == (2, 4)
        await emptied("broadcast", [c := gpu([group.rank])], 1)
        assert c.item() == 1
        assert [x.item() for x in await emptied("all_to_all", [a, b])] == [2 + 2 * group.rank] * 2
        for name, args in ("all_gather_object", ()), ("send_object", (1 - group.rank,)):
            request = start(group, name, given := [a, seen := {1, 2}], *args)
            given.clear(), seen.clear()
            got = (await request or [await group.recv_object(1 - group.rank)])[0]
            assert (got[0].item(), got[1]) == (2, {1, 2})

    await on_ranks(2, on_own_card(body), backend=backend)


async def test_an_object_keeps_its_containers_types(cards):
    async with local_groups(1, config=config()) as (group,):
        (got,) = await group.all_gather_object(OrderedDict(x=gpu([1])))
        assert (type(got), got["x"].tolist()) == (OrderedDict, [1])
        with pytest.raises(TypeError, match="Point"):
            await group.all_gather_object(namedtuple("Point", "x")(gpu([1])))


async def test_a_tensor_in_an_object_keeps_its_type_flag_and_attributes(cards):
    def kept(x):
        return isinstance(x, torch.nn.Parameter), x.requires_grad, vars(x), x.item()

    async def body(group):
        sent = [gpu([1.0]).requires_grad_(), gpu([2], torch.bfloat16)]
        if ON_RIG:  # a stand-in is a subclass, so it can be no Parameter and have no attributes
            sent += [torch.nn.Parameter(gpu([3.0]), learns) for learns in (False, True)]
            sent[1].unit = sent[2].unit = "km"
        await group.send_object(sent, 1 - group.rank)
        for got in await group.recv_object(1 - group.rank), *await group.all_gather_object(sent):
            assert [*map(kept, got)] == [*map(kept, sent)]

    await on_ranks(2, on_own_card(body))


@ringcomm.register_type
@dataclass
class Box:
    content: object


async def test_an_object_is_announced_with_the_length_of_its_copy(cards):
    """The copy of a registered instance has arrays of its own, and so is longer here."""

    async def body(group):
        ones = np.ones(1000)
        await group.send_object([gpu([2]), ones, Box(ones)], 1 - group.rank)
        x, array, box = await group.recv_object(1 - group.rank)
        return x.item(), array.sum(), box.content.sum()

    assert await on_ranks(2, on_own_card(body), timeout=10) == [(2, 1000, 1000)] * 2


async def test_a_tensor_that_carries_more_than_its_numbers_is_refused(cards):
    class Length(type(gpu([0]))):
        unit = "km"

    async with local_groups(1, config=config()) as (group,):
        with pytest.raises(TypeError, match=r"unit \(km\)"):
            await group.all_reduce(gpu([1.0]).as_subclass(Length))


@both_routes
async def test_autograd_hears_of_every_write_and_of_nothing_else(cards, backend):
    async def body(group):
        rank, other = group.rank, 1 - group.rank

        async def written(call, *shapes):
            given = [gpu(torch.ones(shape)) for shape in shapes]
            before = [x._version for x in given]
            await call(*given)
            return [x._version > version for x, version in zip(given, before, strict=True)]

        assert await written(group.all_reduce, 1) == [True]
        assert await written(lambda x, y: group.all_reduce([x, y]), 1, 1) == [True, True]
        assert await written(lambda x, y: group.all_reduce(x, out=y), 1, 1) == [False, True]
        assert await written(group.reduce, 1) == [rank == 0]
        assert await written(group.broadcast, 1) == [rank == 1]
        assert await written(group.scan, 1) == [False]
        assert await written(lambda x, y: group.gather(x, out=y), 1, (2, 1)) == [False, rank == 0]
        assert await written(lambda x, y: group.all_to_all(x, out=y), 2, 2) == [False, True]
        swap = lambda x, y: group.sendrecv(x, other, other, out=y)  # noqa: E731
        assert await written(swap, 1, 1) == [False, True]

    await on_ranks(2, on_own_card(body), backend=backend)


async def test_a_deterministic_sum_of_16_bit_floats_is_rounded_once(cards):
    async def body(group):
        x = gpu([1 if group.rank else 256], torch.bfloat16)
        return (await group.all_reduce(x, deterministic=True)).item()

    assert await on_ranks(3, on_own_card(body)) == [258] * 3
