"""Reading a payload straight out of a neighbour's array: one copy, where the outbox makes two.

The sender issues a *ticket* that says where the payload lies, and the receiver has the kernel copy
it from there. No rank ever writes to another's memory.

The sender may need its array back first, as when its call is cancelled. So a ticket also names a
*stamp*, a random word in the sender's memory, which the receiver reads before the payload and after
it. Once the stamp has changed no read begins, and one that was under way does not count.
"""

import secrets
import struct

import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import memory, system

_TICKET = struct.Struct("<4Q")
"""The address and length of the payload, then the address and value of the stamp."""


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


class Issuer:
    def __init__(self) -> None:
        self._stamp = np.array([secrets.randbits(63)], np.uint64).data
        self._where = _address(self._stamp)
        self._issued = False

    def issue(self, payload: memoryview) -> memoryview:
        """`payload` must stay as it is until the ticket has been redeemed, or is void."""
        self._issued = True
        ticket = _TICKET.pack(_address(payload), len(payload), self._where, self._stamp[0])
        return memoryview(ticket)

    def void(self) -> None:
        """No ticket that has been issued so far will be honoured."""
        if self._issued:
            self._issued = False
            self._stamp[0] += 1
            system.yield_cpu()  # a memory barrier: the new stamp shows before any later write does


def redeem(pid: int, ticket: memoryview, target: memoryview) -> bool:
    """Fill `target` from process `pid`. If that fails, it may be left holding anything.

    False if the ticket is void or its memory has gone. Raises `PermissionError` if it is refused.
    """
    if len(ticket) != _TICKET.size:
        raise ProtocolError("an offer's ticket cannot be read")
    address, length, where, expected = _TICKET.unpack(ticket)
    if length != len(target):
        raise ProtocolError("an offer's ticket is for a payload of the wrong length")
    stamp = np.empty(1, np.uint64).data
    payload, check = (_address(target), address, length), (_address(stamp), where, stamp.nbytes)
    # The kernel unpins one part's pages before it reads the next, which keeps them in order on Arm.
    reads = [check], [payload, check]
    return all(memory.read_process(pid, parts) and stamp[0] == expected for parts in reads)
