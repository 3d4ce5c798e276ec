"""After an exception at any line of a blocking call, its promises hold or its group fails."""

import asyncio
import contextlib
import ctypes
import dis
import faulthandler
import gc
import itertools
import math
import os
import random
import select
import signal
import socket
import sys
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import ringcomm
from ringcomm import AbortedError, CollectiveTimeoutError, PeerLostError, RendezvousServer, sync
from ringcomm.support import memory, signals, system
from ringcomm.transport import ring
from ringcomm.transport.poller import Doorbell
from ringcomm.transport.service import ServiceLoop, result_of
from tests.processes import MODES, Job, done, every_mode, failure, hear
from tests.ranks import config

HOME = os.path.dirname(ringcomm.__file__)
SMALL, LARGE = 4, 10_000
FAILURES = AbortedError, PeerLostError
blocking_modes = pytest.mark.parametrize("mode", MODES[1::2], ids=str)


def is_in_finalizer(frame):
    """Python only prints what a finalizer raises."""
    codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
    return any(c.co_name == "__del__" or c is weakref.finalize.__call__.__code__ for c in codes)


class Lines:
    """Interrupts each call at the first line of ringcomm's at which no earlier one was."""

    def __init__(self, stride, functions=None):
        self.seen, self._stride, self._numbers = set(), stride, itertools.count()
        self._functions = functions

    def interrupts(self, call):
        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(HOME) or is_in_finalizer(frame):
                return None
            if self._functions and frame.f_code.co_name not in self._functions:
                return None
            place = frame.f_code, frame.f_lasti, self._functions and frame.f_back.f_code
            if event == "line" and place not in self.seen:
                self.seen.add(place)
                # The last line before a call returns is where a receive has the most to undo.
                is_last = frame.f_code.co_name == "complete"
                if not next(self._numbers) % self._stride or is_last:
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


def reducing(size, delay=0.0):
    def mine(group, interrupts):
        x = np.arange(size)
        if interrupts(lambda: group.all_reduce(x)):  # unless the group has failed, it never began
            x[:] = -1
            try:
                assert np.array_equal(group.all_reduce(np.arange(size)), 2 * np.arange(size))
            finally:
                assert (x == -1).all()

    def theirs(group):
        time.sleep(delay)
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


def splitting():
    """An interrupted rank cannot know if the other has its result, so it leaves."""

    def mine(group, interrupts):
        if interrupts(lambda: group.split(0)):
            group.close()

    return mine, lambda group: group.split(0)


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
    "late all_reduce": reducing(SMALL, 0.02),
    "window": accumulating(),
    "store": storing(),
    "commit": committing(),
    "split": splitting(),
    "close": closing(),
}


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:coroutine .* was never awaited")
def test_an_exception_at_each_line_in_turn(backend, case):
    """Each line needs a new job, so only some are tried unless EVERY_LINE is set."""
    interrupt_in_turn(backend, case, Lines(1 if os.environ.get("EVERY_LINE") else 29))


