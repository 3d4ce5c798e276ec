"""Something that is in progress, and that others can wait for."""

import math
from collections.abc import Callable, Iterator

from ringcomm.engine.faults import Fault

Waker = Callable[[], object]


class Completion:
    """Ends once, either well or with a fault. It is only changed inside the engine."""

    ended = False
    fault: Fault | None = None
    wakers: tuple[Waker, ...] = ()
    """Called inside the engine, on whichever thread makes progress, as this ends."""
    deadline = math.inf
    errand: Waker | None = None
    """Work that must run outside the engine before this can go on. `attend` runs it."""

    def end(self) -> None:
        if not self.ended:
            self.ended, wakers, self.wakers = True, self.wakers, ()
            for wake in wakers:
                wake()

    def stop(self, fault: Fault) -> None:
        if not self.ended:
            self.fault = fault
            self.end()

    def then(self, wake: Waker) -> None:
        """Call `wake` once this has ended, which may be now, and whenever it has an errand."""
        if self.ended:
            wake()
        else:
            self.wakers += (wake,)

    def at_end(self, callback: Waker) -> None:
        """As `then`, but only for the end."""
        self.then(lambda: self.ended and callback())

    def forget(self, wake: Waker) -> None:
        if self.wakers:
            self.wakers = tuple([each for each in self.wakers if each != wake])

    def attend(self) -> None:
        """Outside the engine, run the errand, and act on a deadline that has passed."""

    def awaited(self) -> set[int]:
        """The ranks of its group that it cannot go on without."""
        return set()


ENDED = Completion()
ENDED.end()


class Chain(Completion):
    """Waits for completions one after the other, and ends with the last or with the first fault."""

    waiting = ENDED
    _steps: Iterator[Completion] = iter(())

    def follow(self, steps: Iterator[Completion]) -> None:
        """`steps` goes on inside the engine, on whichever thread ends what it has yielded."""
        self._steps = steps
        self._advance()

    def _advance(self) -> None:
        while not self.ended and self.waiting.ended:
            if self.waiting.fault:
                self.stop(self.waiting.fault)
            elif (step := next(self._steps, None)) is None:
                self.end()
            else:
                self.waiting = step
                if not step.ended:
                    step.wakers += (self._advance,)

    def stop(self, fault: Fault) -> None:
        self.waiting.forget(self._advance)
        self._steps = iter(())
        super().stop(fault)

    def awaited(self) -> set[int]:
        return self.waiting.awaited()
