"""How a generation's ranks are numbered in the job's latest generation.

The server knows only the latest one. So a generation that lives on for the sake of its subgroups
translates what it tells the server, and what it hears.
"""

from collections.abc import Sequence

from ringcomm.rendezvous.roster import Roster


class Numbering:
    def __init__(self, generation: int, roster: Roster) -> None:
        self.own = self.latest = generation
        self.server_host = roster.server_host
        """In the latest generation."""
        self._now: dict[int, int] | None = None
        self._then: dict[int, int] | None = None

    @property
    def is_earlier(self) -> bool:
        return self.own != self.latest

    def follow(self, generation: int, roster: Roster) -> None:
        """The job has begun its next generation."""
        then = (None if rank is None else self.then(rank) for rank in roster.previous)
        self._then = {new: own for new, own in enumerate(then) if own is not None}
        self._now = {own: new for new, own in self._then.items()}
        self.latest, self.server_host = generation, roster.server_host

    def now(self, rank: int) -> int | None:
        """A rank of this generation in the latest one, if it is still in the job."""
        return rank if self._now is None else self._now.get(rank)

    def now_all(self, ranks: Sequence[int]) -> Sequence[int] | None:
        """`None` unless all of them are still in the job."""
        if self._now is None:
            return ranks
        found = [self._now[rank] for rank in ranks if rank in self._now]
        return found if len(found) == len(ranks) else None

    def then(self, rank: int) -> int | None:
        """A rank of the latest generation in this one, unless it joined later."""
        return rank if self._then is None else self._then.get(rank)
