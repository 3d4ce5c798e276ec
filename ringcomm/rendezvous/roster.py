"""The list of a generation's ranks. The server encodes it once, and a process decodes it once."""

import weakref
import zlib
from collections import Counter
from collections.abc import Sequence

import msgpack

from ringcomm.algorithms.selection import Place, Topology
from ringcomm.errors import ProtocolError
from ringcomm.support import limits
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Contact

_FOR_THE_SERVER = {"hostname", "worker_id"}
"""Fields of a rank's info that the other ranks do not need."""


def encode(infos: Sequence[Message], previous: Sequence[int | None]) -> bytes:
    """A column for each field, compressed. Most columns hold one value, or one for each host."""
    names = dict.fromkeys(name for info in infos for name in info if name not in _FOR_THE_SERVER)
    columns = {name: [info.get(name) for info in infos] for name in names}
    return zlib.compress(msgpack.packb([previous, columns]))


def decode(data: bytes) -> tuple[list[int | None], list[Message]]:
    """Each rank's previous rank, and its info."""
    try:
        packed = zlib.decompressobj().decompress(data, limits.CONTROL_MESSAGE)
        previous, columns = msgpack.unpackb(packed)
    except (zlib.error, ValueError) as error:
        raise ProtocolError(f"a roster cannot be read: {error}") from None
    rows = range(len(previous))
    return previous, [{name: column[rank] for name, column in columns.items()} for rank in rows]


def _place(info: Message) -> Place:
    shared_memory, cpu_mask = info["local"] is not None, int(info["cpu_mask"], 16)
    return Place(info["host"], info["cores"], shared_memory, info["readers"], cpu_mask)


class Roster:
    """What follows from the ranks' infos. Ranks in one process share it, so it is never changed."""

    def __init__(self, data: bytes) -> None:
        self.previous, self.infos = _, infos = decode(data)
        self.contacts = [Contact._make(map(info.get, Contact._fields)) for info in infos]
        self.places = list(map(_place, infos))
        self.topology = Topology.of(self.places)
        hosts = (rank for rank, info in enumerate(infos) if info["hosts_server"])
        self.server_host = next(hosts, None)
        """The rank whose process hosts the rendezvous server, if one does."""
        # Where ranks must agree but are configured differently, the smallest value holds.
        self.early_limit: int = min(info["early_limit"] for info in infos)
        sizes = (info["segment_size"] for info in infos)
        self.segment_size: int | None = min(filter(None, sizes), default=None)
        self._processes = Counter((info["host"], info["pid"]) for info in infos)

    @classmethod
    def shared(cls, data: bytes) -> "Roster":
        roster = _decoded[data] = _decoded.get(data) or cls(data)
        return roster

    def has_own_process(self, rank: int) -> bool:
        return self._processes[self.infos[rank]["host"], self.infos[rank]["pid"]] == 1


_decoded: weakref.WeakValueDictionary[bytes, Roster] = weakref.WeakValueDictionary()
