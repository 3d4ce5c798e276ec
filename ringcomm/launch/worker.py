"""One rank of `spawn`: it reads its task, runs it, and reports how that went."""

import asyncio
import contextlib
import faulthandler
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from ringcomm.config import BackendConfig
from ringcomm.launch import task
from ringcomm.support import exits, processes, registered, system


class Returned(NamedTuple):
    pickled: bytes


class Raised(NamedTuple):
    pickled: bytes | None
    """`None` if the exception cannot be pickled."""
    summary: str
    traceback: str
    secondary: bool
    """It only reports the failure of another rank."""


def _describe(error: BaseException) -> Raised:
    pickled = None
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    stack = "".join(traceback.format_exception(error))
    return Raised(pickled, summary, stack, exits.is_secondary(error))


def _run(fn: Callable[..., Any], args: tuple[Any, ...], config: BackendConfig, types: Any) -> Any:
    from ringcomm import sync
    from ringcomm.group import connect

    registered.add(types)
    registered.inherited.update(types)

    async def run_async() -> Any:
        async with connect(config=config) as group:
            return await fn(group, *args)

    if inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__):
        with asyncio.Runner(loop_factory=system.new_event_loop) as runner:
            return runner.run(run_async())
    with sync.connect(config=config) as group:
        result = fn(group, *args)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("fn returned a coroutine, but is not an `async def` function itself")
        return result


def main() -> None:
    faulthandler.enable()
    with system.private(os.fdopen(processes.inherited_pipes()[0], "wb")) as pipe:
        outcome: Returned | Raised
        try:
            outcome = Returned(cloudpickle.dumps(_run(*task.decode(sys.stdin.buffer.read()))))
        except BaseException as error:
            outcome = _describe(error)
        pickle.dump(outcome, pipe)
    if isinstance(outcome, Raised):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # a thread that fn left running must not delay the exit
