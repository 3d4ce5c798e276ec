"""A process's rank and its job's size, as read from the launcher's variables."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

from ringcomm.config import DEFAULT_PORT
from ringcomm.config.checks import check_integer, parse_flag, parse_setting
from ringcomm.errors import ConfigurationError
from ringcomm.support import limits

_LOOPBACK = "127.0.0.1"
_Fields = dict[str, Any]
_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_DEPENDENT_VARIABLES = {
    "RANK": [
        *("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        *("MASTER_ADDR", "RINGCOMM_ADDRESS", "TORCHELASTIC_RUN_ID"),
    ],
    _OPEN_MPI[0]: _OPEN_MPI[1:],
    "SLURM_STEP_ID": ["SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"],
}
"""For the variable that identifies each launcher, those that are never set without it."""


@dataclass
class WorldInfo:
    """A rank's place in the job, and the address of the job's rendezvous.

    Unless `rendezvous` names a running server, rank 0 hosts one on `master_addr`: at
    `master_port`, or, given a `launch_id`, at any free port, which the others look up.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str = _LOOPBACK
    master_port: int = DEFAULT_PORT
    rendezvous: str | None = field(default=None, kw_only=True)
    """The address of a server that someone else hosts, such as `ringcomm run`."""
    late: bool = field(default=False, kw_only=True)
    """This process replaces a lost rank, and so waits for the job's next regroup."""
    launch_id: str | None = field(default=None, kw_only=True)
    """Identifies this job on rank 0's host, when the launcher reserves no port for it."""
    badge: str | None = field(default=None, kw_only=True)
    """What `ringcomm run` calls this process when it asks the server about it."""

    @classmethod
    def from_env(cls) -> Self:
        """Read the variables of `ringcomm run`, torchrun, Open MPI or Slurm, or plain ones.

        With none set, this is a world of one. Launchers nest (torchrun under `srun`), so they are
        tried from the innermost out.
        """
        found = _plain() or _open_mpi() or _slurm() or _indexed_job()
        if not found:
            _reject_partial_variables()
            return cls()
        default_port = _integer("RINGCOMM_TCP_PORT", 0, 65535, DEFAULT_PORT)
        return cls(
            **found,
            master_port=_integer("MASTER_PORT", 0, 65535, default_port),
            rendezvous=_text("RINGCOMM_ADDRESS"),
            late=parse_setting("RINGCOMM_LATE", _text("RINGCOMM_LATE") or "0", parse_flag),
            badge=_text("RINGCOMM_BADGE"),
        )

    def to_env(self) -> dict[str, str]:
        """The variables that tell a new process its place. They include torchrun's."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": str(self.master_port),
            "RINGCOMM_ADDRESS": self.rendezvous or "",
            "RINGCOMM_LATE": str(int(self.late)),
            "RINGCOMM_BADGE": self.badge or "",
        }

    def validate(self) -> None:
        """Raise `ConfigurationError` if the numbers do not fit together."""
        check_integer("world_size", self.world_size, 1, limits.WORLD_SIZE)
        check_integer("rank", self.rank, 0, self.world_size - 1)
        check_integer("master_port", self.master_port, 0, 65535)


def is_launched() -> bool:
    """Whether a launcher made this process a rank. A shell that `srun` opened is not one."""
    sizes = "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
    return bool(_text("RANK")) or any(_text(size) not in (None, "1") for size in sizes)


def _plain(rank: str = "RANK") -> _Fields | None:
    """torchrun's variables, whoever set them."""
    if not _text(rank):
        return None
    found = _read_ranks(rank, "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if _text("TORCHELASTIC_RUN_ID"):  # its agent holds the port, so no other job has the same
        found["launch_id"] = f"torchrun/{_require('MASTER_PORT', 'TORCHELASTIC_RUN_ID')}"
        return found | _host_of_rank_0(found, rank)
    if found["world_size"] > 1 and not _text("RINGCOMM_ADDRESS"):
        _require("MASTER_ADDR", rank)
    return found | {"master_addr": _text("MASTER_ADDR") or _LOOPBACK}


def _indexed_job() -> _Fields | None:
    """Kubernetes numbers the pods of any indexed Job, so only `WORLD_SIZE` makes them a group."""
    return _plain("JOB_COMPLETION_INDEX") if _text("WORLD_SIZE") else None


def _open_mpi() -> _Fields | None:
    rank, *others = _OPEN_MPI
    if not _text(rank):
        return None
    found = _read_ranks(rank, *others)
    if found["local_world_size"] < found["world_size"] and not (
        _text("MASTER_ADDR") or _text("RINGCOMM_ADDRESS")
    ):
        raise ConfigurationError(
            "Open MPI does not say where rank 0 runs: pass `-x MASTER_ADDR=<its host>` to mpirun"
        )
    found["launch_id"] = f"mpirun/{_require('PMIX_NAMESPACE', rank)}"
    return found | _host_of_rank_0(found, rank)


def _slurm() -> _Fields | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process, outside any step.
    if not (step := _text("SLURM_STEP_ID")):
        return None
    size = "SLURM_STEP_NUM_TASKS" if _text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    _require("SLURM_PROCID", "SLURM_STEP_ID")
    found = _read_ranks("SLURM_PROCID", size, "SLURM_LOCALID", None)
    nodes = _require("SLURM_STEP_NODELIST", "SLURM_STEP_ID")
    first = parse_setting("SLURM_STEP_NODELIST", nodes, first_host)
    if first == nodes:
        found["local_world_size"] = found["world_size"]
    elif counts := _text("SLURM_STEP_TASKS_PER_NODE"):
        tasks = parse_setting("SLURM_STEP_TASKS_PER_NODE", counts, _tasks_per_node)
        found["local_world_size"] = tasks[_integer("SLURM_NODEID", 0, len(tasks) - 1, 0)]
    found["launch_id"] = f"srun/{_require('SLURM_JOB_ID', 'SLURM_STEP_ID')}.{step}"
    return found | _host_of_rank_0(found, "SLURM_PROCID", first)


def first_host(nodes: str) -> str:
    """The first name in a Slurm node list: `n01` of `n[01-03,07],gpu5`."""
    numbers = r"\[(\d+)(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
    name = rf"(?:[\w.-]|{numbers})+"
    if not re.fullmatch(rf"{name}(?:,{name})*", nodes):
        raise ValueError("expected a node list such as n[01-03,07]")
    return re.sub(numbers, r"\1", nodes).partition(",")[0]


def _tasks_per_node(counts: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    tasks = []
    for run in counts.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x([1-9]\d{0,5})\))?", run)):
            raise ValueError("expected counts such as 2(x3),1")
        tasks += [int(match[1])] * int(match[2] or 1)
    return tasks


