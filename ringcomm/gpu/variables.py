"""Settings for C libraries that take them only from the environment. `os.environ` never changes.

Adding or removing a variable moves the array that `getenv` walks, and NCCL calls that on threads
of its own at any time. Replacing a value stores one pointer, which is safe. So each variable is
added once, before the first communicator that needs it, and none is ever removed.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_BLOCKING, _BLOCKING_OLD = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"
_lock = threading.Lock()
_inside = 0


def set_defaults(variables: Mapping[str, str]) -> None:
    """Set those that the user has not. NCCL keeps what it first reads for good in any case."""
    for name, text in variables.items():
        if name not in os.environ:
            os.putenv(name, text)


@contextlib.contextmanager
def no_watchdog() -> Iterator[None]:
    """For constructing torch's NCCL group, whose watchdog would kill a process that loses a peer.

    Several threads may be inside at once: making one wait could deadlock two communicators.
    """
    global _inside
    with _lock:
        _inside += 1
        os.putenv(_BLOCKING, "1")
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside:
                os.putenv(_BLOCKING, os.getenv(_BLOCKING, os.getenv(_BLOCKING_OLD, "0")))
