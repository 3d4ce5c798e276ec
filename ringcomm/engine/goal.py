"""Something to wait for."""

from collections.abc import Callable

from ringcomm.engine.faults import Fault


class Goal:
    """Ends once, well or with a fault. Changed only under the engine's lock."""

    __slots__ = ("done", "fault", "wake")

    def __init__(self) -> None:
        self.done = False
        self.fault: Fault | None = None
        self.wake: Callable[[], object] | None = None
        """Set by a waiter as it goes to sleep. Called on any thread, with the lock held."""

    def finish(self) -> None:
        self.done = True
        if wake := self.wake:
            wake()

    def stop(self, fault: Fault) -> None:
        if not self.done:
            self.fault = fault
            self.finish()
