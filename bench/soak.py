"""Make random faults in jobs that run collectives, messages and windows, and check everything.

    python -m bench.soak --seeds 0 20                # 20 jobs of 50 faults, on real processes
    python -m bench.soak --seeds 0 200 --simulated   # the same in a Simulation, which replays
    python -m bench.soak --seeds 0 20 --state etcd   # with faults of the server too; or sqlite
    python -m bench.soak --steady --faults 60        # one fault at a time, to time the recovery

It prints a line for each job, and one of totals. A job fails on a hang, a wrong result, a missing
message, a step that only some ranks committed, an error that blames a healthy rank, a leak, or a
fault that never fired. On real processes the seed fixes the faults, but not where they land.
"""

import contextlib
import gc
import json
import logging
import os
import select
import signal
import socket
import statistics
import time
from collections import Counter, defaultdict

import click

from bench import etcd, soak_rank
from bench.soak_job import Job, SoakError, check
from bench.soak_simulated import SimulatedJob
from ringcomm.engine import complete

HANG = 60.0


def unused_ports(random, count):
    """Below those that the system hands out, so that none is taken while its server is down."""
    ports = []
    while len(ports) < count:
        port = 10000 + (random.randrange(9000) + os.getpid()) % 9000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports += {port} - set(ports)
    return ports


