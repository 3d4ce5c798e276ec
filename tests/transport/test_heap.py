"""The memory of shared arrays: its reuse, forked children, and descriptors that do not arrive."""

import contextlib
import errno
import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ringcomm.support import memory, system
from ringcomm.support.gaps import Gaps
from ringcomm.transport.heap import Heap
from tests.ranks import on_ranks

pytestmark = pytest.mark.skipif(not memory.HAS_MEMFD, reason="shared memory needs Linux")


def test_ranges_never_overlap_and_gaps_are_joined():
    gaps, taken, choose = Gaps(), {}, random.Random(0)
    for _ in range(2000):
        if taken and choose.random() < 0.48:
            gaps.give(start := choose.choice([*taken]), taken.pop(start))
        else:
            start = gaps.take(size := choose.randint(1, 9))
            assert all(start + size <= at or at + n <= start for at, n in taken.items())
            taken[start] = size
    for each in taken.items():
        gaps.give(*each)
    assert gaps.take(10**6) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_array_lasts_as_long_as_a_forked_child_and_no_longer():
    heap, (reader, writer) = Heap(), os.pipe()
    x = heap.allocate(100_000)
    x[:] = 7
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(set(x) != {7})
    del x
    heap.allocate(50_000)[:] = 1
    os.write(writer, b"!")
    status, deadline = os.waitpid(child, 0)[1], time.monotonic() + 10
    while (blocks := os.fstat(heap.fd).st_blocks) and time.monotonic() < deadline:
        time.sleep(0.01)
    while (offset := heap.offset_of(heap.allocate(100_000))) and time.monotonic() < deadline:
        time.sleep(0.01)  # the range is given back just after its pages
    for fd in reader, writer:
        os.close(fd)
    heap.close()
    assert (status, blocks, offset) == (0, 0, 0)


async def test_an_impossible_array_is_refused():
    async def body(group):
        for shape in 1 << 44, 1 << 70, (0, 1 << 62, 1 << 62), (1,) * 70:
            with pytest.raises(ValueError, match=r"more than this machine has|too big|dimension"):
                await group.empty(shape)
        return await group.all_reduce(1)

    assert await on_ranks(2, body) == [2, 2]


@pytest.mark.parametrize("fault", ["refused", "dropped"])
@pytest.mark.parametrize("nth", range(5), ids=["link", "link back", "slots", "heap", "heap back"])
async def test_a_descriptor_that_does_not_arrive_only_costs_speed(monkeypatch, fault, nth):
    send, count = system.send_descriptors, iter(range(100))

    def unreliable(sock, data, fds):
        if next(count) != nth:
            return send(sock, data, fds)
        if fault == "refused":
            raise OSError(errno.ETOOMANYREFS, "Too many references")
        return sock.send(data)  # all that a receiver with no free number gets

    async def body(group):
        x = await group.empty(400_000)
        x[:] = 1
        await group.all_reduce(x)
        pieces = await group.all_to_all(np.split(x, 2))
        return set(np.concatenate(pieces)), group.transport_to(1 - group.rank)

    monkeypatch.setattr(system, "send_descriptors", unreliable)
    assert await on_ranks(2, body) == [({2}, "tcp" if nth < 2 else "shm")] * 2
    assert next(count) > nth


def test_ctrl_c_during_the_system_call_leaves_nothing_mapped(monkeypatch):
    def interrupted(*arguments, call=memory._libc().mmap):  # noqa: B008
        call(*arguments)
        raise KeyboardInterrupt

    def mappings():
        return Path("/proc/self/maps").read_text().count("/memfd:")

    heap, before = Heap(), mappings()
    monkeypatch.setattr(memory._libc(), "mmap", interrupted)
    with contextlib.closing(heap), contextlib.suppress(KeyboardInterrupt):
        heap.allocate(1 << 20)
    assert mappings() <= before


def test_an_array_is_no_longer_shared_once_it_is_gone_though_no_finalizer_ran(monkeypatch):
    """None runs late in the interpreter's exit, and malloc may reuse the addresses."""
    monkeypatch.setattr(memory, "_free", lambda *arguments: None)
    with contextlib.closing(Heap()) as heap:
        array = heap.allocate(1 << 20)
        there = SimpleNamespace(__array_interface__=array.__array_interface__)
        before = heap.offset_of(np.asarray(there))
        del array
        after = heap.offset_of(np.asarray(there))
    assert (before, after) == (0, None)
