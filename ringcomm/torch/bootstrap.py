"""Finding the other ranks through the store that torch hands over.

A store outlives a group, and under torchrun even its processes, so any key with a fixed name may be
stale. Rank 0 therefore publishes a random nonce. Each other rank writes a request under the newest
nonce that it sees, and names a random key for the reply. Rank 0 replies with the address of its
rendezvous server and the token. A request under a stale nonce is never read.

If the ranks are those that `ringcomm run` started, rank 0 replies that they use the launcher's
server instead. The job can then lose any of its ranks, and take in replacements.
"""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ringcomm.config import DEFAULT_PORT, BackendConfig, TcpConfig
from ringcomm.errors import ConfigurationError, name_ranks
from ringcomm.rendezvous.joining import Hosting, JoinOptions
from ringcomm.support import system
from ringcomm.torch import private
from ringcomm.torch.errors import StoreTimeoutError
from ringcomm.transport import interface
from ringcomm.transport.address import Address, is_loopback

_NONCE = "ringcomm/nonce"
_JOB = "torch"
Hosts = list[str | None]
"""Names and addresses of rank 0's host. `None` stands for the store's, as the reader knows it."""


def join_options(
    store: Any, rank: int, size: int, config: BackendConfig, is_default: bool
) -> JoinOptions:
    """How this rank joins. `config` gets any token that the job needs. Its own stays secret."""
    if rank == 0:
        return _lead(store, size, config, is_default)
    if not (reply := _await_reply(store, rank, config.timeout)):
        return launcher_options(rank, size)
    hosts, port, token = reply
    config.token = token or config.token
    first, *others = (host or str(private.store_host(store)) for host in hosts)
    return JoinOptions(Address(first, port), Hosting.NO, _JOB, rank, size, other_hosts=(*others,))


def launcher_options(rank: int | None, size: int | None) -> JoinOptions:
    """For the server of `ringcomm run`. A rank with no number joins late."""
    if not (address := os.environ.get("RINGCOMM_ADDRESS")):
        raise ConfigurationError("RINGCOMM_LATE is set but RINGCOMM_ADDRESS is not")
    name = f"{_JOB}/{os.environ.get('MASTER_PORT')}"  # ranks may split into several default groups
    where = Address.parse(address, DEFAULT_PORT)
    return JoinOptions(where, Hosting.NO, name, rank, size, rank is None, worker_id=_worker_id())


def _worker_id() -> str | None:
    """What `ringcomm run` calls this process. Those that it starts in turn inherit the same."""
    return os.environ.get("RINGCOMM_WORKER_ID") or None


def _lead(store: Any, size: int, config: BackendConfig, is_default: bool) -> JoinOptions:
    requests = _collect_requests(store, size, config.timeout)

    def reply(value_for: Callable[[str], object]) -> None:
        for name, host, _ in requests:
            store.set(f"ringcomm/{name}", json.dumps(value_for(host)))

    workers = {_worker_id(), *(worker for _, _, worker in requests)} - {None}
    if is_default and len(workers) == size > 1 and os.environ.get("WORLD_SIZE") == str(size):
        reply(lambda _: None)
        return launcher_options(0, size)
    here, listen = system.host_identity(), "127.0.0.1"
    near: Hosts = [listen]
    far, tcp = near, TcpConfig.from_backend_config(config)
    spans_hosts, token = any(host != here for _, host, _ in requests), None
    # Any user can read the store. With no token, only the same user gets in, but only on loopback.
    own = interface.address_of(tcp.interface, like="0.0.0.0") if tcp.interface else listen
    if not config.token and (spans_hosts or not is_loopback(own)):
        config.token = token = secrets.token_hex(32)
    if spans_hosts:
        if tcp.interface:
            listen = own
            near = far = [tcp.advertise or listen]
        else:
            listen, far = interface.wildcard(), [tcp.advertise] if tcp.advertise else _hosts(store)

    def announce(address: Address) -> None:
        reply(lambda host: [near if host == here else far, address.port, token])

    return JoinOptions(Address(listen, 0), Hosting.YES, _JOB, 0, size, announce=announce)


def _collect_requests(store: Any, size: int, timeout: float) -> list[Any]:
    nonce = secrets.token_hex(8)
    keys = {rank: f"ringcomm/{nonce}/{rank}" for rank in range(1, size)}
    store.set(_NONCE, nonce)
    backoff = _Backoff(timeout)
    while keys and not store.check(list(keys.values())):
        if not backoff.pause():
            missing = [rank for rank, key in keys.items() if not store.check([key])]
            if missing:
                raise _timed_out(missing, timeout)
    return [json.loads(_take(store, key)) for key in keys.values()]


def _await_reply(store: Any, rank: int, timeout: float) -> Any:
    name, requested = secrets.token_hex(8), None
    backoff = _Backoff(timeout)
    while not store.check([f"ringcomm/{name}"]):
        if store.check([_NONCE]) and (nonce := store.get(_NONCE).decode()) != requested:
            request = name, system.host_identity(), _worker_id()
            store.set(f"ringcomm/{nonce}/{rank}", json.dumps(request))
            requested, backoff.seconds = nonce, _Backoff.seconds
        if not backoff.pause():
            raise _timed_out([0], timeout, ", or for a rank that it waits for" if requested else "")
    return json.loads(_take(store, f"ringcomm/{name}"))


def _take(store: Any, key: str) -> bytes:
    value: bytes = store.get(key)
    store.delete_key(key)
    return value


class _Backoff:
    """Pauses that grow with the wait. A store's own `wait` cannot watch for a key to change."""

    seconds = 0.001

    def __init__(self, timeout: float) -> None:
        self._deadline = time.monotonic() + timeout

    def pause(self) -> bool:
        time.sleep(self.seconds)
        self.seconds = min(1.1 * self.seconds, 0.25)
        return time.monotonic() < self._deadline


def _timed_out(ranks: list[int], timeout: float, more: str = "") -> dist.DistStoreError:
    return StoreTimeoutError(
        f"ringcomm: Timed out after {timeout:g} s waiting for {name_ranks(ranks)} to join{more}"
    )


def _hosts(store: Any) -> Hosts:
    """All that other hosts might dial to reach this one, with the likeliest first."""
    routes = interface.routes_to(host) if (host := private.store_host(store)) else []
    likeliest: Hosts = [None if is_loopback(ip) else ip for ip in routes]
    likeliest = likeliest or [socket.gethostname()]
    return list(dict.fromkeys([*likeliest, *interface.own_addresses()]))
