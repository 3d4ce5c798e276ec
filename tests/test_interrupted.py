"""After an exception at any line of a blocking call, its promises hold or its group fails."""

import contextlib
import gc
import itertools
import os
import random
import signal
import socket
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringcomm
from ringcomm import AbortedError, CollectiveTimeoutError, PeerLostError, RendezvousServer, sync
from ringcomm.transport import ring
from tests.processes import MODES, Job, hear
from tests.ranks import config

HOME = os.path.dirname(ringcomm.__file__)
SMALL, LARGE = 4, 10_000
FAILURES = AbortedError, PeerLostError
blocking_modes = pytest.mark.parametrize("mode", MODES[1::2], ids=str)


class Lines:
    """Interrupts each call at the first line of ringcomm's at which no earlier one was."""

    def __init__(self, stride):
        self.seen, self._stride, self._numbers = set(), stride, itertools.count()

    def interrupts(self, call):
        def trace(frame, event, _):
            is_finalizer = frame.f_back.f_code is weakref.finalize.__call__.__code__
            if is_finalizer or not frame.f_code.co_filename.startswith(HOME):
                return None  # Python only prints what a finalizer raises
            place = frame.f_code, frame.f_lasti
            if event == "line" and place not in self.seen:
                self.seen.add(place)
                if not next(self._numbers) % self._stride:
                    self.last = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                    raise KeyboardInterrupt
            return trace

        self.last, before = None, sys.gettrace()
        gc.disable()
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
            gc.enable()
        return False


def sending(size):
    def mine(group, interrupts):
        x = np.arange(size)
        interrupts(lambda: group.send(x, 1))
        x[:] = -1
        group.send(np.arange(2), 1)

    def theirs(group):
        if len(first := group.recv(0)) != 2:
            assert np.array_equal(first, np.arange(size))
            assert len(group.recv(0)) == 2

    return mine, theirs


def receiving(size, delay=0.0):
    def mine(group, interrupts):
        out = np.zeros(size, int)
        if interrupts(lambda: group.recv(1, out=out)):
            out[:] = -1
            try:
                assert np.array_equal(group.recv(1), np.arange(size))
            finally:
                assert (out == -1).all()
        else:
            assert np.array_equal(out, np.arange(size))

    def theirs(group):
        time.sleep(delay)
        group.send(np.arange(size), 0)

    return mine, theirs


def receiving_an_object():
    def mine(group, interrupts):
        if interrupts(lambda: group.recv_object(1)):
            assert group.recv_object(1) == {"a": (1, 2)}

    return mine, lambda group: group.send_object({"a": (1, 2)}, 0)


def reducing(size):
    def mine(group, interrupts):
        x = np.arange(size)
        if interrupts(lambda: group.all_reduce(x)):  # unless the group has failed, it never began
            x[:] = -1
            try:
                assert np.array_equal(group.all_reduce(np.arange(size)), 2 * np.arange(size))
            finally:
                assert (x == -1).all()

    def theirs(group):
        assert np.array_equal(group.all_reduce(np.arange(size)), 2 * np.arange(size))

    return mine, theirs


def accumulating():
    def run(group, interrupts=None):
        window = group.window({"w": np.arange(2.0) + 2 * group.rank}, "eager")
        with window.epoch():
            if interrupts:
                x, out = np.ones(4), np.zeros(4)
                interrupts(lambda: (window.gather("w", out=out), window.scatter_accumulate("w", x)))
                x[:] = out[:] = -1
                assert np.array_equal(window.gather("w"), np.arange(4.0))
                assert (out == -1).all()
        assert set(window.accumulated["w"]) in ({0}, {1})

    return run, run


def storing():
    def mine(group, interrupts):
        interrupts(lambda: group.store.set("k", 1))
        group.store.set("k", 2)
        assert group.store.get("k") == 2

    return mine, lambda group: None


def committing():
    def mine(group, interrupts):
        if interrupts(group.commit):
            group.commit()

    return mine, lambda group: group.commit()


