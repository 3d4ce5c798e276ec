"""The end of the process: acting last in it, and finding out which exception is its cause."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType

from ringcomm.errors import AbortedError, PeerLostError

_child_error: list[BaseException] = []
_callbacks: dict[Callable[[], None], None] = {}
_watched_process = 0


def at_exit(callback: Callable[[], None]) -> None:
    """Call `callback` as this process ends, after all else that could still use a group.

    That is after its other threads, its `atexit` handlers and its finalizers, whenever those were
    registered. Callbacks run newest first, and may run twice.
    """
    global _watched_process
    _callbacks[callback] = None
    if _watched_process != os.getpid():
        _watched_process = os.getpid()
        atexit.register(_LastHandler())
        process = sys.modules.get("multiprocessing.process")
        if process and process.parent_process():
            from multiprocessing.util import Finalize

            Finalize(None, _end_child, exitpriority=-sys.maxsize)
            _watch_for_errors()


def _run_callbacks() -> None:
    for callback in reversed(list(_callbacks)):
        callback()


class _LastHandler:
    """`atexit` lets go of its handlers once it has called them all, while threads still run."""

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            _run_callbacks()


def _end_child() -> None:
    """The last finalizer of a child of `multiprocessing`, which has yet to wait for its threads."""
    import multiprocessing

    if error := sys.exception():
        _child_error[:] = [error]
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    if (method or multiprocessing.get_start_method()) in ("fork", "forkserver"):
        threading._shutdown()  # type: ignore[attr-defined]
        _run_callbacks()  # since such a child ends by `os._exit`


def uncaught_error() -> BaseException | None:
    last = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return sys.exception() or next(iter(_child_error), last)


def is_secondary(error: BaseException | None) -> bool:
    """Whether an exception, or one that led to it, only reports the failure of another rank."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, PeerLostError | AbortedError):
            return True
        if isinstance(error, BaseExceptionGroup) and all(map(is_secondary, error.exceptions)):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _watch_for_errors() -> None:
    """Make `uncaught_error` work in a child of `multiprocessing`.

    Older Pythons run such a child's exit handlers while its exception is being handled. Newer ones
    first print and drop it, with no hook. So watch the lines of the one function that does that.
    """
    if sys.version_info >= (3, 12):
        process, monitoring = sys.modules["multiprocessing.process"], sys.monitoring
        owners = {monitoring.get_tool(tool): tool for tool in (3, 4)}  # the ids that are unreserved
        if "ringcomm" not in owners and (tool := owners.get(None)):
            monitoring.use_tool_id(tool, "ringcomm")
            monitoring.register_callback(tool, monitoring.events.LINE, _record_error)
            code = process.BaseProcess._bootstrap.__code__
            monitoring.set_local_events(tool, code, monitoring.events.LINE)


def _record_error(code: CodeType, line: int) -> None:
    error = sys.exception()
    if error and error.__traceback__ and error.__traceback__.tb_frame.f_code is code:
        _child_error[:] = [error]
