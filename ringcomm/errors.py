"""The errors that ringcomm raises.

DistributedError
├── ConfigurationError (also ValueError)
├── NotInitializedError
├── RendezvousError
│   └── AuthenticationError
└── CommunicationError
    ├── PeerLostError
    ├── MismatchError
    ├── CollectiveTimeoutError (also TimeoutError)
    ├── AbortedError
    └── ProtocolError
"""

from collections.abc import Iterable


class DistributedError(Exception):
    """The base of every error that is particular to ringcomm."""


class ConfigurationError(DistributedError, ValueError):
    """A setting is nonsense, or asks for what this machine does not have."""


class NotInitializedError(DistributedError):
    """The group or backend has not connected yet, or has been closed."""


class RendezvousError(DistributedError):
    """The rendezvous server cannot be hosted or reached, or refused a request."""


class AuthenticationError(RendezvousError):
    """The two ends of a connection do not hold the same token."""


class CommunicationError(DistributedError):
    """A call failed because of other ranks. `ranks` lists them, in the group's own numbering."""

    def __init__(self, message: str = "", *, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class PeerLostError(CommunicationError):
    """A rank died, froze, cannot be reached, or left while it was still needed."""


class MismatchError(CommunicationError):
    """Ranks made calls that disagree."""


class CollectiveTimeoutError(CommunicationError, TimeoutError):
    """A call's deadline passed."""


class AbortedError(CommunicationError):
    """A rank cancelled a collective, or gave up on the group."""


class ProtocolError(CommunicationError):
    """Something arrived that no ringcomm of this wire version sends."""


FAULTS: dict[str, type[CommunicationError]] = {
    "lost": PeerLostError,
    "mismatch": MismatchError,
    "timeout": CollectiveTimeoutError,
    "aborted": AbortedError,
    "protocol": ProtocolError,
}
"""The errors that one rank can tell the others of, by their names on the wire."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0, 2, 5-9'."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = (f"{run[0]}-{run[-1]}" if len(run) > 4 else ", ".join(map(str, run)) for run in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
