"""Ranks for the tests, forked from one process that has paid for `import torch` already.

A test decorated with `on_ranks` has its body run in each rank, with the default group made.
"""

import faulthandler
import functools
import importlib
import inspect
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

from tests.ranks import PATIENT

REPOSITORY = Path(__file__).parents[2]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PATIENCE = 100


def on_ranks(size, *, backend="ringcomm", timeout=60, exits=None, quiet=True):
    """The body gets `rank`, `size` and the test's parameters. `exits` maps ranks to statuses."""

    def decorate(body):
        @functools.wraps(body)
        def test(nursery, **parameters):
            job = [body.__module__, body.__name__, size, backend, timeout, parameters]
            statuses, output = nursery.run(job)
            assert statuses == [(exits or {}).get(rank, 0) for rank in range(size)], output
            assert not (quiet and output), output

        _, _, *rest = inspect.signature(body).parameters.values()
        fixture = inspect.Parameter("nursery", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([fixture, *rest])
        return test

    return decorate


class Nursery:
    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=REPOSITORY,
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, job):
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def scratch():
    """A directory that the ranks of this test share."""
    return Path(os.environ["TEMP_DIR"])


def outwait(rank, size, last):
    """Hold rank `last` until the others have got here, without a call that its end could fail."""
    (scratch() / f"{rank} is here").touch()
    while rank == last and len(list(scratch().glob("* is here"))) < size:
        time.sleep(0.01)


def die(rank):
    """Be killed, without that failing the test."""
    (scratch() / f"{rank} dies").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def join(rank, size, backend="ringcomm", timeout=60, name="store"):
    import torch.distributed as dist

    method, limit = f"file://{scratch() / name}", timedelta(seconds=timeout)
    dist.init_process_group(backend, method, limit, size, rank)


def _rank(body, rank, size, backend, timeout, parameters, directory):
    os.environ["TEMP_DIR"] = directory
    log = os.open(scratch() / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    for name, seconds in PATIENT.items():
        mock.patch(name, seconds).start()
    if backend:
        join(rank, size, backend, timeout)
    body(rank, size, **parameters)


def _run(module, name, size, *settings):
    module = importlib.import_module(module)
    for preloaded in getattr(module, "PRELOAD", ()):
        importlib.import_module(preloaded)
    body = getattr(module, name).__wrapped__
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "output")
        output.touch()
        fork = multiprocessing.get_context("fork").Process
        ranks = [
            fork(target=_rank, args=(body, n, size, *settings, directory)) for n in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + PATIENCE + 5
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in ranks]
        for rank, process in enumerate(ranks):
            if statuses[rank] == -signal.SIGKILL and Path(directory, f"{rank} dies").exists():
                statuses[rank] = 0
            process.kill()
            process.join()
        return statuses, output.read_text()


if __name__ == "__main__":
    importlib.import_module("ringcomm.torch.factory").preload()
    for line in sys.stdin:
        print(json.dumps(_run(*json.loads(line))), flush=True)
