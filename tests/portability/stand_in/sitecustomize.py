"""Takes from Python what another system lacks, in every process that has this folder on its path.

    PYTHONPATH=$PWD/tests/portability/stand_in STAND_IN=windows pytest tests/testing

The kernel is still this one: it shows that the fallbacks work, not how that system behaves.
"""

import os
import select
import signal
import socket
import sys
import time
import types


class _Missing:
    """Hides a method that a class inherits from C."""

    def __get__(self, *_):
        raise AttributeError("not on this system")


def _remove(module, names):
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)


def _not_linux():
    import selectors

    _remove(select, "epoll EPOLLIN EPOLLOUT")
    _remove(os, "memfd_create posix_fallocate sched_getaffinity sched_setaffinity pidfd_open")
    _remove(socket, "SO_PEERCRED TCP_KEEPIDLE TCP_INFO TCP_USER_TIMEOUT")
    selectors.DefaultSelector = getattr(selectors, "PollSelector", selectors.SelectSelector)

    def no_proc(event, args):
        if event == "open" and str(args[0]).startswith("/proc/"):
            frame = sys._getframe(1)
            while frame and "pathlib" in frame.f_code.co_filename:
                frame = frame.f_back
            if frame and frame.f_globals["__name__"].startswith("ringcomm"):
                raise FileNotFoundError(args[0])

    sys.addaudithook(no_proc)


def _like_windows():
    import asyncio
    import concurrent.futures.thread  # noqa: F401
    import random  # noqa: F401  (it registers for forks as it is imported)
    import selectors

    selectors.DefaultSelector = selectors.SelectSelector
    _remove(select, "poll POLLIN POLLOUT")
    _remove(os, "fork register_at_fork sched_yield killpg fchmod")
    _remove(signal, "SIGKILL SIGHUP SIGQUIT SIGSTOP")
    _remove(socket, "send_fds recv_fds")
    socket.socket.sendmsg = socket.socket.recvmsg = _Missing()
    asyncio.selector_events._HAS_SENDMSG = False
    sys.modules.update(uvloop=None)

    def socketpair():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            first = socket.create_connection(listener.getsockname())
            return listener.accept()[0], first

    socket.socketpair = socketpair
    fine = time.monotonic
    time.monotonic = lambda: fine() // 0.015625 * 0.015625 - 1000  # and not perf_counter's origin

    class Proactor(asyncio.SelectorEventLoop):
        def add_reader(self, *_):
            raise NotImplementedError

        add_writer = remove_reader = remove_writer = add_signal_handler = add_reader

    asyncio.events.new_event_loop = asyncio.new_event_loop = Proactor


def _load_ringcomm_on(platform):
    """Only ringcomm is told of another platform: the standard library knows better."""

    real, sys.modules["sys"] = sys, types.SimpleNamespace(**vars(sys) | {"platform": platform})
    try:
        assert "ringcomm.support.system" not in real.modules
        from ringcomm.support import memory, processes, system  # noqa: F401
    finally:
        real.modules["sys"] = real


if sys.platform == "linux" and (name := os.environ.get("STAND_IN")):
    import asyncio, ctypes, mmap, pathlib, subprocess  # noqa: E401, F401, I001

    _not_linux()
    if name == "windows":
        _like_windows()
    _load_ringcomm_on(name)