def closing():
    return lambda group, interrupts: interrupts(group.close), lambda group: None


CASES = {
    "small send": sending(SMALL),
    "large send": sending(LARGE),
    "small recv": receiving(SMALL),
    "large recv": receiving(LARGE),
    "late recv": receiving(SMALL, 0.02),
    "object": receiving_an_object(),
    "small all_reduce": reducing(SMALL),
    "large all_reduce": reducing(LARGE),
    "window": accumulating(),
    "store": storing(),
    "commit": committing(),
    "close": closing(),
}


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:coroutine .* was never awaited")
def test_an_exception_at_each_line_in_turn(backend, case):
    """Each line needs a new job, so only some are tried unless EVERY_LINE is set."""
    lines, (mine, theirs) = Lines(1 if os.environ.get("EVERY_LINE") else 29), CASES[case]

    def run(name, rank, body):
        options = {"name": name, "world_size": 2, "config": config(backend=backend, timeout=10)}
        group = sync.connect(server.address, rank=rank, **options)
        with group, contextlib.suppress(*FAILURES, ringcomm.NotInitializedError):
            group.barrier()
            body(group)
            group.barrier()

    with RendezvousServer() as server, ThreadPoolExecutor(1) as pool:
        for trial in itertools.count():
            other = pool.submit(run, str(trial), 1, theirs)
            try:
                run(str(trial), 0, lambda group: mine(group, lines.interrupts))
                other.result()
            except Exception as error:
                error.add_note(f"after an interruption at {lines.last}")
                raise
            if not lines.last:
                break
    assert trial > 0


def test_an_exception_inside_a_fence_leaves_it_usable():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        mine, other = (memoryview(bytearray(ring.RING_SIZE)) for _ in range(2))
        stream, received = ring.RingStream(ours, mine, other), bytearray(8)
        stream._acquire()
        stream.sendmsg([b"head", b"tail"])
        ring.RingStream(theirs, other, mine).recv_into(memoryview(received))
    assert received == b"headtail"


def alarm(seconds, call, *args, **kwargs):
    """Make a call under a watchdog. Returns whether that raised, and else the result."""

    def bark(_, frame):
        while frame and not frame.f_code.co_filename.startswith(HOME):
            frame = frame.f_back
        if frame:
            raise TimeoutError

    signal.signal(signal.SIGALRM, bark)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        return False, call(*args, **kwargs)
    except CollectiveTimeoutError:
        raise
    except TimeoutError:
        return True, None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert signal.getsignal(signal.SIGALRM) is bark


@blocking_modes
def test_a_signal_handler_never_costs_a_message_or_the_group(mode):
    async def body(group, line):
        rng, interrupted = random.Random(group.rank), 0
        for step in range(300):
            size, seconds = rng.choice([1, 20_000]), rng.uniform(1e-6, 1e-4)
            if group.rank:
                x = np.full(20_000 if step % 3 else 1, step)
                interrupted += alarm(seconds, group.send, x, 0, tag=1)[0]
                x[:] = -1
                group.send(np.full(len(x), step), 0)
                group.recv(0)
                continue
            out = np.zeros(20_000 if step % 3 else 1, int)
            barked, got = alarm(seconds, group.recv, 1, out=out if size > 1 else None)
            out[:] = -1 if barked else out
            assert set(group.recv(1) if barked else got) == {step}
            if group.probe(1, 1, wait=False):
                assert set(group.recv(1, 1)) == {step}
            interrupted += barked
            group.send(np.zeros(1), 1)
        return interrupted

    with Job(mode) as job:
        assert all(hear(job.ranks(2, body)))


@blocking_modes
def test_a_handler_runs_while_a_receive_sleeps_and_may_replace_itself(mode):
    async def body(group, line):
        def once(*_):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            group.send(np.array(7), 0)

        signal.signal(signal.SIGALRM, once)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        return int(group.recv(0)), signal.getsignal(signal.SIGALRM)

    with Job(mode) as job:
        assert hear(job.ranks(1, body)) == [(7, signal.SIG_IGN)]
