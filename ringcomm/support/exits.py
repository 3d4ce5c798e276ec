"""Finding out which exception is ending the process, and whether it is a root cause."""

import sys
from types import CodeType

from ringcomm.errors import AbortedError, PeerLostError

_child_error: list[BaseException] = []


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


def watch_for_errors() -> None:
    """Make `uncaught_error` work in a child of `multiprocessing`.

    Older Pythons run such a child's exit handlers while its exception is being handled. Newer ones
    first print and drop it, with no hook. So watch the lines of the one function that does that.
    """
    process = sys.modules.get("multiprocessing.process")
    if sys.version_info >= (3, 12) and process and process.parent_process():
        monitoring = sys.monitoring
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