class RealJob(Job):
    weights = (
        *{"kill": 24, "freeze": 1, "reset": 16, "interrupt": 20}.items(),
        *{"straggle": 10, "fork": 8, "mismatch": 3, "reconnect": 12, "cut": 2}.items(),
    )

    def __init__(self, size, seed, heartbeat, state):
        super().__init__(size, seed)
        self.state, self.in_etcd = state, bool(state and state.startswith("etcd:"))
        self.servers, self.serving, self.active, self.deposed = {}, set(), None, []
        """Each server's port, by its process; those that listen; and the one that is active."""
        choice = self.random.choice
        self.backends = choice([["auto"], ["auto"], ["auto"], ["auto", "tcp"], ["tcp"]])
        self.settings = {"heartbeat_timeout": heartbeat, "timeout": HANG / 2}
        self.settings["early_limit"] = choice([1 << 16, 1 << 26])
        self.reports, self.pipe = os.pipe()
        self.unread, self.children, self.address, self.interruption = b"", set(), None, ""

    def fork(self, role, *arguments):
        gc.freeze()  # or each child's first collection would copy all of this process
        if not (pid := os.fork()):
            os.close(self.reports)  # so that it ends at its next report, should this process die
            soak_rank.run(self.pipe, role, *arguments)
        self.children.add(pid)
        return pid

    def add_rank(self, **identity):
        settings = {**self.settings, "backend": self.random.choice(self.backends)}
        arguments = self.address, self.seed, settings, self.random.random() < 0.5, identity
        self.live.append(self.fork(soak_rank.rank, *arguments))

    def reap(self, pid):
        self.children.remove(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def add_server(self, port):
        self.servers[self.fork(soak_rank.server, port, self.state)] = port

    def weights_now(self):
        if not (self.state and self.active):
            return self.weights
        return *self.weights, *(
            {"restart": 3, "depose": 2} if self.in_etcd else {"restart": 12}
        ).items()

    def inject(self, fault, victim):
        if fault == "restart":
            server, self.active = self.active, None
            self.inject("kill", server)
            self.add_server(self.servers.pop(server))
        elif fault == "depose":
            server, self.active = self.active, None
            self.inject("freeze", server)
            self.deposed.append(server)
        elif fault == "kill":
            os.kill(victim, signal.SIGKILL)
            check(self.reap(victim) == -signal.SIGKILL, "a victim had ended by itself")
        elif fault == "freeze":
            os.kill(victim, signal.SIGSTOP)
            check(os.WIFSTOPPED(os.waitpid(victim, os.WUNTRACED)[1]), "a victim did not stop")
        else:
            os.kill(victim, signal.SIGRTMIN + soak_rank.ORDERS.index(fault))

    def thaw(self):
        for pid in self.frozen:
            os.kill(pid, signal.SIGCONT)

    async def pause(self):
        time.sleep(self.random.uniform(0, 0.015))

    async def wait(self, what, condition):
        deadline = time.monotonic() + HANG
        while not condition():
            if time.monotonic() > deadline:
                for pid in self.children:  # each prints its threads' stacks
                    os.kill(pid, signal.SIGUSR1)
                    time.sleep(0.2)
                check(False, f"a hang, waiting for {what}")
            if select.select([self.reports], [], [], 1)[0]:
                *lines, self.unread = (self.unread + os.read(self.reports, 1 << 16)).split(b"\n")
                for line in lines:
                    self.on_report(*json.loads(line))

    def on_report(self, pid, now, *report):
        match report:
            case "serving", _:
                self.serving.add(pid)
            case ["active"]:
                self.active = pid
                while self.deposed:  # it wakes believing that it is still the active one
                    os.kill(self.deposed.pop(), signal.SIGCONT)
            case "interrupting", stack:
                self.interruption = f"\nthe last KeyboardInterrupt was in process {pid}:\n{stack}"
            case _:
                super().on_report(pid, now, *report)

    async def run(self, count):
        ports = unused_ports(self.random, 1 + self.in_etcd)
        self.address = ",".join(f"127.0.0.1:{port}" for port in ports)
        for port in ports:
            self.add_server(port)
        await self.wait("a server", lambda: self.active)
        for rank in range(self.size):
            self.add_rank(rank=rank, world_size=self.size)
        await super().run(count)
        await self.wait("the servers", lambda: self.active and self.serving >= set(self.servers))
        for server in self.servers:
            self.inject("stop", server)
        await self.wait("the servers to end", lambda: self.ended >= set(self.servers))

    def soak(self, count):
        try:
            complete(self.run(count))
        except SoakError as error:
            raise SoakError(f"{error}{self.interruption}") from None
        finally:
            for pid in list(self.children):
                os.kill(pid, signal.SIGKILL)
                self.reap(pid)
            os.close(self.reports)
            os.close(self.pipe)


class SteadyJob(RealJob):
    """One fault at a time in a group of full size, each timed."""

    def __init__(self, size, seed, heartbeat, state):
        super().__init__(size, seed, heartbeat, state)
        self.backends, self.seconds = ["tcp", "auto", "auto"], defaultdict(list)

    async def burst(self, most):
        turn = self.faults.total() - self.faults["join"]
        fault = {4: "freeze", 9: "mismatch"}.get(turn % 10, "kill")
        fault = "join" if len(self.live) < self.size else fault
        await self.pause()
        start, generation = time.monotonic(), self.generation
        self.make(fault, self.random.choice([pid for pid in self.live if pid != self.survivor]))
        await self.wait("the next generation", lambda: self.generation > generation)
        await self.settle()
        if fault != "join":
            first = {pid: now for pid, now, *_ in reversed(self.errors) if now > start}
            last = max(now for pid, now in first.items() if pid in self.live)
            self.seconds[f"{fault} to the last rank's error"].append(last - start)
        if fault == "kill":
            gathered = max(self.gathered[generation + 1].values())
            self.seconds["kill to the next generation's first collective"].append(gathered - start)

    def milliseconds(self):
        spread = {"median": statistics.median, "max": max}
        return {
            name: {"count": len(each)} | {k: round(1000 * f(each)) for k, f in spread.items()}
            for name, each in self.seconds.items()
        }


@click.command(help=__doc__.splitlines()[0])
@click.option("--seeds", nargs=2, default=(0, 1), help="The first job's, and one past the last's.")
@click.option("--faults", type=click.IntRange(1), default=50, show_default=True, help="In a job.")
@click.option("--ranks", type=click.IntRange(3), default=5, show_default=True)
@click.option("--heartbeat", type=float, help="Its timeout, if not simulated: 2, or 10 with etcd.")
@click.option("--state", type=click.Choice(["sqlite", "etcd"]), help="Where real servers keep it.")
@click.option("--simulated", is_flag=True, help="In a Simulation, with no forks or shared memory.")
@click.option("--steady", is_flag=True, help="One fault at a time, each timed.")
def main(seeds, faults, ranks, heartbeat, state, simulated, steady):
    resources, heartbeat = click.get_current_context(), heartbeat or (10 if state == "etcd" else 2)
    if state == "etcd":
        place = f"etcd://{','.join(resources.with_resource(etcd.running()))}"
    else:
        place = state and resources.with_resource(etcd.scratch())
    logging.getLogger("ringcomm").setLevel(logging.ERROR)
    total, counts, failed = Counter(), Counter(), []
    for seed in range(*seeds):
        real = SteadyJob if steady else RealJob
        where = place and f"{place}/{seed}"
        job = SimulatedJob(ranks, seed) if simulated else real(ranks, seed, heartbeat, where)
        line = {"seed": seed, "faults": job.faults}
        try:
            job.soak(faults)
        except SoakError as error:
            failed.append(seed)
            line["failure"] = str(error)
            click.echo(f"seed {seed}: {error}", err=True)
        if isinstance(job, SteadyJob):
            line["milliseconds"] = job.milliseconds()
        click.echo(json.dumps(line | job.counts))
        total += job.faults
        counts += job.counts
    click.echo(json.dumps({"faults": total, "failed": failed, **counts}))
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
