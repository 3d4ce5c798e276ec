"""Collective communication for asyncio, in pure Python.

async with ringcomm.connect() as group:  # ringcomm run -n 4 script.py
    await group.all_reduce(x)
"""

import importlib
from typing import TYPE_CHECKING, Any

from ringcomm.config import Backend, BackendConfig, NcclConfig, RcclConfig, TcpConfig, Tls
from ringcomm.errors import (
    AbortedError,
    AuthenticationError,
    CollectiveTimeoutError,
    CommunicationError,
    ConfigurationError,
    DistributedError,
    MismatchError,
    NotInitializedError,
    PeerLostError,
    ProtocolError,
    RendezvousError,
)
from ringcomm.world import WorldInfo

if TYPE_CHECKING:
    from ringcomm import data as data
    from ringcomm import metrics as metrics
    from ringcomm import mpi as mpi
    from ringcomm import parallel as parallel
    from ringcomm import sync as sync
    from ringcomm import testing as testing
    from ringcomm import window as window
    from ringcomm.backend import TcpBackend
    from ringcomm.engine import Request, Status, wait_any
    from ringcomm.group import ProcessGroup, connect
    from ringcomm.launch.invitation import invite
    from ringcomm.launch.spawn import spawn
    from ringcomm.reductions import ReduceOp
    from ringcomm.rendezvous.server import RendezvousServer
    from ringcomm.support.registered import register_type
    from ringcomm.support.totals import stats
    from ringcomm.window import Window

__all__ = [
    "AbortedError",
    "AuthenticationError",
    "Backend",
    "BackendConfig",
    "CollectiveTimeoutError",
    "CommunicationError",
    "ConfigurationError",
    "DistributedError",
    "MismatchError",
    "NcclConfig",
    "NotInitializedError",
    "PeerLostError",
    "ProcessGroup",
    "ProtocolError",
    "RcclConfig",
    "ReduceOp",
    "RendezvousError",
    "RendezvousServer",
    "Request",
    "Status",
    "TcpBackend",
    "TcpConfig",
    "Tls",
    "Window",
    "WorldInfo",
    "connect",
    "invite",
    "register_type",
    "spawn",
    "stats",
    "wait_any",
]

# Loaded on first use, so that a launcher or `import torch` does not pay for numpy and the engine.
_HOMES = {
    "ProcessGroup": "group",
    "ReduceOp": "reductions",
    "RendezvousServer": "rendezvous.server",
    "Request": "engine",
    "Status": "engine",
    "TcpBackend": "backend",
    "Window": "window",
    "connect": "group",
    "invite": "launch.invitation",
    "register_type": "support.registered",
    "spawn": "launch.spawn",
    "stats": "support.totals",
    "wait_any": "engine",
}
_SUBMODULES = ("data", "metrics", "mpi", "parallel", "sync", "testing", "window")


def _load(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
