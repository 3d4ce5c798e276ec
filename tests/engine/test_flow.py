"""Credit, RTS and CTS, and the outbox's blocks, between real processes."""

import asyncio
import time
from collections import Counter

import numpy as np
import pytest

from ringcomm import AbortedError, MismatchError, PeerLostError
from ringcomm.engine import Fault
from ringcomm.engine.dispatch import Dispatcher
from ringcomm.engine.matching import Matching
from ringcomm.testing import local_groups
from ringcomm.transport import frames
from ringcomm.transport.shared import _RETURNED
from tests.engine.probes import SEGMENT, assert_books_balance, inputs, midway, show_books, watch
from tests.processes import (
    MODES,
    Job,
    assert_blames,
    die,
    done,
    failure,
    hear,
    opposite_modes,
    shared_modes,
)
from tests.ranks import config, each

FLOATS = SEGMENT // 4


async def all_reduces(group, xs):
    x, total = xs[group.rank], xs.sum(0)
    for algorithm in "ring", "tree", "recursive_doubling":
        assert np.array_equal(await done(group.all_reduce(x.copy(), algorithm=algorithm)), total)
    fused = await done(group.all_reduce([x.copy(), x[:9].copy(), x.astype(np.int64)]))
    assert all(map(np.array_equal, fused, [total, total[:9], total]))


