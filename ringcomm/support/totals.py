"""The counters of a whole process, which outlast its groups."""

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

from ringcomm.support import system

FIELDS = "calls", "seconds", "bytes_sent", "bytes_received"


class Source(Protocol):
    def add_to_totals(self) -> None:
        """Call `add` for whatever has been counted since the last time."""


class _Totals:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sources: weakref.WeakSet[Source] = weakref.WeakSet()
        self.operations: defaultdict[str, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(FIELDS, 0)
        )
        self.errors: Counter[str] = Counter()
        self.events = {"joins": 0, "regroups": 0, "losses": 0}


_totals = _Totals()
system.after_fork(lambda: _Totals.__init__(_totals))


def is_inside() -> bool:
    """Whether this thread holds the counters' lock, as a signal handler's may."""
    return _totals.lock._is_owned()  # type: ignore[attr-defined, no-any-return]


def watch(source: Source) -> None:
    with _totals.lock:
        _totals.sources.add(source)


def add(operation: str, amounts: Iterable[float]) -> None:
    """`amounts` are those of the `FIELDS`."""
    with _totals.lock:
        counters = _totals.operations[operation]
        for field, amount in zip(FIELDS, amounts, strict=True):
            counters[field] += amount


def count(event: str) -> None:
    with _totals.lock:
        _totals.events[event] += 1


def count_error(error: BaseException) -> None:
    with _totals.lock:
        _totals.errors[type(error).__name__] += 1


def stats() -> dict[str, Any]:
    """This process's counters over all its groups and generations. They never go down.

    `"operations"` maps names to `calls`, `seconds`, `bytes_sent` and `bytes_received`. `"errors"`
    maps the names of error types to how often calls have raised them. `"joins"`, `"regroups"` and
    `"losses"` count this process's joins and regroups, and the lost ranks that it has heard of.
    """
    with _totals.lock:
        sources = list(_totals.sources)
    for source in sources:  # without the lock, which an engine takes while it holds its own
        source.add_to_totals()
    with _totals.lock:
        operations = {name: dict(each) for name, each in sorted(_totals.operations.items())}
        return {"operations": operations, "errors": dict(_totals.errors), **_totals.events}
