"""Keeping objects alive in this process for as long as a forked child may use its own copies.

The child inherits the writing end of a pipe, which closes once it and its own children have all
exited or called `exec`. Until then a thread here waits at the other end, and holds the objects.
"""

import os
import threading
import weakref

from ringcomm.support import system

_objects: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_forks: dict[int, tuple[list[object], int, int]] = {}
"""By the thread that is forking: the objects, and the two ends of the pipe."""
_for_good: list[object] = []
"""Those of children that cannot be watched, for lack of a descriptor or a thread."""


def keep_for_children(value: object) -> None:
    _objects[id(value)] = value


def _before_fork() -> None:
    if held := [each() for each in _objects.valuerefs()]:
        try:
            _forks[threading.get_ident()] = (held, *os.pipe())
        except OSError:
            _for_good.append(held)


def _in_parent() -> None:
    if fork := _forks.pop(threading.get_ident(), None):
        held, reader, writer = fork
        os.close(writer)
        try:
            threading.Thread(None, _hold, "ringcomm-child", (held, reader), daemon=True).start()
        except RuntimeError:
            _for_good.append(held)
            os.close(reader)


def _hold(held: list[object], reader: int) -> None:
    os.read(reader, 1)
    os.close(reader)
    held.clear()


def _in_child() -> None:
    _objects.clear()
    while _forks:
        os.close(_forks.popitem()[1][1])


system.at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
