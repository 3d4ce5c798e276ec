"""Where the elements of a datatype lie in memory, in terms that numpy can index by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ringcomm.support.arrays import EMPTY, Array, Dtype


@dataclass(eq=False)
class Typemap:
    """Each element lies at `offset`, plus a step along each axis, plus an entry of `index`.

    Offsets and strides are in bytes. Regular types, such as subarrays, need no index.
    """

    base: Dtype
    """The type of every element. A struct of several types is handled as its bytes."""
    lb: int
    extent: int
    alignment: int
    offset: int = 0
    axes: tuple[tuple[int, int], ...] = ()
    """Each a count and a stride, the outermost first."""
    index: Array | None = None
    is_mixed: bool = False
    elements: int = 1
    """As MPI counts them, which for a mixed type is not by the byte."""
    pair: Dtype | None = None
    """The packed value and rank, for `MINLOC` and `MAXLOC`."""
    name: str = ""
    recipe: Any = None
    """The arguments that made a derived type."""

    @cached_property
    def length(self) -> int:
        """How many items of `base` it has."""
        return math.prod(n for n, _ in self.axes) * (1 if self.index is None else len(self.index))

    @property
    def size(self) -> int:
        return self.length * self.base.itemsize

    @cached_property
    def is_dense(self) -> bool:
        """Whether any number of them is one run of memory, from the start of the buffer."""
        is_run = self.index is None and self.axes in ((), ((self.length, self.base.itemsize),))
        return is_run and self.size == self.extent and not self.offset

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        if not self.length:
            return 0, 0
        spans = [(count - 1) * stride for count, stride in self.axes]
        low, high = (0, 0) if self.index is None else (int(self.index.min()), int(self.index.max()))
        low += sum(min(0, span) for span in spans)
        high += sum(max(0, span) for span in spans) + self.base.itemsize
        return self.offset + low, self.offset + high

    def repeated(self, count: int, stride: int) -> "Typemap":
        if count < 0:
            raise ValueError(f"a count must not be negative, but is {count}")
        axes, span = self.axes, (count - 1) * stride
        if axes and stride == axes[0][0] * axes[0][1]:
            axes = (count * axes[0][0], axes[0][1]), *axes[1:]
        elif count != 1:
            axes = (count, stride), *axes
        lb, extent = (self.lb + min(0, span), self.extent + abs(span)) if count else (0, 0)
        return replace(self, axes=axes, lb=lb, extent=extent, elements=self.elements * count)

    def positions(self) -> Array:
        """The offset of every element, in order."""
        found = self.offset + (np.zeros(1, np.intp) if self.index is None else self.index)
        for count, stride in reversed(self.axes):
            found = np.add.outer(np.arange(count) * stride, found).ravel()
        return found

    def in_blocks(self, lengths: Any, displacements: Any) -> "Typemap":
        """Runs of that many of this type, at those offsets."""
        starts = np.asarray(displacements, np.intp)
        counts = np.broadcast_to(np.asarray(lengths, np.intp), starts.shape)
        firsts = starts - (np.cumsum(counts) - counts) * self.extent
        items = np.repeat(firsts, counts) + np.arange(counts.sum()) * self.extent
        if not len(items):
            return self.repeated(0, 0)
        low, high = int(items.min()), int(items.max())
        spread = replace(self, lb=self.lb + low, extent=self.extent + high - low)
        return spread._at(np.add.outer(items, self.positions()).ravel(), len(items) * self.elements)

    def _at(self, positions: Array, elements: int) -> "Typemap":
        steps, first = np.diff(positions), int(positions[0])
        if (steps != steps[:1]).any():
            return replace(self, offset=0, axes=(), index=positions, elements=elements)
        axes = ((len(positions), int(steps[0])),) if len(steps) else ()
        return replace(self, offset=first, axes=axes, index=None, elements=elements)


def join(fields: Sequence[Typemap]) -> Typemap:
    """The struct of fields that are already in their places."""
    if not (fields := [field for field in fields if field.length]):
        return Typemap(EMPTY.dtype, 0, 0, 1).repeated(0, 0)
    is_mixed = any(field.is_mixed or field.base != fields[0].base for field in fields)
    positions = [
        np.add.outer(field.positions(), np.arange(field.base.itemsize if is_mixed else 1)).ravel()
        for field in fields
    ]
    lb, alignment = min(field.lb for field in fields), max(field.alignment for field in fields)
    extent = max(field.lb + field.extent for field in fields) - lb
    base = EMPTY.dtype if is_mixed else fields[0].base
    whole = Typemap(base, lb, extent + -extent % alignment, alignment, is_mixed=is_mixed)
    return whole._at(np.concatenate(positions), sum(field.elements for field in fields))
