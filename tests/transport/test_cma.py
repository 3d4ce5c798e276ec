"""Large arrays that are read straight out of a neighbour's memory, between real processes."""

import asyncio
import ctypes
import errno
import itertools
import logging
import os
from collections import Counter

import numpy as np
import pytest

from ringcomm import AbortedError, PeerLostError, ProtocolError
from ringcomm.algorithms.selection import choose
from ringcomm.engine import SlotMemory
from ringcomm.engine.dispatch import Dispatcher
from ringcomm.support import memory
from ringcomm.testing import local_groups
from ringcomm.transport import cma, frames
from ringcomm.transport.cma import Descriptors
from ringcomm.transport.frames import Frame
from tests.engine.probes import (
    assert_books_balance,
    inputs,
    needs_single_copy,
    show_books,
    watch,
)
from tests.processes import (
    MODES,
    Job,
    assert_blames,
    die,
    done,
    failure,
    hear,
    shared_modes,
)
from tests.ranks import config, each

pytestmark = needs_single_copy
ONE_SEGMENT = 500_000
"""Floats that get one descriptor. A broadcast needs a key for that, or it runs in the slots."""


def count_kinds():
    heard = Counter()
    watch(Dispatcher, "deliver", lambda _, link, frame, placed: heard.update([frame.kind]))
    return heard


GUARD, PAYLOAD = range(2)
"""The reads that use a descriptor."""


def before_read(number, action):
    """Call `action` when this rank has its first descriptor, and is about to make that read."""
    reads = itertools.count()
    watch(memory, "read_process", lambda *_: next(reads) == number and action())


