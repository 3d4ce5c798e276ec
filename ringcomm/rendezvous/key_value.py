"""A job's key-value store, as the server holds it. Values are integers or opaque bytes."""

from collections.abc import Iterator

from ringcomm.errors import ProtocolError
from ringcomm.rendezvous.commands import Replies, StoreAccess
from ringcomm.support import limits

_ENTRY = 128
"""What a key is charged besides its own bytes and its value's: about what holding it takes."""
Value = int | bytes


class KeyValueStore:
    def __init__(self) -> None:
        self._values: dict[str, Value] = {}
        self._size = 0
        self._readers: dict[str, dict[StoreAccess, None]] = {}
        """The gets that wait, by key."""
        self._gets: dict[int, dict[int, StoreAccess]] = {}
        """The same, by member and request id."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def value(self, key: str) -> Value | None:
        return self._values.get(key)

    def restore(self, key: str, value: Value) -> None:
        self._values[key] = value
        self._size += _charge(key, value)

    def access(self, request: StoreAccess) -> Replies:
        key = request.key
        present = self._values.get(key)
        match request.verb, request.value:
            case "get", _ if present is None:
                self.cancel(request.member, request.id)
                self._readers.setdefault(key, {})[request] = None
                self._gets.setdefault(request.member, {})[request.id] = request
            case "get", _:
                yield request.answer(present)
            case "set", int() | bytes() as value:
                yield from self._set(request, value, None)
            case "add", int() if isinstance(present, bytes):
                yield request.refuse(f"cannot add to {key!r}: its value is not an integer")
            case "add", int(amount):
                if -(1 << 63) <= (total := int(present or 0) + amount) < 1 << 63:
                    yield from self._set(request, total, total)
                else:
                    yield request.refuse(f"cannot add to {key!r}: the sum does not fit 64 bits")
            case "compare_set", int() | bytes() as value if present == request.expected:
                yield from self._set(request, value, value)
            case "compare_set", _:
                yield request.answer(present)
            case "delete", _:
                self._size -= _charge(key, present)
                yield request.answer(self._values.pop(key, None) is not None)
            case _:
                raise ProtocolError("a request to the store cannot be read")

    def _set(self, request: StoreAccess, value: Value, answer: Value | None) -> Replies:
        key = request.key
        if len(key) > limits.STORE_KEY or (
            type(value) is bytes and len(value) > limits.STORE_VALUE
        ):
            raise ProtocolError("a key or value is past the store's limit")
        size = self._size + _charge(key, value) - _charge(key, self._values.get(key))
        if size > limits.STORE_TOTAL:
            text = (
                f"cannot set {key!r}: the store would hold {size} bytes, and its limit is"
                f" {limits.STORE_TOTAL}; delete the keys that are no longer needed"
            )
            yield request.refuse(text, limit=True)
            return
        self._values[key], self._size = value, size
        for reader in list(self._readers.get(key, ())):
            self.cancel(reader.member, reader.id)
            yield reader.answer(value)
        yield request.answer(answer)

    def awaited_key(self, member: int) -> str | None:
        return next((get.key for get in self._gets.get(member, {}).values()), None)

    def cancel(self, member: int, id: int) -> None:
        """Forget a get, if it is waiting."""
        if get := self._gets.get(member, {}).pop(id, None):
            del self._readers[get.key][get]
            if not self._readers[get.key]:
                del self._readers[get.key]

    def cancel_all(self, member: int) -> None:
        for id in list(self._gets.get(member, ())):
            self.cancel(member, id)
        self._gets.pop(member, None)

    def fail_readers(self, rank: int, text: str) -> Replies:
        """Fail the waiting gets, since the lost rank may be the one that would have written."""
        waiting, self._readers, self._gets = self._readers, {}, {}
        for key, readers in waiting.items():
            reason = f"rank {rank} {text} (while waiting for the key {key!r})"
            yield from (reader.refuse(reason, lost=rank) for reader in readers)


def _charge(key: str, value: Value | None) -> int:
    if value is None:
        return 0
    return _ENTRY + len(key.encode()) + (len(value) if isinstance(value, bytes) else 8)
