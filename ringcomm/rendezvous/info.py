"""What ranks tell each other about themselves, and what follows from a roster of that."""

import hashlib
import operator
import os
import socket
from collections.abc import Iterable
from functools import lru_cache

from ringcomm.config import BackendConfig
from ringcomm.rendezvous.roster import Roster
from ringcomm.support import memory, system
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Contact

_QUOTA_SECONDS = 10.0


@lru_cache(1)
def _cores(mask: int, period: float) -> int:
    """A container's quota takes several files to read, and a test suite joins many times."""
    return system.cpu_count()


def rank_info(contact: Contact, config: BackendConfig, hosts_server: bool) -> Message:
    """What a rank tells the others about itself."""
    mask = system.cpu_mask()
    return {
        **contact._asdict(),
        "hostname": socket.gethostname(),
        "pid": os.getpid(),
        "cores": _cores(mask, system.monotonic() // _QUOTA_SECONDS),
        "cpu_mask": f"{mask:x}",
        "readers": memory.readers() if contact.local and config.single_copy else None,
        "hosts_server": hosts_server,
        "backend": str(config.backend),
        "early_limit": config.early_limit,
        "segment_size": config.segment_size,
    }


def device_index(roster: Roster, own: int) -> int:
    """Which GPU of its host is that rank's. Newcomers take the lowest that are free."""
    hosts = roster.topology.hosts
    local = [rank for rank, host in enumerate(hosts) if host == hosts[own]]
    kept: dict[int, int | None] = {rank: roster.infos[rank].get("device_index") for rank in local}
    if (mine := kept[own]) is not None:
        return mine
    newcomers = [rank for rank in local if kept[rank] is None]
    return sorted(set(range(len(local))) - set(kept.values()))[newcomers.index(own)]


def first_place(roster: Roster, generation: int, rank: int) -> list[int]:
    """The generation and the rank that a process had when it joined."""
    return roster.infos[rank].get("joined") or [generation, rank]


def member_id(roster: Roster, generation: int, rank: int) -> str:
    info = roster.infos[rank]
    text = f"{info['host']}/{info['pid']}/{first_place(roster, generation, rank)}"
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def check_excluded(roster: Roster, exclude: Iterable[int]) -> list[int]:
    """The distinct ranks in `regroup`'s argument."""
    try:
        ranks = sorted(set(map(operator.index, exclude)))
    except TypeError:
        raise TypeError(f"exclude must be a list of ranks, not {exclude!r}") from None
    for rank in ranks:
        if not 0 <= rank < len(roster.infos):
            raise ValueError(f"exclude has {rank}, but the ranks are 0 to {len(roster.infos) - 1}")
        if rank == roster.server_host:
            raise ValueError(
                f"rank {rank} cannot be excluded, since it hosts the rendezvous server: start"
                " the job with `ringcomm run`, or give it a server from `ringcomm serve`"
            )
    return ranks
