"""The memory of a rank's shared arrays, which its peers on the host can map and read.

It is one sparse file with no name. An array is a range of it, whose pages go back to the system
with the array's last view. A peer maps the whole file, so an offset is all that it must be told.
"""

import bisect
import io
import mmap
import os
import threading
from collections import deque

import numpy as np

from ringcomm.support import memory
from ringcomm.support.arrays import Array
from ringcomm.support.gaps import Gaps


class Heap:
    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._size = 0
        self.ranges: list[memory.Range] = []  # by address
        self._gaps = Gaps()
        self._freed: deque[memory.Range] = deque()  # finalizers add to it, so it takes no lock
        self._changing = threading.Lock()

    @property
    def fd(self) -> int:
        """It is -1 until the first array has been made."""
        return self._file.fileno() if self._file else -1

    def allocate(self, nbytes: int) -> Array:
        """Bytes that stay valid after the heap has closed. Raises `OSError` if there are none."""
        size = -(-nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        with self._changing:
            self._file = self._file or memory.create_shared_memory(0)
            self._reclaim()
            offset = self._gaps.take(size)
            try:
                if offset + size > self._size:
                    os.ftruncate(self.fd, offset + size)
                    self._size = offset + size
                mapping = memory.Mapping(self.fd, size, offset, on_free=self._freed.append)
            except OSError:
                self._gaps.give(offset, size)
                raise
            self._reclaim()  # it may lie where an array was that has been freed meanwhile
            bisect.insort(self.ranges, mapping.range, key=_address)
        return np.asarray(mapping)[:nbytes]

    def _reclaim(self) -> None:
        while self._freed:
            freed = self._freed.popleft()
            del self.ranges[bisect.bisect_left(self.ranges, freed.address, key=_address)]
            self._gaps.give(freed.offset, freed.size)

    def offset_of(self, array: Array) -> int | None:
        """Where the contiguous `array` lies in the file, if it does."""
        if self.ranges:
            address = memory.address_of(array)
            with self._changing:
                after = bisect.bisect_right(self.ranges, address, key=_address)
                if after and not (found := self.ranges[after - 1]).freed:
                    start = address - found.address
                    return found.offset + start if start <= found.size - array.nbytes else None
        return None

    def close(self) -> None:
        with self._changing:
            file, self._file, self._size, self.ranges = self._file, None, 0, []
            if file:
                file.close()
            self._gaps, self._freed = Gaps(), deque()


def _address(found: memory.Range) -> int:
    return found.address
