"""Blocking until the first of several requests is done."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from ringcomm.engine.request import Request, blame, check_timeout
from ringcomm.support.system import monotonic


def wait_any(requests: Iterable[Request[Any]], timeout: float | None = None) -> int:
    """Block until one of `requests` is done, and return its index: the lowest, if several are.

    A request that failed is done too, and its `wait` raises. Async code uses `asyncio.wait`.
    Raises `ValueError` if there are none, and `CollectiveTimeoutError` after `timeout` seconds.
    """
    until = math.inf if timeout is None else monotonic() + check_timeout(timeout)
    if not (given := list(requests)):
        raise ValueError("wait_any needs at least one request")
    for each in given:
        if not isinstance(each, Request):
            raise TypeError(f"wait_any takes what group.start returns, not {type(each).__name__}")
    while not any(each.ended for each in given):
        _block_for_any(given, until)
        if timeout is not None and monotonic() >= until and not any(each.ended for each in given):
            text = f"Timed out after {timeout:g} s waiting for any of {len(given)} requests"
            text = f"{text}, such as {given[0].describe()}"
            raise blame(given, timeout)._replace(kind="timeout", text=text).error()
    return next(index for index, each in enumerate(given) if each.ended and each.done())


def _block_for_any(requests: list[Request[Any]], until: float) -> None:
    """This thread drives the first request's engine, and the others' own threads drive theirs."""
    first: Request[None] = Request(requests[0].context)
    progress = first.context.progress

    def wake() -> None:
        progress.submit(partial(progress.enter, first.end))

    waker = {each.context.progress: wake for each in requests} | {progress: first.end}
    due = min(requests, key=lambda each: each.deadline)
    try:
        for each in requests:
            with (own := each.context.progress).lock:
                each.pin() if own is not progress else None
                each.then(waker[own])
        first.join(min(until, due.deadline))
        due.attend()
    finally:
        for each in requests:
            with (own := each.context.progress).lock:
                each.forget(waker[own])
