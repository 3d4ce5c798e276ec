"""What tells a receiver of a message, and the queue of those that no receive has matched yet."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine.completion import Completion
from ringcomm.engine.connection import Connection
from ringcomm.engine.context import SYNCHRONOUS
from ringcomm.engine.request import ANY
from ringcomm.engine.signature import digest
from ringcomm.errors import ProtocolError
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array, Dtype, Layout, Shape
from ringcomm.support.memory import LONGEST_COPY
from ringcomm.transport.frames import ENVELOPE, LAYOUT, Header

OBJECT = 0
"""The fingerprint of every object. That of an array is a digest of its layout."""
_REMEMBERED = 256
"""How many layouts the two ends of a connection keep. Past that, both start afresh."""


class Description(NamedTuple):
    """Of the arrays of one dtype and shape."""

    layout: Layout
    fingerprint: int
    nbytes: int
    has_buffer: bool
    """Whether such an array can be filled through a `memoryview`, in one copy."""


@lru_cache(1024)
def describe(dtype: Dtype, shape: Shape) -> Description:
    """Raises as `arrays.view` does for a dtype that cannot be sent."""
    arrays.view(np.ndarray(0, dtype))
    layout = Layout(arrays.portable(dtype), shape)
    fingerprint, nbytes = digest(layout.encode().hex()) or 1, layout.nbytes
    is_number = dtype.isbuiltin == 1 and dtype.char in "?bhilqBHILQfd"
    return Description(layout, fingerprint, nbytes, is_number and 0 < nbytes <= LONGEST_COPY)


def send_layout(peer: Connection, description: Description) -> None:
    if is_full := len(peer.layouts_sent) == _REMEMBERED:
        peer.layouts_sent.clear()
    peer.layouts_sent.add(description.fingerprint)
    peer.send((LAYOUT, 0, 0, is_full, description.fingerprint, 0), description.layout.encode())


def take_layout(peer: Connection, header: Header, payload: memoryview) -> None:
    if header[5] or len(peer.layouts) == _REMEMBERED:
        peer.layouts.clear()
    peer.layouts[header[6]] = describe(*Layout.decode(payload.tobytes()))


class Envelope:
    """A message that has arrived, or has begun to."""

    arrival = 0
    number = 0
    """That of its stream, if it has one or is synchronous."""
    is_synchronous = False
    """Whether its sender has yet to be told of its match."""
    body: Completion | None = None
    """What fills `data`, once that has been started."""
    credit = 0
    """What its frame cost the sender, until that has been given back."""
    route: Any = None
    """Set for a message whose bytes are on a GPU: see `handshake`."""

    def __init__(
        self, sender: int, tag: int, layout: Layout, is_object: bool, data: Array | None
    ) -> None:
        """`sender` is a rank of the job, since the communicator may not be open yet."""
        self.sender, self.tag, self.layout, self.is_object = sender, tag, layout, is_object
        self.data = data

    @classmethod
    def read(cls, peer: Connection, header: Header, payload: memoryview) -> "Envelope":
        kind, _, length, _, number, tag, fingerprint, _, _ = header
        if kind == ENVELOPE:
            layout = Layout.decode(payload[1:].tobytes())
        elif fingerprint == OBJECT:
            layout = Layout(EMPTY.dtype, (length,))
        elif (known := peer.layouts.get(fingerprint)) and known.nbytes == length:
            layout = known.layout
        else:
            raise ProtocolError(f"a message of {length} bytes has no layout of that size")
        envelope = cls(peer.rank, tag, layout, fingerprint == OBJECT, None)
        envelope.number, envelope.is_synchronous = number, bool(number & SYNCHRONOUS)
        if kind == ENVELOPE:
            envelope.route = payload[:1].tobytes().strip(b"\0")
        else:
            envelope.data = np.frombuffer(payload, np.uint8).copy()
        return envelope

    def patterns(self) -> tuple[tuple[int, int], ...]:
        """The sources and tags of the receives that it fits. The first two name its sender."""
        return (self.sender, self.tag), (self.sender, ANY), (ANY, self.tag), (ANY, ANY)


class Unexpected(dict[tuple[int, int], dict[Envelope, None]]):
    """Each envelope is listed under every pattern that it fits, so no search looks at others.

    A queue of one is a plain dict, since with a tag for each message an `OrderedDict` would take
    more memory than the sender has paid for.
    """

    def __init__(self) -> None:
        self._unsorted: set[tuple[int, int]] = set()

    def add(self, envelope: Envelope, named_only: bool) -> None:
        for pattern in envelope.patterns()[: 2 if named_only else 4]:
            if (queue := self.get(pattern)) is None:
                self[pattern] = {envelope: None}
                continue
            if not isinstance(queue, OrderedDict):
                queue = self[pattern] = OrderedDict(queue)
            if envelope.arrival < next(reversed(queue)).arrival:  # it has been put back
                if envelope.arrival < next(iter(queue)).arrival:
                    queue[envelope] = None
                    queue.move_to_end(envelope, last=False)
                else:
                    self._unsorted.add(pattern)
            queue[envelope] = None

    def oldest(self, pattern: tuple[int, int]) -> Envelope | None:
        if pattern in self._unsorted:
            self._unsorted.remove(pattern)
            self[pattern] = OrderedDict.fromkeys(sorted(self[pattern], key=attrgetter("arrival")))
        return next(iter(self.get(pattern, ())), None)

    def remove(self, envelope: Envelope) -> None:
        for pattern in envelope.patterns():
            if queue := self.get(pattern):
                queue.pop(envelope, None)
                if not queue:
                    del self[pattern]
                    self._unsorted.discard(pattern)

    def of(self, sender: int) -> Iterator[Envelope]:
        """Oldest first."""
        return iter(sorted(self.get((sender, ANY), ()), key=attrgetter("arrival")))