def _read_ranks(rank: str, size: str, local_rank: str, local_size: str | None) -> _Fields:
    """Read the numbers from the variables with these names."""
    _require(size, rank)
    ranks = _integer(size, 1, limits.WORLD_SIZE, 1)
    local_ranks = _integer(local_size, 1, ranks, 0) if local_size else 0
    return {
        "rank": _integer(rank, 0, ranks - 1, 0),
        "world_size": ranks,
        "local_rank": _integer(local_rank, 0, (local_ranks or ranks) - 1, 0),
        "local_world_size": local_ranks or 1,
    }


def _host_of_rank_0(found: _Fields, because: str, default: str | None = None) -> _Fields:
    """A job on one host stays on loopback, where it needs neither DNS nor a token."""
    if found["local_world_size"] == found["world_size"] or _text("RINGCOMM_ADDRESS"):
        return {"master_addr": _LOOPBACK}
    return {"master_addr": _text("MASTER_ADDR") or default or _require("MASTER_ADDR", because)}


def _reject_partial_variables() -> None:
    """Some of a launcher's variables without the rest must not pass for a world of one."""
    for rank, dependents in _DEPENDENT_VARIABLES.items():
        for present in filter(_text, dependents):
            _require(rank, present)
    if _text("PMI_SIZE") not in (None, "1"):  # MPICH and its kin
        _require("RANK", "PMI_SIZE")
    for present, alone in (("SLURM_PROCID", "0"), ("SLURM_NTASKS", "1")):
        if _text(present) not in (None, alone):
            raise ConfigurationError(
                f"{present} is set but SLURM_STEP_ID is not: start the script with `srun`,"
                " or with `ringcomm run`"
            )


def _text(variable: str) -> str | None:
    return os.environ.get(variable) or None


def _require(variable: str, because: str) -> str:
    if not (text := _text(variable)):
        raise ConfigurationError(f"{because} is set but {variable} is not")
    return text


def _integer(variable: str, low: int, high: int, default: int) -> int:
    if not (text := _text(variable)):
        return default
    value = parse_setting(variable, text, int)
    check_integer(variable, value, low, high)
    return value
