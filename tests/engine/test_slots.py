"""The slots executor and the rings, mostly between real processes."""

import asyncio
import functools
import logging
import signal
import socket
import threading
import time

import numpy as np
import pytest

from ringcomm import MismatchError, PeerLostError
from ringcomm.algorithms.selection import Topology
from ringcomm.engine import progress
from ringcomm.engine.slots import executor, supersteps
from ringcomm.engine.slots import memory as slot_memory
from ringcomm.operations import planning
from ringcomm.support import memory
from ringcomm.testing import local_groups
from ringcomm.transport.ring import RingStream
from tests.engine.probes import watch
from tests.processes import (
    MODES,
    Job,
    assert_blames,
    die,
    done,
    failure,
    hear,
    release,
    shared_modes,
)
from tests.ranks import config, each, on_ranks


async def random_call(group, seed, shared, count=None):
    """One collective of a seeded kind and, with no `count`, size. It is checked against numpy."""
    rng, rank, size = np.random.default_rng(seed), group.rank, group.world_size
    count, root = count or int(2 ** rng.uniform(0, 17.5)), int(rng.integers(size))
    xs = rng.standard_normal((size, count), np.float32)
    x = shared[7 : 7 + count] if rng.random(size)[rank] < 0.8 else np.empty(count, np.float32)
    x[:] = xs[rank]
    sums, cuts = np.cumsum(xs, 0), np.sort(rng.integers(count + 1, size=(size, size - 1)))
    pieces = [np.split(row, at) for row, at in zip(xs, cuts, strict=True)]
    mine, theirs = np.split(x, cuts[rank]), [row[rank] for row in pieces]
    out = [np.empty_like(piece) for piece in theirs] if rng.random(size)[rank] < 0.5 else None
    call, expected = [
        (lambda: group.all_reduce(x), sums[-1]),
        (lambda: group.all_reduce(x, "max", out=np.empty_like(x)), xs.max(0)),
        (lambda: group.reduce(x, root), sums[-1] if rank == root else None),
        (lambda: group.reduce_scatter(x), np.array_split(sums[-1], size)[rank]),
        (lambda: group.scan(x), sums[rank]),
        (lambda: group.broadcast(x, root), xs[root]),
        (lambda: group.all_gather(x), xs),
        (lambda: group.gather(x, root), xs if rank == root else None),
        (lambda: group.all_gather_v(mine[0]), [row[0] for row in pieces]),
        (lambda: group.scatter(mine, root, out=out and out[root]), theirs[root]),
        (lambda: group.all_to_all(mine, out=out), theirs),
    ][rng.integers(11)]
    np.testing.assert_equal(await done(call()), expected, err_msg=f"seed {seed}")
    x[:] = np.nan  # no rank may still be reading it


