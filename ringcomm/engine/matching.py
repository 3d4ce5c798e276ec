"""Matching the frames of transfers with their receives, by call, sender and tag."""

from typing import Protocol

from ringcomm.engine.endpoint import Endpoint
from ringcomm.engine.schedule import Move
from ringcomm.transport.frames import RTS, Header

Key = tuple[int, int, int]
"""The call's number, the sender's rank in the job, and the tag."""
Held = tuple[Header, memoryview]


class Receiver(Protocol):
    fingerprint: int

    def target(self, move: Move, cut: slice) -> memoryview: ...
    def take(self, key: Key, header: Header, payload: memoryview, placed: bool) -> bool: ...
    def go_on(self) -> None: ...


class Matching:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.inline = 0
        """The number of the call that is running inline, and so is not yet a `Call`."""
        self.posted: dict[Key, tuple[Receiver, Move, slice]] = {}
        self.unexpected: dict[int, dict[Key, Held]] = {}
        """The frames that came before their receive was posted, by call."""

    def place(self, key: Key, header: Header) -> memoryview | None:
        """Where the payload of a frame can be read to, if its receive only stores it."""
        if (posted := self.posted.get(key)) and header[0] != RTS:
            receiver, move, cut = posted
            if receiver.fingerprint == header[6] and not move.kernel:
                target = receiver.target(move, cut)
                return target if len(target) == header[2] else None
        return None

    def hold(self, key: Key, header: Header, payload: memoryview) -> bool:
        """Keep a frame, in the place of its RTS if that is here. False if it has come before."""
        waiting = self.unexpected.setdefault(key[0], {})
        if key in waiting and (waiting[key][0][0] != RTS or header[0] == RTS):
            return False
        waiting[key] = header, payload
        return True

    def offer(self, key: Key, fingerprint: int) -> None:
        """Give a receive that has just been posted its frame, if that has come and fits."""
        waiting = self.unexpected[key[0]]
        if (held := waiting.get(key)) and held[0][6] == fingerprint:
            del waiting[key]
            if not waiting:
                del self.unexpected[key[0]]
            self.posted[key][0].take(key, *held, False)

    def mismatched_rank(self, call: int, fingerprint: int) -> int | None:
        """A rank of the job whose unexpected frame for `call` has another fingerprint."""
        waiting = self.unexpected.get(call, {}).items()
        return next((key[1] for key, (header, _) in waiting if header[6] != fingerprint), None)

    def discard(self, call: int) -> None:
        """Drop a call's unexpected frames, and give their credit back."""
        for (_, sender, _), (header, _) in self.unexpected.pop(call, {}).items():
            self._endpoint.connection(sender).consumed(header)
