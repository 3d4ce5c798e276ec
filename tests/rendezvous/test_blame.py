"""Every rank names the true cause. The culprit is mostly rank 2, no neighbour of 0 in a ring."""

import asyncio
import logging
import os
import signal
import time

import numpy as np
import pytest

from ringcomm import (
    AbortedError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    RendezvousError,
)
from ringcomm.rendezvous import monitor
from tests.processes import (
    HEARTBEAT,
    MODES,
    Job,
    assert_blames,
    die,
    done,
    every_mode,
    failure,
    hear,
    opposite_modes,
    release,
)

hosted_or_not = pytest.mark.parametrize(("hosted", "victim"), [(False, 2), (True, 0)])


def without(ranks, victim):
    return ranks[:victim] + ranks[victim + 1 :]


async def reduce_until_it_fails(group, line):
    x = np.zeros(400_000)
    await done(group.all_reduce(x, algorithm="ring"))
    line.say()

    async def forever():
        while True:
            await done(group.all_reduce(x, algorithm="ring"))

    first = await failure(forever)
    assert str(await failure(group.barrier)) == str(first)
    return first


@every_mode
@hosted_or_not
def test_a_rank_is_killed_in_the_middle_of_a_transfer(mode, hosted, victim):
    with Job(mode, hosted=hosted) as job:
        ranks = job.ranks(5, reduce_until_it_fails)
        hear(ranks)
        ranks[victim].kill()
        assert_blames(hear(without(ranks, victim)), PeerLostError, [victim], f"rank {victim} ")


@every_mode
@hosted_or_not
def test_a_rank_dies_before_anyone_has_a_link_to_it(mode, hosted, victim):
    async def body(group, line):
        line.say()
        line.hear()
        return await failure(group.recv_any)

    with Job(mode, hosted=hosted) as job:
        ranks = job.ranks(3, body)
        hear(ranks)
        ranks[victim].kill()
        release(without(ranks, victim))
        assert_blames(hear(without(ranks, victim)), PeerLostError, [victim])


@every_mode
@hosted_or_not
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_does_not_hide_its_parents_death(mode, hosted, victim):
    async def body(group, line):
        await done(group.commit())
        await done(group.all_to_all([np.ones(1)] * 3))
        if group.rank != victim:
            line.say()
            return await failure(group.barrier)
        if not (child := os.fork()):
            time.sleep(100)
            os._exit(0)
        line.say(child)
        time.sleep(100)
        return None

    # No heartbeat is missed within the test's time limit: only the closed sockets can tell.
    with Job(mode, hosted=hosted, heartbeat_timeout=100) as job:
        ranks = job.ranks(3, body)
        child = hear(ranks)[victim]
        job.callback(os.kill, child, signal.SIGKILL)
        ranks[victim].kill()
        assert_blames(hear(without(ranks, victim)), PeerLostError, [victim])
        os.kill(child, 0)


@pytest.mark.parametrize(
    ("mode", "hosted", "victim"),
    [(MODES[0], False, 2), (MODES[1], True, 0), (MODES[2], True, 0), (MODES[3], False, 2)],
    ids=str,
)
def test_a_rank_is_frozen(mode, hosted, victim):
    with Job(mode, hosted=hosted, heartbeat_timeout=HEARTBEAT) as job:
        ranks = job.ranks(4, reduce_until_it_fails)
        hear(ranks)
        ranks[victim].freeze()
        assert_blames(hear(without(ranks, victim)), PeerLostError, [victim], f"{HEARTBEAT} s")
        ranks[victim].wake()
        assert_blames([ranks[victim].hear()], PeerLostError, [victim])


@opposite_modes
@pytest.mark.usefixtures("patient")
def test_a_busy_rank_is_no_error_and_one_warning_names_it(mode):
    async def body(group, line):
        warnings = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: (warnings.append(record.getMessage()), line.say())
        logging.getLogger("ringcomm").addHandler(handler)
        await done(group.commit())
        monitor.WARN_AFTER = 1.0
        while group.rank == 2 and not line.pipe.poll():
            sum(range(1_000_000))  # its loop is blocked, and it competes for the interpreter
        x = await done(group.all_reduce(np.ones(9), algorithm="ring"))
        return x[0], warnings

    with Job(mode, heartbeat_timeout=HEARTBEAT) as job:
        ranks = job.ranks(4, body)
        hear(without(ranks, 2))
        time.sleep(HEARTBEAT + 0.3)  # also long enough for a second look at the stall
        ranks[2].say()
        results = hear(ranks)
    assert results[2] == (4, [])
    for total, (warning,) in without(results, 2):
        assert total == 4
        assert "for rank 2 in all_reduce(" in warning
        assert f"{__file__}:" in warning


@every_mode
@pytest.mark.usefixtures("patient")
def test_a_rank_never_makes_the_call(mode):
    async def body(group, line):
        await done(group.broadcast(np.ones(3)))
        await done(group.commit())
        if group.rank == 2:
            line.hear()
        return await failure(group.all_reduce, np.ones(9), algorithm="ring", timeout=2)

    with Job(mode) as job:
        ranks = job.ranks(5, body)
        errors = hear(without(ranks, 2))
        ranks[2].say()
        errors.append(ranks[2].hear())
    assert_blames(errors, CollectiveTimeoutError, [2], "rank 2 in all_reduce(", "last was commit()")


@pytest.mark.usefixtures("patient")
def test_a_rank_that_is_only_held_up_by_the_culprit_is_not_blamed():
    async def body(group, line):
        pair = await group.new_group([1, 2])
        await group.commit()
        if group.rank == 0:
            return await failure(group.barrier, timeout=2)
        return await pair.barrier() if group.rank == 1 else line.hear()

    with Job() as job:
        error = job.ranks(3, body)[0].hear()
    assert_blames([error], CollectiveTimeoutError, [2], "rank 1 has not made the call: it has been")


