"""The real processes of a soak: its server, and its ranks."""

import asyncio
import atexit
import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from pathlib import Path

import uvloop

import ringcomm
import ringcomm.sync
from bench.soak_work import INTERRUPTIONS, Worker

ORDERS = "stop", "reset", "reconnect", "interrupt", "straggle", "fork", "mismatch", "cut"
"""The soak gives one by the signal SIGRTMIN plus its index."""


def run(pipe, role, *arguments):
    """Be a forked process, from start to exit."""

    def report(*fields):  # short enough to be written whole
        os.write(pipe, json.dumps([os.getpid(), time.monotonic(), *fields]).encode() + b"\n")

    try:
        faulthandler.register(signal.SIGUSR1)
        uvloop.new_event_loop().close()  # libuv keeps a pipe from then on
        before = resources()
        asyncio.run(role(report, *arguments))
        for thread in threading.enumerate():  # it holds shared arrays while a forked child lives
            if thread.name == "ringcomm-child":
                thread.join(10)
        gc.collect()
        assert resources() == before, f"a leak: {before} became {resources()}"
        report("ended")
    except BaseException:
        report("failed", traceback.format_exc()[-3000:])
    finally:
        os._exit(0)


def resources():
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "shared mappings": Path("/proc/self/maps").read_text().count("/memfd:"),
    }


def drop_incoming(sock):
    """Attach a socket filter whose one instruction, BPF_RET, keeps no bytes of a packet."""
    program, so_attach_filter = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0)), 26
    sock.setsockopt(
        socket.SOL_SOCKET, so_attach_filter, struct.pack("HP", 1, ctypes.addressof(program))
    )


async def server(report, port, state):
    parent, stopped = os.getppid(), []
    signal.signal(signal.SIGRTMIN, lambda *_: stopped.append(True))
    with ringcomm.RendezvousServer(port=port, state=state) as running:
        report("serving", running.address)
        was_active = False
        while not stopped and os.getppid() == parent:
            if (is_active := running._running[1].is_active) and not was_active:
                report("active")
            was_active = is_active
            await asyncio.sleep(0.05)


async def rank(report, address, seed, settings, blocking, identity):
    state = None if identity.get("late") else (0, 0)
    worker = (BlockingWorker if blocking else RealWorker)(report, seed, state, 18)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for index in range(len(ORDERS)):
        signal.signal(signal.SIGRTMIN + index, worker.on_signal)
    connect = ringcomm.sync.connect if blocking else ringcomm.connect
    try:
        group = connect(address, config=ringcomm.BackendConfig(**settings), **identity)
        async with worker.within(group):
            await worker.run(group)
    except (ringcomm.RendezvousError, ringcomm.NotInitializedError, *INTERRUPTIONS) as error:
        report("out", worker.interrupted, repr(error))
    finally:
        worker.group = worker.shared = worker.kept = None


class RealWorker(Worker):
    def on_signal(self, number, frame):
        if (order := ORDERS[number - signal.SIGRTMIN]) == "stop":
            self.stopping = True
        else:
            self.orders.append(order)

    async def straggle(self):
        """Block the loop, sometimes for so long that the others ask who is holding them up."""
        time.sleep(1.3 if self.random.random() < 0.03 else 2 ** self.random.uniform(-9, -4))

    async def reset(self):
        """Send a TCP reset; or shut down the local socket of a link in shared memory."""
        with self.group._generation.engine.progress.lock:
            if not (links := self.open_links()):
                return False
            peer, link = self.random.choice(links)
            self.on_reset(peer)
            if link.transport == "tcp":  # Linux aborts a connection on a connect to AF_UNSPEC
                assert not ctypes.CDLL(None).connect(link.fileno(), bytes(16), 16)
            else:
                link.stream.sock.shutdown(socket.SHUT_RDWR)
        return True

    async def reconnect(self):
        """Reset the connection to the server a moment from now, so perhaps in a request."""
        client = self.group._backend._member.client
        if not (connection := client._connection):
            return False

        def reset():
            if (fd := connection._channel.sock.fileno()) >= 0:
                ctypes.CDLL(None).connect(fd, bytes(16), 16)

        loop, delay = self.group._generation._loop, 2 ** self.random.uniform(-13, -8)
        loop.call_soon_threadsafe(loop.call_later, delay, reset)
        return True

    async def cut(self):
        """Have the kernel drop all that comes on a TCP link. With no such link, reset one."""
        with self.group._generation.engine.progress.lock:
            if links := [each for each in self.open_links() if each[1].transport == "tcp"]:
                peer, link = self.random.choice(links)
                self.on_reset(peer)
                drop_incoming(link.stream)
                return True
        return await self.reset()

    async def fork(self):
        """The child exits at once, or outlives its parent's next few faults."""
        seconds = self.random.choice([0, 3])
        if not os.fork():
            with contextlib.suppress(BaseException):
                self.group = self.shared = self.kept = None
                gc.collect()
                time.sleep(seconds)
                atexit._run_exitfuncs()
            os._exit(0)


class BlockingWorker(RealWorker):
    async def interrupt(self):
        """Raise KeyboardInterrupt wherever a call is a moment from now, as Ctrl-C does."""
        sys.unraisablehook = self.on_unraisable
        signal.signal(signal.SIGALRM, self.on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 2 ** self.random.uniform(-15, -9))

    def on_unraisable(self, unraisable):
        """Python drops an exception that is raised in a finalizer, so the fault is made again."""
        if unraisable.exc_type is KeyboardInterrupt:
            self.orders.append("interrupt")
        else:
            sys.__unraisablehook__(unraisable)

    def on_alarm(self, number, frame):
        if not self.in_call:
            self.orders.append("interrupt")
            return
        stack = traceback.format_stack(frame, limit=4)
        self.report("interrupting", "".join(stack)[-1500:])
        raise KeyboardInterrupt

    def on_interruption(self):
        super().on_interruption()
        self.state = None  # it may have come between the return from `commit` and the update
