"""Lending settings to a C library that takes them only from the environment."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

_lock = threading.Lock()
_borrowers: Counter[str] = Counter()


@contextlib.contextmanager
def lent(variables: Mapping[str, str]) -> Iterator[None]:
    """Have C's `getenv` see `variables` meanwhile. `os.environ` never changes, and is restored.

    Several threads may be inside at once: making one wait could deadlock two communicators.
    """
    with _lock:
        for name, text in variables.items():
            os.putenv(name, text)
            _borrowers[name] += 1
    try:
        yield
    finally:
        with _lock:
            for name in variables:
                _borrowers[name] -= 1
                if not _borrowers[name]:
                    _restore(name)


def _restore(name: str) -> None:
    if name in os.environ:
        os.putenv(name, os.environ[name])
    else:
        os.unsetenv(name)
