"""Matching point-to-point messages with receives, in order for each sender and tag."""

from collections import deque
from typing import TYPE_CHECKING, Protocol

from ringcomm.engine.goal import Goal
from ringcomm.engine.transfer import Transfer
from ringcomm.support.arrays import Array, Layout
from ringcomm.transport.frames import Frame

if TYPE_CHECKING:
    from ringcomm.engine.call import Call
    from ringcomm.engine.context import Context
    from ringcomm.engine.peer import Peer

ANY = -1


class Pickup(Protocol):
    """Brings a held message to this rank's GPU."""

    async def unload(self, call: "Call") -> Array | None:
        """The bytes, moved to host memory; `None` if they follow as a stream after all."""


class Letter:
    """A message. A small one has its bytes with it; a large one's follow as a stream."""

    __slots__ = (
        *("arrival", "is_object", "layout", "sender"),
        *("body", "data", "frame", "held", "pickup", "stream"),
    )

    arrival: int

    def __init__(
        self, sender: "Peer", layout: Layout, is_object: bool, data: Array | None, stream: int = 0
    ) -> None:
        self.sender, self.layout, self.is_object = sender, layout, is_object
        self.data, self.stream = data, stream
        self.body: Transfer | None = None
        """The stream, once a receive has started it. It fills `data`."""
        self.frame: Frame | None = None
        """Whose credit is still to be given back."""
        self.held = False
        """The bytes stay on the sender's GPU until it is told where they are wanted."""
        self.pickup: Pickup | None = None


class Claim(Goal):
    """A receive's wait for its letter."""

    __slots__ = ("call", "letter", "source", "tag", "turn")

    def __init__(self, call: "Call", source: int, tag: int, turn: int) -> None:
        super().__init__()
        self.call, self.source, self.tag, self.turn = call, source, tag, turn
        self.letter: Letter | None = None


class Mailbox:
    """Senders are ranks of the job here, since a letter may come before its group is opened."""

    def __init__(self, context: "Context") -> None:
        self._context = context
        self._letters: dict[int, dict[int, deque[Letter]]] = {}  # by tag, then sender
        self._claims: dict[tuple[int, int], deque[Claim]] = {}  # by tag and sender, or ANY
        self._clock = 0

    def post(self, tag: int, letter: Letter) -> None:
        self._clock += 1
        letter.arrival = self._clock
        if not self._hand_over(tag, letter):
            self._queue(tag, letter).append(letter)

    def put_back(self, tag: int, letter: Letter) -> None:
        """Return a letter that its receive did not finish with, to its place in the order."""
        if not self._context.fault and not self._hand_over(tag, letter):
            queue = self._queue(tag, letter)
            earlier = (i for i, other in enumerate(queue) if other.arrival > letter.arrival)
            queue.insert(next(earlier, len(queue)), letter)

    def _queue(self, tag: int, letter: Letter) -> deque[Letter]:
        return self._letters.setdefault(tag, {}).setdefault(letter.sender.rank, deque())

    def _hand_over(self, tag: int, letter: Letter) -> bool:
        queues = [q for who in (letter.sender.rank, ANY) if (q := self._claims.get((tag, who)))]
        if not queues:
            return False
        claim = min((queue[0] for queue in queues), key=lambda claim: claim.turn)
        self.withdraw(claim)
        self._give(claim, letter)
        return True

    def _give(self, claim: Claim, letter: Letter) -> None:
        if letter.frame:
            letter.sender.consumed(letter.frame)
            letter.frame = None
        claim.letter = letter
        claim.finish()

    def claim(self, call: "Call", source: int, tag: int) -> Claim:
        """Ask for the next letter with `tag` from the group's rank `source`, or from `ANY`."""
        self._clock += 1
        peer = None if source == ANY else self._context.peers[source]
        claim = Claim(call, peer.rank if peer else ANY, tag, self._clock)
        if self._context.fault:
            claim.stop(self._context.fault)
        elif letter := self._take(tag, claim.source):
            self._give(claim, letter)
        else:
            call.goals.append(claim)
            self._claims.setdefault((tag, claim.source), deque()).append(claim)
            self._stop_if_hopeless(claim)
            if peer:
                peer.dial()
        return claim

    def _take(self, tag: int, source: int) -> Letter | None:
        queues = self._letters.get(tag, {})
        if source == ANY and queues:
            source = min(queues, key=lambda sender: queues[sender][0].arrival)
        if source not in queues:
            return None
        letter = queues[source].popleft()
        if not queues[source]:
            del queues[source]
            if not queues:
                del self._letters[tag]
        return letter

    def withdraw(self, claim: Claim) -> None:
        key = claim.tag, claim.source
        if claim in self._claims.get(key, ()):
            self._claims[key].remove(claim)
            if not self._claims[key]:
                del self._claims[key]

    def peer_left(self) -> None:
        for claim in [claim for queue in self._claims.values() for claim in queue]:
            self._stop_if_hopeless(claim)

    def _stop_if_hopeless(self, claim: Claim) -> None:
        context = self._context
        if claim.source == ANY:
            senders = [peer for peer in context.peers if peer.rank != context.engine.rank]
        else:
            senders = [context.engine.peer(claim.source)]
        if senders and all(peer.gone for peer in senders):
            self.withdraw(claim)
            claim.call.deserted_by(senders[-1])

    def clear(self) -> None:
        for queues in self._letters.values():
            for letter in (letter for queue in queues.values() for letter in queue):
                if letter.frame:
                    letter.sender.consumed(letter.frame)
        self._letters.clear()
        self._claims.clear()
