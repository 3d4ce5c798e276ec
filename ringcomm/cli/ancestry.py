"""Whether a command is a rank of a launcher's job, or only a program that such a rank started.

Both have the launcher's variables. What tells them apart is whether a parent has them too.
"""

from ringcomm.support import processes
from ringcomm.world import is_launched, parents_with_same_rank


def is_rank(*, wants_own_processes: bool) -> bool:
    """Whether to join the launcher's job.

    A parent with this process's identity is the real rank if it is a Python program. A shell is
    usually just a wrapper, unless the command was told how many processes of its own to start.
    """
    if not is_launched():
        return False
    parents = map(processes.executable_name, parents_with_same_rank())
    return not any(wants_own_processes or name.startswith("python") for name in parents)
