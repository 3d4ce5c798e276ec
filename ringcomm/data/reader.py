"""Reading a dataset through memory maps."""

import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np

from ringcomm.data.format import DTYPES, HEADER, MAGIC, VERSION, DataError, Prefix, pair
from ringcomm.support.arrays import Array


class IndexedDataset:
    """The sequences in `PREFIX.bin`, as read-only views of the mapped file.

    Raises `DataError`, naming the file, if either is foreign or cut short. The maps last as long
    as the dataset or any view of it.
    """

    sequence_lengths: Array
    document_indices: Array
    """Document `d` is the sequences from `document_indices[d]` up to `document_indices[d + 1]`."""

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = os.fspath(prefix)
        self._bin, self._idx = pair(os.path.abspath(prefix))
        self._read_index()
        self._data = _map(self._bin)
        expected = self._extent(len(self) - 1)[1] if len(self) else 0
        if len(self._data) != expected:
            raise DataError(
                f"{self._bin} has {len(self._data)} bytes where its index describes {expected}:"
                " it is truncated, or belongs to another index"
            )

    def _read_index(self) -> None:
        path, index = self._idx, _map(self._idx)
        if not MAGIC.startswith(index[: len(MAGIC)].tobytes()):
            raise DataError(f"{path} is not a Megatron index: it does not start with MMIDIDX")
        if len(index) < HEADER.size:
            raise DataError(f"{path} is truncated: it ends within its header")
        _, version, code, sequences, boundaries = HEADER.unpack_from(index.data)
        if version != VERSION:
            raise DataError(f"{path} is of version {version}, and only {VERSION} is known")
        if code not in DTYPES:
            raise DataError(f"{path} has the unknown dtype code {code}")
        expected = HEADER.size + 12 * sequences + 8 * boundaries
        if len(index) != expected:
            fault = "is truncated" if len(index) < expected else "has trailing data"
            raise DataError(f"{path} {fault}: {len(index)} bytes where its header says {expected}")
        self.dtype = DTYPES[code]
        lengths, offsets, documents = np.split(
            index[HEADER.size :], [4 * sequences, 12 * sequences]
        )
        self.sequence_lengths = lengths.view("<i4")
        self._offsets = offsets.view("<i8")
        self.document_indices = documents.view("<i8")
        if not boundaries or self.document_indices[0] or self.document_indices[-1] > sequences:
            raise DataError(f"{path} is damaged: its documents do not match its sequences")

    def __reduce__(self) -> tuple[Any, ...]:
        """A data loader's worker maps the files again, rather than receiving a copy."""
        return type(self), (self._bin.with_suffix(""),)

    def __repr__(self) -> str:
        counts = f"{self.document_count} documents, {len(self)} sequences of {self.dtype}"
        return f"<IndexedDataset {self.prefix!r}: {counts}>"

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    def __iter__(self) -> Iterator[Array]:
        return (self[sequence] for sequence in range(len(self)))

    @overload
    def __getitem__(self, index: SupportsIndex) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Array | list[Array]:
        if isinstance(index, slice):
            return [self[sequence] for sequence in range(len(self))[index]]
        sequence = _position("sequence", index, len(self))
        start, end = self._extent(sequence)
        following = self._offsets[sequence + 1] if sequence + 1 < len(self) else len(self._data)
        if not 0 <= start <= end == following <= len(self._data):
            raise DataError(f"{self._idx} is damaged at sequence {sequence}")
        return self._data[start:end].view(self.dtype)

    @property
    def document_count(self) -> int:
        return len(self.document_indices) - 1

    def document(self, index: SupportsIndex) -> list[Array]:
        """The sequences of one document. An empty document has none."""
        document = _position("document", index, self.document_count)
        return self[self.document_indices[document] : self.document_indices[document + 1]]

    def _extent(self, sequence: int) -> tuple[int, int]:
        start = int(self._offsets[sequence])
        return start, start + int(self.sequence_lengths[sequence]) * self.dtype.itemsize


def _position(what: str, index: SupportsIndex, count: int) -> int:
    if not -count <= (position := operator.index(index)) < count:
        raise IndexError(f"there is no {what} {position}: the dataset has {count}")
    return position % count


def _map(path: Path) -> Array:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, "r"))
