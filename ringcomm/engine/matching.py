"""Matching the frames of transfers with their receives, by call, sender and tag."""

from typing import Protocol

from ringcomm.engine.endpoint import Endpoint
from ringcomm.engine.schedule import Move
from ringcomm.transport import frames
from ringcomm.transport.frames import Frame

Key = tuple[int, int, int]
"""The call's number, the sender's rank in the job, and the tag."""


class Receiver(Protocol):
    fingerprint: int

    def target(self, move: Move, size: int) -> memoryview: ...

    def take(self, move: Move, size: int, frame: Frame, placed: bool) -> bool: ...

    def received(self, move: Move) -> None: ...


class Matching:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.inline = 0
        """The number of the call that is running inline, and so is not yet a `Call`."""
        self.posted: dict[Key, tuple[Receiver, Move, int]] = {}
        self.unexpected: dict[int, dict[Key, Frame]] = {}
        """The frames that came before their receive was posted, by call."""

    def deliver(self, key: Key, frame: Frame, placed: bool) -> bool:
        """Give `frame` to its receive. False if none with its fingerprint is posted."""
        posted = self.posted.get(key)
        if not posted or posted[0].fingerprint != frame.fingerprint:
            return False
        receiver, move, size = posted
        if receiver.take(move, size, frame, placed):
            del self.posted[key]
            receiver.received(move)
        return True

    def place(self, key: Key, frame: Frame, length: int) -> memoryview | None:
        """Where the payload of `frame` can be read to, if its receive only stores it."""
        if (posted := self.posted.get(key)) and frame.kind != frames.RTS:
            receiver, move, size = posted
            if receiver.fingerprint == frame.fingerprint and not move.mine:
                target = receiver.target(move, size)
                return target if len(target) == length else None
        return None

    def hold(self, key: Key, frame: Frame) -> bool:
        """Keep `frame`, in the place of its RTS if that is here. False if it has come before."""
        waiting = self.unexpected.setdefault(key[0], {})
        if key in waiting and (waiting[key].kind != frames.RTS or frame.kind == frames.RTS):
            return False
        waiting[key] = frame
        return True

    def take(self, key: Key, fingerprint: int) -> Frame | None:
        """The unexpected frame for a receive, if it has come and has that fingerprint."""
        waiting = self.unexpected.get(key[0])
        if not (waiting and (frame := waiting.get(key)) and frame.fingerprint == fingerprint):
            return None
        del waiting[key]
        if not waiting:
            del self.unexpected[key[0]]
        return frame

    def mismatched_rank(self, call: int, fingerprint: int) -> int | None:
        """A rank of the job whose unexpected frame for `call` has another fingerprint."""
        waiting = self.unexpected.get(call, {}).items()
        return next((key[1] for key, frame in waiting if frame.fingerprint != fingerprint), None)

    def discard(self, call: int) -> None:
        """Drop a call's unexpected frames, and give their credit back."""
        for (_, sender, _), frame in self.unexpected.pop(call, {}).items():
            self._endpoint.connection(sender).consumed(frame)
