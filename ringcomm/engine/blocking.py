"""Blocking calls, which an exception from a signal handler may interrupt at any line.

The call's promises then hold, or its group fails. A collective that is interrupted fails the group
in any case. A message need not, so while one is sent or received the handlers only run where the
call can be undone: while it sleeps, and just before it returns.
"""

from collections.abc import Coroutine
from typing import Any, TypeVar

from ringcomm.engine.call import Prepared, Site
from ringcomm.engine.communicator import Communicator
from ringcomm.engine.waiting import BLOCKING, complete
from ringcomm.errors import DistributedError
from ringcomm.support.signals import handlers, raised_by_handler

T = TypeVar("T")
REFUSALS = TypeError, ValueError
"""What a bad argument raises."""
_ON_PURPOSE = DistributedError, *REFUSALS


def run_blocking(comm: Communicator, prepared: Prepared[Any], site: Site | None) -> Any:
    """The caller must return the result with no further line, at which it could be lost."""
    comm.progress.refuse_nesting()
    if prepared[0].partner is not None:
        return _run_message(comm, prepared, site)
    call = None
    try:
        call = comm.start(prepared, BLOCKING, site)
        return complete(call.complete(prepared)) if call else prepared[2]
    except BaseException as error:
        is_harmless = getattr(prepared, "leaves_group_usable", False)
        if call or (was_accepted(comm, prepared) and not is_harmless):
            comm.recover(call, error)
        raise


def _run_message(comm: Communicator, prepared: Prepared[Any], site: Site | None) -> Any:
    swaps, call = handlers.prepare(), None
    begun = started = False
    try:
        try:
            handlers.defer(swaps)
            begun = True
            call, started = comm.start(prepared, BLOCKING, site), True
            result = complete(call.complete(prepared)) if call else prepared[2]
        finally:
            handlers.resume(swaps)
        return result
    except BaseException as error:
        plan, work = prepared[:2]
        if call:
            comm.recover(call, error)
        elif started and plan.message and isinstance(work, tuple):
            plan.message.undo(work[0])
        if begun and not _is_foreseen(error):
            comm.recover(None, error)
        handlers.resume(swaps)
        raise


def _is_foreseen(error: BaseException) -> bool:
    """Whether `error` was raised at a point where the call's own clean-up is enough."""
    return isinstance(error, _ON_PURPOSE) or raised_by_handler(error)


def was_accepted(comm: Communicator, prepared: Prepared[Any]) -> bool:
    """Whether the key and the timeout are sound. If not, the call has not started."""
    try:
        comm.check_options(*prepared[3:])
    except REFUSALS:
        return False
    return True


def guard(comm: Communicator, coroutine: Coroutine[Any, Any, T], *, alone: bool = False) -> T:
    """Complete a coroutine that makes calls of its own. An interruption fails the group.

    If they are calls of this rank `alone`, the exception of a signal handler does not.
    """
    try:
        comm.progress.refuse_nesting()
    except RuntimeError:
        coroutine.close()
        raise
    swaps, begun = handlers.prepare() if alone else [], False
    try:
        try:
            handlers.defer(swaps)
            begun = True
            result = complete(coroutine)
        finally:
            handlers.resume(swaps)
        return result
    except BaseException as error:
        coroutine.close()
        is_foreseen = _is_foreseen(error) if alone else isinstance(error, _ON_PURPOSE)
        if not is_foreseen and (begun or not alone):
            comm.recover(None, error)
        handlers.resume(swaps)
        raise
