"""Ranks as real processes, which a test can kill, freeze and talk to.

They are forked, so that they start in milliseconds and run closures. A body is written once for
both front ends: it wraps each call in `await done(...)`.
"""

import asyncio
import contextlib
import inspect
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
import warnings
from dataclasses import dataclass

import pytest

import ringcomm
import ringcomm.sync
from tests.ranks import config

TIMEOUT = 40
"""How long a test waits for anything. Longer than the groups' own timeout, so that they speak."""
HEARTBEAT = 4
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


@dataclass(frozen=True)
class Mode:
    backend: str
    blocking: bool

    def __str__(self):
        return f"{self.backend}-{'blocking' if self.blocking else 'async'}"


MODES = [Mode(backend, blocking) for backend in ("tcp", "cpu") for blocking in (False, True)]
every_mode = pytest.mark.parametrize("mode", MODES, ids=str)
opposite_modes = pytest.mark.parametrize("mode", [MODES[0], MODES[3]], ids=str)
shared_modes = pytest.mark.parametrize("mode", MODES[2:], ids=str)


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def failure(call, *args, **kwargs):
    """The error that a call must raise."""
    try:
        await done(call(*args, **kwargs))
    except ringcomm.DistributedError as error:
        return error
    raise AssertionError(f"{call.__name__} did not fail")


def assert_blames(errors, kind, ranks, *words):
    assert errors
    for error in errors:
        assert (type(error), getattr(error, "ranks", None)) == (kind, ranks), repr(error)
        assert all(word in str(error) for word in words), str(error)


class Line:
    """One end of the pipe between a test and a process."""

    def __init__(self, pipe):
        self.pipe = pipe

    def say(self, value=None):
        self.pipe.send((True, value))

    def hear(self):
        assert self.pipe.poll(TIMEOUT), "the other end of the line hangs"
        fine, value = self.pipe.recv()
        assert fine, value
        return value


class Process(Line):
    def __init__(self, body):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        super().__init__(ours)
        self._process = context.Process(target=self._main, args=(body, Line(theirs)))
        with warnings.catch_warnings(), theirs:
            warnings.simplefilter("ignore", DeprecationWarning)  # BLAS has threads
            self._process.start()
        self.pid = self._process.pid

    @staticmethod
    def _main(body, line):
        try:
            line.say(asyncio.run(body(line)))
        except BaseException:
            line.pipe.send((False, traceback.format_exc()))

    def kill(self):
        """Kill it, and check that nothing else had ended it first."""
        self._process.kill()
        self.assert_killed()

    def assert_killed(self):
        deadline = time.monotonic() + TIMEOUT
        while self._process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.005)  # not `join`, which a forked child of its own would hold up
        assert self._process.exitcode == -signal.SIGKILL

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1])

    def wake(self):
        os.kill(self.pid, signal.SIGCONT)

    def close(self):
        self._process.kill()
        self._process.join()
        self._process.close()
        self.pipe.close()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hear(processes):
    return [process.hear() for process in processes]


def release(processes):
    for process in processes:
        process.say()


class Job(contextlib.ExitStack):
    """Its server is a process of its own, unless it is `hosted` by rank 0."""

    def __init__(self, mode=MODES[0], *, hosted=False, **settings):
        super().__init__()
        self.mode, self.hosted = mode, hosted
        self.config = config(backend=mode.backend, **settings)
        if hosted:  # a port that is bound but not listened on is safe from other tests
            reservation = self.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{reservation.getsockname()[1]}"
        else:
            self.server = self.process(self._serve)
            self.address = self.server.hear()

    async def _serve(self, line):
        with ringcomm.RendezvousServer(token=self.config.token, tls=self.config.tls) as server:
            line.say(server.address)
            line.pipe.recv()

    def process(self, body):
        process = Process(body)
        self.callback(process.close)
        return process

    def ranks(self, size, body):
        """Run `body(group, line)` on each. What it returns is the last thing that it says."""
        return [
            self.join(body, rank=rank, world_size=size, serve=self.hosted and rank == 0)
            for rank in range(size)
        ]

    def join(self, body, **arguments):
        async def main(line):
            if self.mode.blocking:
                with ringcomm.sync.connect(self.address, config=self.config, **arguments) as group:
                    return await body(group, line)
            async with ringcomm.connect(self.address, config=self.config, **arguments) as group:
                return await body(group, line)

        return self.process(main)
