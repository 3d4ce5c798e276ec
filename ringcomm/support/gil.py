"""Keeping long transfers moving while other threads of the process compute.

numpy and system calls release the GIL. While another thread runs Python, each release then costs a
switch interval, which is 5 ms by default, and a long transfer makes hundreds. So the interval is
shortened for as long as one is moving data.
"""

import sys
import threading
import time

from ringcomm.support import system

_SHORT = 0.00002
_owners: set[object] = set()
_before = 0.0
_changing = threading.RLock()
_SAMPLED = 0.02
"""Seconds. The kernel only charges a running thread at each of its ticks."""


class _Sample(threading.local):
    taken = others = 0.0
    is_busy = False


_sample = _Sample()


def others_compute() -> bool:
    """Whether the process's other threads have lately kept a quarter of a core busy."""
    if (elapsed := system.monotonic() - _sample.taken) > _SAMPLED:
        others = time.process_time() - time.thread_time()
        _sample.is_busy = others - _sample.others > elapsed / 4
        _sample.taken, _sample.others = _sample.taken + elapsed, others
    return _sample.is_busy


def hurry(owner: object) -> None:
    """Shorten the interval until every owner has called `relax`."""
    global _before
    if owner not in _owners:
        with _changing:
            _owners.add(owner)
            if not _before and sys.getswitchinterval() > _SHORT:
                _before = sys.getswitchinterval()
                sys.setswitchinterval(_SHORT)


def relax(owner: object) -> None:
    global _before
    if owner in _owners:
        with _changing:
            if _before and _owners <= {owner}:
                if sys.getswitchinterval() <= _SHORT:  # or else the user has set another
                    sys.setswitchinterval(_before + 1e-7)  # it rounds down to microseconds
                _before = 0.0
            _owners.discard(owner)


def relax_all() -> None:
    """For transfers that have stalled. Those that still move data call `hurry` again."""
    for owner in list(_owners):
        relax(owner)


def _reset() -> None:
    global _changing
    _changing = threading.RLock()
    relax_all()


system.after_fork(_reset)
