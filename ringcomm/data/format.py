"""The layout of a `.bin`/`.idx` pair.

`.bin` is the tokens back to back. `.idx` is a header and three little-endian arrays: each
sequence's length, each sequence's byte offset, and the sequence at which each document starts,
followed by the number of sequences.
"""

import os
import struct
from pathlib import Path

import numpy as np

from ringcomm.errors import DistributedError
from ringcomm.support.arrays import Dtype

Prefix = str | os.PathLike[str]

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")
"""magic, version, dtype code, sequences, documents + 1."""
DTYPES: dict[int, Dtype] = {
    code: np.dtype(f"<{name}")
    for code, name in enumerate(("u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"), start=1)
}


class DataError(DistributedError, ValueError):
    """A corpus, tokenizer or dataset is not what it should be. The message says where."""


def token_dtype(vocab_size: int) -> Dtype:
    """The type in which Megatron stores the tokens of a vocabulary."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def pair(prefix: Prefix) -> tuple[Path, Path]:
    return Path(f"{os.fspath(prefix)}.bin"), Path(f"{os.fspath(prefix)}.idx")
