"""Failures as data, so that the first cause can be told to every rank and raised there."""

from typing import Any, NamedTuple

from ringcomm import errors

_LONGEST = 16_000


class Fault(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    text: str

    def error(self) -> errors.DistributedError:
        if self.kind == "closed":
            return errors.NotInitializedError(self.text)
        return errors.FAULTS[self.kind](errors.printable(self.text), ranks=self.ranks)

    def encode(self) -> list[Any]:
        return [self.kind, self.ranks, errors.printable(self.text[:_LONGEST])]

    @classmethod
    def decode(cls, fields: Any) -> "Fault":
        match fields:
            case [str(kind), [*ranks], str(text)] if kind in errors.FAULTS:
                if all(type(rank) is int for rank in ranks):
                    return cls(kind, tuple(ranks), text)
        raise errors.ProtocolError("a report of a failure cannot be read")


def closed(text: str) -> Fault:
    """The end of a group on this rank alone, by its own wish."""
    return Fault("closed", (), text)


FORKED = closed("a forked child cannot use its parent's group")


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
