"""Running one function as every rank of a new group."""

import contextlib
import math
import pickle
from collections.abc import Callable
from typing import Any

from ringcomm.config import BackendConfig, Configuration, resolve
from ringcomm.config.checks import check_range, check_seconds, generate_token
from ringcomm.errors import (
    CollectiveTimeoutError,
    ConfigurationError,
    DistributedError,
    PeerLostError,
    name_ranks,
)
from ringcomm.launch import task, worker
from ringcomm.launch.console import Console
from ringcomm.launch.subreaper import python_calling
from ringcomm.launch.supervisor import RankProcess, Supervisor, base_environment
from ringcomm.rendezvous.server import RendezvousServer
from ringcomm.support import limits, registered, system
from ringcomm.world import WorldInfo


class RemoteTraceback(Exception):
    """The traceback of an exception in another process, shown as that exception's cause."""


def spawn(
    fn: Callable[..., Any],
    world_size: int,
    *args: Any,
    config: Configuration = None,
    timeout: float | None = None,
) -> list[Any]:
    """Run `fn(group, *args)` in `world_size` new processes, and return the results by rank.

    An `async def` gets a `ProcessGroup`, a plain function the blocking one. This call blocks, and
    however it ends, no process is left.

    The exception that failed the job is raised here, with its rank in a note and its traceback as
    its cause. A rank that dies without one raises `PeerLostError`, and ranks that are still
    running after `timeout` seconds raise `CollectiveTimeoutError`.
    """
    config = resolve(config)
    _check(fn, world_size, config, timeout)
    config.token = config.token or generate_token()
    call = task.encode((fn, args, config, registered.inherited))
    environment = base_environment(world_size, {"RINGCOMM_TOKEN": config.token})
    with (
        RendezvousServer(token=config.token, tls=config.tls) as server,
        system.reserved_port() as port,
        Supervisor(Console(world_size)) as supervisor,
    ):
        for rank in range(world_size):
            world = WorldInfo(
                rank, world_size, rank, world_size, master_port=port, rendezvous=server.address
            )
            command = python_calling(worker.__name__)
            supervisor.start(rank, command, environment | world.to_env(), call)
        return _collect(supervisor, math.inf if timeout is None else timeout)


def _check(fn: object, world_size: int, config: BackendConfig, timeout: float | None) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    check_range("world_size", world_size, 1, limits.LOCAL_RANKS)
    if timeout is not None:
        check_seconds("timeout", timeout)
    if config.tls and not config.tls.files:
        raise ConfigurationError("spawn cannot hand TLS contexts to its ranks, which stay local")


def _collect(supervisor: Supervisor, timeout: float) -> list[Any]:
    results = {}
    for process in supervisor.exits(timeout):
        if not isinstance(result := _result(process), worker.Returned):
            cause = supervisor.find_cause(process, _is_cause)
            supervisor.stop()
            raise _error(cause)
        results[process.rank] = result.pickled
    if late := list(supervisor.running):
        supervisor.stop()
        message = f"{name_ranks(late)} had not finished after {timeout:g} s"
        raise CollectiveTimeoutError(message, ranks=late)
    return [pickle.loads(results[rank]) for rank in sorted(results)]


def _result(process: RankProcess) -> worker.Returned | worker.Raised | None:
    try:
        result: worker.Returned | worker.Raised = pickle.loads(process.result)
    except (EOFError, pickle.UnpicklingError):  # it died before or while reporting
        return None
    return result


def _is_cause(process: RankProcess) -> bool:
    result = _result(process)
    return result is None or (isinstance(result, worker.Raised) and not result.secondary)


def _error(process: RankProcess) -> BaseException:
    result = _result(process)
    if not isinstance(result, worker.Raised):
        return PeerLostError(f"{process.exit_reason()} before it returned", ranks=[process.rank])
    error: BaseException = DistributedError(f"rank {process.rank} raised {result.summary}")
    with contextlib.suppress(Exception):  # not every exception can be rebuilt
        rebuilt = pickle.loads(result.pickled or b"")
        if isinstance(rebuilt, Exception):  # a rank's SystemExit must not end the caller
            error = rebuilt
    error.add_note(f"raised on rank {process.rank}")
    error.__cause__ = RemoteTraceback(f"on rank {process.rank}\n{result.traceback.rstrip()}")
    return error