@every_mode
@pytest.mark.usefixtures("patient")
def test_ranks_that_wait_for_different_roots_get_a_table_of_calls(mode):
    async def body(group, line):
        await done(group.commit())
        try:
            await done(group.broadcast(np.ones(2), root=(group.rank + 1) % 3))
        except MismatchError as error:
            return error, error.__traceback__.tb_lineno

    with Job(mode) as job:
        errors, lines = zip(*hear(job.ranks(3, body)), strict=True)
    assert_blames(errors, MismatchError, [0, 1, 2])
    for rank, row in enumerate(str(errors[0]).splitlines()[1:]):
        assert row.startswith(f"  rank {rank}: broadcast(")
        assert f"root={(rank + 1) % 3}" in row
        assert row.endswith(f"{__file__}:{lines[rank]}")
    assert rank == 2


@every_mode
@pytest.mark.usefixtures("patient")
def test_the_odd_call_is_blamed_and_a_rank_that_has_finished_learns_at_its_next(mode):
    async def body(group, line):
        if group.rank == 2:
            line.hear()
            return await failure(group.broadcast, np.ones(3), algorithm="linear")
        await done(group.broadcast(np.ones(2), algorithm="linear"))
        line.say()
        line.hear()
        return await failure(group.barrier)

    with Job(mode) as job:
        ranks = job.ranks(3, body)
        hear(ranks[:2])
        ranks[2].say()
        errors = [ranks[2].hear()]
        release(ranks[:2])
        assert_blames(errors + hear(ranks[:2]), MismatchError, [2], "float64[2]", "float64[3]")


@every_mode
def test_a_rank_cancels_a_collective(mode):
    async def body(group, line):
        await done(group.commit())
        if group.rank == 2 and mode.blocking:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                group.barrier()
        elif group.rank == 2:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(group.barrier(), 0.1)
        elif group.rank == 3:
            line.hear()
        return await failure(group.barrier)

    with Job(mode) as job:
        ranks = job.ranks(4, body)
        errors = hear(ranks[:3])
        ranks[3].say()
        errors.append(ranks[3].hear())
    reason = "KeyboardInterrupt" if mode.blocking else "cancelled barrier("
    assert_blames(errors, AbortedError, [2], "rank 2 ", reason)


@every_mode
@hosted_or_not
def test_a_rank_leaves_by_an_exception(mode, hosted, victim):
    async def body(group, line):
        line.say()
        line.hear()
        if group.rank == victim:
            raise KeyError("no such \x1b[2Jbatch")
        return await failure(group.recv_any)

    with Job(mode, hosted=hosted) as job:
        ranks = job.ranks(3, body)
        hear(ranks)
        release(ranks)
        errors = hear(without(ranks, victim))
    assert_blames(errors, AbortedError, [victim], "KeyError", "no such \\x1b[2Jbatch")


@every_mode
@pytest.mark.usefixtures("patient")
def test_a_rank_that_leaves_while_it_is_needed_is_named(mode):
    async def body(group, line):
        if group.rank != 2:
            return await failure(group.all_reduce, np.ones(9), algorithm="ring")
        return None

    with Job(mode) as job:
        assert_blames(without(hear(job.ranks(5, body)), 2), PeerLostError, [2], "has left")


@opposite_modes
def test_only_groups_that_hold_the_lost_rank_fail_and_in_their_own_numbering(mode):
    async def body(group, line):
        spared = await done(group.new_group([0, 1]))
        struck = await done(group.new_group([3, 1, 2]))
        await done(group.commit())
        if group.rank == 3:
            die()
        assert (await failure(group.barrier)).ranks == [3]
        total = spared and (await done(spared.all_reduce(np.ones(1))))[0]
        return total, struck and await failure(struck.barrier)

    with Job(mode) as job:
        ranks = job.ranks(4, body)
        totals, errors = zip(*hear(ranks[:3]), strict=True)
        ranks[3].assert_killed()
    assert totals == (2, 2, None)
    assert_blames(errors[1:], PeerLostError, [0], "rank 0 (rank 3 of the job)")


def test_a_wait_for_a_key_ends_when_a_rank_is_lost():
    async def body(group, line):
        reader = asyncio.create_task(failure(group.store.get, "never set"))
        for _ in range(2):
            await group.store.add("so the server has the request")
        line.say()
        return await reader

    with Job(MODES[0]) as job:
        ranks = job.ranks(2, body)
        hear(ranks)
        ranks[1].kill()
        assert_blames([ranks[0].hear()], PeerLostError, [1], "never set")


@pytest.mark.parametrize(
    ("mode", "fault"), [*((mode, "kill") for mode in MODES), (MODES[3], "freeze")], ids=str
)
def test_collectives_go_on_without_the_server_and_still_name_a_lost_rank(mode, fault):
    async def body(group, line):
        line.say()
        line.hear()
        needy = [await failure(group.store.get, "k"), await failure(group.commit)]
        needy.append(await failure(group.regroup))
        assert [type(error) for error in needy] == [RendezvousError] * 3
        pair = await done(group.split(group.rank // 2))
        assert (await done(pair.all_reduce(np.ones(1))))[0] == 2
        return await reduce_until_it_fails(group, line)

    with Job(mode, heartbeat_timeout=HEARTBEAT) as job:
        ranks = job.ranks(4, body)
        hear(ranks)
        getattr(job.server, fault)()
        release(ranks)
        hear(ranks)
        getattr(ranks[2], fault)()
        assert_blames(hear(without(ranks, 2)), PeerLostError, [2])
