"""Finding the other ranks through the store that torch hands over.

A store outlives a group, and under torchrun even its processes, so any key with a fixed name may be
stale. Rank 0 therefore publishes a random nonce. Each other rank writes a request under the newest
nonce that it sees, and names a random key for the reply. Rank 0 replies with the address of its
rendezvous server. A request under a stale nonce is never read.

Any user who can reach the store can read it. So ranks on one host use no token, and only their own
user gets in. Across hosts, the reply holds a random token, unless the ranks have one already.

If the ranks are those that `ringcomm run` started, rank 0 replies that they use the launcher's
server instead. The job can then lose any of its ranks, and take in replacements.
"""

import contextlib
import hashlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from ringcomm.config import DEFAULT_PORT, BackendConfig, TcpConfig
from ringcomm.config.checks import is_generated
from ringcomm.errors import ConfigurationError, name_ranks
from ringcomm.rendezvous.joining import Hosting, JoinOptions
from ringcomm.support import system
from ringcomm.torch import private
from ringcomm.torch.errors import StoreTimeoutError
from ringcomm.transport import interface
from ringcomm.transport.address import Address, is_loopback
from ringcomm.world import WorldInfo

_NONCE = "ringcomm/nonce"
_WAITING = "ringcomm/waiting"
_EARLY = "ringcomm/early"
_REJOINS_IN = 0.05
"""How long a rank may take from setting `_EARLY` to setting `_WAITING`, if it joins at once."""
_JOB = "torch"
Hosts = list[str | None]
"""Names and addresses of rank 0's host. `None` stands for the store's, as the reader knows it."""


class _Request(NamedTuple):
    reply_key: str
    is_near: bool
    """Whether the rank is on rank 0's host."""
    launch: str
    worker_id: str | None


_awaited_stores: list[Any] = []


def join_options(store: Any, rank: int, size: int, config: BackendConfig) -> JoinOptions:
    """How this rank joins. `config` gets the job's token."""
    _awaited_stores.clear()
    if rank == 0:
        return _lead(store, size, config)
    if not (reply := _await_reply(store, rank, config)):
        return launcher_options(rank, size)
    hosts, port, is_secret, token = reply
    if token:
        _refuse_if_on_one_host(rank, size)
    config.token = config.token if is_secret else token
    first, *others = (host or str(private.store_host(store)) for host in hosts)
    return JoinOptions(Address(first, port), Hosting.NO, _JOB, rank, size, other_hosts=(*others,))


def forget_nonce(store: Any) -> None:
    """On rank 0, once all have joined. Until then, a rank may be about to read the key."""
    store.delete_key(_NONCE)


def leave_early(store: Any) -> None:
    """Tell rank 0 that this rank leaves before it, and so may come back to the same store."""
    with contextlib.suppress(dist.DistError):  # rank 0 has closed the store just now
        store.set(_EARLY, "")


def keep_if_awaited(store: Any) -> None:
    """On rank 0, keep a store in which a quicker rank waits for the next group, but not its keys.

    torch finds it on the port, and goes on using it. Closing it would fail a rank that has
    connected and has yet to say that it waits, so a rank that left early is given time for that.
    """
    backoff = _Backoff(_REJOINS_IN)
    while store.check([_EARLY]) and not store.check([_WAITING]) and backoff.pause():
        pass
    if store.check([_WAITING]):
        _awaited_stores.append(store)
        private.empty_default_store(store)


def launcher_options(rank: int | None, size: int | None) -> JoinOptions:
    """For the server of `ringcomm run`. A rank with no number joins late."""
    if not (address := os.environ.get("RINGCOMM_ADDRESS")):
        raise ConfigurationError("RINGCOMM_LATE is set but RINGCOMM_ADDRESS is not")
    name = f"{_JOB}/{os.environ.get('MASTER_PORT')}"  # ranks may split into several default groups
    name = WorldInfo(name=os.environ.get("RINGCOMM_NAME")).full_name(name)
    where, *others = Address.parse_all(address, DEFAULT_PORT)
    place = rank, size, rank is None
    return JoinOptions(where, Hosting.NO, name, *place, worker_id=_worker_id(), standbys=(*others,))


def _worker_id() -> str | None:
    """What `ringcomm run` calls this process. Those that it starts in turn inherit the same."""
    return os.environ.get("RINGCOMM_WORKER_ID") or None


def _launch(config: BackendConfig) -> str:
    """Equal for the ranks of one `ringcomm run`, and different for those of two."""
    port = os.environ.get("RINGCOMM_ADDRESS", "").rpartition(":")[2]
    token = config.token if is_generated(config.token) else None
    return hashlib.sha256(f"{port} {token}".encode(errors="replace")).hexdigest()