async def moves(group):
    """In the slots, and then as messages."""
    rank, size = group.rank, group.world_size
    xs = inputs(size, size, 2_500_003)
    pieces = [row[: len(row) * n // (size - 1)] for n, row in enumerate(xs)]
    for key in None, "k":
        assert np.array_equal(await done(group.broadcast(xs[rank].copy(), 1, key=key)), xs[1])
        assert np.array_equal(await done(group.all_gather(xs[rank], key=key)), xs)
        mine = await done(group.scatter(None if rank else pieces, key=key))
        assert np.array_equal(mine, pieces[rank])
        gathered = await done(group.gather_v(pieces[rank], key=key))
        assert rank or all(map(np.array_equal, gathered, pieces))
        swapped = await done(group.all_to_all([xs[rank] + n for n in range(size)], key=key))
        assert np.array_equal(swapped, xs + rank)


@shared_modes
@pytest.mark.parametrize("size", [2, 3])
def test_large_moves_are_read_where_they_lie(mode, size):
    async def body(group, line):
        heard = count_kinds()
        await moves(group)
        show_books(group, line)
        return heard

    with Job(mode) as job:
        assert_books_balance(job, ranks := job.ranks(size, body))
        for heard in hear(ranks):
            assert heard[frames.FIN] > 5
            assert not heard[frames.DATA]


@pytest.mark.parametrize("length", [100_000, 400_000])
@pytest.mark.parametrize("failing", [None, 0, 5])
async def test_the_slots_read_long_pieces_or_else_all_send_them(failing, length, monkeypatch):
    xs, read, original = inputs(0, 9, length).reshape(3, 3, -1), [], memory.read_process

    def read_process(pid, parts):
        read.append(parts[0][2])
        return len(read) - 1 != failing and original(pid, parts)

    async def body(group):
        await group.all_to_all(xs[group.rank], out=(out := np.zeros_like(xs[0])))
        assert np.array_equal(out, xs[:, group.rank])
        return group.stats()["operations"]["all_to_all"]["bytes_received"]

    async with local_groups(3, config=config()) as groups:
        await each(groups, lambda group: group.barrier())
        monkeypatch.setattr(memory, "read_process", read_process)
        assert await each(groups, body) == [2 * xs[0, 0].nbytes] * 3
    assert read in ([xs[0, 0].nbytes] * count for count in (6, 6 if failing is None else 5))


@pytest.mark.parametrize("late", [False, True])
def test_a_piece_that_is_reused_after_a_cancellation_never_becomes_a_result(late):
    """The sender is cancelled before the reader looks whether it may read, or else just after."""

    async def body(group, line):
        await group.barrier()
        pieces, out = np.ones((2, ONE_SEGMENT), np.float32), np.zeros(ONE_SEGMENT, np.float32)
        if group.rank:
            where = (memory, "read_process") if late else (SlotMemory, "read")
            watch(*where, lambda *_: (line.say(), line.hear()))
            return await failure(group.scatter, None, out=out), out.any()
        call = asyncio.create_task(group.scatter(pieces, out=out))
        await asyncio.to_thread(line.hear)
        call.cancel()
        await asyncio.wait([call])
        pieces[:] = -1
        return line.say()

    with Job(MODES[2]) as job:
        sender, reader = job.ranks(2, body)
        for rank, following in (reader, sender), (sender, reader):
            rank.hear()
            following.say()
        outcome, was_read = reader.hear()
        assert_blames([outcome], AbortedError, [0])
        assert was_read == late


@pytest.mark.parametrize("reason", ["setting", "yama", "filter"])
def test_one_rank_that_cannot_read_keeps_all_to_the_outbox(reason, tmp_path, monkeypatch):
    async def body(group, line):
        heard = count_kinds()
        await moves(group)
        return heard[frames.RTS]

    def barred(*_):
        ctypes.set_errno(errno.ENOSYS)
        return -1

    with Job(MODES[3]) as job:
        first = job.join(body, rank=0, world_size=2)
        if reason == "setting":
            job.config.single_copy = False
        elif reason == "yama":
            (scope := tmp_path / "ptrace_scope").write_text("1\n")
            monkeypatch.setattr(memory, "_YAMA", scope)
        else:
            monkeypatch.setattr(memory, "_process_vm_readv", lambda: barred)
        assert hear([first, job.join(body, rank=1, world_size=2)]) == [0, 0]


def test_when_the_kernel_refuses_after_all_the_data_is_sent_and_that_is_logged_once():
    async def body(group, line):
        await moves(group)
        heard, warnings, user = count_kinds(), [], os.geteuid()
        logging.getLogger("ringcomm").addFilter(warnings.append)
        os.seteuid(user or 65534)  # root may read any process
        ctypes.CDLL(None).prctl(4, *map(ctypes.c_ulong, (0, 0, 0, 0)))  # PR_SET_DUMPABLE
        await done(group.barrier())
        heard.clear()
        await moves(group)
        os.seteuid(user)
        show_books(group, line)
        return heard, [record.getMessage() for record in warnings]

    with Job(MODES[3]) as job:
        assert_books_balance(job, ranks := job.ranks(2, body))
        for heard, (warning,) in hear(ranks):
            assert heard[frames.DATA] > 5
            assert not heard[frames.FIN]
            assert "single_copy=False" in warning


@pytest.mark.parametrize("victim", ["this", "another"])
@pytest.mark.parametrize("read", [GUARD, PAYLOAD])
def test_an_array_that_is_reused_after_a_cancellation_is_never_taken_for_the_payload(victim, read):
    """The reader has its descriptor before the cancellation, and cannot hear of it as it reads."""

    async def body(group, line):
        other, x = await group.new_group([0, 1]), np.full(ONE_SEGMENT, 1 - group.rank, np.float32)
        if group.rank:
            before_read(read, lambda: (line.say(), line.hear()))
            heard = count_kinds()
            (outcome,) = await asyncio.gather(group.broadcast(x, key="k"), return_exceptions=True)
            return outcome, heard[frames.DATA], x.any()
        calls = {"this": asyncio.create_task(group.broadcast(x, key="k"))}
        if victim == "another":
            calls[victim] = asyncio.create_task(other.broadcast(x := x.copy(), key="k"))
        await asyncio.to_thread(line.hear)
        calls[victim].cancel()
        await asyncio.wait([calls[victim]])
        x[:] = -1
        line.say()
        await asyncio.wait(calls.values())
        return None

    with Job(MODES[2]) as job:
        sender, reader = job.ranks(2, body)
        for rank, following in (reader, sender), (sender, reader):
            rank.hear()
            following.say()
        outcome, sent_after_all, was_read = reader.hear()
        if victim == "this":
            assert_blames([outcome], AbortedError, [0])
            assert was_read == (read == PAYLOAD)
        else:
            assert (outcome.min(), outcome.max(), sent_after_all) == (1, 1, 1)


@shared_modes
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_with_a_descriptor_outstanding_is_named(mode, victim):
    async def body(group, line):
        await done(group.barrier())
        if group.rank:
            before_read(PAYLOAD, die if victim else lambda: (line.say(), line.hear()))
        return await failure(group.broadcast, np.ones(ONE_SEGMENT, np.float32), key="k")

    with Job(mode) as job:
        sender, reader = ranks = job.ranks(2, body)
        if not victim:
            reader.hear()
            sender.kill()
            reader.say()
        assert_blames([ranks[1 - victim].hear()], PeerLostError, [victim])


async def test_failing_many_calls_copies_no_payload_and_revokes_once(monkeypatch):
    async with local_groups(2, config=config()) as groups:
        await each(groups, lambda group: group.barrier())
        x, copied = np.ones(ONE_SEGMENT, np.float32), []
        calls = [asyncio.create_task(failure(groups[0].broadcast, x, key="k")) for _ in range(50)]
        while len(groups[0]._comm.peers[1]._awaiting_cts) < len(calls):
            await asyncio.sleep(0.001)
        engine, copy_payload = groups[0]._generation.engine, Frame.copy_payload
        guard = engine.descriptors._guard[0]
        monkeypatch.setattr(
            Frame, "copy_payload", lambda f: (copied.append(len(f.payload)), copy_payload(f))
        )
        calls[0].cancel()
        assert_blames(await asyncio.gather(*calls[1:]), AbortedError, [0])
        assert sum(copied) < x.nbytes
        assert engine.descriptors._guard[0] == guard + 1


@pytest.mark.parametrize("single_copy", [True, False])
async def test_all_read_a_large_broadcast_from_its_root_if_they_can(single_copy):
    async with local_groups(3, config=config(single_copy=single_copy)) as (group, *_):
        topology = group._comm.topology
        assert choose("broadcast", topology, (1 << 20) - 1).name == "tree"
        assert (choose("broadcast", topology, 1 << 20).name == "linear") is single_copy


def test_a_descriptor_holds_until_it_is_revoked():
    descriptors, source, target = Descriptors(), np.arange(7), np.zeros(7, int)
    descriptor = descriptors.issue(source)
    assert cma.read(os.getpid(), descriptor, target)
    assert np.array_equal(target, source)
    descriptors.invalidate()
    assert not cma.read(os.getpid(), descriptor, target)
    assert cma.read(os.getpid(), descriptors.issue(source), target)


def test_a_bad_descriptor_writes_nothing():
    descriptor, room = Descriptors().issue(_source := np.arange(7)), np.zeros(7, int)
    for bad, target in (descriptor[:-1], room), (descriptor, room[:6]):
        with pytest.raises(ProtocolError, match="descriptor"):
            cma.read(os.getpid(), bad, target)
    assert not cma.read(os.getpid(), memoryview(bytes(8) + descriptor[8:]), room)
    assert not any(room)
