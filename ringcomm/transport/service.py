"""An event loop on a thread of its own, for work that must go on while the caller is busy."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ringcomm.errors import ConfigurationError
from ringcomm.support import system
from ringcomm.support.event import Event, new_future
from ringcomm.support.signals import held

T = TypeVar("T")


async def run_to_end(clean_up: Coroutine[Any, Any, None]) -> None:
    """Run `clean_up` to its end. A cancellation takes effect after that."""
    task = asyncio.create_task(clean_up)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def run_threadsafe(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> Future[T]:
    """`asyncio.run_coroutine_threadsafe`, but Ctrl-C in the caller cannot block the loop."""
    future: Future[T] = new_future()

    def start() -> None:
        (task := loop.create_task(coroutine)).add_done_callback(copy_outcome)
        future.add_done_callback(lambda _: pass_on_cancellation(task))

    def pass_on_cancellation(task: asyncio.Task[T]) -> None:
        if future.cancelled() and not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)

    def copy_outcome(task: asyncio.Task[T]) -> None:
        if task.cancelled():
            future.cancel()
        if future.set_running_or_notify_cancel():
            error = task.exception()
            future.set_result(task.result()) if error is None else future.set_exception(error)

    loop.call_soon_threadsafe(start)
    return future


def result_of(future: Future[T]) -> T:
    """`future.result()`. No signal handler runs with the future's lock held, which a loop needs."""
    ended = Event()
    held(future.add_done_callback, lambda _: ended.set())
    system.wait_for(ended)
    return held(future.result)


class ServiceLoop:
    def __init__(self, name: str) -> None:
        if library := system.green_threads():
            raise ConfigurationError(
                f"{library} has replaced this process's threads or `select`, and ringcomm needs the"
                " real ones: patch with thread=False and select=False, or use another process"
            )
        self.loop = system.new_event_loop()
        self._last: asyncio.Task[None] | None = None
        self._finished: Future[None] = new_future()
        self._finished.set_running_or_notify_cancel()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        system.block_sigpipe()
        with asyncio.Runner(loop_factory=lambda: self.loop):  # cancels what is left, and closes
            self.loop.run_forever()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return run_threadsafe(coroutine, self.loop)

    def finish(self, last: Callable[[], Coroutine[Any, Any, None]]) -> Future[None]:
        """Run `last`, then stop. The future cannot be cancelled. Only the first call counts."""
        finished = self._finished

        def start() -> None:
            self._last = self._last or self.loop.create_task(run())

        async def run() -> None:
            try:
                await last()
                finished.set_result(None)
            except Exception as error:
                finished.set_exception(error)
            finally:
                self.loop.stop()

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(start)
        return finished

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.join()

    def join(self) -> None:
        self._thread.join()


class Tasks:
    """Background tasks that end together. Made on their loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running: dict[asyncio.Task[Any], None] = {}  # ordered, so that simulations replay
        self._closed = False

    def start(
        self, function: Callable[..., Coroutine[Any, Any, Any]], *args: Any
    ) -> asyncio.Task[Any] | None:
        if self._closed:
            return None
        task = self._loop.create_task(function(*args))
        self._running[task] = None
        task.add_done_callback(self._running.pop)
        return task

    def start_threadsafe(
        self, function: Callable[..., Coroutine[Any, Any, Any]], *args: Any
    ) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self.start, function, *args)

    async def close(self) -> None:
        self._closed = True
        if self._running:  # a task cancelled before its first step would skip its clean-up
            await asyncio.sleep(0)
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)
