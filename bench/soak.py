"""Kill, freeze and add ranks at random while they run mixed collectives, and check everything.

    python -m bench.soak                             # 500 faults, some on top of each other
    python -m bench.soak --steady --faults 60        # one at a time, to time the recovery

It fails on a hang, a wrong result, a step that only some ranks committed, an error that blames a
healthy rank, or a leaked thread or descriptor. The seed fixes the faults, not where they land.
"""

import json
import mmap
import os
import random
import select
import signal
import statistics
import time
from collections import Counter, defaultdict

import click

from bench import soak_rank

HANG = 60.0


class Soak:
    def __init__(self, size, heartbeat, seed):
        self.size, self.heartbeat, self.random = size, heartbeat, random.Random(seed)
        self.flags = mmap.mmap(-1, 2)
        self.reports, self.pipe = os.pipe()
        self.unread = b""
        self.children, self.live, self.frozen = set(), [], []
        self.victims, self.evicted, self.ended = set(), set(), set()
        self.faults, self.seconds = Counter(), defaultdict(list)
        self.pids, self.steps, self.errors, self.gathered, self.memory = {}, {}, [], {}, []
        self.address = self.stepping = None
        self.generation = 0

    def fork(self, role, *arguments):
        if not (pid := os.fork()):
            os.close(self.reports)  # so that it ends at its next report, should this process die
            soak_rank.run(self.pipe, self.flags, role, *arguments)
        self.children.add(pid)
        return pid

    def add_rank(self, **identity):
        backend, blocking = self.random.choice(["tcp", "auto", "auto"]), self.random.random() < 0.5
        settings = {"backend": backend, "heartbeat_timeout": self.heartbeat}
        self.live.append(self.fork(soak_rank.rank, self.address, settings, blocking, identity))

    def reap(self, pid):
        self.children.remove(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    # What the ranks report

    def wait(self, what, condition):
        deadline = time.monotonic() + HANG
        while not condition():
            check(time.monotonic() < deadline, f"a hang, waiting for {what}")
            if select.select([self.reports], [], [], 0.01)[0]:
                *lines, self.unread = (self.unread + os.read(self.reports, 1 << 16)).split(b"\n")
                for line in lines:
                    self.on_report(*json.loads(line))

    def on_report(self, pid, now, *report):
        match report:
            case "serving", address:
                self.address = address
            case "joined", generation, rank:
                self.pids[generation, rank] = pid
            case "gathered", generation, memory:
                self.gathered.setdefault(generation, {})[pid] = now
                if pid == self.survivor:
                    self.memory.append(memory)
            case "committed", generation, step, state, size:
                outcome = self.steps.setdefault(step, [generation, state])
                check(outcome == [generation, state], f"step {step} was committed in two ways")
                if generation >= self.generation and len(self.gathered[generation]) == size:
                    self.generation, self.stepping = generation, set(self.gathered[generation])
            case "error", *error:
                self.errors.append((pid, now, *error))
            case ["evicted"]:
                self.evicted.add(pid)
                if pid in self.live:  # starved of CPU for longer than the heartbeat's timeout
                    self.live.remove(pid)
            case ["ended"]:
                self.ended.add(pid)
            case _:
                check(False, f"process {pid}: {report[-1]}")

    def settle(self):
        """Wait for a step of exactly the living, then let the frozen wake up to their eviction."""
        self.stepping = None
        self.wait("the ranks to go on", lambda: self.stepping == set(self.live))
        for pid in self.frozen:
            os.kill(pid, signal.SIGCONT)
        self.wait("an evicted rank to end", lambda: self.ended >= {*self.frozen, *self.evicted})
        check(self.evicted >= set(self.frozen), "a frozen rank was not told of its eviction")
        for pid in self.evicted & self.children:
            self.reap(pid)
        self.frozen.clear()

    # Faults

    def inject(self, fault):
        self.faults[fault] += 1
        if fault == "join":
            return self.add_rank(late=True)
        if fault == "mismatch":
            self.flags[soak_rank.DISAGREE] = 1
            count = len(self.errors) + len(self.live)
            return self.wait("a mismatch", lambda: len(self.errors) >= count)
        # A process that has only just been forked may have nothing to be evicted from yet.
        joined = [pid for pid in self.live if fault == "kill" or pid in self.stepping]
        victim = self.random.choice([pid for pid in joined if pid != self.survivor])
        self.live.remove(victim)
        self.victims.add(victim)
        if fault == "kill":
            os.kill(victim, signal.SIGKILL)
            return check(self.reap(victim) == -signal.SIGKILL, "a victim had ended by itself")
        os.kill(victim, signal.SIGSTOP)
        check(os.WIFSTOPPED(os.waitpid(victim, os.WUNTRACED)[1]), "a victim did not stop")
        return self.frozen.append(victim)

    def burst(self, most):
        """Up to three faults in quick succession, so that some land during a regroup."""
        for _ in range(min(most, self.random.choice([1, 1, 2, 3]))):
            time.sleep(self.random.uniform(0, 0.04))
            spare = len(self.stepping.intersection(self.live)) > 2
            weights = [4 * spare, spare, 5 * (len(self.live) < self.size)]
            weights = weights if any(weights) else [0, 0, 1]
            self.inject(self.random.choices(["kill", "freeze", "join"], weights)[0])
        self.settle()

    def timed_fault(self):
        """One fault in a group of full size."""
        turn = self.faults.total() - self.faults["join"]
        fault = {4: "freeze", 9: "mismatch"}.get(turn % 10, "kill")
        fault = "join" if len(self.live) < self.size else fault
        time.sleep(self.random.uniform(0, 0.04))
        start, generation = time.monotonic(), self.generation
        self.inject(fault)
        self.settle()
        if fault != "join":
            raised = [now for pid, now, *_ in self.errors if now > start and pid in self.live]
            self.seconds[f"{fault} to the last rank's error"].append(max(raised) - start)
        if fault == "kill":
            gathered = max(self.gathered[generation + 1].values())
            self.seconds["kill to the next generation's first collective"].append(gathered - start)

    def run(self, count, steady):
        server = self.fork(soak_rank.server)
        self.wait("the server", lambda: self.address)
        for rank in range(self.size):
            self.add_rank(rank=rank, world_size=self.size)
        self.survivor = self.live[-1]  # never a victim, so that leaks add up in it
        self.settle()
        while left := count - self.faults.total():
            self.timed_fault() if steady else self.burst(left)
        self.flags[soak_rank.STOP] = 1
        self.wait("the ranks to leave", lambda: self.ended >= set(self.live))
        self.flags[soak_rank.STOP] = 2
        self.wait("the server to end", lambda: server in self.ended)
        self.check_blame()

    def check_blame(self):
        faulty = self.victims | self.evicted | {None}  # a victim may not have reported its rank
        for pid, _, generation, kind, ranks, text in self.errors:
            if kind == "MismatchError" and self.faults["mismatch"]:
                continue
            if kind == "AbortedError" and "the whole job failed: rank" in text:
                continue  # in a subgroup that the victim is not in
            blamed = {self.pids.get((generation, rank)) for rank in ranks}
            right = kind == "PeerLostError" and blamed and blamed <= faulty
            check(right or pid in faulty, f"generation {generation}: {kind} blames {ranks}: {text}")

    def close(self):
        for pid in list(self.children):
            os.kill(pid, signal.SIGKILL)
            self.reap(pid)

    def summary(self):
        spread = {"median": statistics.median, "max": max}
        return {
            "faults": dict(self.faults),
            "generations": self.generation + 1,
            "steps": len(self.steps),
            "errors": len(self.errors),
            "evicted_unprovoked": len(self.evicted - self.victims),
            "survivor_mib": [
                self.memory[len(self.memory) * part // 4 - 1] for part in (1, 2, 3, 4)
            ],
            "milliseconds": {
                name: {"count": len(each)} | {k: round(1000 * f(each)) for k, f in spread.items()}
                for name, each in self.seconds.items()
            },
        }


def check(condition, complaint):
    if not condition:
        raise click.ClickException(complaint)


@click.command(help=__doc__.splitlines()[0])
@click.option("--faults", type=click.IntRange(1), default=500, show_default=True)
@click.option("--ranks", type=click.IntRange(3), default=8, show_default=True)
@click.option("--heartbeat", default=2.0, show_default=True, help="The heartbeat's timeout.")
@click.option("--seed", default=0, show_default=True)
@click.option("--steady", is_flag=True, help="One fault at a time, each timed.")
def main(faults, ranks, heartbeat, seed, steady):
    soak = Soak(ranks, heartbeat, seed)
    try:
        soak.run(faults, steady)
    finally:
        soak.close()
    click.echo(json.dumps(soak.summary(), indent=2))


if __name__ == "__main__":
    main()
