"""torch's store for a job that has regrouped. The first store may have died with rank 0."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch._C._distributed_c10d import Store

if TYPE_CHECKING:
    from ringcomm.torch.runtime import Runtime


class JobStore(Store):
    """Keeps its keys on the rendezvous server, apart from those of other generations."""

    def __init__(self, runtime: "Runtime | None") -> None:
        """A replacement rank has no `runtime` until its default group has joined the job."""
        super().__init__()
        self.runtime = runtime

    def _ask(self, verb: str, key: str, *args: Any, **kwargs: Any) -> Any:
        assert self.runtime
        job = self.runtime.job
        return getattr(job.store, verb)(f"torch/{job.generation}/{key}", *args, **kwargs)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _bytes(value))

    def get(self, key: str) -> bytes:
        return _bytes(self._ask("get", key))

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        value = self._ask("compare_set", key, _bytes(expected) or None, _bytes(desired))
        return _bytes(expected if value is None else value)

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", key))

    deleteKey = delete_key  # the name by which C++ looks for it

    def check(self, keys: Sequence[str]) -> bool:
        """No value is `False`, so the comparison changes nothing and only reads."""
        return all(self._ask("compare_set", key, False, False) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._ask("get", key, timeout=timeout.total_seconds() if timeout else None)

    def clone(self) -> "JobStore":
        return self


def _bytes(value: str | bytes | int) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()
