"""Where this process's threads and tasks are, for `ringcomm status --stacks`."""

import asyncio
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_MOST_STACKS, _MOST_FRAMES, _LONGEST = 64, 48, 500
_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def note_running_loop() -> None:
    """Have `capture` show the tasks of the running loop, if there is one."""
    if loop := asyncio._get_running_loop():
        _loops.add(loop)


def capture() -> list[dict[str, Any]]:
    """A `name` and `frames` for each thread and task that is not ringcomm's own, innermost last.

    A frame has its `file`, `line` and `function`. No source is read, since a disk may be stuck.
    """
    return list(itertools.starmap(_describe, itertools.islice(_stacks(), _MOST_STACKS)))


def has_several() -> bool:
    """Whether the program has more than one line of work: a second thread, or a second task."""
    tasks = sum(len(asyncio.all_tasks(loop)) for loop in list(_loops))
    return tasks > 1 or len(_threads()) > 1


def _threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if not thread.name.startswith("ringcomm")]


def _stacks() -> Iterator[tuple[str, Iterable[FrameType]]]:
    frames = sys._current_frames()
    for thread in _threads():
        if frame := frames.get(thread.ident or 0):
            outwards = [each for each, _ in traceback.walk_stack(frame)]
            yield f"thread {thread.name}", reversed(outwards)
    for loop in list(_loops):
        for task in sorted(asyncio.all_tasks(loop), key=asyncio.Task.get_name):
            if not getattr(task.get_coro(), "cr_running", False):  # or its thread has shown it
                yield f"task {task.get_name()}", _awaiting(task.get_coro())


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _describe(name: str, frames: Iterable[FrameType]) -> dict[str, Any]:
    described = [
        {
            "file": frame.f_code.co_filename[-_LONGEST:],
            "line": frame.f_lineno,
            "function": frame.f_code.co_qualname[-_LONGEST:],
        }
        for frame in list(frames)[-_MOST_FRAMES:]
    ]
    return {"name": name[:_LONGEST], "frames": described}
