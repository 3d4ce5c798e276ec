"""The messages that the server has numbered for one member, until that acknowledges them."""

from collections import deque

from ringcomm.rendezvous.commands import Repeatable, Reply
from ringcomm.transport.channel import Message

_VERDICTS = "evicted", "excluded"


class Backlog:
    def __init__(self, key: bytes, number: int) -> None:
        """`number` is above any that an earlier server of this state gave out."""
        self.key = key
        """What a client shows to resume. It tells this session from another server's of that id."""
        self._number = number
        self._kept: deque[tuple[Message, bool]] = deque()
        """Each message, and whether it must outlast the server."""

    def add(self, reply: Reply) -> Message:
        assert reply.message
        self._number += 1
        message = reply.message | {"n": self._number}
        self._kept.append((message, not isinstance(reply, Repeatable)))
        return message

    def acknowledge(self, number: int) -> None:
        while self._kept and self._kept[0][0]["n"] <= number:
            self._kept.popleft()

    def messages(self) -> list[Message]:
        return [message for message, _ in self._kept]

    def keep_only_verdict(self) -> bool:
        """Forget all but the notice that the member was dropped. Returns whether there is one."""
        self._kept = deque(each for each in self._kept if each[0].get("notice") in _VERDICTS)
        return bool(self._kept)

    def save(self) -> list[Message]:
        """The roster is left out of the answer that has it: the job's record holds it once."""
        return [_with_roster(message, None) for message, lasts in self._kept if lasts]

    def restore(self, messages: list[Message], roster: bytes | None) -> None:
        self._kept.extend((_with_roster(message, roster), True) for message in messages)


def _with_roster(message: Message, roster: bytes | None) -> Message:
    match message:
        case {"value": {"roster": _}}:
            return message | {"value": message["value"] | {"roster": roster}}
    return message
