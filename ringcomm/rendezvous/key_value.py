"""A job's key-value store, as the server holds it. Values are integers or opaque bytes."""

from ringcomm.errors import ProtocolError
from ringcomm.rendezvous.member import Request
from ringcomm.support import limits
from ringcomm.transport.channel import Message


class Table:
    def __init__(self) -> None:
        self._values: dict[str, int | bytes] = {}
        self._readers: dict[str, list[Request]] = {}

    def handle(self, request: Request, key: str, message: Message) -> None:
        present = self._values.get(key)
        match message:
            case {"verb": "get"} if present is None:
                self._readers.setdefault(key, []).append(request)
            case {"verb": "get"}:
                request.answer(present)
            case {"verb": "set", "value": int() | bytes() as value}:
                self._set(key, value)
                request.answer()
            case {"verb": "add", "value": int(amount)}:
                if isinstance(present, bytes):
                    request.refuse(f"cannot add to {key!r}: its value is not an integer")
                elif not -(1 << 63) <= (total := (present or 0) + amount) < 1 << 63:
                    request.refuse(f"cannot add to {key!r}: the sum does not fit 64 bits")
                else:
                    self._set(key, total)
                    request.answer(total)
            case {"verb": "compare_set", "expected": expected, "value": int() | bytes() as value}:
                if present == expected:
                    self._set(key, value)
                request.answer(self._values.get(key))
            case {"verb": "delete"}:
                request.answer(self._values.pop(key, None) is not None)
            case _:
                raise ProtocolError("a request to the store cannot be read")

    def _set(self, key: str, value: int | bytes) -> None:
        if len(key) > limits.STORE_KEY or (
            type(value) is bytes and len(value) > limits.STORE_VALUE
        ):
            raise ProtocolError("a key or value is past the store's limit")
        self._values[key] = value
        for reader in self._readers.pop(key, ()):
            reader.answer(value)

    def forget(self, request: Request) -> None:
        """A reader has stopped waiting."""
        kept = ((key, [r for r in each if r != request]) for key, each in self._readers.items())
        self._readers = {key: readers for key, readers in kept if readers}

    def abandon(self, rank: int, text: str) -> None:
        """Fail the waiting readers: the lost rank may be the one that would have written."""
        while self._readers:
            key, readers = self._readers.popitem()
            for reader in readers:
                reader.refuse(f"rank {rank} {text} (while waiting for the key {key!r})", lost=rank)
