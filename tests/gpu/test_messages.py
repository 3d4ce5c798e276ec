"""Messages and scatters between GPUs."""

import asyncio
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch

import ringcomm
from ringcomm import AbortedError, CollectiveTimeoutError, MismatchError, PeerLostError
from ringcomm.gpu.transfer_lock import goes_first
from ringcomm.testing import local_groups
from tests.gpu import stand_in, tour
from tests.gpu.stand_in import CARD, carried, gpu, host, on_own_card, until
from tests.gpu.tour import data, same
from tests.ranks import config, each, on_ranks


def send(group, x, dst=1, **options):
    return on_own_card(lambda group: group.send(x, dst, **options))(group)


def recv(group, out, src=0, **options):
    return on_own_card(lambda group: group.recv(src, out=out, **options))(group)


def await_other_end(cards, library):
    """One end's set-up can return first, and aborting it then would leave the other unmade."""
    while sum(each.members == library.members for each in cards.libraries) % 2:
        if library.ended:
            return
        time.sleep(0.002)


class Gate:
    """Keeps the sender's end out of the library until it is opened, or the library aborted."""

    def __init__(self, cards):
        self.reached, self.opened = threading.Event(), threading.Event()
        cards.before_call = self._wait
        self._cards = cards

    def _wait(self, library):
        if library.rank == 0:
            await_other_end(self._cards, library)
            self.reached.set()
            while not (self.opened.wait(0.002) or library.ended):
                pass


async def test_the_library_carries_the_bytes_and_a_third_rank_takes_no_part(cards):
    values = data(0, (1 << 18,))
    async with local_groups(3, config=config()) as (sender, third, receiver):
        for _ in range(2):
            await send(sender, gpu(values), 2)
            same(host(await recv(receiver, gpu(torch.zeros(1 << 18)))), values)
        assert sender.stats()["peers"][2]["bytes_sent"] < 100
        assert not third.stats()["peers"]
    assert carried(cards, 0, 2) == [1 << 20] * 2
    assert [(each.members, each.ended) for each in cards.libraries] == [([0, 2], "shut down")] * 2


async def test_a_ring_in_which_every_rank_sends_first(cards):
    await on_ranks(3, on_own_card(lambda group: tour.messages(group, gpu, host)))
    assert [carried(cards, rank, (rank + 1) % 3) for rank in range(3)] == [[60] * 3] * 3


@pytest.mark.parametrize("backend", ["auto", "tcp"])
async def test_a_ring_of_sendrecvs_with_no_room_to_buffer(cards, backend):
    async def body(group):
        dst, src, x = (group.rank + 1) % 3, (group.rank - 1) % 3, gpu(data(group.rank, (9,)))
        with pytest.raises(TypeError, match="needs one as out too"):
            await group.sendrecv(x, dst, src)
        assert await group.sendrecv(x, None, None, out=x) is None
        assert await group.sendrecv(x, dst, src, out=x) is x
        same(host(x), data(src, (9,)))

    await on_ranks(3, on_own_card(body), early_limit=0, backend=backend)
    assert carried(cards, 0, 1) == ([36] if backend == "auto" else [])


@pytest.mark.parametrize("regroups", [False, True])
async def test_no_gpu_is_asked_to_run_two_transfers_at_once(cards, monkeypatch, regroups):
    """CUDA may run only one of them, whose kernel would spin until its partner's runs.

    The regroup drops rank 0, so that the subgroup and the new group number the ranks differently.
    """
    busy, partners, connect = [threading.Lock() for _ in range(4)], {}, cards.connect

    def noting(store, members, rank, device, settings):
        library = connect(store, members, rank, device, settings)
        library.card = members[rank] + store._generation.number - first
        library.partners = partners.setdefault(store.prefix, threading.Barrier(2))
        return library

    def kernel(library):
        mine = busy[library.card]
        assert mine.acquire(blocking=False), "two kernels on one GPU"
        library.partners.wait(10)
        time.sleep(0.005)
        mine.release()

    async def exchange(group):
        others = [rank for rank in range(3) if rank != group.rank]
        for rank, n in itertools.product(others, range(2)):
            await group.send(gpu([group.rank, n]), rank)
        expected = [[rank, n] for rank in others for n in range(2)]
        got = await asyncio.gather(*(group.recv(rank, out=gpu([9, 9])) for rank, _ in expected))
        assert [each.tolist() for each in got] == expected

    async def body(group):
        one = await group.new_group([3, 2, 1])
        other = None if regroups else await group.new_group([1, 2, 3])
        if one:
            await asyncio.gather(exchange(one), exchange(other or await group.regroup(3)))
        else:
            await group.close()

    cards.before_call = kernel
    monkeypatch.setattr(cards, "connect", noting)
    async with local_groups(4, config=config()) as groups:
        first = groups[0]._generation.number
        await each(groups, on_own_card(body))
    assert sum(len(library.calls) for library in cards.libraries) == 2 * 24


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6])
def test_every_second_rank_of_a_ring_goes_first(stride):
    ring = range(5, 5 + 8 * stride, stride)
    firsts = [goes_first(*pair) for pair in itertools.pairwise(ring)]
    assert all(one != other for one, other in itertools.pairwise(firsts))


