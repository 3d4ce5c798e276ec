"""Failures as data, so that the first cause can be told to every rank and raised there."""

from typing import Any, NamedTuple

from ringcomm import errors
from ringcomm.support import totals

_LONGEST = 16_000


class Fault(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    text: str

    def error(self) -> errors.DistributedError:
        """For a call to raise, and so it is counted."""
        totals.count_error(error := self.uncounted_error())
        return error

    def uncounted_error(self) -> errors.DistributedError:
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


def giving_up(call: str, error: BaseException) -> str:
    """Why a rank has left `call`, in words that follow its name."""
    if type(error).__name__ in ("CancelledError", "GeneratorExit"):
        return f"cancelled {call}"
    return f"abandoned {call} on {describe_exception(error)}"


class MisfitError(Exception):
    """An `out` cannot take the piece that has come for it, which fails the group as a mismatch.

    Its arguments are the piece's number, and the layouts of the `out` and of the piece.
    """
