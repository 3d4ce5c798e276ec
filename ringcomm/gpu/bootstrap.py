"""The job's key-value store, in the form that torch needs for making a library's communicator."""

from concurrent import futures
from typing import Any

from torch._C._distributed_c10d import Store as TorchStore

from ringcomm.engine import Communicator
from ringcomm.rendezvous.generation import Generation

_POLL_INTERVAL = 0.05


class BootstrapStore(TorchStore):
    """Called from C++, which does not keep this object alive. Waits end when the group does."""

    def __init__(self, generation: Generation, comm: Communicator, prefix: str) -> None:
        super().__init__()
        self._generation, self._comm, self.prefix = generation, comm, prefix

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
        answer = self._generation.ask("store", verb=verb, key=f"{self.prefix}/{key}", **fields)
        while not futures.wait([answer], _POLL_INTERVAL).done:
            if fault := self._comm.fault:
                answer.cancel()
                raise fault.error()
        return answer.result()
