"""Making a library's communicator, through the job's key-value store in the form torch needs."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from torch._C._distributed_c10d import Store as TorchStore

from ringcomm.engine import Communicator
from ringcomm.errors import PeerLostError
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
        """The store fails a waiting `get` for each loss in the job, also outside this group."""
        outsiders: set[int] = set()
        while True:
            try:
                value = self._ask("get", key)
                return value if isinstance(value, bytes) else str(value).encode()
            except PeerLostError as error:
                if self._comm.fault or outsiders.issuperset(error.ranks):
                    raise
                outsiders.update(error.ranks)

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value=value))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def barrier_of(self, size: int) -> None:
        """Unlike NCCL's start-up, this wait for the other ranks ends if the group fails."""
        if self.add("arrived", 1) == size:
            self.set("all arrived", b"")
        self.get("all arrived")

    def _ask(self, verb: str, key: str, **fields: Any) -> Any:
        answer = self._generation.ask("store", verb=verb, key=f"{self.prefix}/{key}", **fields)
        try:
            return _result(answer, self._comm)
        finally:
            answer.cancel()


class Startup(threading.Thread):
    """Makes a communicator. Nothing can interrupt NCCL meanwhile, so no call may depend on this."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        super().__init__(name="ringcomm-gpu-startup", daemon=True)
        self._connect, self._made = connect, futures.Future[Any]()
        self.start()

    def run(self) -> None:
        try:
            self._made.set_result(self._connect())
        except Exception as error:
            self._made.set_exception(error)

    def take(self, comm: Communicator, discard: Callable[[Any], None]) -> Any:
        """Wait for the communicator. If the group ends first, `discard` gets it later on."""
        made = self._made
        try:
            return _result(made, comm)
        except Exception:
            made.add_done_callback(lambda _: None if made.exception() else discard(made.result()))
            raise


def _result(future: futures.Future[Any], comm: Communicator) -> Any:
    while not futures.wait([future], _POLL_INTERVAL).done:
        if fault := comm.fault:
            raise fault.error()
    return future.result()
