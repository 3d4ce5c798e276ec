"""A job's regroup, from the first rank's request until the next generation begins."""

from collections.abc import Iterable, Sequence

from ringcomm.rendezvous.commands import Regroup
from ringcomm.rendezvous.member import Member


class Regrouping:
    """Requests count in their order of arrival, and an excluded rank's request excludes nobody.

    So if two ranks exclude each other, the one that asked first stays.
    """

    def __init__(self, members: Sequence[Member], requests: Iterable[Member] = ()) -> None:
        self._members = members
        self.requests: dict[Member, Regroup] = {}
        self.awaited = {member for member in members if not member.gone}
        self.excluded: dict[Member, Member] = {}
        """Each with the member that first excluded it."""
        for member in requests:
            self.add(member)

    def add(self, member: Member) -> None:
        assert isinstance(member.pending, Regroup)
        self.requests[member] = member.pending
        self.awaited.discard(member)
        for rank in () if member in self.excluded else member.pending.exclude:
            self.excluded.setdefault(self._members[rank], member)
            self.awaited.discard(self._members[rank])

    def without(self, member: Member) -> "Regrouping | None":
        """What remains once `member` is gone, or has withdrawn its request."""
        if member not in self.requests:
            self.awaited.discard(member)
            return self
        others = [each for each in self.requests if each.pending]
        return Regrouping(self._members, others) if others else None

    @property
    def min_size(self) -> int:
        counted = (each for member, each in self.requests.items() if member not in self.excluded)
        return max((request.min_size for request in counted), default=1)
