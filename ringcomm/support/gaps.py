"""The free ranges of a file that grows at its end."""

import bisect


class Gaps:
    """Hands out the shortest gap that fits, and joins neighbours as they are given back."""

    def __init__(self) -> None:
        self._end = 0
        self._by_size: list[tuple[int, int]] = []
        self._stops: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by stop

    def take(self, size: int) -> int:
        """The start of `size` bytes that are then in use."""
        if (index := bisect.bisect_left(self._by_size, (size, 0))) == len(self._by_size):
            self._end += size
            return self._end - size
        length, start = self._by_size[index]
        self._remove(start, start + length)
        if length > size:
            self.give(start + size, length - size)
        return start

    def give(self, start: int, size: int) -> None:
        stop = start + size
        if (before := self._starts.get(start)) is not None:
            self._remove(before, start)
            start = before
        if (after := self._stops.get(stop)) is not None:
            self._remove(stop, after)
            stop = after
        if stop == self._end:
            self._end = start
        else:
            self._stops[start], self._starts[stop] = stop, start
            bisect.insort(self._by_size, (stop - start, start))

    def _remove(self, start: int, stop: int) -> None:
        del self._stops[start], self._starts[stop]
        del self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]
