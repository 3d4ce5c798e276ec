"""The memory of a rank's shared arrays, which its peers on the host can map and read.

It is one sparse file with no name. An array is a range of it, whose pages go back to the system
with the array's last view. A peer maps the whole file, so an offset is all that it must be told.
"""

import bisect
import mmap
import os
import threading

import numpy as np

from ringcomm.support import memory
from ringcomm.support.arrays import Array


class Heap:
    def __init__(self) -> None:
        self.fd = -1
        self._size = 0
        self.ranges: list[memory.Range] = []  # by address
        self._changing = threading.Lock()

    def allocate(self, nbytes: int) -> Array:
        """Bytes that stay valid after the heap has closed. Raises `OSError` if there are none."""
        size = -(-nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        with self._changing:
            if self.fd < 0:
                self.fd = memory.create_shared_memory(0)
            live, offset = [each for each in self.ranges if not each.freed], 0
            for each in sorted(live, key=lambda each: each.offset):
                if each.offset - offset >= size:
                    break
                offset = each.offset + each.size
            if offset + size > self._size:
                os.ftruncate(self.fd, offset + size)
                self._size = offset + size
            mapping = memory.Mapping(self.fd, size, offset, owns_pages=True)
            self.ranges = sorted([*live, mapping.range], key=_address)
        return np.asarray(mapping)[:nbytes]

    def offset_of(self, array: Array) -> int | None:
        """Where the contiguous `array` lies in the file, if it does."""
        if ranges := self.ranges:
            address = memory.address_of(array)
            found = ranges[bisect.bisect_right(ranges, address, key=_address) - 1]
            start = address - found.address
            if not found.freed and 0 <= start <= found.size - array.nbytes:
                return found.offset + start
        return None

    def close(self) -> None:
        with self._changing:
            if self.fd >= 0:
                os.close(self.fd)
            self.fd, self._size, self.ranges = -1, 0, []


def _address(found: memory.Range) -> int:
    return found.address
