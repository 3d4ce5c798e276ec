"""Large arrays that are read straight out of a neighbour's memory, between real processes."""

import asyncio
import ctypes
import errno
import logging
import os

import numpy as np
import pytest

from ringcomm import AbortedError, PeerLostError, ProtocolError
from ringcomm.engine.slots.memory import SlotMemory
from ringcomm.support import memory
from ringcomm.testing import local_groups
from ringcomm.transport import cma
from ringcomm.transport.cma import Descriptors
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
"""Floats that are too many for a slot, and that one read takes."""


@pytest.fixture(autouse=True)
def _for_every_long_piece(monkeypatch):
    monkeypatch.setattr("ringcomm.engine.slots.pieces._CMA_FROM", 0)


def count_reads():
    reads = []
    watch(memory, "read_process", lambda _, parts: reads.append(parts[0][2]))
    return reads


async def moves(group):
    rank, size = group.rank, group.world_size
    xs = inputs(size, size, 1_500_003)
    pieces = [row[: len(row) * n // (size - 1)] for n, row in enumerate(xs)]
    assert np.array_equal(await done(group.scatter(None if rank else pieces)), pieces[rank])
    gathered = await done(group.gather_v(pieces[rank]))
    assert rank or all(map(np.array_equal, gathered, pieces))
    assert all(map(np.array_equal, await done(group.all_gather_v(pieces[rank])), pieces))
    swapped = await done(group.all_to_all([xs[rank] + n for n in range(size)]))
    assert np.array_equal(swapped, xs + rank)


@shared_modes
@pytest.mark.parametrize("size", [2, 3])
def test_large_moves_are_read_where_they_lie(mode, size):
    async def body(group, line):
        await done(group.barrier())
        reads = count_reads()
        await moves(group)
        read = sum(reads)
        received = sum(peer["bytes_received"] for peer in group.stats()["peers"].values())
        show_books(group, line)
        return read / received

    with Job(mode) as job:
        assert_books_balance(job, ranks := job.ranks(size, body))
        assert hear(ranks) == pytest.approx([1] * size, abs=0.001)


@pytest.mark.parametrize("length", [300_000, 500_000])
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
def test_one_rank_that_cannot_read_keeps_all_to_the_slots(reason, tmp_path, monkeypatch):
    async def body(group, line):
        await done(group.barrier())
        reads = count_reads()
        await moves(group)
        return len(reads)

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
        reads, warnings, user = count_reads(), [], os.geteuid()
        logging.getLogger("ringcomm").addFilter(warnings.append)
        os.seteuid(user or 65534)  # root may read any process
        ctypes.CDLL(None).prctl(4, *map(ctypes.c_ulong, (0, 0, 0, 0)))  # PR_SET_DUMPABLE
        await done(group.barrier())
        await moves(group)
        os.seteuid(user)
        show_books(group, line)
        return len(reads), [record.getMessage() for record in warnings]

    with Job(MODES[3]) as job:
        assert_books_balance(job, ranks := job.ranks(2, body))
        for reads, (warning,) in hear(ranks):
            assert reads == 1
            assert "single_copy=False" in warning


@shared_modes
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_with_a_descriptor_outstanding_is_named(mode, victim):
    async def body(group, line):
        await done(group.barrier())
        if group.rank:
            watch(memory, "read_process", lambda *_: die() if victim else (line.say(), line.hear()))
        return await failure(group.scatter, np.ones((2, ONE_SEGMENT), np.float32))

    with Job(mode) as job:
        sender, reader = ranks = job.ranks(2, body)
        if not victim:
            reader.hear()
            sender.kill()
            reader.say()
        assert_blames([ranks[1 - victim].hear()], PeerLostError, [victim])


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
