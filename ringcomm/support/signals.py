"""Deferring Python's signal handlers, so that one which raises only interrupts where that is safe.

Python runs a handler on the main thread between any two instructions, and a signal mask does not
stop that, since another thread then takes the signal. So the handlers themselves are swapped.
"""

import _signal  # type: ignore[import-not-found]
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar, TypeVarTuple

from ringcomm.support import system

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_NAMES = "INT", "TERM", "ALRM", "HUP", "QUIT", "USR1", "USR2", "CHLD", "VTALRM", "PROF", "BREAK"
_NUMBERS = [int(getattr(signal, f"SIG{name}")) for name in _NAMES if hasattr(signal, f"SIG{name}")]
"""The signals whose handlers commonly raise. Looking at all of them would take too long."""
_WARNINGS = [n for n in _NUMBERS if signal.Signals(n).name[3:] in ("TERM", "HUP", "USR1", "USR2")]
"""Those by which schedulers tell a job to save its state."""
# The wrappers in `signal` convert to enums, which takes ten times as long.
_get, _set = _signal.getsignal, _signal.signal

SignalHandler = Callable[[int, FrameType | None], object]
Swaps = list[tuple[int, SignalHandler, SignalHandler]]
"""Signals, each with its handler and the stand-in for that."""


class _Deferral:
    def __init__(self) -> None:
        self._seen: list[Any] = []
        self._swaps: Swaps = []
        self.disown()
        system.disown_in_children(self)

    def disown(self) -> None:
        self.main, self._deferring = threading.main_thread().ident, False
        self._pending: dict[int, SignalHandler] = {}

    def prepare(self) -> Swaps:
        """What `defer` and `resume` need. This changes nothing yet."""
        if threading.get_ident() != self.main:
            return []
        if (handlers := [*map(_get, _NUMBERS)]) != self._seen:
            found = [each for each in zip(_NUMBERS, handlers, strict=True) if callable(each[1])]
            swaps: Swaps = [(n, handler, partial(self._stand_in, handler)) for n, handler in found]
            self._seen, self._swaps = handlers, swaps
        return self._swaps

    def defer(self, swaps: Swaps) -> None:
        for number, _, stand_in in swaps:
            _set(number, stand_in)
            self._deferring = True

    def resume(self, swaps: Swaps) -> None:
        """Put the handlers back, and run those that were deferred. Safe to call twice."""
        for number, handler, stand_in in swaps:
            if _get(number) is stand_in:  # or a handler has installed another
                _set(number, handler)
        if swaps:
            self._deferring = False
            if self._pending:
                self._run_pending()

    def allow(self, sleep: Callable[[float | None], None], seconds: float | None) -> None:
        """Sleep, and let the handlers run meanwhile."""
        if not (self._deferring and threading.get_ident() == self.main):
            return sleep(seconds)
        try:
            self._deferring = False
            self._run_pending()
            return sleep(seconds)
        finally:
            self._deferring = True

    def _stand_in(self, handler: SignalHandler, number: int, frame: FrameType | None) -> None:
        if self._deferring:
            self._pending[number] = handler
        else:
            handler(number, frame)

    def _run_pending(self) -> None:
        while self._pending:
            number, handler = self._pending.popitem()
            handler(number, sys._getframe())


handlers = _Deferral()
_RUNNING = {each.__code__ for each in (_Deferral.allow, _Deferral.resume)}


def hold_warnings(function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call `function`, and only afterwards the handlers of a scheduler's warning signals.

    A handler that saves a checkpoint then sees whole results, as it does around code in C++.
    """
    saved: dict[int, SignalHandler] = {}
    for number in _WARNINGS:
        if callable(handler := _get(number)):
            saved[number] = handler
    if not saved or threading.get_ident() != handlers.main:
        return function(*args)
    held: dict[int, FrameType | None] = {}
    try:
        for number in saved:
            _set(number, held.setdefault)
        return function(*args)
    finally:
        for number, handler in saved.items():
            _set(number, handler)
        for number, frame in held.items():
            saved[number](number, frame)


def raised_by_handler(error: BaseException) -> bool:
    """Whether `error` comes from a handler that had been deferred to a safe moment."""
    codes = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    return bool(codes & _RUNNING)
