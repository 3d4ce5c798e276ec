"""Labels, which tell the receiver of a piece its dtype and shape.

A label has a fixed room. It holds two lengths, the piece's layout and, if they fit, its data. What
does not fit is the piece's *rest*, which follows.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ringcomm.engine.faults import MisfitError
from ringcomm.errors import ProtocolError
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array, Layout

HEAD = struct.Struct("<QQ")
"""The length of the layout, and that of the rest. A blank label has no layout."""
PADDED = 64
"""A shorter heading is padded to this length, which aligns the data behind it."""


class Heading(NamedTuple):
    """How the label of a piece begins."""

    text: bytes
    spilled: bytes
    """The layout, if even that does not fit."""
    inline: bool
    """Whether the data fits behind it."""


@lru_cache(1024)
def heading(dtype: arrays.Dtype, shape: arrays.Shape, room: int) -> Heading:
    layout = Layout(arrays.portable(dtype), shape)
    description, nbytes = layout.encode(), layout.nbytes
    length, description = len(description), description.ljust(PADDED - HEAD.size, b"\0")
    free = room - HEAD.size - len(description)
    if free < 0:
        return Heading(HEAD.pack(length, length + nbytes), description, False)
    return Heading(HEAD.pack(length, nbytes * (nbytes > free)) + description, b"", nbytes <= free)


def write_label(label: memoryview, piece: Array) -> Array:
    """Returns the rest, which is a copy if the piece is no longer than the label."""
    text, spilled, inline = heading(piece.dtype, piece.shape, len(label))
    data = arrays.raw(piece)
    label[: len(text)] = text
    if inline:
        label[len(text) : len(text) + len(data)] = data.data
        return EMPTY
    is_copied = spilled or len(data) <= len(label)
    return np.concatenate((np.frombuffer(spilled, np.uint8), data)) if is_copied else data


def check_fit(chunk: int, out: Layout, piece: Layout) -> None:
    if out != piece:
        raise MisfitError(chunk, out, piece)


class Arrival:
    """A piece on its way in. `rest` is the room for what did not fit its label."""

    def __init__(self, label: memoryview, target: Array | None, chunk: int) -> None:
        self._target, self._chunk = target, chunk
        self._array: Array | None = None
        if target is not None and target.flags.c_contiguous:
            text, spilled, inline = heading(target.dtype, target.shape, len(label))
            if not spilled and label[: len(text)].tobytes() == text:  # it is as expected
                self._array, self.rest = target, arrays.raw(target)
                if inline:
                    self.rest.data[:] = label[len(text) : len(text) + len(self.rest)]
                    self.rest = EMPTY
                return
        self._length, remaining = HEAD.unpack_from(label)
        start = HEAD.size + self._length
        if start > len(label):
            self.rest = np.empty(remaining, np.uint8)
            return
        self.rest = self._make_room(label[HEAD.size : start])
        if not remaining:
            _fill(self.rest, label[max(start, PADDED) :][: len(self.rest)])
            self.rest = EMPTY
        elif remaining != len(self.rest):
            raise ProtocolError("a piece's label contradicts itself")

    def _make_room(self, description: memoryview) -> Array:
        layout, target = Layout.decode(description.tobytes()), self._target
        if target is not None:
            check_fit(self._chunk, Layout.of(target), layout)
        direct = target is not None and target.flags.c_contiguous
        self._array = target if target is not None and direct else layout.allocate()
        return arrays.raw(self._array)

    @property
    def nbytes(self) -> int:
        return len(self.rest) - self._length if self._array is None else self._array.nbytes

    def finish(self) -> Array:
        if self._array is None:
            rest = self.rest.data
            _fill(self._make_room(rest[: self._length]), rest[self._length :])
        assert self._array is not None
        if self._target is not None and self._target is not self._array:
            self._target[...] = self._array.view(self._target.dtype)
        return self._array


def _fill(row: Array, data: memoryview) -> None:
    if len(data) != len(row):
        raise ProtocolError("a piece's label contradicts itself")
    row.data[:] = data
