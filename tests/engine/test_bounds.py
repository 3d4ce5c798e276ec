"""What a rank keeps is bounded, and no wait outlasts its partner."""

import asyncio
import contextlib
import gc
import itertools
import math
import sys
import threading
import tracemalloc
import weakref
from functools import partial

import numpy as np
import pytest

from ringcomm import (
    AbortedError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    Request,
    sync,
)
from ringcomm.engine import keys
from ringcomm.engine.plan_cache import Plans
from ringcomm.testing import Simulation, local_groups
from tests.processes import (
    HAS_GIL,
    Job,
    assert_blames,
    done,
    every_mode,
    failure,
    hear,
    opposite_modes,
)
from tests.ranks import config, each, on_ranks

LIMIT = 1 << 20


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_a_send_waits_only_while_the_limit_is_unreceived(backend):
    async def body(group):
        for size in LIMIT // 10, LIMIT * 95 // 100:
            if not group.rank:
                await group.send(np.ones(size, np.uint8), 1, timeout=10)
            await group.commit()
            if group.rank:
                assert (await group.recv(0)).sum() == size

    await on_ranks(2, body, backend=backend, early_limit=LIMIT)


@opposite_modes
@pytest.mark.parametrize("size", [0, 1000, 33_000])
def test_the_limit_bounds_the_receivers_memory(mode, size):
    async def body(group, line):
        await done(group.barrier(key="links"))
        if group.rank:
            tracemalloc.start()
            await done(group.store.set("ready", 1))
            count = await done(group.store.get("sent"))
            await done(group.probe(0, count + 1000))
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
        await done(group.store.get("ready"))
        for count in range(LIMIT):
            try:
                await done(group.send(np.ones(size, np.uint8), 1, count + 1000, timeout=0.3))
            except CollectiveTimeoutError:
                return await done(group.store.set("sent", count))
        return None

    with Job(mode, early_limit=LIMIT) as job:
        assert LIMIT / 2 < hear(job.ranks(2, body))[1] < LIMIT * (1.25 if HAS_GIL else 1.4)


@pytest.mark.parametrize("leaves", ["closes", "regroups"])
def test_every_kind_of_wait_ends_soon_after_its_partner_has_gone(leaves):
    async def main(group):
        sub, clock = await group.new_group([0, 1]), asyncio.get_running_loop().time
        large = np.ones(1 << 23, np.uint8)
        if group.rank:
            waits = [failure(sub.recv_any), failure(sub.probe, 0, 7), failure(sub.send, large, 0)]
            waits += [failure(sub.recv, 0, tag) for tag in range(100, 500)]
            *errors, last = await asyncio.gather(*waits, sub.recv(0, 1))
            kind = PeerLostError if leaves == "closes" else AbortedError
            assert {(type(error), *error.ranks) for error in errors} == {(kind, 0)}
            assert last == 5
            # Another task of a rank that regroups may yet send, so a call gets half its timeout.
            patience = 1.3 if leaves == "closes" else group.config.timeout / 2 + 0.3
            assert clock() - (await group.store.get("gone")) < patience
        else:
            await asyncio.sleep(3)
            await sub.send(np.array(5), 1, 1)
            await group.store.set("gone", clock())
            if leaves == "closes":
                await sub.close()
        await (group.barrier() if leaves == "closes" else (await group.regroup()).close())

    Simulation(2, config=config(early_limit=LIMIT)).run(main)


async def test_so_does_a_receive_of_a_message_that_its_sender_gave_up():
    async def body(group):
        sub = await group.new_group([0, 1])
        if not group.rank:
            await failure(sub.send, np.ones(LIMIT), 1, timeout=0.05)
            await sub.close()
        await group.barrier()
        error = group.rank and await failure(sub.recv, 0, timeout=20)
        await group.barrier()
        return type(error)

    assert (await on_ranks(2, body, early_limit=LIMIT))[1] is PeerLostError


async def test_cancelled_receives_put_their_messages_back_in_order():
    async def body(group):
        tasks = [asyncio.create_task(group.recv(0)) for _ in range(300)]
        await asyncio.sleep(0.05)
        group._comm.progress.pause_due = math.inf  # so that no receive runs between the sends
        for n in range(200):
            await group.send(np.array(n), 0)
        for task in tasks[::2] + tasks[::-2]:
            task.cancel()
        await asyncio.wait(tasks)
        return [int(await group.recv(0)) for _ in range(200)]

    assert await on_ranks(1, body) == [list(range(200))]


@pytest.fixture
def few_keys(monkeypatch):
    monkeypatch.setattr(keys, "REMEMBERED", 8)


