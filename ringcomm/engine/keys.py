"""The numbers of the collectives that have a key: a hash of it, plus how often it has been used.

Only the latest keys are remembered, so that a service may give each request its own. A key that
has been forgotten counts from 1 again. If only some ranks have forgotten it, their numbers differ.
They never catch up and match a later use by mistake: calls with one key run one after the other,
and none ends until all ranks have begun it.
"""

from collections import OrderedDict
from functools import lru_cache

from ringcomm.engine.completion import Completion
from ringcomm.engine.context import KEYED
from ringcomm.engine.signature import digest

REMEMBERED = 16384
_hash = lru_cache(256)(digest)


class Keys:
    def __init__(self) -> None:
        self._uses: OrderedDict[int, int] = OrderedDict()  # the least recently used first
        self.running: dict[str, Completion] = {}
        """For each key, its last call, until that has ended."""
        self._in_use: dict[int, int] = {}

    def next_number(self, key: str) -> int:
        base, table = _hash(key), self._uses
        table[base] = uses = (table.pop(base, 0) or self._in_use.get(base, 0)) + 1
        if len(table) > REMEMBERED:
            table.popitem(last=False)
        return KEYED | (base + uses) % KEYED

    def queue(self, key: str, call: Completion) -> Completion | None:
        """Make `call` the last with `key`. Returns the call that it must wait for, if any."""
        base, earlier = _hash(key), self.running.get(key)
        self.running[key], self._in_use[base] = call, self._uses[base]

        def release() -> None:
            if self.running.get(key) is call:
                del self.running[key], self._in_use[base]

        call.at_end(release)
        return earlier
