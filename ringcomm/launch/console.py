"""The ranks' output, on this process's own streams, each line behind its rank's number."""

import codecs
import sys
import time
from dataclasses import dataclass, field

_PATIENCE = 0.5
"""Seconds that the start of a line waits for its end. Unbuffered, one `print` is several writes."""
_LONGEST_HELD = 1 << 20


@dataclass
class _Source:
    """One stream of one rank."""

    stream: str
    prefix: bytes
    held: bytearray = field(default_factory=bytearray)
    since: float = 0.0
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("backslashreplace")
    )

    def emit(self, data: bytes) -> None:
        target = getattr(sys, self.stream)
        if target is None:
            return
        if hasattr(target, "buffer"):
            target.flush()
            target.buffer.write(data)
        else:  # a notebook's streams take only text
            target.write(self.decoder.decode(data))
        target.flush()


class Console:
    def __init__(self, world_size: int, *, prefix: bool = True) -> None:
        self._width, self._prefix = len(str(world_size - 1)), prefix
        self._sources: dict[tuple[int, str], _Source] = {}
        self._unfinished: _Source | None = None  # whose line the cursor is in

    def write(self, rank: int, stream: str, data: bytes) -> None:
        if (source := self._sources.get((rank, stream))) is None:
            prefix = f"[{rank:>{self._width}}] ".encode() if self._prefix else b""
            source = self._sources[rank, stream] = _Source(stream, prefix)
        if not source.held or b"\n" in data:
            source.since = time.monotonic()
        source.held += data
        whole = len(source.held) > _LONGEST_HELD
        self._show(source, len(source.held) if whole else source.held.rfind(b"\n") + 1)

    def show_overdue(self) -> None:
        """Show the unfinished lines that have waited long enough: prompts and progress bars."""
        overdue = time.monotonic() - _PATIENCE
        for source in self._sources.values():
            if source.since <= overdue:
                self._show(source, len(source.held))

    def finish(self, rank: int | None = None) -> None:
        """Show all that is held of one rank, or of every rank, and end the line."""
        for (owner, _), source in self._sources.items():
            if rank in (None, owner):
                self._show(source, len(source.held))
                if self._unfinished is source:
                    self._end_line()

    def say(self, text: str) -> None:
        """The launcher's own words."""
        self._end_line()
        print(f"ringcomm: {text}", file=sys.stderr, flush=True)

    def _end_line(self) -> None:
        if self._unfinished and self._prefix:
            self._unfinished.emit(b"\n")
        self._unfinished = None

    def _show(self, source: _Source, size: int) -> None:
        if not size:
            return
        data = bytes(source.held[:size])
        del source.held[:size]
        text = data[:-1].replace(b"\n", b"\n" + source.prefix) + data[-1:]
        if self._unfinished is not source:
            self._end_line()
            text = source.prefix + text
        source.emit(text)
        self._unfinished = None if data.endswith(b"\n") else source
