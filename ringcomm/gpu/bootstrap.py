"""The job's store, as torch wants one for making a communicator."""

from concurrent import futures
from typing import Any, cast

from torch._C._distributed_c10d import Store as TorchStore

from ringcomm.engine.context import Context
from ringcomm.rendezvous.generation import Generation

_LOOK_UP_EVERY = 0.05


class Store(TorchStore):
    """Called from C++, which does not keep this object alive. Waits end when the group does."""

    def __init__(self, context: Context, prefix: str) -> None:
        super().__init__()
        self._context, self.prefix = context, prefix

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, value=value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        value = self._ask("get", key)
        return value if isinstance(value, bytes) else str(value).encode()

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value=value))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def _ask(self, verb: str, key: str, **fields: Any) -> Any:
        generation = cast(Generation, self._context.engine.observer)
        answer = generation.ask("store", verb=verb, key=f"{self.prefix}/{key}", **fields)
        while not futures.wait([answer], _LOOK_UP_EVERY).done:
            if fault := self._context.fault:
                answer.cancel()
                raise fault.error()
        return answer.result()