@pytest.mark.parametrize("src", [0, 1])
async def test_a_group_that_fails_gives_its_transfer_lock_to_the_others(cards, src):
    gate = Gate(cards)
    async with local_groups(2, config=config()) as groups:
        doomed = await each(groups, lambda group: group.split(0))
        for _ in range(2):
            await send(doomed[src], gpu([1]), 1 - src)
        stuck = [asyncio.create_task(recv(doomed[1 - src], gpu([0]), src)) for _ in range(2)]
        await until(gate.reached.is_set)
        cards.before_call = lambda library: None
        await send(groups[0], gpu([2]))
        behind = asyncio.create_task(recv(groups[1], gpu([0])))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(doomed[1].close(), 0.05)
        assert (await behind).item() == 2
        errors = await asyncio.gather(*stuck, return_exceptions=True)
        assert all(isinstance(error, ringcomm.DistributedError) for error in errors)


async def test_closed_subgroups_are_forgotten(cards):
    async with local_groups(1, config=config()) as (group,):
        for _ in range(3):
            half = await group.split(0)
            await half.all_reduce(gpu([1]))
            await half.close()
            await until(lambda: all(each.name != "ringcomm-gpu" for each in threading.enumerate()))
        assert len(group._generation.bridges) == 1


@pytest.mark.parametrize("why", ["one GPU", "two libraries", "no library"])
async def test_ends_that_the_library_cannot_link_use_host_memory(cards, monkeypatch, why):
    names = ["nccl", {"one GPU": "nccl", "two libraries": "rccl", "no library": None}[why]]
    monkeypatch.setattr(type(cards), "library", property(lambda _: names[CARD.get()]))
    if why == "one GPU":
        monkeypatch.setattr(cards, "identity", lambda device: "the only one")
    await on_ranks(2, on_own_card(lambda group: tour.messages(group, gpu, host)))
    assert not cards.libraries


async def test_a_rank_that_changes_gpu_gets_another_communicator(cards):
    async with local_groups(2, config=config()) as (sender, receiver):
        for card in (1, 2, 1):
            await send(sender, gpu([card]))
            CARD.set(card)
            assert (await receiver.recv(0, out=gpu([0]))).item() == card
    assert sorted(len(library.calls) for library in cards.libraries) == [1, 1, 2, 2]


@pytest.mark.parametrize("again", [gpu, torch.as_tensor])
async def test_a_receive_that_is_cancelled_as_it_ends_loses_no_message(cards, monkeypatch, again):
    async def cancel(*_):
        raise asyncio.CancelledError

    async with local_groups(2, config=config(timeout=5)) as (sender, receiver):
        await send(sender, gpu([7]))
        with monkeypatch.context() as patch:
            patch.setattr(receiver._comm.progress, "pause_due", 0)
            patch.setattr("ringcomm.engine.waiting.SLICE", -1)
            patch.setattr("ringcomm.calls.order.pause", cancel)
            with pytest.raises(asyncio.CancelledError):
                await recv(receiver, gpu([0]))
        assert stand_in.carried(cards, 0, 1) == [8]
        assert (await recv(receiver, again([0]))).item() == 7


@pytest.mark.parametrize("seed", range(4))
async def test_random_traffic_keeps_its_order_through_timeouts(cards, seed):
    """Host and GPU at either end, under a small limit, with receives that often give up."""

    def message(src, tag, n):
        return data(src, (random.Random(n).choice([1, 300, 9000]),), seed=10 * n + tag)

    async def body(group):
        chance = random.Random(10 * seed + group.rank)

        async def write(dst, tag):
            for n in range(8):
                x = message(group.rank, tag, n)
                x = gpu(x) if chance.random() < 0.7 else x
                await group.send(x, dst, tag)
                x.fill_(99)

        async def read(src, tag, n=0):
            while n < 8:
                expected = message(src, tag, n)
                out = chance.choice([gpu, gpu, torch.clone])(torch.zeros_like(expected))
                try:
                    async with asyncio.timeout(chance.choice([0, 0.001, 0.003, 1])):
                        await group.recv(src, tag, out=out)
                except TimeoutError:
                    continue
                assert out.tolist() == expected.tolist()
                n += 1

        flows = [(rank, tag) for rank in range(3) for tag in range(2)]
        async with asyncio.timeout(100), asyncio.TaskGroup() as tasks:  # readers retry for ever
            for flow, step in itertools.product(flows, (write, read)):
                tasks.create_task(step(*flow))

    await on_ranks(3, on_own_card(body), early_limit=50_000)
    assert sum(len(library.calls) for library in cards.libraries) > 20


