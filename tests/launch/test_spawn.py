import asyncio
import ctypes
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import ringcomm
from tests.launch.processes import alive, finish, lines, started, wait_until, write_script


@pytest.fixture(autouse=True)
def _nothing_is_left():
    before = psutil.Process().children(recursive=True)
    yield
    assert psutil.Process().children(recursive=True) == before


async def test_an_async_closure_from_a_running_loop():
    scale = 10

    async def work(group, offset):
        total = await group.all_reduce(np.array(group.rank * scale + offset))
        return group.rank, int(total), type(asyncio.get_running_loop()).__module__

    loop = "asyncio.windows_events" if sys.platform == "win32" else "uvloop"
    assert ringcomm.spawn(work, 3, 1) == [(rank, 33, loop) for rank in range(3)]


def test_a_plain_function_with_large_arguments_and_results(capsys):
    def work(group, x):
        sys.stdout.write("hello\n")
        return group.all_reduce(x * (group.rank + 1))

    x, environment, config = np.arange(2_000_000), dict(os.environ), ringcomm.BackendConfig.tcp()
    for result in ringcomm.spawn(work, 2, x, config=config):
        np.testing.assert_array_equal(result, 3 * x)
    assert sorted(capsys.readouterr().out.splitlines()) == ["[0] hello", "[1] hello"]
    assert (dict(os.environ), config.token) == (environment, None)


def test_a_script_needs_no_main_guard(tmp_path):
    write_script(tmp_path, "def double(x): return 2 * x", "beside.py")
    source = """
        import dataclasses, ringcomm, beside
        @dataclasses.dataclass
        class Result:
            value: int
        print(ringcomm.spawn(lambda g: Result(beside.double(g.rank)), 2) == [Result(0), Result(2)])
    """
    with started(sys.executable, write_script(tmp_path, source)) as process:
        assert lines(finish(process)) == ["True"]


def test_the_first_exception_is_raised_though_secondary_failures_report_first():
    class Slow(KeyError):
        def __reduce__(self):
            time.sleep(1.5)
            return KeyError, self.args

    def work(group):
        group.barrier()
        if group.rank == 2:
            raise Slow("the cause")
        group.barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        ringcomm.spawn(work, 3)
    text = "".join(traceback.format_exception(caught.value))
    assert 'raise Slow("the cause")' in text
    assert "raised on rank 2" in text


@pytest.mark.parametrize("kind", ["unpicklable", "unloadable", "exit"])
def test_an_exception_that_cannot_be_raised_here_is_described(kind):
    class TwoArguments(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def work(group):
        if kind == "exit":
            sys.exit("the cause")
        raise (
            TwoArguments("the cause", 2)
            if kind == "unloadable"
            else OSError("the cause", threading.Lock())
        )

    with pytest.raises(ringcomm.DistributedError, match=r"rank 0 raised .*the cause"):
        ringcomm.spawn(work, 1)


def test_a_result_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="pickle"):
        ringcomm.spawn(lambda group: threading.Lock(), 1)


@pytest.mark.parametrize(
    ("crash", "reason"), [("segfault", "was killed by SIGSEGV"), ("exit", "exited with code 0")]
)
@pytest.mark.usefixtures("patient")
def test_a_crash_is_named_and_survivors_may_finish(tmp_path, crash, reason):
    def work(group):
        if group.recv_object(0) if group.rank else group.send_object(True, 1):
            ctypes.string_at(0) if crash == "segfault" else os._exit(0)
        try:
            group.barrier()
        except ringcomm.PeerLostError as error:
            time.sleep(0.2)
            (tmp_path / "saved").write_text(str(error.ranks))

    with pytest.raises(ringcomm.PeerLostError, match=f"rank 1 {reason}") as caught:
        ringcomm.spawn(work, 2)
    assert caught.value.ranks == [1]
    assert (tmp_path / "saved").read_text() == "[1]"


def test_timeout_names_the_ranks_still_running():
    with pytest.raises(TimeoutError, match="had not finished after 1 s") as caught:
        ringcomm.spawn(lambda group: time.sleep(100), 2, timeout=1)
    assert caught.value.ranks == [0, 1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_caller_that_is_ended_leaves_no_rank(tmp_path, number):
    source = """
        import os, signal, time, ringcomm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ringcomm.spawn(lambda group: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(100)), 2)
    """
    with started(sys.executable, write_script(tmp_path, source)) as process:
        pids = [int(process.stdout.readline()[4:]) for _ in range(2)]
        process.send_signal(number)
        assert process.wait(30) == -number
        wait_until(lambda: not any(map(alive, pids)), 10)


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function"):
        ringcomm.spawn(2, print)
    with pytest.raises(ValueError, match="world_size"):
        ringcomm.spawn(print, 0)
    with pytest.raises(ValueError, match="timeout"):
        ringcomm.spawn(print, 1, timeout=0)


def test_a_rank_s_own_children_have_the_script_s_definitions(tmp_path):
    source = """
        import functools, multiprocessing, ringcomm
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        class Dataset:
            def get(self, n): return fib(n) + offset, self
        def set_offset(value):
            global offset
            offset = value
        def work(group):
            with multiprocessing.get_context("spawn").Pool(1, set_offset, [100]) as pool:
                value, dataset = pool.apply_async(Dataset().get, [10]).get(30)
            return value, type(dataset) is Dataset
        print(ringcomm.spawn(work, 1))
    """
    with started(sys.executable, write_script(tmp_path, source)) as process:
        assert lines(finish(process)) == ["[(155, True)]"]


def test_a_rank_has_the_script_s_command_line_and_can_pickle_its_classes(tmp_path):
    write_script(tmp_path, "import sys; rate = sys.argv[2]", "flags.py")
    source = """
        import pickle, sys, threading, ringcomm, flags
        lock = threading.Lock()
        def double(x): return 2 * x
        class Model:
            class Layer: pass
        class OnlyInTheCheckpoint(Model): pass
        class Unpicklable:
            def get(self): return lock
        def work(group, checkpoint):
            model, layer, function = pickle.loads(pickle.dumps((Model(), Model.Layer(), double)))
            loaded = pickle.loads(checkpoint)
            same = type(model) is Model, type(layer) is Model.Layer, function is double
            return sys.argv, flags.rate, all(same), isinstance(loaded, Model), type(loaded)
        expected = sys.argv, "0.003", True, True, OnlyInTheCheckpoint
        print(ringcomm.spawn(work, 1, pickle.dumps(OnlyInTheCheckpoint())) == [expected])
    """
    with started(sys.executable, write_script(tmp_path, source), "--rate", "0.003") as process:
        assert lines(finish(process)) == ["True"]
