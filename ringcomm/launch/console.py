"""Forwards the ranks' output to this process's streams, with the rank in front of each line."""

import codecs
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from ringcomm.support import system

_FLUSH_DELAY = 0.5
"""Seconds to buffer an unfinished line. One unbuffered `print` can be several writes."""
_BUFFER_LIMIT = 1 << 20


@dataclass
class _RankOutput:
    """One stream of one rank."""

    stream: str
    prefix: bytes
    buffer: bytearray = field(default_factory=bytearray)
    since: float = 0.0
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("backslashreplace")
    )

    def emit(self, data: bytes) -> None:
        target = getattr(sys, self.stream)
        if target is None:
            return
        if hasattr(target, "buffer"):
            _write_whole(target, data)
        else:  # a notebook's streams take only text
            target.write(self.decoder.decode(data))
            target.flush()


def _write_whole(stream: Any, data: bytes) -> None:
    """Wait for room, as any program that shares a pipe or terminal can make it non-blocking."""
    _flush(stream)
    while data:
        try:
            written = stream.buffer.write(data) or 0  # an unbuffered stream returns `None`
        except BlockingIOError as error:
            written = error.characters_written
        if data := data[written:]:
            system.wait_for_io((), [stream.fileno()], None)
    _flush(stream)


def _flush(stream: Any) -> None:
    while True:
        try:
            stream.flush()
            return
        except BlockingIOError:
            system.wait_for_io((), [stream.fileno()], None)


class Console:
    def __init__(self, world_size: int, *, prefix: bool = True) -> None:
        self._width, self._prefix = len(str(world_size - 1)), prefix
        self._streams: dict[tuple[int, str], _RankOutput] = {}
        self._unfinished: _RankOutput | None = None  # the stream whose line is half printed

    def write(self, rank: int, stream: str, data: bytes) -> None:
        if (source := self._streams.get((rank, stream))) is None:
            prefix = f"[{rank:>{self._width}}] ".encode() if self._prefix else b""
            source = self._streams[rank, stream] = _RankOutput(stream, prefix)
        if not source.buffer or b"\n" in data:
            source.since = time.monotonic()
        source.buffer += data
        whole = len(source.buffer) > _BUFFER_LIMIT or source.buffer.endswith(b"(Pdb) ")
        self._show(source, len(source.buffer) if whole else source.buffer.rfind(b"\n") + 1)

    def show_overdue(self) -> None:
        """Show the unfinished lines that have waited long enough: prompts and progress bars."""
        overdue = time.monotonic() - _FLUSH_DELAY
        for source in self._streams.values():
            if source.since <= overdue:
                self._show(source, len(source.buffer))

    def finish(self, rank: int | None = None) -> None:
        """Show the buffered output of one rank, or of every rank, and end the line."""
        for (owner, _), source in self._streams.items():
            if rank in (None, owner):
                self._show(source, len(source.buffer))
                if self._unfinished is source:
                    self._end_line()

    def log(self, text: str) -> None:
        """Print a message from the launcher itself."""
        self._end_line()
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        _RankOutput("stderr", b"").emit(f"ringcomm: {text}\n".encode(encoding, "backslashreplace"))

    def _end_line(self) -> None:
        if self._unfinished and self._prefix:
            self._unfinished.emit(b"\n")
        self._unfinished = None

    def _show(self, source: _RankOutput, size: int) -> None:
        if not size:
            return
        data = bytes(source.buffer[:size])
        del source.buffer[:size]
        text = data[:-1].replace(b"\n", b"\n" + source.prefix) + data[-1:]
        if self._unfinished is not source:
            self._end_line()
            text = source.prefix + text
        source.emit(text)
        self._unfinished = None if data.endswith(b"\n") else source