def _refuse_if_on_one_host(rank: int, size: int) -> None:
    """Any user may write to the store, so its word does not open a job that has one host."""
    launched = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    if launched == [str(rank), str(size), str(size)] and not dist.is_initialized():
        raise ConfigurationError(
            f"LOCAL_WORLD_SIZE={size} puts all ranks on one host, but torch's store says that one"
            " is elsewhere, which another user may have written. If it is, set RINGCOMM_TOKEN"
        )


def _lead(store: Any, size: int, config: BackendConfig) -> JoinOptions:
    requests = _collect_requests(store, size, config.timeout)

    def reply(value_for: Callable[[_Request], object]) -> None:
        for each in requests:
            store.set(each.reply_key, json.dumps(value_for(each)))

    is_one_launch = {each.launch for each in requests} <= {_launch(config)}
    workers = {_worker_id(), *(each.worker_id for each in requests)} - {None}
    is_whole = len(workers) == size > 1 and os.environ.get("WORLD_SIZE") == str(size)
    if is_one_launch and is_whole and not dist.is_initialized():
        reply(lambda _: None)
        return launcher_options(0, size)
    if is_generated(config.token) and not is_one_launch:
        config.token = None
    is_secret, token, listen = bool(config.token), None, "127.0.0.1"
    near: Hosts = [listen]
    far = near
    if not all(each.is_near for each in requests):
        if not is_secret:
            _refuse_if_on_one_host(0, size)
            config.token = token = secrets.token_hex(32)
        tcp = TcpConfig.from_backend_config(config)
        if tcp.interface:
            listen = interface.address_of(tcp.interface, like="0.0.0.0")
            near = far = [tcp.advertise or listen]
        else:
            listen, far = interface.wildcard(), [tcp.advertise] if tcp.advertise else _hosts(store)

    def announce(address: Address) -> None:
        reply(lambda each: [near if each.is_near else far, address.port, is_secret, token])

    return JoinOptions(Address(listen, 0), Hosting.YES, _JOB, 0, size, announce=announce)


@contextlib.contextmanager
def _new_nonce() -> Iterator[str]:
    """A new nonce, by which a rank on this host can tell that it is.

    Machines that were cloned from one snapshot have the same identity. So on Linux the nonce names
    a local socket, which no other machine has.
    """
    nonce = secrets.token_hex(8)
    if not system.HAS_LOCAL_ADDRESSES:
        yield f"{nonce} {system.host_identity()}"
        return
    with system.local_socket(socket.SOCK_DGRAM) as sock:
        sock.bind(system.local_address(nonce))
        yield nonce


def _is_from_this_host(nonce: str) -> bool:
    if not system.HAS_LOCAL_ADDRESSES:
        return nonce.partition(" ")[2] == system.host_identity()
    with system.local_socket(socket.SOCK_DGRAM) as sock:
        return not sock.connect_ex(system.local_address(nonce[:16]))


def _collect_requests(store: Any, size: int, timeout: float) -> list[_Request]:
    with _new_nonce() as nonce:
        keys = {rank: f"ringcomm/{nonce}/{rank}" for rank in range(1, size)}
        store.set(_NONCE, nonce)
        backoff = _Backoff(timeout)
        while keys and not store.check(list(keys.values())):
            if not backoff.pause():
                missing = [rank for rank, key in keys.items() if not store.check([key])]
                if missing:
                    raise _timed_out(missing, timeout)
    store.delete_key(_WAITING)
    return [_Request(*json.loads(_take(store, key))) for key in keys.values()]


def _await_reply(store: Any, rank: int, config: BackendConfig) -> Any:
    store.set(_WAITING, "")
    key, requested = f"ringcomm/{secrets.token_hex(8)}", None
    backoff = _Backoff(config.timeout)
    while not store.check([key]):
        if store.check([_NONCE]) and (nonce := store.get(_NONCE).decode()) != requested:
            request = _Request(key, _is_from_this_host(nonce), _launch(config), _worker_id())
            store.set(f"ringcomm/{nonce}/{rank}", json.dumps(request))
            requested, backoff.seconds = nonce, _Backoff.seconds
        if not backoff.pause():
            more = ", or for a rank that it waits for" if requested else ""
            raise _timed_out([0], config.timeout, more)
    return json.loads(_take(store, key))


def _take(store: Any, key: str) -> bytes:
    value: bytes = store.get(key)
    store.delete_key(key)
    return value


class _Backoff:
    """Pauses that grow with the wait. A store's own `wait` cannot watch for a key to change."""

    seconds = 0.001

    def __init__(self, timeout: float) -> None:
        self._deadline = system.monotonic() + timeout

    def pause(self) -> bool:
        time.sleep(self.seconds)
        self.seconds = min(1.1 * self.seconds, 0.25)
        return system.monotonic() < self._deadline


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
