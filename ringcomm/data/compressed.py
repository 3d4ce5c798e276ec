"""Reading a compressed file to its end, or raising.

Python's readers of bzip2 and xz take an error at the start of a later stream for trailing garbage,
and report a clean end of file. They do the same at the padding that xz allows between streams.
"""

import bz2
import io
import lzma
from collections.abc import Callable
from typing import Any

from ringcomm.data.tokenizer import require

_Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor
_READ_BYTES = 1 << 16


def decompressed(raw: io.BufferedReader) -> Any:
    """A binary file with the contents of `raw`, which is plain, gzip, zstd, xz or bzip2."""
    start = raw.peek(6)
    if start.startswith(b"BZh"):
        return io.BufferedReader(_Streams(raw, bz2.BZ2Decompressor), _READ_BYTES)
    if start.startswith(b"\xfd7zXZ\0"):
        streams = _Streams(raw, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ))
        return io.BufferedReader(streams, _READ_BYTES)
    return require("xopen", "data").xopen(raw, "rb", threads=0)


class _Streams(io.RawIOBase):
    """Compressed streams back to back, with nothing but zeros between and after them."""

    def __init__(self, raw: io.BufferedReader, new: Callable[[], _Decompressor]) -> None:
        self._raw, self._new, self._stream = raw, new, new()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            compressed = b""
            if self._stream.eof:
                if not (compressed := self._start_of_next_stream()):
                    return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (compressed := self._raw.read(_READ_BYTES)):
                raise EOFError("it ends in the middle of a compressed stream")
            data = self._stream.decompress(compressed, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _start_of_next_stream(self) -> bytes:
        start = self._stream.unused_data.lstrip(b"\0")
        while not start and (more := self._raw.read(_READ_BYTES)):
            start = more.lstrip(b"\0")
        return start
