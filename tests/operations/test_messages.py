"""Point-to-point messages."""

import asyncio
import contextlib

import numpy as np
import pytest

from ringcomm import CollectiveTimeoutError, MismatchError, PeerLostError
from ringcomm.engine.dispatch import Dispatcher
from ringcomm.testing import local_groups
from tests.operations.cases import (
    NUMERIC,
    OTHER,
    any_kind,
    any_shape,
    both_transports,
    dress,
    same,
    values,
)
from tests.ranks import config, each

pytestmark = both_transports
LARGE = 6_000_000


def pair(backend, **settings):
    return local_groups(2, config=config(backend=backend, **settings))


@pytest.mark.both_loops
@pytest.mark.parametrize("early_limit", [0, 100_000, 1 << 26])
async def test_every_dtype_arrives_in_order_for_its_tag(backend, early_limit):
    rng = np.random.default_rng(early_limit)
    sent = [values(rng, dtype, any_shape(rng, {})) for dtype in (NUMERIC + OTHER) * 3]
    async with pair(backend, early_limit=early_limit) as (a, b):
        for sender in a, b:
            sends = asyncio.gather(
                *(
                    sender.send(dress(rng, x, any_kind(rng, x.dtype)), 1, n % 2)
                    for n, x in enumerate(sent)
                )
            )
            for tag in 1, 0:
                for x in sent[tag::2]:
                    out = dress(rng, np.zeros_like(x), any_kind(rng, x.dtype))
                    out = out if rng.integers(2) else None
                    got = await b.recv(sender.rank, tag, out=out)
                    assert got is out or (out is None and got.flags.writeable)
                    same(got, x)
            await sends


async def test_recv_any_takes_the_oldest_and_names_its_sender(backend):
    async with local_groups(3, config=config(backend=backend)) as groups:
        for src in 2, 0, 1:
            await groups[src].send(np.array(src), 0, 7)
            await groups[src].send(np.array(0), 0, 8)
            await groups[0].recv(src, 8)
        assert [await groups[0].recv_any(7) for _ in groups] == [(2, 2), (0, 0), (1, 1)]


@pytest.mark.parametrize("early_limit", [0, 1 << 26])
@pytest.mark.parametrize("into_out", [False, True])
async def test_an_interrupted_recv_loses_nothing_and_lets_go_of_out(backend, early_limit, into_out):
    x = np.arange(1, LARGE + 1)
    async with pair(backend, early_limit=early_limit) as (a, b):
        with pytest.raises(CollectiveTimeoutError) as caught:
            await b.recv(0, timeout=0.01)
        assert caught.value.ranks == [0]
        sends = asyncio.gather(a.send(x, 1), a.send(np.array(-1), 1))
        out = np.zeros_like(x)
        receive = asyncio.create_task(b.recv(0, out=out if into_out else None))
        while not (out[0] if into_out else b.stats()["peers"]):
            await asyncio.sleep(0)
        assert receive.cancel()
        await asyncio.wait([receive])
        out[:] = 0
        with contextlib.suppress(CollectiveTimeoutError):
            got = None
            got = await b.recv(0, timeout=0)
        same(await b.recv(0) if got is None else got, x)
        assert await b.recv(0) == -1
        await sends
        assert not out.any()
        await each([a, b], lambda group: group.barrier())


@pytest.mark.parametrize("early_limit", [0, 1 << 20])
async def test_an_interrupted_send_lets_go_of_its_array(backend, early_limit):
    x = np.arange(LARGE)
    async with pair(backend, early_limit=early_limit) as (a, b):
        with pytest.raises(CollectiveTimeoutError):
            await a.send(x, 1, timeout=0.05)
        x[:] = 0
        same(await b.recv(0), np.arange(LARGE))

        x, out = np.arange(1, LARGE + 1), np.zeros(LARGE, int)
        send, receive = map(asyncio.create_task, [a.send(x, 1), b.recv(0, out=out)])
        while not out[0]:
            await asyncio.sleep(0)
        assert send.cancel()
        await asyncio.wait([send])
        x[:] = 0
        same(await receive, np.arange(1, LARGE + 1))


async def test_an_array_may_be_reused_once_send_returns(backend):
    async with pair(backend) as (a, b):
        for sender in a, b:
            for count in 3, 5000, 2_000_000:
                x = np.arange(count)
                await sender.send(x, 1)
                x[:] = 0
                same(await b.recv(sender.rank), np.arange(count))


async def test_a_recv_that_does_not_fit_leaves_the_message(backend):
    async with pair(backend) as (a, b):
        await a.send(np.arange(9000), 1)
        for wrong in b.recv(0, out=np.zeros(9000)), b.recv_object(0):
            with pytest.raises(MismatchError, match=r"int64\[9000\]"):
                await wrong
        same(await b.recv(0), np.arange(9000))


@pytest.mark.parametrize("count", [1, 2_000_000])
@pytest.mark.parametrize("streams", [1, 3])
async def test_what_was_sent_before_closing_arrives(backend, count, streams):
    async with pair(backend, parameters={"tcp_streams": streams}) as (a, b):
        send = asyncio.create_task(a.send(np.arange(count), 1))
        await a.close()
        await send
        same(await b.recv(0), np.arange(count))
        for hopeless in b.recv(0), b.recv_any(), b.send(np.arange(3), 0):
            with pytest.raises(PeerLostError, match="rank 0 has left"):
                await hopeless


@pytest.mark.parametrize("count", [100, 30_000])
async def test_unexpected_data_is_bounded_while_other_messages_flow(backend, count, monkeypatch):
    arrived, deliver = [], Dispatcher.deliver

    def counting(dispatcher, link, header, payload, atomic):
        arrived.append(len(payload) * (dispatcher._peer.rank == 0))
        return deliver(dispatcher, link, header, payload, atomic)

    monkeypatch.setattr(Dispatcher, "deliver", counting)
    limit, total = 1 << 20, 3 * (1 << 20) // (8 * count)
    async with pair(backend, early_limit=limit) as (a, b):
        sends = asyncio.gather(*(a.send(np.arange(count) + n, 1) for n in range(total)))
        for n in range(3):
            _, got = await asyncio.gather(a.send(np.array(n), 1, 5), b.recv(0, 5))
            assert got == n
            assert await each([a, b], lambda g: g.all_reduce(np.array(2))) == [4, 4]
        assert not sends.done()
        assert limit // 3 < sum(arrived) < limit + 50 * total
        for n in range(total):
            same(await b.recv(0), np.arange(count) + n)
        await sends
