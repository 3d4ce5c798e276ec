"""Running a function with Python's signal handlers held back until it has ended.

Python runs a handler on the main thread between two instructions, and a signal mask does not stop
that, since another thread then takes the signal. So the handlers themselves are swapped. That also
resets the C handler and its flags, which an extension may have set, so those are put back at once.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Sequence
from itertools import compress
from types import FrameType
from typing import Any, TypeVar, TypeVarTuple

from ringcomm.support import system

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


def _numbers(*names: str) -> list[int]:
    return [int(getattr(signal, name)) for name in names if hasattr(signal, name)]


WARNINGS = _numbers("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
"""The signals by which schedulers tell a job to save its state."""
_COMMON = WARNINGS + _numbers(
    *("SIGINT", "SIGALRM", "SIGQUIT", "SIGCHLD", "SIGVTALRM", "SIGPROF", "SIGXCPU", "SIGBREAK")
)
"""The signals whose handlers commonly raise. Looking at all of them would take too long."""
# The wrappers in `signal` convert to enums, which takes ten times as long.
_get, _set = _signal.getsignal, _signal.signal
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_char * 256
"""Room for a `struct sigaction`, which is only saved, compared and restored."""
_Saved = tuple[int, Any, Any]
"""A signal, its Python handler, and its C action unless that is the one that Python installs."""
_Pending = dict[int, FrameType | None]
_main = threading.main_thread().ident
_plain: bytes | None = None


def held(function: Callable[[*Ts], T], *args: *Ts, numbers: Sequence[int] = _COMMON) -> T:
    """Call `function`, and only afterwards the handlers of the signals that came meanwhile."""
    if not any(map(callable, handlers := [*map(_get, numbers)])) or threading.get_ident() != _main:
        return function(*args)
    saved: list[_Saved] = []
    pending: _Pending = {}
    try:
        for number in compress(numbers, map(callable, handlers)):
            _sigaction(number, None, action := _Action())
            own = None if _essence(action) == _plain else action
            saved.append((number, handlers[numbers.index(number)], own))
            _install(number, pending.setdefault, own)
        return function(*args)
    finally:
        try:
            _restore(saved, handlers, numbers, pending)
        except BaseException:  # from a handler that is back already
            _restore(saved, handlers, numbers, pending)
            raise


def _essence(action: Any) -> bytes:
    """The handler, the mask and the flags, where Linux and macOS have them. The rest is padding."""
    raw: bytes = action.raw
    return raw[:16] + raw[136:140]


def _install(number: int, handler: Any, action: Any) -> None:
    global _plain
    _set(number, handler)
    if action is not None:
        if _plain is None:
            _sigaction(number, None, installed := _Action())
            _plain = _essence(installed)
        _sigaction(number, action, None)


def _restore(
    saved: list[_Saved], handlers: list[Any], numbers: Sequence[int], pending: _Pending
) -> None:
    """Safe to call again, wherever a handler that is back already has interrupted it."""
    try:
        while saved:
            _install(*saved[-1])
            del saved[-1]
        for number in [*pending]:  # only now, since a handler may replace itself
            handler, frame = handlers[numbers.index(number)], pending[number]
            del pending[number]
            handler(number, frame)
    finally:
        if saved or pending:
            _restore(saved, handlers, numbers, pending)


def _adopt_this_thread() -> None:
    global _main
    _main = threading.get_ident()


system.after_fork(_adopt_this_thread)