async def collectives(group, xs):
    """Uneven sizes and a custom op each build their schedules in their own way."""
    rank, size, total = group.rank, group.world_size, xs.sum(0)
    x = xs[rank]
    assert np.array_equal(await done(group.all_reduce(x.copy(), lambda a, b: b)), xs[-1])
    assert np.array_equal(await done(group.broadcast(x.copy(), 1)), xs[1])
    assert np.array_equal(await done(group.all_gather(x, algorithm="star")), xs)
    assert np.array_equal(await done(group.reduce_scatter(x)), np.array_split(total, size)[rank])
    uneven = [row[: len(row) * n // (size - 1)] for n, row in enumerate(xs)]
    assert all(map(np.array_equal, await done(group.all_gather_v(uneven[rank], key="a")), uneven))
    piece = await done(group.scatter(None if rank else uneven, algorithm="tree"))
    assert np.array_equal(piece, uneven[rank])
    swapped = await done(group.all_to_all([x[: len(each) // (1 + rank)] for each in uneven]))
    expected = [row[: len(uneven[rank]) // (1 + n)] for n, row in enumerate(xs)]
    assert all(map(np.array_equal, swapped, expected))


@shared_modes
@pytest.mark.parametrize("size", [3, 4])
def test_ranks_that_are_late_and_differ_in_settings_hold_no_more_than_the_limit(mode, size):
    async def body(group, line):
        most, rng = Counter(), np.random.default_rng(group.rank)

        def note(matching, key, header, payload):
            held = [each for call in matching.unexpected.values() for each in call.items()]
            total = len(payload) + sum(len(data) for k, (_, data) in held if k[1] == key[1])
            most[key[1]] = max(most[key[1]], total)

        watch(Matching, "hold", note)
        midway(lambda: rng.random() < 0.1 and time.sleep(0.001))
        for seed in range(2):
            time.sleep(0.05 * (group.rank == seed))
            await collectives(group, inputs(seed, size, 25 * FLOATS + seed))
        await all_reduces(group, inputs(2, size, 25 * FLOATS))
        show_books(group, line)
        return max(most.values(), default=0)

    with Job(mode, early_limit=8 * SEGMENT) as job:
        ranks = []
        for rank in range(size):  # the smallest segment holds for all; the streams may differ
            streams = {"tcp_streams": str(1 + rank)}
            job.config.update(segment_size=SEGMENT * (1 + rank), parameters=streams)
            ranks.append(job.join(body, rank=rank, world_size=size))
        assert_books_balance(job, ranks)
        assert SEGMENT < max(hear(ranks)) <= 8 * SEGMENT


@opposite_modes
def test_a_peer_that_is_killed_while_others_wait_for_it_is_named(mode):
    async def body(group, line):
        await done(group.barrier())
        if group.rank == 1:
            midway(die)
        return await failure(group.reduce_scatter, np.ones(200 * FLOATS, np.float32))

    with Job(mode, segment_size=SEGMENT) as job:
        first, victim, last = job.ranks(3, body)
        assert_blames(hear([first, last]), PeerLostError, [1])
        victim.assert_killed()


@pytest.mark.parametrize("mode", MODES[::2], ids=str)
@pytest.mark.parametrize("cause", ["cancelled", "mismatch"])
@pytest.mark.usefixtures("patient")
def test_a_failed_group_leaves_no_rts_and_loses_no_credit(mode, cause):
    async def body(group, line):
        doomed, odd = await group.new_group([0, 1, 2]), group.rank == 1
        x = np.ones(2000 * FLOATS + (odd and cause == "mismatch"), np.float32)
        task = asyncio.create_task(failure(doomed.reduce_scatter, x, algorithm="ring"))

        def cancel():
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)

        if odd:
            midway(cancel)
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        await collectives(group, inputs(0, 3, 5 * FLOATS))
        show_books(group, line)
        return outcome

    with Job(mode, segment_size=SEGMENT) as job:
        assert_books_balance(job, ranks := job.ranks(3, body))
        assert_blames(hear(ranks)[::2], MismatchError if cause == "mismatch" else AbortedError, [1])


@pytest.mark.parametrize("leaver", [1, 2])
async def test_a_call_that_finds_a_peer_gone_keeps_no_rts_for_the_others(leaver):
    async with local_groups(3, config=config(early_limit=0)) as groups:
        await each(groups, lambda group: group.all_to_all(np.ones((3, 1))))
        await groups[leaver].close()
        peers = groups[0]._comm.peers
        while not peers[leaver].gone:
            await asyncio.sleep(0.001)
        error = await failure(groups[0].broadcast, np.ones(FLOATS), algorithm="linear")
        assert_blames([error], PeerLostError, [leaver])
        assert not any(peer._awaiting_cts for peer in peers.values())


async def test_a_group_that_fails_before_this_rank_has_opened_it_keeps_no_frame():
    async with local_groups(2, config=config()) as groups:
        await each(groups, lambda group: group.barrier())
        engine, unopened = groups[0]._generation.engine, 12345
        with engine.progress.lock:
            peer = engine.connection(1)
            header = frames.RTS, 0, 0, unopened, 1, 0, 0, 0, 0
            Dispatcher(engine, peer).deliver(peer.links[0], header, memoryview(b""), False)
            assert engine.find(unopened).matching.unexpected
            engine.find(unopened).fail(Fault("aborted", (1,), "rank 1 cancelled"))
            assert not engine.find(unopened).matching.unexpected


@opposite_modes
@pytest.mark.parametrize(("size", "segment"), [(2, 4 << 20), (3, 1 << 20), (3, 200_000)])
def test_credit_and_blocks_are_all_back_after_traffic_both_ways(mode, size, segment):
    async def body(group, line):
        seen, rng = set(), np.random.default_rng(size)

        def note(dispatcher, link, header, payload, atomic):
            if header[7] and header[0] != frames.CREDIT:
                seen.add("credit in passing")
            if header[1] & _RETURNED:
                seen.add("blocks in passing")

        watch(Dispatcher, "deliver", note)
        right, left = (group.rank + 1) % size, (group.rank - 1) % size
        for seed, count in enumerate([*rng.integers(1, 1 << rng.integers(4, 19, 12)), 3 << 20]):
            xs = inputs(seed, size, count)
            await done(group.send(xs[group.rank, :100_000], right))
            total = await done(group.all_reduce(xs[group.rank].copy(), key="a"))
            assert np.array_equal(total, xs.sum(0))
            root = seed % size
            assert np.array_equal(
                await done(group.broadcast(xs[group.rank].copy(), root, key="b")), xs[root]
            )
            assert np.array_equal(await done(group.recv(left)), xs[left, :100_000])
        show_books(group, line)
        return seen

    with Job(mode, segment_size=segment, early_limit=8 << 20) as job:
        assert_books_balance(job, ranks := job.ranks(size, body))
        seen = set().union(*hear(ranks))
        assert "credit in passing" in seen
        assert mode.backend == "tcp" or segment < 1 << 20 or "blocks in passing" in seen


async def test_failing_many_calls_that_wait_for_credit_copies_no_payload():
    async with local_groups(2, config=config(early_limit=0)) as groups:
        await each(groups, lambda group: group.barrier())
        x, waiting = np.ones(200_000, np.float32), groups[0]._comm.peers[1]._awaiting_cts
        calls = [failure(groups[0].broadcast, x, key=str(n)) for n in range(50)]
        calls = [asyncio.create_task(call) for call in calls]
        while len(waiting) < len(calls):
            await asyncio.sleep(0.001)
        queued = [frame for frame, _ in waiting.values()]
        calls[0].cancel()
        assert_blames(await asyncio.gather(*calls[1:]), AbortedError, [0])
        assert sum(len(frame.payload) for frame in queued) < x.nbytes