@pytest.mark.usefixtures("few_keys")
async def test_old_keys_are_forgotten_and_can_be_used_again():
    async def body(group):
        made = []
        for n in range(90):
            assert await group.all_reduce(np.array(n), key=str(n % 30)) == 2 * n
            if not n % 30:
                made.append(await group.new_group([0, 1], key="subgroup"))
        return len(group._comm.keys._uses), len({each._comm.id for each in made})

    assert await on_ranks(2, body) == [(8, 3)] * 2


@pytest.mark.usefixtures("few_keys")
async def test_a_key_that_only_some_ranks_have_forgotten_matches_nothing():
    async def body(group):
        await asyncio.gather(*(group.barrier(key=key) for key in ("ba" if group.rank else "ab")))
        for n in range(7):
            await group.barrier(key=str(n))
        return type(await failure(group.all_reduce, np.array(1), key="a", timeout=0.1))

    assert set(await on_ranks(2, body)) <= {CollectiveTimeoutError, MismatchError}


async def test_pending_requests_need_no_threads():
    async def body(group):
        other, before = 1 - group.rank, threading.active_count()
        requests = [group.start.recv(other) for _ in range(500)]
        requests += [group.start.all_reduce(np.array(1), key=str(n)) for n in range(100)]
        for n in range(500):
            await group.send(np.array(n), other)
        assert [await each for each in requests] == [*range(500), *[2] * 100]
        return threading.active_count() - before

    assert await on_ranks(2, body) == [0, 0]


async def test_the_threads_that_slow_custom_ops_need_are_few_and_end():
    def workers():
        return sum(each.name == "ringcomm-worker" for each in threading.enumerate())

    def stuck(a, b):
        assert go.wait(30)
        return a + b

    go = threading.Event()
    async with local_groups(2, config=config()) as groups:
        calls = [(group, str(n)) for n in range(50) for group in groups]
        requests = [group.start.all_reduce(np.array(1), stuck, key=key) for group, key in calls]
        async with asyncio.timeout(30):
            while workers() < 64:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)
            assert workers() == 64
            go.set()
            assert [await each for each in requests] == [2] * 100
            while workers() > 4:
                await asyncio.sleep(0.01)


async def test_an_op_that_ends_its_worker_fails_the_call():
    async with local_groups(2, config=config()) as groups:
        requests = [each.start.all_reduce(np.array(1), lambda *_: sys.exit()) for each in groups]
        while not all(each.ended for each in requests):  # a waiter would run the op itself
            await asyncio.sleep(0.005)
        for request in requests:
            with pytest.raises(AbortedError, match="SystemExit"):
                await request