@pytest.mark.parametrize(
    ("size", "mode", "reorders"),
    [(2, MODES[2], False), (2, MODES[3], True), (3, MODES[3], False), (5, MODES[2], True)],
    ids=str,
)
def test_random_calls_give_the_bits_of_numpys_left_fold(size, mode, reorders, monkeypatch):
    async def body(group, line):
        shared = await done(group.empty(200_000, np.float32))
        for seed in range(1000 * size, 1000 * size + 600 // size):
            await random_call(group, seed, shared)
        return group._comm.uses_slots

    monkeypatch.setattr(memory, "REORDERS", reorders or memory.REORDERS)
    monkeypatch.setattr(Topology, "slot_size", 128 << 10)  # so that many calls need several
    monkeypatch.setattr(planning, "_SHARED_FROM", 16 << 10)
    with Job(mode, single_copy=False) as job:
        assert hear(job.ranks(size, body)) == [True] * size


def test_so_do_those_around_the_lengths_at_which_two_ranks_cut_an_array_differently():
    async def body(group, line):
        shared = await done(group.empty(2 << 20, np.float32))
        counts = [(1 << power) + more for power in (18, 19, 20) for more in (-1, 0, 1)]
        for seed, count in enumerate(counts * 7):
            await random_call(group, seed, shared, count)
        for count in counts:
            xs = np.random.default_rng(count).standard_normal((2, count), np.float32)
            for x in np.empty(count, np.float32), shared[:count]:
                x[:] = xs[group.rank]
                await done(group.all_reduce(x))
                assert np.array_equal(x, xs[0] + xs[1])
        return group._comm.uses_slots

    with Job(MODES[2], single_copy=False) as job:
        assert hear(job.ranks(2, body)) == [True] * 2


@shared_modes
@pytest.mark.parametrize("size", [2, 3])
def test_no_wake_up_is_lost_and_no_slot_overwritten_when_ranks_race_to_sleep(
    mode, size, monkeypatch
):
    """Nobody spins, so every wait is a sleep, and peers arrive at all moments around its start."""

    async def body(group, line):
        rng, rank = np.random.default_rng(group.rank), group.rank
        x, y = np.empty(64, np.int64), np.empty(64, np.int64)
        for step, delay in enumerate(rng.uniform(0, 150e-6, 1500)):
            until = time.perf_counter() + delay
            while time.perf_counter() < until:
                pass
            x[:] = step + rank
            if step % 3:
                await done(group.all_reduce(x))
                assert (x == size * step + size * (size - 1) // 2).all()
            else:
                await done(group.send(x, (rank + 1) % size))
                await done(group.recv((rank - 1) % size, out=y))
                assert (y == step + (rank - 1) % size).all()
        return "done"

    for name in "SPIN", "BRIEF_SPIN", "_POLLING":
        monkeypatch.setattr(progress, name, 0)
    monkeypatch.setattr(executor, "_TRIES", ())
    monkeypatch.setattr(progress, "_STAND_BY", 600)  # or the engine's thread would hide a loss
    with Job(mode) as job:
        assert hear(job.ranks(size, body)) == ["done"] * size


async def test_small_calls_between_long_ones_leave_each_rank_the_slot_that_it_has_read():
    async def body(group):
        await group.barrier()
        shared, x, rank = group._comm.slots, np.empty(10_000, np.uint8), group.rank
        for call in group.barrier, lambda: group.all_reduce(1.0), lambda: group.all_reduce(x[:9]):
            x[:] = rank + 1
            await group.all_reduce(x)
            await call()
            assert (shared.slots[shared.side][rank][: len(x)] == 2 - rank).all()

    await on_ranks(2, body)


def test_a_signal_handlers_call_cannot_overwrite_a_slot_that_is_yet_to_be_read():
    async def body(group, line):
        group.barrier()
        line.say()
        line.hear()  # an abort would also fail a barrier that the peer is still in
        if group.rank:
            return await failure(lambda: [group.all_reduce(np.ones(3)) for _ in range(2)])
        signal.signal(signal.SIGUSR1, lambda *_: group.all_reduce(np.full(3, 7.0)))
        watch(supersteps._CompiledStep, "run", lambda *_: signal.raise_signal(signal.SIGUSR1))
        with pytest.raises(RuntimeError, match="in the middle of another"):
            group.all_reduce(np.ones(3))
        return None

    with Job(MODES[3]) as job:
        ranks = job.ranks(2, body)
        hear(ranks)
        release(ranks)
        _, error = hear(ranks)
        assert error.ranks == [0]


def test_a_full_ring_wakes_its_writer():
    async def body(group, line):
        if group.rank:
            line.hear()
            return [int((await done(group.recv(0)))[0]) for _ in range(500)]
        for n in range(500):
            await done(group.send(np.full(500, n), 1))
        return line.say()

    with Job(MODES[3]) as job:
        sender, receiver = job.ranks(2, body)
        sender.hear()
        receiver.say()
        assert receiver.hear() == list(range(500))


async def test_where_stores_can_be_reordered_a_barrier_parts_the_data_from_the_flag(monkeypatch):
    events = []
    monkeypatch.setattr(memory, "REORDERS", True)
    async with local_groups(2, config=config()) as groups:
        await each(groups, lambda group: group.barrier())
        shared, x = groups[0]._comm.slots, np.full(4, 5, np.uint8)
        flag, slot = shared.barriers[shared.barrier][0], shared.short_slots[shared.barrier][0]
        before, me = shared.words[flag], threading.get_ident()

        def note():
            if threading.get_ident() == me:
                events.append((slot[0] == 5, shared.words[flag] != before, x[0] == 6))

        monkeypatch.setattr(memory, "full_barrier", note)
        await asyncio.gather(groups[0].all_reduce(x), groups[1].all_reduce(np.ones(4, np.uint8)))
    assert events[0] == (True, False, False)  # the data is there, and the flag is not
    assert (True, True, False) in events  # the flags are there, and no data has been read
    assert x[0] == 6


def test_a_message_to_a_rank_that_is_awake_needs_no_socket():
    near, far = socket.socketpair()
    far.setblocking(False)
    rings = [memoryview(bytearray(68 << 10)) for _ in range(2)]
    writer, reader, room = RingStream(near, *rings), RingStream(far, *rings[::-1]), bytearray(9)
    with near, far:
        writer.sendmsg((b"head", b"awake"))
        assert (reader.recv_into(memoryview(room)), room) == (9, b"headawake")
        with pytest.raises(BlockingIOError):
            far.recv(8)
        reader.arm(True)
        for _ in range(3):
            writer.sendmsg((b"head", b"asleep"))
        assert far.recv(100) == bytes(8)  # one doorbell for each sleep


@shared_modes
def test_a_barrier_that_a_rank_passed_before_it_died_still_counts(mode):
    async def body(group, line):
        await done(group.barrier())
        if group.rank:
            line.hear()
            await done(group.all_reduce(np.ones(3)))
            die()
        watch(executor.Slots, "park", functools.cache(lambda _: (line.say(), time.sleep(0.3))))
        return (await done(group.all_reduce(np.ones(3)))).tolist(), await failure(group.barrier)

    with Job(mode) as job:
        survivor, victim = job.ranks(2, body)
        survivor.hear()
        victim.say()
        total, error = survivor.hear()
        assert total == [2, 2, 2]
        assert_blames([error], PeerLostError, [1])


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("warm", [False, True])
async def test_ranks_on_different_executors_are_a_mismatch(warm):
    async def body(group):
        if warm:
            await group.barrier()
        return await failure(group.all_reduce, np.ones(4), algorithm="ring" if group.rank else None)

    assert_blames(await on_ranks(2, body, errors=True), MismatchError, [0, 1], "slots", "ring")


async def test_past_the_cap_all_ranks_use_messages_and_closing_gives_it_back(monkeypatch, caplog):
    async def total(group):
        await group.all_reduce(np.ones(1 << 16))  # long enough to ask for the slots at once
        pieces = await group.all_gather_v(np.ones(group.rank))
        return int(await group.all_reduce(np.array(len(pieces[1])))), group._comm.uses_slots

    async def body(group):
        first, second = [await group.new_group([0, 1], key="k") for _ in range(2)]
        outcomes = [await total(first), await total(second)]
        await first.close()
        return [*outcomes, await total(await group.new_group([0, 1], key="k"))]

    monkeypatch.setattr(slot_memory, "_budget", [None] * 24)
    with caplog.at_level(logging.WARNING):
        assert await on_ranks(2, body) == [[(2, True), (2, False), (2, True)]] * 2
    assert "uses no slots" in caplog.text


async def test_the_slots_can_be_asked_for_by_name_where_there_are_any():
    async def body(group):
        name = group.algorithm_for("all_reduce", 8)
        with pytest.raises(ValueError, match="no algorithm 'slots'"):
            await group.all_reduce(np.ones(1), algorithm="slots", key="k")
        return name, int(await group.all_reduce(np.array(1), algorithm=name))

    assert await on_ranks(2, body) == [("slots", 2)] * 2
    assert await on_ranks(2, body, backend="tcp") == [("recursive_doubling", 2)] * 2
