"""Cross-memory attach: reading a payload straight out of the array of a peer on the same host.

That is one copy, where the outbox makes two. The sender issues a *descriptor* that says where the
payload lies, and the receiver has the kernel copy it from there. No rank writes to a peer.

The sender may need its array back first, as when its call is cancelled. So a descriptor also names
a *guard*, a random word in the sender's memory, which the receiver reads before and after the
payload. Once the guard has changed, no read begins, and one that was under way does not count.
"""

import ctypes
import secrets
import struct

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import memory, system
from ringcomm.support.arrays import Array
from ringcomm.transport.frames import Payload

_DESCRIPTOR = struct.Struct("<4Q")
"""The address and length of the payload, then the address and value of the guard."""
ALL = slice(None)


class Descriptors:
    def __init__(self) -> None:
        self._guard = np.array([secrets.randbits(63)], np.uint64).data
        self._where = memory.address_of(np.asarray(self._guard))
        self._issued = False

    def issue(self, payload: Array) -> bytes:
        """The bytes in `payload` must stay as they are until this has been used or invalidated."""
        self._issued = True
        address = memory.address_of(payload)
        return _DESCRIPTOR.pack(address, payload.nbytes, self._where, self._guard[0])

    def invalidate(self) -> None:
        """No descriptor that has been issued so far will be honoured."""
        if self._issued:
            self._issued = False
            self._guard[0] += 1
            system.yield_cpu()  # a memory barrier: the new guard shows before any later write does


def read(
    pid: int, descriptor: Payload, target: Array, part: slice = ALL, is_valid: bool = False
) -> bool:
    """Fill `part` of `target` from process `pid`. If that fails, it may be left holding anything.

    False if the descriptor was invalidated or its memory has gone. May raise `PermissionError`.
    A caller that knows the descriptor `is_valid` saves the read of the guard before the payload.
    """
    if len(descriptor) != _DESCRIPTOR.size:
        raise ProtocolError("a CMA descriptor cannot be read")
    address, length, where, expected = _DESCRIPTOR.unpack(descriptor)
    if length != target.nbytes:
        raise ProtocolError("a CMA descriptor is for a payload of the wrong length")
    start, stop, _ = part.indices(length)
    guard = ctypes.c_uint64()
    check = ctypes.addressof(guard), where, 8
    payload = memory.address_of(target) + start, address + start, stop - start
    # The kernel unpins one part's pages before it reads the next, which keeps them in order on Arm.
    for parts in ([check], [payload, check])[is_valid:]:
        if not memory.read_process(pid, parts) or guard.value != expected:
            return False
    return True
