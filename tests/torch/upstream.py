"""Runs one of PyTorch's backend tests in a rank that has joined already.

Importing this changes the environment, so only the nursery does.
"""

import importlib
import inspect
import os
import time
import types

os.environ.update(BACKEND="ringcomm", WORLD_SIZE="3")
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def _without_skips(test):
    """The suite skips by backend name and number of ranks. Here a listed test runs, or fails."""
    while hasattr(test, "__wrapped__"):
        if not test.__code__.co_qualname.lstrip("_").startswith(("skip", "require")):
            break
        test = test.__wrapped__
    return test


def _sleep(seconds):
    """The suite's barrier polls files, and would spend most of the run asleep."""
    time.sleep(0.005 if inspect.currentframe().f_back.f_code.co_name == "sync" else seconds)


def run(name, backend, rank, store):
    suite.time = types.SimpleNamespace(**vars(time) | {"sleep": _sleep})
    os.environ["BACKEND"] = suite.BACKEND = backend
    if "no_sync" in name:  # these pick their model by the backend's name, and only for that
        suite.BACKEND = "gloo"
    case = Case(name)
    case.rank, case.file_name = rank, store
    case._barrier()
    _without_skips(getattr(Case, name))(case)
    case._barrier()