@pytest.mark.parametrize(
    ("case", "functions"),
    [
        ("late all_reduce", {"park", "watch", "unwatch"}),
        ("split", {"unique_id"}),
        ("window", {"enter"}),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:coroutine .* was never awaited")
def test_an_exception_at_every_line_that_takes_a_lock_or_parks(case, functions):
    interrupt_in_turn("cpu", case, Lines(1, functions))


def interrupt_in_turn(backend, case, lines):
    mine, theirs = CASES[case]

    def interrupted(group):
        try:
            mine(group, lines.interrupts)
        finally:
            progress = group._comm.progress
            is_locked = progress.is_inside()
            progress.recover()
            assert not is_locked
            with progress.lock:  # as the engine's thread does, if the caller stays away
                progress._arm(1)
                progress._arm(-1)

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
                run(str(trial), 0, interrupted)
                other.result()
            except Exception as error:
                error.add_note(f"after an interruption at {lines.last}")
                raise
            if not lines.last and (lines.seen or trial > 50):  # a peer may not have been late
                break
    gc.collect()  # while the warnings about what was cut short are still ignored
    assert lines.seen


def test_an_exception_inside_a_fence_leaves_it_usable():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        mine, other = (memoryview(bytearray(ring.RING_SIZE)) for _ in range(2))
        stream, received = ring.RingStream(ours, mine, other), bytearray(8)
        stream._acquire()
        stream.sendmsg([b"head", b"tail"])
        ring.RingStream(theirs, other, mine).recv_into(memoryview(received))
    assert received == b"headtail"


@pytest.fixture
def no_gc():
    """Or an exception that is meant for a call could land in a finalizer, which drops it."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_gc")
def test_ctrl_c_inside_a_future_never_blocks_the_service_loop():
    def profile(frame, event, function):
        is_entering = getattr(function, "__name__", "") == "__enter__"  # a call from Python 3.14
        if event in ("call", "c_return") and not is_entering and next(points) == point:
            raise KeyboardInterrupt

    service = ServiceLoop("test")
    for point in range(20):  # noqa: B007
        future, points = service.submit(asyncio.sleep(0.002)), itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(profile)
            try:
                result_of(future)
            finally:
                sys.setprofile(None)
        assert service.submit(asyncio.sleep(0.004, "alive")).result(5) == "alive"
    service.stop()


@pytest.mark.skipif(not memory.HAS_MEMFD, reason="shared memory needs Linux")
@pytest.mark.usefixtures("no_gc")
def test_ctrl_c_as_a_descriptor_arrives_closes_it():
    def profile(frame, event, _):
        if event == "c_return" and not select.select([ours], [], [], 0)[0]:
            raise KeyboardInterrupt

    (ours, theirs), (watcher, passed) = socket.socketpair(), socket.socketpair()
    with ours, theirs, watcher:
        with passed:
            system.send_descriptors(theirs, b"x", [passed.fileno()])
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(profile)  # which its exception removes
            system.receive_files(ours, 1, 1)
        assert watcher.recv(1, socket.MSG_DONTWAIT) == b""


@pytest.mark.skipif(not memory.HAS_MEMFD, reason="shared memory needs Linux")
@pytest.mark.usefixtures("no_gc")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("opener", ["memory", "doorbell", "duplicate", "given"])
def test_ctrl_c_after_any_instruction_leaves_no_descriptor_without_an_owner(opener):
    def given():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            system.send_descriptors(theirs, bytes(8), [theirs.fileno()])
            ring.RingStream(ours, *[memoryview(bytearray(ring.RING_SIZE))] * 2).take(0)

    def trace(frame, event, _):
        frame.f_trace_opcodes = frame.f_code.co_filename.startswith(HOME)
        is_after_call = previous.get(frame, "").startswith("CALL")
        previous[frame] = dis.opname[frame.f_code.co_code[frame.f_lasti]] * (event == "opcode")
        if event == "opcode" and is_after_call and next(points) == point:
            raise KeyboardInterrupt
        return trace

    call = {
        "memory": lambda: memory.create_shared_memory(1),
        "doorbell": Doorbell,
        "duplicate": lambda: system.duplicate(2),
        "given": given,
    }[opener]
    before, tracer = os.listdir("/proc/self/fd"), sys.gettrace()
    for point in range(40):
        points, previous = itertools.count(), {}
        sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports none
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            call()
        sys.settrace(tracer)
        previous.clear()
        assert os.listdir("/proc/self/fd") == before, point
    assert 1 < next(points) < point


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


def inside_the_engine(group, handler):
    """Run `handler` as a signal does that comes in the middle of the engine's work."""
    signal.signal(signal.SIGUSR1, lambda *_: handler())
    group._comm.execute(signal.raise_signal, signal.SIGUSR1)


@blocking_modes
@pytest.mark.parametrize("whole", [True, False])
def test_a_handler_may_close_a_group_in_the_middle_of_a_call(mode, whole):
    async def body(world, line):
        group = world if whole else world.split(0)
        if group.rank:
            assert group.recv_object(0) == "flushed"
            return line.hear()
        group.send_object("flushed", 1)
        posted = group.start.recv(1, 9)
        states = []
        inside_the_engine(group, lambda: (group.close(), states.append(group._comm.is_closed)))
        assert states == [False]  # or the call that was interrupted would go on with freed memory
        assert isinstance(await failure(posted.wait), ringcomm.NotInitializedError)
        return await failure(group.recv, 1)

    with Job(mode) as job:
        first, second = job.ranks(2, body)
        assert isinstance(first.hear(), ringcomm.NotInitializedError)
        second.say("done")
        assert second.hear() == "done"


@pytest.mark.parametrize("call", ["store", "changed", "regroup", "cancel", "empty"])
def test_any_other_call_of_a_handler_is_refused_in_the_middle_of_one(call):
    async def body(group, line):
        posted = group.start.recv(0)
        handler = {
            "store": lambda: group.store.set("k", 1),
            "cancel": posted.cancel,
            "empty": lambda: group.empty(1),
        }.get(call) or getattr(group, call)
        with group._comm.endpoint.heap._changing, pytest.raises(RuntimeError, match="the middle"):
            inside_the_engine(group, handler)
        assert posted.cancel()
        return group.regroup().store.add("k", 5)

    with Job(MODES[3]) as job:
        assert hear(job.ranks(1, body)) == [5]


@pytest.mark.parametrize("call", ["store", "stats", "empty", "close"])
def test_a_handler_may_close_the_group_at_each_point_of_a_call_that_takes_other_locks(call):
    def trial(address, point):
        def profile(frame, event, _):
            if event in ("call", "c_return") and next(points) == point:
                signal.raise_signal(signal.SIGUSR1)

        gc.collect()  # or `stats` would have more engines to visit in each trial
        points = itertools.count()
        with sync.connect(address, name=str(point), world_size=1, config=config()) as group:
            signal.signal(signal.SIGUSR1, lambda *_: group.close())
            function = {
                "store": lambda: group.store.add("k"),
                "stats": ringcomm.stats,
                "empty": lambda: group.empty(1),
                "close": group.close,
            }[call]
            with contextlib.suppress(ringcomm.NotInitializedError, ringcomm.RendezvousError):
                sys.setprofile(profile)
                try:
                    function()
                finally:
                    sys.setprofile(None)
        return next(points) > point

    with Job() as job:

        async def body(line):
            gc.freeze()
            for point in itertools.count():
                line.say(is_reached := trial(job.address, point))
                if not is_reached:
                    break

        assert len([*iter(job.process(body).hear, False)]) > 10


def test_a_close_does_not_wait_for_the_sleeping_call_that_its_handler_has_interrupted(monkeypatch):
    async def body(group, line):
        signal.signal(signal.SIGALRM, lambda *_: group.close())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        return await failure(group.recv, 0)

    monkeypatch.setattr("ringcomm.engine.progress._WORKERS_END", 600)
    with Job(MODES[3]) as job:
        assert "closed" in str(*hear(job.ranks(1, body)))


def test_ctrl_c_that_a_commit_keeps_until_the_answer_is_not_raised_on_the_engines_thread():
    with sync.connect(config=config()) as group:
        started, lines = [], Lines(1, {"until"})
        commit = partial(group.start._collective, group._commit, None, None)
        assert not lines.interrupts(lambda: started.append(commit()))
        while not started[0].ended:
            time.sleep(0.01)
        assert isinstance(started[0].exception(), KeyboardInterrupt)


class WatchdogError(Exception):
    pass


def bark(*_):
    raise WatchdogError


def signalled_at(points, call):
    """Make `call`, and run SIGPROF's handler at those of the points where Python may run one."""
    counter = itertools.count()

    def profile(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(HOME) and frame.f_code.co_name != "__del__"
        if is_ours and event in ("call", "c_return") and next(counter) in points:
            signal.getsignal(signal.SIGPROF)(signal.SIGPROF, frame)

    try:
        sys.setprofile(profile)
        return False, call()
    except WatchdogError:
        return True, None
    finally:
        sys.setprofile(None)


@pytest.fixture
def watchdog(no_gc):
    before = signal.signal(signal.SIGPROF, bark)
    yield
    assert signal.signal(signal.SIGPROF, before) is bark


@pytest.mark.usefixtures("watchdog")
@pytest.mark.parametrize("backend", ["tcp", "cpu"])
@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("kind", ["new", "out", "object", "long", "started", "send", "sendrecv"])
def test_a_handler_at_each_point_in_turn_costs_no_message(backend, queued, kind, monkeypatch):
    """Unlike an exception at any line, this may not fail the group either."""

    def connect(rank):
        settings = config(backend=backend, timeout=5)
        group = sync.connect(server.address, rank=rank, world_size=2, config=settings)
        group.barrier()
        return group

    def trial(number):
        x, out = np.full(40_000 if kind == "long" else 2, number), None
        send, receive = b.send, a.recv
        if kind == "object":
            send, receive = b.send_object, a.recv_object
        elif kind != "new":
            out = np.zeros_like(x)
        send(x, 0)
        send(x + 1, 0)
        if queued:
            a.probe(1)
        call = {
            "object": lambda: receive(1),
            "started": (request := kind == "started" and a.start.recv(1, 5)) and request.wait,
            "send": lambda: a.send(x, 1),
            "sendrecv": lambda: a.sendrecv(x, 1, 1, out=out),
        }.get(kind, lambda: receive(1, out=out))
        if request:
            b.send(x, 0, 5)
        barked, got = signalled_at([number], call)
        if barked and out is not None:
            out[:] = -1
        if request:
            assert np.array_equal(request.wait(), x)
        assert np.array_equal(receive(1) if barked or kind in ("send", "started") else got, x)
        assert np.array_equal(receive(1), x + 1)
        assert not barked or out is None or (out == -1).all()
        if kind.startswith("send"):  # once, or else not at all
            a.send(x + 1, 1)
            arrived = [b.recv(0)[0] - number]
            arrived += [] if arrived[0] else [b.recv(0)[0] - number]
            assert arrived == [0, 1] or (barked and arrived == [1])
        return barked

    monkeypatch.setattr("ringcomm.engine.progress._STAND_BY", 600)  # so frames stay on their link
    with RendezvousServer() as server, ThreadPoolExecutor(2) as pool:
        a, b = pool.map(connect, range(2))
        with b, a:
            b._comm.claim(1)
            a._comm.progress.poll_now = lambda: None
            a._comm.progress.poll_due = math.inf
            stride = 7 if kind == "long" else 1
            assert len([*itertools.takewhile(trial, itertools.count(0, stride))]) > 5


@pytest.mark.usefixtures("watchdog")
def test_handlers_all_come_back_and_run_wherever_a_second_signal_lands():
    before = signal.signal(signal.SIGUSR1, note := lambda number, _: seen.append(number))
    try:
        for point in itertools.count():
            seen, ran = [], []

            def step(ran=ran):
                ran.append(signal.SIGUSR1)
                signal.raise_signal(signal.SIGUSR1)

            barked, _ = signalled_at([point], lambda step=step: signals.held(step))
            assert seen == ran
            assert [*map(signal.getsignal, (signal.SIGUSR1, signal.SIGPROF))] == [note, bark]
            if not barked:
                break
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert point > 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's struct sigaction")
@every_mode
def test_no_call_changes_a_signal_handler_its_flags_or_the_switch_interval(mode):
    def state():
        actions = []
        for number in range(1, signal.SIGRTMIN - 2):
            ctypes.CDLL(None).sigaction(number, None, action := ctypes.create_string_buffer(256))
            actions.append((signal.getsignal(number), action.raw[:16], action.raw[136:140]))
        return actions, sys.getswitchinterval()

    async def body(group, line):
        for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM:
            signal.signal(number, bark)
        faulthandler.register(signal.SIGUSR1, sys.__stderr__, chain=True)
        signal.siginterrupt(signal.SIGUSR2, False)
        sys.setswitchinterval(0.0031)
        before, other = state(), 1 - group.rank
        for x in np.ones(1), np.ones(2 << 20):
            for call in (
                lambda x=x: group.all_reduce(x),
                lambda x=x: group.all_gather_v(x, key="k"),
                lambda x=x: group.sendrecv(x, other, other),
                lambda x=x: group.send(x, other) if other else group.recv(other),
                lambda x=x: group.start.broadcast(x).wait(),
                lambda: failure(group.recv, other, 9, timeout=0.001),
            ):
                await done(call())
                assert state() == before
                await done(group.barrier())

    with Job(mode) as job:
        hear(job.ranks(2, body))