async def test_a_send_waits_only_past_the_early_limit(cards):
    async with local_groups(2, config=config(early_limit=10_000)) as (sender, receiver):
        for n in range(2):
            await send(sender, gpu([n] * 500))
        third = asyncio.create_task(send(sender, gpu([2] * 500)))
        huge = asyncio.create_task(send(sender, gpu([3] * 5000), tag=1))
        await asyncio.sleep(0.05)
        assert not third.done()
        await recv(receiver, gpu([9] * 500))
        await third  # there is room again
        assert not huge.done()
        assert (await recv(receiver, gpu([9] * 5000), tag=1)).tolist() == [3] * 5000
        await huge
        assert [(await recv(receiver, gpu([9] * 500)))[0] for _ in range(2)] == [1, 2]


async def test_the_copies_are_freed_without_the_garbage_collector(cards):
    async with local_groups(2, config=config()) as (sender, receiver):
        gc.disable()
        try:
            await asyncio.gather(recv(receiver, gpu([0])), send(sender, gpu([1])))
            copies = [copy for library in cards.libraries for _, copy in library.tensors]
            assert len(copies) == 2
            await until(lambda: all(copy() is None for copy in copies))
        finally:
            gc.enable()


@pytest.mark.parametrize("then", [gpu, np.array])
async def test_a_receive_that_gives_up_inside_the_library_loses_nothing(cards, then):
    gate, out = Gate(cards), gpu([0])
    async with local_groups(2, config=config()) as (sender, receiver):
        for n in (1, 2):
            await send(sender, gpu([n]))
        receiving = asyncio.create_task(recv(receiver, out))
        await until(gate.reached.is_set)
        receiving.cancel()
        with pytest.raises(asyncio.CancelledError):
            await receiving
        with pytest.raises(CollectiveTimeoutError):
            await recv(receiver, then([0]), timeout=0.02)
        gate.opened.set()
        assert [(await recv(receiver, then([0]))).item() for _ in range(2)] == [1, 2]
    assert out.item() == 0
    assert carried(cards, 0, 1) == [8] * (2 if then is gpu else 1)


async def test_an_out_that_does_not_fit_leaves_the_message(cards):
    async with local_groups(2, config=config()) as (sender, receiver):
        await send(sender, gpu([1, 2]))
        with pytest.raises(MismatchError, match=r"send\(int64\[2\]\)"):
            await recv(receiver, gpu([0]))
        assert (await recv(receiver, gpu([0, 0]))).tolist() == [1, 2]
    assert carried(cards, 0, 1) == [16]


async def test_a_send_that_timed_out_is_delivered_but_does_not_hold_up_close(cards):
    async with local_groups(2, config=config(early_limit=1000)) as (sender, receiver):
        for _ in range(2):
            with pytest.raises(CollectiveTimeoutError):
                await send(sender, x := gpu([5] * 500), timeout=0.05)
            x.zero_()
        assert (await recv(receiver, gpu([0] * 500))).tolist() == [5] * 500
        await asyncio.wait_for(sender.close(), 10)
        with pytest.raises(PeerLostError, match="rank 0 has left"):
            await recv(receiver, gpu([0] * 500))


@pytest.mark.parametrize("subgroup", [False, True])
async def test_messages_outlive_their_sender(cards, subgroup):
    async with local_groups(2, config=config()) as groups:
        sender, receiver = await each(groups, lambda g: g.split(0)) if subgroup else groups
        for n in (1, 2):
            await send(sender, gpu([n]))
        await sender.close()
        assert (await recv(receiver, gpu([0]))).item() == 1
        assert (await receiver.recv(0)).item() == 2


@pytest.mark.parametrize("closer", [0, 1])
async def test_close_waits_for_what_is_in_the_library(cards, closer):
    gate = Gate(cards)
    async with local_groups(2, config=config()) as groups:
        await send(groups[0], gpu([1]))
        receiving = asyncio.create_task(recv(groups[1], gpu([0])))
        await until(gate.reached.is_set)
        if closer:
            receiving.cancel()
        closing = asyncio.create_task(groups[closer].close())
        await asyncio.sleep(0.05)
        assert not closing.done()
        gate.opened.set()
        await closing
        assert receiving.cancelled() if closer else (await receiving).item() == 1
    assert [library.ended for library in cards.libraries] == ["shut down"] * 2


