"""Where a process stands in its job, as its launcher describes it."""

import os
from dataclasses import dataclass, field
from typing import Self

from ringcomm import limits
from ringcomm.config import DEFAULT_PORT, check_integer, parse_flag, parse_setting
from ringcomm.errors import ConfigurationError


@dataclass
class WorldInfo:
    """A rank's place in the job, and where the job meets.

    Unless `rendezvous` names a running server, rank 0 hosts one at `master_addr:master_port`.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str = "127.0.0.1"
    master_port: int = DEFAULT_PORT
    rendezvous: str | None = field(default=None, kw_only=True)
    """The address of a server that someone else hosts, such as `ringcomm run`."""
    late: bool = field(default=False, kw_only=True)
    """This process replaces a lost rank, and so waits for the job's next regroup."""

    @classmethod
    def from_env(cls) -> Self:
        """Read the launcher's variables. With none set, this is a world of one."""
        rank, size = _integer("RANK"), _integer("WORLD_SIZE")
        if rank is None and size is None:
            return cls()
        if rank is None or size is None:
            present, missing = ("WORLD_SIZE", "RANK") if rank is None else ("RANK", "WORLD_SIZE")
            raise ConfigurationError(f"{present} is set but {missing} is not")
        check_integer("WORLD_SIZE", size, 1, limits.WORLD_SIZE)
        check_integer("RANK", rank, 0, size - 1)
        late = os.environ.get("RINGCOMM_LATE") or "0"
        return cls(
            rank,
            size,
            _integer("LOCAL_RANK") or 0,
            _integer("LOCAL_WORLD_SIZE") or 1,
            os.environ.get("MASTER_ADDR") or cls.master_addr,
            _integer("MASTER_PORT") or cls.master_port,
            rendezvous=os.environ.get("RINGCOMM_ADDRESS") or None,
            late=parse_setting("RINGCOMM_LATE", late, parse_flag),
        )

    def validate(self) -> None:
        """Raise `ConfigurationError` if the numbers do not fit together."""
        check_integer("world_size", self.world_size, 1, limits.WORLD_SIZE)
        check_integer("rank", self.rank, 0, self.world_size - 1)
        check_integer("master_port", self.master_port, 0, 65535)


def _integer(variable: str) -> int | None:
    text = os.environ.get(variable)
    return parse_setting(variable, text, int) if text else None
