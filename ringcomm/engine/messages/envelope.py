"""What tells a receiver of a message, and the queue of those that no receive has matched yet."""

import struct
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine.completion import Completion
from ringcomm.engine.context import SYNCHRONOUS
from ringcomm.engine.request import ANY
from ringcomm.engine.signature import digest
from ringcomm.errors import ProtocolError
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array, Dtype, Layout, Shape
from ringcomm.transport.frames import ENVELOPE, Header

OBJECT = 0
"""The fingerprint of every object. That of an array is a digest of its layout."""
_LENGTH = struct.Struct("<I")
_REMEMBERED = 1024


class Description(NamedTuple):
    """Of the arrays of one dtype and shape."""

    layout: Layout
    fingerprint: int
    trailer: bytes
    """The layout and then its length, which end the payload of a message's first frame."""
    nbytes: int
    has_buffer: bool
    """Whether such an array can be seen as a `memoryview` of bytes."""


@lru_cache(_REMEMBERED)
def describe(dtype: Dtype, shape: Shape) -> Description:
    """Raises as `arrays.view` does for a dtype that cannot be sent."""
    arrays.view(np.ndarray(0, dtype))
    layout = Layout(arrays.portable(dtype), shape)
    trailer = (encoded := layout.encode()) + _LENGTH.pack(len(encoded))
    has_buffer = (
        dtype.isbuiltin == 1
        and dtype.kind in "biuf"
        and dtype.char not in "eg"
        and layout.nbytes > 0
    )
    return Description(layout, digest(encoded.hex()) or 1, trailer, layout.nbytes, has_buffer)


seen: dict[int, Description] = {}
"""By fingerprint, the descriptions that have come lately, which need not be read again."""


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
    def read(cls, sender: int, header: Header, payload: memoryview) -> "Envelope":
        kind, _, _, _, number, tag, fingerprint, _, _ = header
        if fingerprint == OBJECT and kind != ENVELOPE:
            layout, rest = Layout(EMPTY.dtype, (len(payload),)), payload
        else:
            length = int.from_bytes(payload[-_LENGTH.size :], "little") + _LENGTH.size
            if length > len(payload):
                raise ProtocolError("a message's envelope cannot be read")
            known, rest = seen.get(fingerprint), payload[:-length]
            encoded = payload[-length : -_LENGTH.size]
            layout = known.layout if known else Layout.decode(encoded.tobytes())
        envelope = cls(sender, tag, layout, fingerprint == OBJECT, None)
        envelope.number, envelope.is_synchronous = number, bool(number & SYNCHRONOUS)
        if kind == ENVELOPE:
            envelope.route = rest.tobytes()
        elif len(rest) != layout.nbytes:
            raise ProtocolError(f"a message of {layout} has {len(rest)} bytes")
        else:
            envelope.data = np.frombuffer(rest, np.uint8).copy()
            if fingerprint != OBJECT and fingerprint not in seen:
                if len(seen) >= _REMEMBERED:
                    seen.clear()
                known = describe(*layout)
                seen[known.fingerprint] = known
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
        return iter(list(self.get((sender, ANY), ())))
