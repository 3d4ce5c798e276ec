"""Writing a dataset to hidden files, which are renamed only when it is complete."""

import os
import secrets
from array import array
from collections.abc import Iterable
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ringcomm.data.format import DTYPES, HEADER, MAGIC, VERSION, DataError, Prefix, pair
from ringcomm.support.arrays import Array, Dtype

_CODES = {dtype: code for code, dtype in DTYPES.items()}


class PendingDataset:
    """A dataset that is being written. Processes that share `run_id` share the files."""

    def __init__(self, prefix: Prefix, dtype: Dtype, run_id: str) -> None:
        self.dtype = dtype
        self._final = pair(prefix)
        self.bin, self._idx = (path.with_name(f".{path.name}.{run_id}") for path in self._final)
        self._lengths = array("i")
        self._boundaries = array("q", [0])

    def create(self) -> None:
        self.bin.parent.mkdir(parents=True, exist_ok=True)
        self.bin.touch(exist_ok=False)

    def index(self, lengths: Iterable[int], sequences_per_document: Iterable[int]) -> None:
        """Record further documents. Their tokens go in `bin`."""
        self._lengths.extend(lengths)
        for count in sequences_per_document:
            self._boundaries.append(self._boundaries[-1] + count)

    def finish(self) -> None:
        """Write the index."""
        lengths = np.asarray(self._lengths, "<i4")
        offsets = np.zeros(len(lengths), "<i8")
        np.cumsum(lengths[:-1], out=offsets[1:])
        offsets *= self.dtype.itemsize
        counts = len(lengths), len(self._boundaries)
        with self._idx.open("wb") as file:
            file.write(HEADER.pack(MAGIC, VERSION, _CODES[self.dtype], *counts))
            for table in (lengths, offsets, np.asarray(self._boundaries, "<i8")):
                file.write(table.data)

    def publish(self) -> None:
        """The old index is removed first and the new one renamed last, so neither is ever stale."""
        tokens, index = self._final
        index.unlink(missing_ok=True)
        self.bin.replace(tokens)
        self._idx.replace(index)

    def discard(self) -> None:
        for path in (self.bin, self._idx):
            if os.path.exists(path):
                path.unlink(missing_ok=True)


class IndexedDatasetWriter:
    """Writes `PREFIX.bin` and `PREFIX.idx`, which appear when its `with` block ends normally."""

    _file: BinaryIO

    def __init__(self, prefix: Prefix, dtype: DTypeLike = np.int32) -> None:
        self.dtype = np.dtype(dtype).newbyteorder("<")
        if self.dtype not in _CODES:
            raise ValueError(
                f"dtype must be one of {', '.join(map(str, _CODES))}, not {self.dtype}"
            )
        self._pending = PendingDataset(prefix, self.dtype, secrets.token_hex(4))

    def __enter__(self) -> Self:
        self._pending.create()
        self._file = self._pending.bin.open("wb")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._file.close()
            if kind is None:
                self._pending.finish()
                self._pending.publish()
        finally:
            self._pending.discard()

    def add_document(self, sequences: Iterable[ArrayLike]) -> None:
        """Add a document of any number of sequences. One that is refused leaves no trace."""
        converted = [self._convert(sequence) for sequence in sequences]
        self._file.writelines(tokens.data for tokens in converted)
        self._pending.index(map(len, converted), [len(converted)])

    def _convert(self, sequence: ArrayLike) -> Array:
        given = np.asarray(sequence)
        if given.ndim != 1 or given.dtype.kind not in "iuf":
            raise TypeError("a document is a list of sequences, and each is a list of numbers")
        if len(given) >= 1 << 31:
            raise DataError(f"a sequence of {len(given)} tokens is too long for the index")
        with np.errstate(invalid="ignore"):
            tokens = np.ascontiguousarray(given, self.dtype)
        if self.dtype.kind != "f" and (changed := given[tokens != given]).size:
            raise DataError(f"the token {changed[0]} does not fit in {self.dtype}")
        return tokens
