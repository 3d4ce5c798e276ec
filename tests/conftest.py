"""Every test fails if it leaves a task, thread, descriptor or process behind."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import pytest_asyncio

from tests.ranks import PATIENT

_LAUNCHERS = (
    "RINGCOMM_",
    "OMPI_",
    "PMI",
    "MPI_LOCAL",
    "SLURM_",
    "TORCHELASTIC_",
    "MASTER_",
    "LOCAL_",
)
_LOOPS = {"asyncio": asyncio.new_event_loop}

with contextlib.suppress(ImportError):  # there is none for Windows
    import uvloop

    _LOOPS["uvloop"] = uvloop.new_event_loop
    uvloop.new_event_loop().close()  # libuv opens one pipe for the life of the process


# A shell's background job ignores Ctrl-C, and so would every process that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_asyncio_loop_factories(config, item):
    return _LOOPS if item.get_closest_marker("both_loops") else {"asyncio": _LOOPS["asyncio"]}


def _resources():
    me = psutil.Process()
    found = {f"thread {thread.name} {thread.ident}" for thread in threading.enumerate()}
    found |= {f"process {child.pid}" for child in me.children(recursive=True)}
    if sys.platform == "linux":
        for entry in os.scandir("/proc/self/fd"):
            target = os.path.realpath(entry)
            if not target.endswith("/fd"):  # the listing's own
                found.add(f"descriptor {entry.name} {os.path.basename(target)}")
    return found


@pytest.fixture(autouse=True)
def _no_leaks(monkeypatch):
    for name in list(os.environ):
        if name.startswith(_LAUNCHERS) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    before = _resources()
    yield
    deadline = time.monotonic() + 3
    while (leaked := _resources() - before) and time.monotonic() < deadline:
        gc.collect()  # an unclosed socket that this finds warns, and warnings are errors
        time.sleep(0.02)
    assert not leaked


@pytest.fixture
def patient(monkeypatch):
    """For tests of exact blame in which no process is frozen. Forked ranks inherit it."""
    for name, seconds in PATIENT.items():
        monkeypatch.setattr(name, seconds)


@pytest_asyncio.fixture
async def _no_tasks(_no_leaks):
    yield
    assert asyncio.all_tasks() == {asyncio.current_task()}


def pytest_collection_modifyitems(items):
    for item in items:
        if pytest_asyncio.is_async_test(item):
            item.fixturenames.insert(0, "_no_leaks")
            item.fixturenames.append("_no_tasks")
