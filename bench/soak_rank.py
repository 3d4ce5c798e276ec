"""The processes of the soak: its server, and ranks that check every result against numpy."""

import asyncio
import gc
import inspect
import json
import os
import threading
import time
import traceback
import zlib

import numpy as np
import psutil
import uvloop

import ringcomm
import ringcomm.sync

STOP, DISAGREE = 0, 1
"""Offsets of the flags in the memory that the soak shares with its processes."""


def run(pipe, flags, role, *arguments):
    """Be a forked process, from start to exit."""

    def report(*fields):  # short enough to be written whole
        os.write(pipe, json.dumps([os.getpid(), time.monotonic(), *fields]).encode() + b"\n")

    try:
        uvloop.new_event_loop().close()  # libuv keeps a pipe from then on
        before = resources()
        asyncio.run(role(report, flags, *arguments))
        gc.collect()
        assert resources() == before, f"(descriptors, threads) went from {before} to {resources()}"
        report("ended")
    except BaseException:
        report("failed", traceback.format_exc()[-3000:])
    finally:
        os._exit(0)


def resources():
    return psutil.Process().num_fds(), threading.active_count()


async def server(report, flags):
    parent = os.getppid()
    with ringcomm.RendezvousServer() as running:
        report("serving", running.address)
        while flags[STOP] < 2 and os.getppid() == parent:
            await asyncio.sleep(0.05)


async def done(result):
    """Lets the same code drive a blocking group."""
    return await result if inspect.isawaitable(result) else result


async def rank(report, flags, address, settings, blocking, identity):
    connect = ringcomm.sync.connect if blocking else ringcomm.connect
    worker, group = Worker(report, flags, None if identity.get("late") else (0, 0)), None
    try:
        group = await done(connect(address, config=ringcomm.BackendConfig(**settings), **identity))
        while await worker.work(group):
            group = await done(group.regroup())
    except ringcomm.RendezvousError as error:
        if "evicted" not in str(error):
            raise
        report("evicted")
    if group:
        await done(group.close())


class Worker:
    def __init__(self, report, flags, state):
        self.report, self.flags = report, flags
        self.state = state
        """The number of steps, and a checksum of them. `None` until a newcomer is given it."""

    async def work(self, group):
        """Take steps for as long as this generation lasts. False if it is the last."""
        self.report("joined", group.generation, group.rank)
        try:
            states = set(await done(group.all_gather_object(self.state))) - {None}
            self.report("gathered", group.generation, psutil.Process().memory_info().rss >> 20)
            assert len(states) == 1, f"a step was committed by only some: {states}"
            (self.state,) = states
            while True:
                status = np.array([group.waiting, self.flags[STOP], self.flags[DISAGREE]])
                waiting, stop, disagree = await done(group.all_reduce(status, "max"))
                if disagree:
                    self.flags[DISAGREE] = 0
                    await done(group.broadcast(status, (group.rank + 1) % group.world_size))
                if waiting or stop:
                    return not stop
                await self.step(group)
        except ringcomm.CommunicationError as error:
            self.report(
                "error", group.generation, type(error).__name__, error.ranks, str(error)[:500]
            )
            return True

    async def step(self, group):
        step, checksum = self.state
        total = await mixed_collectives(group, step)
        await done(group.commit())
        self.state = step + 1, zlib.crc32(total, checksum)
        self.report("committed", group.generation, *self.state, group.world_size)


async def mixed_collectives(group, step):
    """A random operation of a random size, then an all-reduce, whose result this returns."""
    random, me, size = np.random.default_rng(step), group.rank, group.world_size
    count, root = int(2 ** random.uniform(0, 16)), int(random.integers(size))
    base = random.integers(1 << 20, size=count)
    of = [base * (rank + 1) + group.generation for rank in range(size)]
    total, x = sum(of), of[me].copy()
    match random.integers(7):
        case 0:
            got, wanted = await done(group.broadcast(x, root)), of[root]
        case 1:
            got, wanted = await done(group.all_gather(x)), of
        case 2:
            got, wanted = await done(group.reduce_scatter(x)), np.array_split(total, size)[me]
        case 3:
            got = await done(group.all_to_all([x + rank for rank in range(size)]))
            wanted = [each + me for each in of]
        case 4:
            got, wanted = await done(group.scan(x)), sum(of[: me + 1])
        case 5:
            await done(group.send(x, (me + 1) % size))
            got, wanted = await done(group.recv((me - 1) % size)), of[me - 1]
        case _:
            half = await done(group.split(me % 2))
            got, wanted = await half_sum(half, x), sum(of[me % 2 :: 2])
    assert np.array_equal(got, wanted), f"step {step} gave a wrong result"
    assert np.array_equal(await done(group.all_reduce(of[me])), total), f"step {step}: a wrong sum"
    return total


async def half_sum(half, x):
    try:
        return await done(half.all_reduce(x))
    except ringcomm.CommunicationError as error:
        error.ranks = [half.ranks[rank] for rank in error.ranks]
        raise