async def test_plans_and_counters_stay_bounded_while_the_calls_keep_changing(monkeypatch):
    async def churn(group, numbers):
        for n in numbers:
            await group.all_reduce(np.ones(n))
            await group.all_reduce([1.0] * n)
            await group.all_reduce({f"{n:0500}": np.ones(1)})
            await group.sendrecv(np.ones(1), 1 - group.rank, 1 - group.rank, tag=n)

    monkeypatch.setattr("ringcomm.engine.plan_cache._BUDGET", LIMIT // 4)
    monkeypatch.setattr("ringcomm.engine.communicator._REMEMBERED", 8)
    async with local_groups(2, config=config()) as groups:
        await each(groups, lambda group: churn(group, range(1, 5)))
        tracemalloc.start()
        try:
            await each(groups, lambda group: churn(group, range(5, 125)))
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 2 * LIMIT // 4
        finally:
            tracemalloc.stop()
        comm = groups[0]._comm
        assert len(comm.counters["all_reduce"].runs) <= len(comm.plans) < 12
        assert not comm.mailbox.named


def lines_run(call):
    lines, before = itertools.count(), sys.gettrace()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return next(lines)


@pytest.mark.parametrize("pattern", [{}, {"src": 0}, {"tag": 19}])
def test_a_probe_and_its_receive_do_no_more_with_ten_times_as_much_queued(pattern):
    def cost(count):
        def take():
            assert group.recv_object(0, group.probe(**pattern).tag) == pattern.get("tag", 0)

        with sync.connect() as group:
            group._comm.progress.poll_due = math.inf
            for n in range(count):
                group.send_object(n, 0, tag=n)
                pending.append(group.start.recv(0, count + n))
            return lines_run(take)

    pending = []
    assert cost(200) < 1.2 * cost(20)


CALLS = {
    "in place": lambda group, x, other: group.all_reduce(x),
    "keyed": lambda group, x, other: group.all_reduce(x, key="k"),
    "strided": lambda group, x, other: group.all_reduce(x[::2]),
    "a custom op": lambda group, x, other: group.all_reduce(x, lambda a, b: a),
    "a container": lambda group, x, other: group.all_reduce({"x": x, "n": 1}),
    "many": lambda group, x, other: group.broadcast([x]),
    "pieces": lambda group, x, other: group.all_to_all([x, x]),
    "sendrecv": lambda group, x, other: group.sendrecv(x, other, other, out=x),
    "started": lambda group, x, other: group.start.all_gather(x),
    "messages": lambda group, x, other: asyncio.gather(
        group.send(x[::2], other, sync=True), group.start.recv(other, out=x[1::2])
    ),
    "timed out": lambda group, x, other: failure(group.recv, other, 9, out=x, timeout=0.001),
}


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_no_cycle_keeps_an_array_alive_after_its_call(backend):
    async def body(group):
        kept = []
        for (name, call), size in itertools.product(CALLS.items(), [2, 400_000]):
            array = weakref.ref(x := np.ones(size))
            await call(group, x, 1 - group.rank)
            del x
            for _ in range(100):  # a thread may be about to let go of it
                if array() is not None:
                    await asyncio.sleep(0.002)
            kept += [(name, size)] * (array() is not None)
            await group.barrier()
        return kept

    gc.disable()
    try:
        assert await on_ranks(2, body, backend=backend) == [[], []]
    finally:
        gc.enable()


def every_call(group):
    x, rows, other = np.ones(4), np.ones((3, 4)), int(not group.rank)
    arguments = {
        "all_reduce reduce reduce_scatter scan exscan broadcast all_gather gather": [x],
        "all_gather_v gather_v broadcast_object all_gather_object all_reduce_object": [x],
        "all_reduce broadcast all_gather gather_object empty": [1],
        "all_reduce broadcast scatter all_to_all scatter_object": [list(rows)],
        "barrier recv_any recv_any_object probe": [],
        "send send_object": [x, other],
        "recv recv_object": [other],
        "sendrecv": [x, other, other],
    }
    names = {name for names in arguments for name in names.split()}
    assert names == {name for name in vars(type(group.start)) if name[0] != "_"}
    for form in group, group.start:
        for names, args in arguments.items():
            yield from (partial(getattr(form, name), *args) for name in names.split())
        yield partial(form.all_to_all, rows, out=rows.copy())
        yield partial(form.scatter, rows, out=x)
        yield partial(form.all_reduce, np.ones(1 << 18), key="k")
        yield partial(form.sendrecv, None, None, None)
        yield partial(form.probe, wait=False)
    yield from (group.commit, partial(group.split, 0), partial(group.new_group, [0, 1]))
    yield partial(group.window, {"w": x})


@every_mode
@pytest.mark.parametrize("warm", [False, True])
def test_a_failed_group_raises_its_first_cause_from_every_call(mode, warm):
    async def result(call):
        value = await done(call())
        return value.wait() if isinstance(value, Request) else value

    async def body(group, line):
        for _ in range(3 * warm):
            await done(group.all_to_all(np.ones((3, 4)), out=np.ones((3, 4))))
            await done(group.all_reduce(np.ones(4)))
        line.say()
        first = await failure(group.recv, 2)
        errors = {repr(await failure(result, call)) for call in every_call(group)}
        return errors == {repr(first)} or errors, first

    with Job(mode) as job:
        hear(ranks := job.ranks(3, body))
        ranks.pop().kill()
        alike, errors = zip(*hear(ranks), strict=True)
        assert alike == (True, True)
        assert_blames(errors, PeerLostError, [2])


def test_an_exception_at_any_line_of_the_plan_cache_leaves_it_usable():
    def interrupt(frame, event, _):
        if event == "line" and not next(lines):
            raise KeyboardInterrupt
        return interrupt if frame.f_code.co_name == "__missing__" else None

    with sync.connect() as group:
        plans, before = Plans(group._comm), sys.gettrace()
        for line in range(30):
            lines = itertools.count(-line)
            try:
                sys.settrace(interrupt)
                with contextlib.suppress(KeyboardInterrupt):
                    plans[lambda comm: None,]
            finally:
                sys.settrace(before)
            (other := threading.Thread(target=plans.clear, daemon=True)).start()
            other.join(5)
            assert not other.is_alive()


async def test_requests_that_are_kept_cost_a_later_call_nothing():
    async def cost():
        tracemalloc.start()
        try:
            await group.barrier()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    async with local_groups(1) as (group,):
        kept = [group.start.barrier() for _ in range(3000)]
        assert min([await cost() for _ in range(3)]) < 10 * len(kept)


async def test_a_shared_array_takes_no_more_work_with_ten_times_as_many_alive():
    async with local_groups(2) as (group, _):
        alive, costs = [], []
        for count in 40, 400:
            alive += [group._comm.allocate(8) for _ in range(count)][::2]
            alive.append(group._comm.allocate(8))
            costs.append(lines_run(partial(group._comm.allocate, 8)))
        assert costs[1] < 1.5 * costs[0]
