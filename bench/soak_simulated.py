"""A soak's job in a `Simulation`. The seed fixes all of it, so a failure replays."""

import asyncio
import traceback

import ringcomm
from bench.soak_job import Job, SoakError, check
from bench.soak_work import INTERRUPTIONS, Worker
from ringcomm.testing import Simulation

HEARTBEAT, HANG = 1.0, 20.0


class SimulatedWorker(Worker):
    async def reset(self):
        """Both ends see the connection end at once, and what was in flight is dropped."""
        if not (links := self.open_links()):
            return False
        peer, link = self.random.choice(links)
        self.on_reset(peer)
        link.stream.arrived(None)
        link.stream.other.arrived(None)
        return True

    async def cut(self):
        """One link carries nothing more, as when a NAT forgets it. Later links are not affected."""
        if not (links := self.open_links()):
            return False
        peer, link = self.random.choice(links)
        self.on_reset(peer)
        pipes = link.stream.pipe, link.stream.other.pipe
        pipes[0]._network.cut(pipes.__contains__, None)
        return True


class SimulatedJob(Job):
    weights = (
        *{"kill": 24, "freeze": 3, "reset": 20}.items(),
        *{"interrupt": 20, "straggle": 12, "mismatch": 4, "cut": 6}.items(),
        *{"reconnect": 15, "restart": 12}.items(),
    )
    """`freeze` is a partition here, and `interrupt` cancels a call."""

    def __init__(self, size, seed):
        super().__init__(size, seed)
        choice, self.workers, self.partitions, self.failure = self.random.choice, {}, [], None
        config = ringcomm.BackendConfig(
            timeout=HANG / 2,
            heartbeat_timeout=HEARTBEAT,
            early_limit=choice([1 << 12, 1 << 16, 1 << 26]),
            segment_size=choice([None, None, 1 << 14]),
        )
        self.latency = choice([50e-6, 50e-6, 200e-6])
        self.simulation = Simulation(
            size,
            seed=seed,
            latency=self.latency,
            jitter=choice([0.5, 2]),
            ranks_per_host=choice([1, 1, 2]),
            config=config,
        )

    def soak(self, count):
        """A script cannot depend on what ranks report, so one scripted event starts the rest."""
        self.live += range(self.size)

        def begin(cluster):
            self.cluster, self.changed = cluster, asyncio.Event()
            self.driver = asyncio.create_task(self.run(count))
            self.driver.add_done_callback(self.stop)

        self.simulation._durable = True
        self.simulation._add("soak", self.size - 1, None, 1, 0, begin)
        self.simulation.run(self.rank, return_exceptions=True)
        if self.failure:
            raise self.failure
        check(self.driver.done() and not self.driver.cancelled(), "the ranks ended too early")
        self.driver.result()

    def stop(self, _=None):
        for process in self.cluster.running():
            process.kill()

    async def rank(self, group):
        node, loop = group._backend._parts[1], asyncio.get_running_loop()

        def report(*fields):
            if node.dead:
                raise SoakError("this process has been killed")
            try:
                self.on_report(node.number, loop.time(), *fields)
            except SoakError as error:
                self.failure = self.failure or error
                self.stop()
            if hasattr(self, "changed"):
                self.changed.set()

        state = (0, 0) if node.number < self.size else None
        worker = self.workers[node.number] = SimulatedWorker(report, self.seed, state, 14)
        try:
            await worker.run(group)
        except (ringcomm.RendezvousError, ringcomm.NotInitializedError, *INTERRUPTIONS) as error:
            report("out", worker.interrupted, repr(error))
        except Exception:
            report("failed", traceback.format_exc())
        report("ended")
        if self.ended >= set(self.live):
            await asyncio.wait([self.driver])

    def now(self, script, *arguments, **options):
        result = script(*arguments, **options)
        self.simulation._faults.pop().inject(self.cluster)
        return result

    def add_rank(self, late):
        self.live.append(self.now(self.simulation.join))

    def inject(self, fault, victim):
        simulation = self.simulation
        if fault == "kill":
            self.now(simulation.kill, victim)
        elif fault == "freeze":
            self.now(simulation.partition, [victim])
            self.partitions.append(self.cluster.network._filters[-1])
        elif fault == "straggle":
            self.now(simulation.delay, victim, 2 ** self.random.uniform(-11, 1))
            self.on_report(victim, 0, "fired", fault)
        elif fault == "reconnect":
            self.now(simulation.reset, victim)
            self.on_report(victim, 0, "fired", fault)
        elif fault == "restart":
            self.now(simulation.restart_server, 2 ** self.random.uniform(-12, -2))
        elif fault == "stop":
            self.workers[victim].stopping = True
        else:
            self.workers[victim].orders.append(fault)

    def weights_now(self):
        return (
            dict(self.weights) | {"restart": 0} if self.cluster.server.node.dead else self.weights
        )

    def thaw(self):
        while self.partitions:
            self.cluster.network._unblock(self.partitions.pop())

    async def pause(self):
        await asyncio.sleep(self.random.uniform(0, 12 * self.latency))

    async def wait(self, what, condition):
        try:
            async with asyncio.timeout(HANG):
                while not condition():
                    self.changed.clear()
                    await self.changed.wait()
        except TimeoutError:
            calls = [
                f"{each.node.number}: {each.last_call and each.last_call.describe()}"
                for each in self.cluster.running()
            ]
            check(False, f"a hang, waiting for {what}; the last calls were {calls}")
