"""The numbers of the collectives that have a key: a hash of it, plus how often it has been used.

Only the latest keys are remembered, so that a service may give each request its own. A key that
has been forgotten counts from 1 again. If only some ranks have forgotten it, their numbers differ,
so the calls never match, and fail.
"""

from collections import OrderedDict
from collections.abc import Container

from ringcomm.engine.group import KEYED
from ringcomm.engine.plan import digest

REMEMBERED = 16384
_RECENT = 1024


class Keys:
    def __init__(self, running: Container[int]) -> None:
        self._running = running
        self._uses: OrderedDict[int, int] = OrderedDict()  # the least recently used first
        self._kept: dict[int, int] = {}
        self.recent: OrderedDict[int, None] = OrderedDict()
        """The numbers that were given out last."""

    def next_number(self, key: str) -> int:
        base = digest(key)
        table = self._kept if base in self._kept else self._uses
        table[base] = uses = table.pop(base, 0) + 1
        for _ in range(min(2, len(self._uses) - REMEMBERED)):
            old, count = self._uses.popitem(last=False)
            if any(_number(old, use) in self._running for use in range(count, 0, -1)[:_RECENT]):
                self._uses[old] = count
        self.recent[number := _number(base, uses)] = None
        if len(self.recent) > _RECENT:
            self.recent.popitem(last=False)
        return number

    def keep(self, key: str) -> None:
        if (base := digest(key)) in self._uses:
            self._kept[base] = self._uses.pop(base)


def _number(base: int, uses: int) -> int:
    return KEYED | (base + uses) % KEYED
