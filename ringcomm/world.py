"""A process's rank and its job's size, as read from the launcher's variables."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, Literal, NamedTuple, Self

from ringcomm.config import DEFAULT_PORT
from ringcomm.config.checks import check_range, parse_flag, parse_setting
from ringcomm.errors import ConfigurationError
from ringcomm.support import limits, processes

_LOOPBACK = "127.0.0.1"
_UNKNOWN_LAUNCHER = "set RANK, WORLD_SIZE and MASTER_ADDR in each process of this launcher"
_Fields = dict[str, Any]
Late = bool | Literal["auto"]
_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_OWN_OR_TORCHRUN = "RINGCOMM_ADDRESS", "TORCHELASTIC_RUN_ID"
_HYDRA = "MPI_LOCALNRANKS", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"
_DEPENDENT_VARIABLES = {
    "RANK": [
        *("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        *("MASTER_ADDR", "RINGCOMM_ADDRESS", "TORCHELASTIC_RUN_ID"),
    ],
    _OPEN_MPI[0]: _OPEN_MPI[1:],
    "SLURM_STEP_ID": ["SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"],
}
"""For the variable that identifies each launcher, those that are never set without it."""
_OTHER_RANKS = "PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE"
_SIGNS_OF_SEVERAL_RANKS = {
    **dict.fromkeys(("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"), "1"),
    **dict.fromkeys(("PMI_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE"), "1"),
    **dict.fromkeys(("JSM_NAMESPACE_SIZE", "PALS_LOCAL_SIZE", "HOROVOD_SIZE"), "1"),
    **dict.fromkeys(_OTHER_RANKS, "0"),
}
"""Variables of launchers that are read here and of others, each with its value in a job of one."""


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
    late: Late = field(default=False, kw_only=True)
    """This process replaces a lost rank, and so waits for the job's next regroup."""
    launch_id: str | None = field(default=None, kw_only=True)
    """Identifies this job on rank 0's host, when the launcher reserves no port for it."""
    worker_id: str | None = field(default=None, kw_only=True)
    """What `ringcomm run` calls this process when it asks the server about it."""
    name: str | None = field(default=None, kw_only=True)
    """The `--name` of `ringcomm run`, which sets this launch apart on a server that is shared."""

    def full_name(self, name: str) -> str:
        """What the server calls the job that a rank of this launch calls `name`."""
        if not self.name:
            return name
        return self.name if name == "default" else f"{self.name}/{name}"

    @classmethod
    def from_env(cls) -> Self:
        """Read the variables of `ringcomm run`, torchrun, an MPI or Slurm, or plain ones.

        With none set, this is a world of one. Where launchers nest, as torchrun does under `srun`,
        the innermost one counts.
        """
        if not (launcher := _innermost_launcher()):
            _reject_partial_variables()
            return cls()
        found = launcher.read()
        if found["world_size"] == 1:
            _reject_larger_job(launcher)
        default_port = _integer("RINGCOMM_TCP_PORT", 0, 65535, DEFAULT_PORT)
        return cls(
            **found,
            master_port=_integer("MASTER_PORT", 0, 65535, default_port),
            rendezvous=_text("RINGCOMM_ADDRESS"),
            late=parse_setting("RINGCOMM_LATE", _text("RINGCOMM_LATE") or "0", parse_flag),
            worker_id=_text("RINGCOMM_WORKER_ID"),
            name=_text("RINGCOMM_NAME"),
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
            "RINGCOMM_LATE": str(int(self.late is True)),
            "RINGCOMM_WORKER_ID": self.worker_id or "",
            "RINGCOMM_NAME": self.name or "",
        }

    def validate(self) -> None:
        """Raise `ConfigurationError` if the numbers do not fit together."""
        check_range("world_size", self.world_size, 1, limits.WORLD_SIZE)
        check_range("rank", self.rank, 0, self.world_size - 1)
        check_range("master_port", self.master_port, 0, 65535)


def is_launched() -> bool:
    """Whether a launcher made this process a rank. A shell that `srun` opened is not one."""
    return bool(_text("RANK") or _signs_of_several_ranks())


def parents_with_same_rank() -> list[int]:
    """On Linux, the processes between this one and its launcher, nearest first."""
    launcher = _innermost_launcher()
    names = launcher.variables if launcher else _signs_of_several_ranks()
    return _inheritors("MASTER_PORT", *names)[1:]


def _signs_of_several_ranks() -> list[str]:
    return [name for name, one in _SIGNS_OF_SEVERAL_RANKS.items() if _text(name) not in (None, one)]


class _Launcher(NamedTuple):
    variables: tuple[str, ...]
    """Those that together identify one of its ranks. It always sets the first."""
    read: Callable[[], _Fields]


def _innermost_launcher() -> _Launcher | None:
    """The one whose variables were set last. Ties go to the one that is more often inside."""
    launchers = [
        _Launcher(("RANK", "WORLD_SIZE", *_OWN_OR_TORCHRUN), _plain),
        _Launcher((*_OPEN_MPI, "PMIX_NAMESPACE"), _open_mpi),
        _Launcher(_HYDRA, _hydra),
        # A batch script has SLURM_PROCID too, but is one process, outside any step.
        _Launcher(("SLURM_STEP_ID", "SLURM_JOB_ID", "SLURM_PROCID"), _slurm),
        _Launcher(("PMI_RANK", "PMI_SIZE"), _pmi),
    ]
    if _text("WORLD_SIZE"):  # Kubernetes numbers the pods of any indexed Job, not only of a group
        index = "JOB_COMPLETION_INDEX"
        launchers.append(_Launcher((index,), lambda: _plain(index)))
    present = [launcher for launcher in launchers if _text(launcher.variables[0])]
    return min(present, key=lambda launcher: len(_inheritors(*launcher.variables)), default=None)


