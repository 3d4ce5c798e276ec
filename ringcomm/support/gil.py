"""Getting the GIL back quickly during long transfers.

numpy and system calls release the GIL. While another thread runs Python, each release then costs a
switch interval, which is 5 ms by default, and a long transfer makes hundreds. So the interval is
shortened for as long as one is moving data.
"""

import sys
import threading

from ringcomm.support import system

_SHORT = 0.00002
_owners: set[object] = set()
_before = 0.0
_changing = threading.RLock()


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
