"""Whether a command is a rank of a launcher's job, or only a program that such a rank started.

Both have the launcher's variables. What tells them apart is whether a parent has them too.
"""

import os
from pathlib import Path

from ringcomm.world import is_launched

_IDENTITY = [
    *("RANK", "WORLD_SIZE", "MASTER_PORT", "RINGCOMM_ADDRESS", "TORCHELASTIC_RUN_ID"),
    *("OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "SLURM_STEP_ID", "JOB_COMPLETION_INDEX"),
]


def is_rank(*, wants_own_processes: bool) -> bool:
    """Whether to join the launcher's job.

    A parent with this process's identity is the real rank if it is a Python program. A shell is
    usually just a wrapper, unless the command was told how many processes of its own to start.
    """
    if not is_launched():
        return False
    parents = _parents_with_same_identity()
    return not any(wants_own_processes or name.startswith("python") for name in parents)


def _parents_with_same_identity() -> list[str]:
    """The names of their executables, nearest first. Only Linux shows them."""
    mine = [os.environ.get(name) for name in _IDENTITY]
    names: list[str] = []
    parent = Path("/proc", str(os.getppid()))
    try:
        while True:
            entries = os.fsdecode((parent / "environ").read_bytes()).split("\0")
            theirs = dict(entry.partition("=")[::2] for entry in entries)
            if [theirs.get(name) for name in _IDENTITY] != mine:
                return names
            names.append((parent / "exe").readlink().name)
            parent = Path("/proc", (parent / "stat").read_text().rpartition(")")[2].split()[1])
    except OSError:  # past the first process, or at another user's
        return names