def _inheritors(*names: str) -> list[int]:
    """This process and its nearest ancestors, as far as they started with these same variables."""
    ancestors = takewhile(
        lambda ancestor: all((ancestor[1].get(name) or None) == _text(name) for name in names),
        processes.ancestors(),
    )
    return [pid for pid, _ in ancestors]


def _plain(rank: str = "RANK") -> _Fields:
    """torchrun's variables, whoever set them."""
    found = _read_ranks(rank, "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if _text("TORCHELASTIC_RUN_ID"):  # its agent holds the port, so no other job has the same
        found["launch_id"] = f"torchrun/{_require('MASTER_PORT', 'TORCHELASTIC_RUN_ID')}"
        return found | _host_of_rank_0(found, rank)
    if found["world_size"] > 1 and not _text("RINGCOMM_ADDRESS"):
        _require("MASTER_ADDR", rank)
    return found | {"master_addr": _text("MASTER_ADDR") or _LOOPBACK}


def _open_mpi() -> _Fields:
    found = _mpi(_read_ranks(*_OPEN_MPI), "`-x MASTER_ADDR=<its host>` to mpirun")
    return found | {"launch_id": f"mpirun/{_require('PMIX_NAMESPACE', _OPEN_MPI[0])}"}


def _hydra() -> _Fields:
    """Hydra is the `mpiexec` of MPICH and of Intel MPI. Only Intel's gives the job a name."""
    _require("PMI_RANK", "MPI_LOCALNRANKS")
    found = _read_ranks("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    found = _mpi(found, "`-genv MASTER_ADDR <its host>` to mpiexec")
    if found["local_world_size"] == found["world_size"]:
        job = f"proxy-{_parent_of_ranks(*_HYDRA)}"
    else:
        job = _text("I_MPI_HYDRA_UUID") or _text("MASTER_PORT") or str(DEFAULT_PORT)
    return found | {"launch_id": f"mpiexec/{job}"}


def _pmi() -> _Fields:
    """Other launchers that speak PMI do not say which ranks share a host."""
    found = _read_ranks("PMI_RANK", "PMI_SIZE", None, None)
    return found | _host_of_rank_0(found, "PMI_RANK")


def _parent_of_ranks(*names: str) -> int:
    """The process that set these variables, however many scripts lie between it and this one."""
    depth = max(1, len(_inheritors(*names)))
    return next((pid for pid, _ in islice(processes.ancestors(), depth, None)), os.getppid())


def _mpi(found: _Fields, remedy: str) -> _Fields:
    one_host = found["local_world_size"] == found["world_size"]
    if not (one_host or _text("MASTER_ADDR") or _text("RINGCOMM_ADDRESS")):
        raise ConfigurationError(f"MPI does not say where rank 0 runs: pass {remedy}")
    return found | _host_of_rank_0(found, "MPI")


def _slurm() -> _Fields:
    step = _text("SLURM_STEP_ID")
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


def _read_ranks(rank: str, size: str, local_rank: str | None, local_size: str | None) -> _Fields:
    """Read the numbers from the variables with these names."""
    _require(size, rank)
    ranks = _integer(size, 1, limits.WORLD_SIZE, 1)
    local_ranks = _integer(local_size, 1, ranks, 0) if local_size else 0
    return {
        "rank": _integer(rank, 0, ranks - 1, 0),
        "world_size": ranks,
        "local_rank": _integer(local_rank, 0, (local_ranks or ranks) - 1, 0) if local_rank else 0,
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
    # Rank 0 of a launcher that gives no size may well have company.
    for sign in *_signs_of_several_ranks(), *filter(_text, _OTHER_RANKS):
        raise ConfigurationError(f"{sign} is set but RANK is not: {_UNKNOWN_LAUNCHER}")
    for present, alone in (("SLURM_PROCID", "0"), ("SLURM_NTASKS", "1")):
        if _text(present) not in (None, alone):
            raise ConfigurationError(
                f"{present} is set but SLURM_STEP_ID is not: start the script with `srun`,"
                " or with `ringcomm run`"
            )


def _reject_larger_job(launcher: _Launcher) -> None:
    """A job of one is believed only if it was started inside any larger job, not around it."""
    depth = len(_inheritors(*launcher.variables))
    # Where the order cannot be seen, torchrun and `ringcomm run` are taken to be innermost.
    wins_ties = launcher.read is _plain and any(map(_text, _OWN_OR_TORCHRUN))
    for sign in _signs_of_several_ranks():
        if len(_inheritors(sign)) < depth + (not wins_ties):
            raise ConfigurationError(
                f"{launcher.variables[0]} describes a job of one rank, but {sign} is"
                f" {_text(sign)}: {_UNKNOWN_LAUNCHER}, or use `ringcomm run` for separate jobs"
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
    check_range(variable, value, low, high)
    return value
