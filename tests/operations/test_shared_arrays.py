"""`group.empty`: arrays that change the speed of a collective and nothing else."""

import asyncio
import gc
import os
import socket
import time
from unittest.mock import Mock

import numpy as np
import pytest

from ringcomm import AbortedError, PeerLostError
from ringcomm.engine import SuperstepProgram
from ringcomm.rendezvous.generation import Generation
from ringcomm.testing import Simulation, local_groups
from tests.processes import MODES, Job, assert_blames, failure
from tests.ranks import config, each, on_ranks

COUNT = 300_000


async def reduced(group):
    x = await group.empty((3, COUNT), "f4")
    x[:] = group.rank + 1
    await group.all_reduce(x[1])
    return x


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_it_is_an_array_that_outlives_its_group(backend):
    results = await on_ranks(3, reduced, backend=backend)
    gc.collect()
    for rank, x in enumerate(results):
        assert (type(x), x.dtype, x.shape) == (np.ndarray, np.float32, (3, COUNT))
        assert [set(row) for row in x] == [{rank + 1}, {6}, {rank + 1}]


def test_in_a_simulation_it_is_an_ordinary_array():
    assert [x[1, 0] for x in Simulation(2).run(reduced)] == [3, 3]


async def test_nothing_is_staged_unless_some_rank_s_array_is_ordinary():
    async def body(group):
        x = await group.empty(COUNT)
        x[:] = 1
        await group.all_reduce(x)
        await group.broadcast(x, 1)
        await group.reduce_scatter(x)
        await group.all_to_all(np.array_split(x, 2))
        staged = any(slot[9000:80_000].any() for side in group._comm.slots.slots for slot in side)
        await group.barrier()
        mixed = await group.all_reduce(x if group.rank else np.ones(COUNT))
        return staged, set(mixed)

    assert await on_ranks(2, body) == [(False, {3})] * 2


async def test_its_memory_is_freed_with_its_last_view_and_then_reused():
    async with local_groups(2, config=config()) as groups:
        heap, sizes = groups[0]._generation.engine.heap, []
        for _ in range(3):
            view = (await each(groups, reduced))[0][2]
            await asyncio.sleep(0)
            gc.collect()
            assert os.fstat(heap.fd).st_blocks * 512 >= 3 * view.nbytes
            del view
            gc.collect()
            sizes.append((os.fstat(heap.fd).st_blocks, os.fstat(heap.fd).st_size))
        assert sizes == [(0, sizes[0][1])] * 3


async def test_shapes_dtypes_and_tensors():
    torch = pytest.importorskip("torch")

    async def body(group):
        for shape, dtype in (5, float), ((), int), ((0, 3), "U2"), ([group.rank + 1], "(2,)i2"):
            made, expected = await group.empty(shape, dtype), np.empty(shape, dtype)
            assert (made.shape, made.dtype) == (expected.shape, expected.dtype)
        for bad, error in [((-1,), ValueError), ((1.5,), TypeError), ((1, object), TypeError)]:
            with pytest.raises(error):
                await group.empty(*bad)
        tensor = (await group.empty(4 * COUNT, torch.bfloat16)).fill_(1.5)
        return tensor.dtype, set((await group.all_reduce(tensor)).tolist())

    assert await on_ranks(2, body) == [(torch.bfloat16, {3})] * 2


def test_an_array_that_is_reused_after_a_cancellation_is_never_taken_for_a_result():
    """The reader is held up inside the engine, so it cannot hear of the cancellation in time."""

    async def body(group, line):
        x = await group.empty(COUNT)
        x[:] = 1
        if group.rank:
            original = SuperstepProgram._run_in_place

            def held_up(*args):
                line.say()
                line.hear()
                return original(*args)

            SuperstepProgram._run_in_place = held_up
            return await failure(group.broadcast, x)
        task = asyncio.create_task(group.broadcast(x))
        await asyncio.to_thread(line.hear)
        await asyncio.sleep(0.05)  # for it to reach the last barrier
        task.cancel()
        await asyncio.wait([task])
        x[:] = -1
        return line.say()

    with Job(MODES[2]) as job:
        sender, reader = job.ranks(2, body)
        for rank, following in (reader, sender), (sender, reader):
            rank.hear()
            following.say()
        assert_blames([reader.hear()], AbortedError, [0])


def test_nor_is_one_that_is_reused_after_ctrl_c_has_hit_a_call_that_began_inline():
    async def body(group, line):
        x, slots = group.empty(COUNT), group._comm.slots
        x[:] = 1
        if group.rank:
            original = SuperstepProgram._run_in_place

            def held_up(*args):
                line.hear()
                return original(*args)

            SuperstepProgram._run_in_place = held_up
            return await failure(group.broadcast, x)
        _, [(flag, _)], count, _ = slots.barriers[slots.barrier]
        while slots.words[flag] & 3 != count:  # the reader comes first
            time.sleep(0.001)
        group._comm.admit = Mock(side_effect=KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            group.broadcast(x)
        x[:] = -1
        return line.say()

    with Job(MODES[3]) as job:
        sender, reader = job.ranks(2, body)
        sender.hear()
        reader.say()
        assert reader.hear().ranks == [0]


@pytest.mark.parametrize(("name", "root"), [("broadcast", 1), ("gather_v", 0)])
async def test_a_reader_whose_link_has_ended_waits_to_hear_why(monkeypatch, name, root):
    """Rank 1 says where its array lies, and its link breaks before rank 0 has mapped that."""
    suspect, suspects = Generation.suspect, []
    monkeypatch.setattr(Generation, "suspect", lambda *args: suspects.append(args))
    async with local_groups(2, config=config(backend="cpu")) as groups:
        arrays = await each(groups, lambda group: group.empty(COUNT))
        sock = groups[1]._comm.peers[0].links[0].stream.sock

        def start(rank):
            return asyncio.create_task(getattr(groups[rank], name)(arrays[rank], root))

        calls = [start(1)]
        await asyncio.sleep(0.1)
        sock.shutdown(socket.SHUT_RDWR)
        while not any(rank == 1 for _, rank in suspects):
            await asyncio.sleep(0.01)
        calls.append(start(0))
        await asyncio.sleep(0.1)
        suspect(*next(args for args in suspects if args[1] == 1))
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert_blames(errors, PeerLostError, [1], "its connection")
