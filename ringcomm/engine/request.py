"""Something that is in progress, and that a caller can wait for."""

from collections.abc import Callable

from ringcomm.engine.faults import Fault


class EngineRequest:
    """Ends once, either well or with a fault. It is only changed inside the engine."""

    __slots__ = ("done", "fault", "wake")

    def __init__(self) -> None:
        self.done = False
        self.fault: Fault | None = None
        self.wake: Callable[[], object] | None = None
        """Called as the request ends: inside the engine, on whichever thread makes progress."""

    def finish(self) -> None:
        self.done = True
        if wake := self.wake:
            wake()

    def stop(self, fault: Fault) -> None:
        if not self.done:
            self.fault = fault
            self.finish()

    def awaited(self) -> set[int]:
        """The ranks of its group that it cannot go on without."""
        return set()


ENDED = EngineRequest()
ENDED.finish()
