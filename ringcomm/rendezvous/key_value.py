"""A job's key-value store, as the server holds it. Values are integers or opaque bytes."""

from ringcomm.errors import ProtocolError
from ringcomm.rendezvous.commands import CancelGet, Replies, StoreAccess
from ringcomm.support import limits


class KeyValueStore:
    def __init__(self) -> None:
        self._values: dict[str, int | bytes] = {}
        self._readers: dict[str, list[StoreAccess]] = {}

    def access(self, request: StoreAccess) -> Replies:
        key = request.key
        present = self._values.get(key)
        match request.verb, request.value:
            case "get", _ if present is None:
                self._readers.setdefault(key, []).append(request)
            case "get", _:
                yield request.answer(present)
            case "set", int() | bytes() as value:
                yield from self._set(key, value)
                yield request.answer()
            case "add", int(amount):
                if isinstance(present, bytes):
                    yield request.refuse(f"cannot add to {key!r}: its value is not an integer")
                elif not -(1 << 63) <= (total := (present or 0) + amount) < 1 << 63:
                    yield request.refuse(f"cannot add to {key!r}: the sum does not fit 64 bits")
                else:
                    yield from self._set(key, total)
                    yield request.answer(total)
            case "compare_set", int() | bytes() as value:
                if present == request.expected:
                    yield from self._set(key, value)
                yield request.answer(self._values.get(key))
            case "delete", _:
                yield request.answer(self._values.pop(key, None) is not None)
            case _:
                raise ProtocolError("a request to the store cannot be read")

    def _set(self, key: str, value: int | bytes) -> Replies:
        if len(key) > limits.STORE_KEY or (
            type(value) is bytes and len(value) > limits.STORE_VALUE
        ):
            raise ProtocolError("a key or value is past the store's limit")
        self._values[key] = value
        for reader in self._readers.pop(key, ()):
            yield reader.answer(value)

    def cancel(self, command: CancelGet) -> None:
        for readers in self._readers.values():
            readers[:] = [
                r for r in readers if (r.member, r.id) != (command.member, command.request)
            ]
        self._readers = {key: readers for key, readers in self._readers.items() if readers}

    def fail_readers(self, rank: int, text: str) -> Replies:
        """Fail the waiting gets, since the lost rank may be the one that would have written."""
        while self._readers:
            key, readers = self._readers.popitem()
            reason = f"rank {rank} {text} (while waiting for the key {key!r})"
            yield from (reader.refuse(reason, lost=rank) for reader in readers)
