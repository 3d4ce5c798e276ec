"""What a group's calls have moved and waited for, counted as they go."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

_TEXTS = 512


class Tally:
    """One operation's. The maps are by rank in the whole job."""

    __slots__ = ("calls", "received", "seconds", "sent", "waited")

    def __init__(self) -> None:
        self.calls, self.seconds = 0, 0.0
        self.sent: defaultdict[int, int] = defaultdict(int)
        self.received: defaultdict[int, int] = defaultdict(int)
        self.waited: defaultdict[int, float] = defaultdict(float)


class Ledger(dict[str, Tally]):
    """Looked up by a call's text, so that a repeated call need not find its operation's name."""

    def __init__(self) -> None:
        self._operations: defaultdict[str, Tally] = defaultdict(Tally)

    def __missing__(self, text: str) -> Tally:
        if len(self) >= _TEXTS:
            self.clear()
        tally = self[text] = self._operations[text.partition("(")[0]]
        return tally

    def read(self, ranks: Mapping[int, int], reset: bool) -> dict[str, Any]:
        """`ranks` maps the job's numbering to the group's. Needs the engine's lock."""
        tallies = {name: t for name, t in sorted(self._operations.items()) if _is_used(t)}
        operations = {
            name: {
                "calls": tally.calls,
                "seconds": tally.seconds,
                "bytes_sent": sum(tally.sent.values()),
                "bytes_received": sum(tally.received.values()),
                "peers": _by_peer([tally], ranks),
            }
            for name, tally in tallies.items()
        }
        stats = {"operations": operations, "peers": _by_peer(list(tallies.values()), ranks)}
        for tally in tallies.values() if reset else ():
            Tally.__init__(tally)  # in place: running calls hold it
        return stats


def _is_used(tally: Tally) -> bool:
    return bool(tally.calls or tally.sent or tally.received)


def _by_peer(tallies: list[Tally], ranks: Mapping[int, int]) -> dict[int, dict[str, float]]:
    members = {member for t in tallies for member in (*t.sent, *t.received, *t.waited)}
    return {
        ranks[member]: {
            "bytes_sent": sum(t.sent.get(member, 0) for t in tallies),
            "bytes_received": sum(t.received.get(member, 0) for t in tallies),
            "seconds_waited": sum(t.waited.get(member, 0.0) for t in tallies),
        }
        for member in sorted(members, key=ranks.__getitem__)
    }
