"""`breakpoint()` in any rank, although only rank 0 has the launcher's input as its own.

The launcher points `PYTHONBREAKPOINT` at `set_trace`, whose debugger opens that input by its path.
A rank locks it while at the prompt and unlocks it whenever its program runs. So only one rank
prompts at a time, and a rank that steps into a collective lets the others be continued.
"""

import io
import os
import pdb
import sys
from typing import Any

from ringcomm.launch.supervisor import INPUT_VARIABLE
from ringcomm.support import processes


class _Lines(io.TextIOBase):
    """Reads no further than each line's end, since the next line may be for another rank."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._file.readline(size).decode(errors="replace")


class _Debugger(pdb.Pdb):
    def __init__(self, path: str) -> None:
        super().__init__(stdout=sys.stdout, nosigint=True)
        self._path = path

    def interaction(self, *arguments: Any) -> None:
        with processes.open_exclusively(self._path) as file:
            self.stdin = _Lines(file)  # type: ignore[assignment]
            super().interaction(*arguments)


def set_trace(*, header: str | None = None) -> None:
    if header is not None:
        print(header)
    _Debugger(os.environ[INPUT_VARIABLE]).set_trace(sys._getframe(1))
