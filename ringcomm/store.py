"""The job's key-value store, which lives on the rendezvous server."""

import asyncio
from typing import Any

import numpy as np

from ringcomm.backend import TcpBackend
from ringcomm.engine import Waiter, check_timeout
from ringcomm.errors import CollectiveTimeoutError
from ringcomm.operations.checks import check_integer
from ringcomm.support import limits, objects


class Store:
    """Keys are strings and values plain data. All groups and generations of a job share one."""

    def __init__(self, backend: TcpBackend, waiter: Waiter) -> None:
        self._backend, self._waiter = backend, waiter

    async def set(self, k: str, v: Any, *, timeout: float | None = None) -> None:
        await self._ask("set", k, timeout, value=_encode(v))

    async def get(self, k: str, *, timeout: float | None = None) -> Any:
        """The value of `k`, once some rank has set it."""
        return _decode(await self._ask("get", k, timeout))

    async def add(self, k: str, n: int = 1, *, timeout: float | None = None) -> int:
        """Add `n` to the integer at `k`, which starts at 0, and return the sum."""
        if not -(1 << 63) <= (amount := check_integer("n", n)) < 1 << 63:
            raise ValueError(f"n={n} does not fit 64 bits")
        return int(await self._ask("add", k, timeout, value=amount))

    async def compare_set(
        self, k: str, expected: Any, desired: Any, *, timeout: float | None = None
    ) -> Any:
        """Set `k` if its value is `expected`, where `None` means absent. Returns its value now."""
        old = None if expected is None else _encode(expected)
        value = await self._ask("compare_set", k, timeout, expected=old, value=_encode(desired))
        return _decode(value)

    async def delete(self, k: str, *, timeout: float | None = None) -> bool:
        """Whether there was such a key."""
        return bool(await self._ask("delete", k, timeout))

    async def _ask(self, verb: str, key: str, timeout: float | None, **fields: Any) -> Any:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a string, not {type(key).__name__}")
        if len(key.encode()) > limits.STORE_KEY:
            raise ValueError(f"the key is longer than the limit of {limits.STORE_KEY} bytes")
        seconds = self._backend.config.timeout if timeout is None else check_timeout(timeout)
        client = self._backend._member.client

        async def ask() -> Any:
            try:
                async with asyncio.timeout(seconds):
                    return await client.request("store", verb=verb, key=key, **fields)
            except TimeoutError:
                text = f"Timed out after {seconds:g} s in store.{verb}({key!r})"
                raise CollectiveTimeoutError(text) from None

        return await self._backend._run(ask(), self._waiter)


def _encode(value: Any) -> int | bytes:
    """The server adds to integers, so it must be able to read those."""
    value = int(value) if isinstance(value, np.integer) and value.dtype.kind != "m" else value
    if type(value) is int and -(1 << 63) <= value < 1 << 63:
        return value
    return objects.encode(value, limits.STORE_VALUE).tobytes()


def _decode(value: int | bytes | None) -> Any:
    return (
        objects.decode(np.frombuffer(bytearray(value), np.uint8)) if type(value) is bytes else value
    )
