"""Finding ranks that wait for each other, so that none of them can ever go on.

A rank is *blocked* if its only thread sleeps in a call, and all that it has sent has arrived. It
adds that to its answers to the rendezvous server's surveys, with the ranks that could wake it and
a count of the times that it has woken. If some ranks could only be woken by each other, and two
surveys in a row find them blocked with the same counts, then nothing is on its way to any of them.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from ringcomm.engine import ANY, WORLD, Fault, Request, locate
from ringcomm.errors import DistributedError, name_ranks
from ringcomm.rendezvous.generation import Generation

LIBRARIES = frozenset({"ringcomm.mpi", "mpi4py.util"})
"""The packages whose lines are not the user's."""
_PERIOD, _BETWEEN_SURVEYS, _SURVEY_TIMEOUT = 0.25, 0.5, 5.0
Blocked = dict[str, Any]


class Detector(threading.Thread):
    def __init__(self, generation: Generation) -> None:
        super().__init__(name="ringcomm-deadlock", daemon=True)
        self._generation, self._engine = generation, generation.engine
        self._seen: object = None
        """At the last look, what the thread slept in and how much had been sent."""
        self._drained: Callable[[], bool] | None = None
        self._engine.add_to_report = lambda: {"blocked": self._blocked()}

    def run(self) -> None:
        engine, earlier = self._engine, None
        while not (engine.closed or engine.leaving):
            time.sleep(_BETWEEN_SURVEYS if earlier else _PERIOD)
            mine = engine.world.execute(self._look_again)
            # Every deadlock has a rank that waits for no lower one, so only such ranks ask.
            found = self._survey() if mine and min(mine["wakers"]) == engine.rank else None
            if found and found == earlier:
                self._fail(found)
            earlier = found

    def _look_again(self) -> Blocked | None:
        if not (state := self._look()) or state != self._seen:
            self._seen, self._drained = state, None
        elif not self._drained:
            self._drained = self._engine.drain(state[2].keys() - {self._engine.rank})
        return self._blocked()

    def _look(self) -> tuple[Any, int, dict[int, int]] | None:
        engine = self._engine
        threads = [each for each in threading.enumerate() if not each.name.startswith("ringcomm")]
        if len(threads) != 1 or not (thread := threads[0].ident) or engine.closed:
            return None
        request, _ = engine.sleep_of(thread)
        is_busy = engine.is_working()  # as it is with a nonblocking call's `Op`
        if not isinstance(request, Request) or request.ended or request.errand or is_busy:
            return None
        return request, thread, engine.credits()

    def _blocked(self) -> Blocked | None:
        """Needs the engine's lock."""
        engine, state = self._engine, self._look()
        if not (state and state == self._seen and self._drained and self._drained()):
            return None
        request, thread, _ = state
        pending = [each for comm in engine.all_communicators() for each in comm.requests]
        calls = [request] if request in pending else pending  # which `Waitany` is waiting on
        wakers = {engine.rank}
        for each in calls:
            members = each.context.members
            wakers.update(members if each.partner in (None, ANY) else [members[each.partner]])
        text = " or ".join(each.describe() for each in calls[:3]) + " or ..." * (len(calls) > 3)
        if (line := _users_line(thread)) != locate(request.site):
            text = f"at {line} for {text}"
        return {
            "wakers": sorted(rank for rank in wakers if not engine.world.has_left(rank)),
            "wakes": engine.sleep_of(thread)[1],
            "contexts": sorted({each.context.id for each in calls}),
            "text": f"waits {text}" if text.startswith("at ") else f"waits in {text}",
        }

    def _survey(self) -> dict[int, Blocked] | None:
        """This rank, those that could wake it and so on, if they are all blocked."""
        asked = {"generation": self._generation.number, "context": WORLD, "call": 0}
        try:
            reports = self._generation.ask("survey", **asked).result(_SURVEY_TIMEOUT)
        except (DistributedError, CancelledError, TimeoutError, RuntimeError):  # as it is closing
            return None
        found, ranks = dict[int, Blocked](), {self._engine.rank}
        while ranks:
            if not (blocked := (reports[rank := ranks.pop()] or {}).get("blocked")):
                return None
            found[rank] = blocked
            ranks |= set(blocked["wakers"]) - found.keys()
        return found

    def _fail(self, found: dict[int, Blocked]) -> None:
        rows: dict[str, list[int]] = {}
        for rank, blocked in sorted(found.items()):
            rows.setdefault(blocked["text"], []).append(rank)
        table = "".join(f"\n  {name_ranks(ranks)}: {text}" for text, ranks in rows.items())
        text = f"deadlock: none of these calls can ever end. Ranks are those of COMM_WORLD.{table}"
        for context in {context for blocked in found.values() for context in blocked["contexts"]}:
            self._generation.failed(context, Fault("mismatch", tuple(found), text))


def _users_line(thread: int) -> str:
    for frame, line in traceback.walk_stack(sys._current_frames()[thread]):
        package = frame.f_globals.get("__package__") or ""
        if package not in LIBRARIES and package.partition(".")[0] != "ringcomm":
            return f"{frame.f_code.co_filename}:{line}"
    return ""
