"""One job of a soak, real or simulated: its faults, and the checks on what ranks report."""

import random
from collections import Counter, defaultdict

SERVER_FAULTS = "restart", "depose"
"""The active server is killed and started again; or frozen until another has taken over."""


class SoakError(Exception):
    pass


def check(condition, complaint):
    if not condition:
        raise SoakError(complaint)


class Job:
    """A subclass has `weights` of faults, and `add_rank`, `inject`, `thaw`, `pause` and `wait`."""

    def __init__(self, size, seed):
        self.size, self.seed, self.random = size, seed, random.Random(seed)
        self.live, self.frozen = [], []
        self.victims, self.out, self.ended = set(), set(), set()
        self.faults, self.counts = Counter(), Counter()
        self.unfired = {}
        """The fault that each process has been told to make itself."""
        self.suspects = defaultdict(set)
        """By generation, the ranks that had a fault which they live through, each with that."""
        self.pids, self.steps, self.errors, self.gathered = {}, {}, [], defaultdict(dict)
        self.held = defaultdict(set)
        """By generation, the earlier ones that a subgroup has lived through, with their faults."""
        self.stepping, self.generation = None, 0

    def on_report(self, pid, now, *report):
        match report:
            case "joined", generation, rank:
                self.pids[generation, rank] = pid
            case "gathered", generation:
                self.gathered[generation][pid] = now
            case "committed", generation, step, state, size:
                outcome = self.steps.setdefault(step, [generation, state])
                check(outcome == [generation, state], f"step {step} was committed in two ways")
                if generation >= self.generation and len(self.gathered[generation]) == size:
                    self.generation, self.stepping = generation, set(self.gathered[generation])
            case "error", generation, kind, ranks, text:
                check(kind != "CollectiveTimeoutError" or pid in self.victims, f"a hang: {text}")
                self.errors.append((pid, now, generation, kind, ranks, text))
            case "suspect", generation, rank, fault:
                self.suspects[generation].add((rank, fault))
            case "fired", fault:
                check(self.unfired.pop(pid, None) == fault, f"{fault} fired unasked")
                self.faults[fault] += 1
            case "holds", generation, earlier:
                self.held[generation].update(range(earlier, generation))
            case "carried", size:
                self.counts["subgroups_used_after_a_regroup"] += size > 1
            case "outlived", _:
                self.counts["exchanges_after_a_loss"] += 1
            case "out", interrupted, text:
                if self.unfired.pop(pid, None) == "interrupt" and interrupted:
                    self.faults["interrupt"] += 1
                elif pid not in self.victims:  # starved of CPU for longer than the heartbeat
                    check("evicted" in text, f"process {pid} is out of the job: {text}")
                    self.counts["evicted_unprovoked"] += 1
                self.out.add(pid)
                if pid in self.live:
                    self.live.remove(pid)
            case ["ended"]:
                self.ended.add(pid)
            case _:
                check(False, f"process {pid}: {report[-1]}")

    async def settle(self):
        """Wait for a step of exactly the living, then let the frozen wake up to their eviction."""
        await self.wait(f"faults to fire: {self.unfired}", lambda: not self.unfired)
        self.stepping = None
        await self.wait("the ranks to go on", lambda: self.stepping == set(self.live))
        self.thaw()
        await self.wait("a rank to end", lambda: self.ended >= {*self.frozen, *self.out})
        check(self.out >= set(self.frozen), "a frozen rank was not told of its eviction")
        self.frozen.clear()

    def make(self, fault, victim):
        if fault == "join":
            self.add_rank(late=True)
        elif fault in SERVER_FAULTS:
            self.inject(fault, None)
        elif fault in ("kill", "freeze"):
            self.live.remove(victim)
            self.victims.add(victim)
            self.frozen += [victim] * (fault == "freeze")
            self.inject(fault, victim)
        else:
            self.unfired[victim] = fault
            self.inject(fault, victim)
            return
        self.faults[fault] += 1

    def weights_now(self):
        return self.weights

    async def burst(self, most):
        """Up to three faults in quick succession, so that some land during a regroup."""
        spare = [pid for pid in self.live if pid != self.survivor]
        self.random.shuffle(spare)
        for _ in range(min(most, self.random.choice([1, 2, 3, 3]))):
            await self.pause()
            spare = [pid for pid in spare if pid in self.live]
            weights = dict(self.weights_now()) if spare else {}
            weights["join"] = 20 * (self.size - len(self.live)) or not spare
            (fault,) = self.random.choices([*weights], [*weights.values()])
            self.make(fault, None if fault in ("join", *SERVER_FAULTS) else spare.pop())
        await self.settle()

    async def run(self, count):
        self.survivor = self.live[-1]  # never a victim, so that leaks add up in it
        await self.settle()
        while (left := count - self.faults.total()) > 0:
            await self.burst(left)
        self.inject("stop", self.survivor)
        await self.wait("the ranks to leave", lambda: self.ended >= set(self.live))
        self.check_blame()
        self.counts.update(generations=self.generation + 1, steps=len(self.steps))
        self.counts.update(errors=len(self.errors))

    def origins(self, generation):
        """A kept subgroup may have failed by a broken link of the subgroup that it replaced."""
        held = self.held[generation]
        return held.union(*(self.held[each] for each in held))

    def check_blame(self):
        gone = self.victims | self.out | {None}  # a victim may not have reported its rank
        for pid, _, generation, kind, ranks, text in self.errors:
            suspects = self.suspects[generation]
            faults = {fault for _, fault in suspects}
            if kind == "MismatchError":  # in a tie, or with a rank too slow to ask, it names others
                right = "mismatch" in faults
            elif kind == "AbortedError" and any(words in text for words in _FOLLOWING):
                right = True
            else:
                causes = {"reset"} if kind == "PeerLostError" else {"interrupt"}
                named = {rank for rank, fault in suspects if fault in causes | {"interrupt"}}
                blamed = {self.pids.get((generation, rank)) for rank in set(ranks) - named}
                blamed -= {
                    self.pids.get((earlier, rank))
                    for earlier in self.origins(generation)
                    for rank, fault in self.suspects[earlier]
                    if fault in causes | {"interrupt"}
                }
                right = kind in ("PeerLostError", "AbortedError") and ranks and blamed <= gone
            complaint = f"generation {generation}: {kind} blames {ranks}: {text}"
            check(right or pid in self.victims | self.out, f"{complaint}\nsuspects: {suspects}")


_FOLLOWING = (
    *(
        f"{left} on {error}Error"
        for left in ("left the group", "left an epoch")
        for error in ("PeerLost", "Aborted", "Mismatch")
    ),
    "began to regroup",
)
"""A rank that has caught an error truly gives up on those who have yet to."""