async def test_a_close_that_cannot_wait_aborts_both_ends(cards):
    gate = Gate(cards)
    async with local_groups(2, config=config()) as groups:
        sender, receiver = await each(groups, lambda group: group.split(0))
        await send(sender, gpu([1]))
        receiving = asyncio.create_task(recv(receiver, gpu([0])))
        await until(gate.reached.is_set)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sender.close(), 0.05)
        with pytest.raises(AbortedError, match="rank 0 closed the group during send"):
            await receiving
    assert [library.ended for library in cards.libraries] == ["aborted"] * 2


@pytest.mark.parametrize("count", [1, 500], ids=["fits the limit", "past it"])
@pytest.mark.usefixtures("patient")
async def test_a_receiver_that_leaves_frees_its_sender(cards, count):
    async with local_groups(2, config=config(early_limit=1000)) as (sender, receiver):
        await send(sender, gpu([1]))
        waiting = asyncio.create_task(send(sender, gpu([1] * count)))
        await asyncio.sleep(0.02)
        await receiver.close()
        with pytest.raises(PeerLostError, match="rank 1 has left"):
            await waiting


async def test_an_error_of_the_library_names_its_rank(cards):
    def fail(library):
        if library.rank == 0:
            await_other_end(cards, library)
            raise RuntimeError("unhandled system error")

    cards.before_call = fail
    async with local_groups(2, config=config()) as (sender, receiver):
        await send(sender, gpu([1]))
        with pytest.raises(AbortedError, match=r"rank 0 failed .* send\(.*unhandled system error"):
            await recv(receiver, gpu([0]))
    assert [library.ended for library in cards.libraries] == ["aborted"] * 2


@pytest.mark.usefixtures("patient")
def test_a_sender_killed_inside_the_library_is_named(tmp_path):
    def main(group):
        cards = stand_in.install_patiently()
        if group.rank == 1:
            group.send(gpu([1]), 0)
            group.recv(0)
            cards.before_call = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            group.send(gpu([2]), 0)
            threading.Event().wait(30)  # the engine's thread answers meanwhile
        first = group.recv(1, out=gpu([0])).item()
        group.send(np.zeros(1), 1)
        try:
            group.recv(1, out=gpu([0]))
        except PeerLostError as error:
            group.close()
            (tmp_path / "report").write_text(repr((first, error.ranks, cards.libraries[0].ended)))

    with pytest.raises(PeerLostError, match="rank 1"):
        ringcomm.spawn(main, 2, config=config())
    assert (tmp_path / "report").read_text() == "(1, [1], 'aborted')"


def test_a_rank_without_torch_gets_messages_and_pieces():
    def main(group):
        if group.rank:
            return group.recv(0).tolist(), group.scatter(None).tolist(), "torch" in sys.modules
        from tests.gpu.stand_in import gpu, install

        install()
        group.send(gpu([1, 2]), 1)
        return group.scatter(gpu([[3], [4]])).tolist()

    assert ringcomm.spawn(main, 2, config=config()) == [[3], ([1, 2], [4], False)]


async def test_a_scatter_takes_the_library_only_if_every_rank_can(cards):
    pieces = [data(rank, (rank * 700,)) for rank in range(3)]

    async def scatter(group, at_root, odd):
        given = [at_root(piece) for piece in pieces] if group.rank == 1 else None
        out = (odd if group.rank == 0 else gpu)(torch.zeros_like(pieces[group.rank]))
        assert await group.scatter(given, 1, out=out, key="pieces") is out
        assert out.tolist() == pieces[group.rank].tolist()

    async with local_groups(3, config=config()) as groups:
        await each(groups, on_own_card(lambda group: scatter(group, gpu, torch.clone)))
        await each(groups, on_own_card(lambda group: scatter(group, torch.clone, gpu)))
        await each(groups, lambda group: scatter(group, gpu, gpu))
        assert (cards.libraries, groups[0].gpu_route) == ([], "staged: ranks 0 and 1 share a GPU")
        groups[1].stats(reset=True)
        await each(groups, on_own_card(lambda group: scatter(group, gpu, gpu)))
        assert groups[1].stats()["operations"]["scatter"]["bytes_sent"] < pieces[-1].nbytes
    assert [library.calls for library in cards.libraries] == [["alltoall_base"]] * 3


async def test_a_scatter_into_an_out_that_does_not_fit(cards):
    def body(group):
        return group.scatter(gpu([[1], [2]]), out=gpu([0] * (1 + group.rank)))

    for error in await on_ranks(2, on_own_card(body), errors=True):
        assert (type(error), error.ranks) == (MismatchError, [1])
