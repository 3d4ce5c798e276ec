"""What every rank of a soak does, real or simulated. It checks each result against numpy."""

import asyncio
import contextlib
import inspect
import random
import zlib
from collections import Counter

import numpy as np

import ringcomm

INTERRUPTIONS = KeyboardInterrupt, asyncio.CancelledError


class Worker:
    """A subclass has a method for each other fault that it makes, such as `reset` and `fork`."""

    def __init__(self, report, seed, state, largest):
        self.report, self.seed, self.largest = report, seed, largest
        self.state = state
        """The number of steps, and a checksum of them. `None` until a newcomer is given it."""
        self.random = random.Random(seed)
        self.orders = []
        """The faults that this rank is to make, before its next call."""
        self.group = None
        self.in_call = self.interrupted = self.stopping = False
        self.kept = None
        """A subgroup that is left open through the next regroup."""
        self.counter = None
        """This rank's key in the store, and its value. `None` while that is not certain."""

    async def call(self, method, *args, **kwargs):
        """Lets the same code drive a blocking group, and gives faults their moment."""
        for fault in self.orders[:]:
            if fault != "mismatch" and await getattr(self, fault)() is not False:
                self.orders.remove(fault)
                if fault != "interrupt":
                    self.report("fired", fault)
        try:
            self.in_call = True
            result = method(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result
        finally:
            self.in_call = False

    @contextlib.asynccontextmanager
    async def within(self, block):
        names = "__aenter__ __aexit__" if hasattr(block, "__aenter__") else "__enter__ __exit__"
        enter, leave = (getattr(block, name) for name in names.split())
        await self.call(enter)
        try:
            yield
        except BaseException as error:
            await self.call(leave, type(error), error, None)
            raise
        await self.call(leave, None, None, None)

    async def interrupt(self):
        """Cancel whichever call this rank is in a moment from now."""
        task, loop = asyncio.current_task(), asyncio.get_running_loop()

        def cancel():
            task.cancel() if self.in_call else self.orders.append("interrupt")

        loop.call_later(self.random.uniform(0, 0.001), cancel)

    def on_interruption(self):
        self.interrupted = True
        self.report("suspect", self.group.generation, self.group.rank, "interrupt")

    def open_links(self):
        peers = self.group._generation.engine.connections
        return [(rank, link) for rank, peer in list(peers.items()) for link in peer.links[:]]

    def on_reset(self, peer):
        for rank in self.group.rank, peer:
            self.report("suspect", self.group.generation, rank, "reset")

    # The life of a rank

    async def run(self, group):
        """Work through every generation. Raises whatever puts this rank out of the job."""
        self.group = group
        while True:
            try:
                if not await self.generation():
                    return
            except INTERRUPTIONS:
                self.on_interruption()
            try:
                self.group = await self.call(self.group.regroup)
            except INTERRUPTIONS:
                self.on_interruption()
                raise
            if self.interrupted:
                self.interrupted = False
                self.report("fired", "interrupt")

    async def generation(self):
        """Take steps for as long as this generation lasts. False if it is the last."""
        group, self.sent, self.received, self.shared = self.group, Counter(), Counter(), None
        self.report("joined", group.generation, group.rank)
        born = self.kept and self.kept.generation
        if self.kept:
            self.report("holds", group.generation, born)
        try:
            gathered = await self.gather_states(born)
            states = {state for state, _ in gathered} - {None}
            self.report("gathered", group.generation)
            assert len(states) == 1, f"a step was committed by only some: {states}"
            (self.state,) = states
            await self.use_kept([each for _, each in gathered])
            while True:
                waiting, stop = await self.step()
                if waiting or stop:
                    return not stop
        except ringcomm.CommunicationError as error:
            self.blame(error)
        try:
            await self.finish_messages()
        except ringcomm.CommunicationError as error:
            self.blame(error)
        return True

    async def gather_states(self, born):
        """A loss may fail this on some ranks only. The others then wait in the kept subgroup."""
        try:
            return await self.call(self.group.all_gather_object, (self.state, born))
        except ringcomm.CommunicationError:
            kept, self.kept = self.kept, None
            async with self.within(kept or contextlib.nullcontext()):
                raise

    async def use_kept(self, births):
        """Use the last generation's subgroup if all its members still hold it, and make another."""
        group, kept, self.kept = self.group, self.kept, None
        if kept:
            now = {id: rank for rank, id in enumerate(group.member_ids)}
            ranks = [now.get(id) for id in kept.member_ids]
            async with self.within(kept):
                if all(rank is not None and births[rank] == kept.generation for rank in ranks):
                    try:
                        got = await self.call(kept.all_gather, np.full(1000, group.rank))
                        await self.call(kept.commit)
                    except ringcomm.CommunicationError as error:
                        error.ranks = [ranks[rank] for rank in error.ranks]
                        raise
                    assert np.array_equal(got, np.outer(ranks, [1] * 1000)), "a wrong subgroup"
                    self.report("carried", len(ranks))
        self.kept = await self.call(group.split, group.rank % 2)

    def blame(self, error):
        kind = type(error).__name__
        self.report("error", self.group.generation, kind, error.ranks, str(error)[:500])

    async def step(self):
        """A random operation of a random size, then an all-reduce and a commit."""
        group, (step, checksum) = self.group, self.state
        draw = random.Random(f"{self.seed} {step} {group.generation}")
        base = np.arange(int(2 ** draw.uniform(0, self.largest))) + draw.randrange(1 << 20)
        of = [base * (rank + 1) for rank in range(group.world_size)]
        operation = draw.choice(OPERATIONS)
        got, wanted = await operation(self, draw, of, of[group.rank].copy())
        assert np.array_equal(got, wanted), f"step {step}: {operation.__name__} is wrong"
        x, op = np.array([of[group.rank][0], group.waiting, self.stopping]), "sum"
        if "mismatch" in self.orders and group.world_size > 1:
            self.orders.remove("mismatch")
            self.report("suspect", group.generation, group.rank, "mismatch")
            self.report("fired", "mismatch")
            op = "max"
        total, waiting, stop = await self.call(group.all_reduce, x, op)
        assert op == "sum", "a mismatch went unnoticed"
        assert total == sum(each[0] for each in of), f"step {step}: a wrong sum"
        await self.call(group.commit)
        self.state = step + 1, zlib.crc32(total.tobytes(), checksum)
        self.report("committed", group.generation, *self.state, group.world_size)
        return waiting, stop

    # Messages. Those from one rank to another are numbered, and the number decides their contents.

    def message(self, src, dst, number):
        draw = random.Random(f"{self.seed} {self.group.generation} {src} {dst} {number}")
        return np.arange(1 + int(2 ** draw.uniform(self.largest - 8, self.largest))) + number

    async def send(self, dst):
        await self.call(self.group.send, self.message(self.group.rank, dst, self.sent[dst]), dst)
        self.sent[dst] += 1

    def check_message(self, src, got):
        wanted = self.message(src, self.group.rank, self.received[src])
        assert np.array_equal(got, wanted), f"message {self.received[src]} of rank {src} is wrong"
        self.received[src] += 1

    async def finish_messages(self):
        """After a loss, each pair of the living checks that it has all of each other's messages."""
        group = self.group
        lost = group.accept_losses()

        async def despite_losses(peer, method, *args):
            while peer not in lost:
                try:
                    return await self.call(method, *args)
                except (ringcomm.PeerLostError, ringcomm.AbortedError) as error:
                    if (now := group.accept_losses()) == lost:
                        raise
                    self.blame(error)
                    lost[:] = now
            return None

        async def give(peer):
            await despite_losses(peer, group.send, np.array(self.sent[peer]), peer)

        async def take(peer):
            while (got := await despite_losses(peer, group.recv, peer)) is not None and got.ndim:
                self.check_message(peer, got)
            assert got in (None, self.received[peer]), f"a message of rank {peer} is missing"

        for peer in range(group.world_size) if lost else ():
            if peer != group.rank:
                for half in (give, take) if group.rank < peer else (take, give):
                    await half(peer)
        if lost:
            comm = group._comm
            left = comm.execute(lambda: [*comm.requests, *comm.matching.unexpected])
            assert not left, f"calls or frames have leaked: {left}"
            self.report("outlived", sum(self.received.values()))


# Each operation gets every rank's input and a copy of this rank's. It returns what it got, and what
# it should have.


async def all_reduce(worker, draw, of, x):
    key = draw.choice([None, None, "a key"])
    return await worker.call(worker.group.all_reduce, x, key=key), sum(of)


async def broadcast(worker, draw, of, x):
    root = draw.randrange(len(of))
    return await worker.call(worker.group.broadcast, x, root), of[root]


async def all_gather(worker, draw, of, x):
    return await worker.call(worker.group.all_gather, x), of


async def reduce_scatter(worker, draw, of, x):
    wanted = np.array_split(sum(of), len(of))[worker.group.rank]
    return await worker.call(worker.group.reduce_scatter, x), wanted


async def all_to_all(worker, draw, of, x):
    got = await worker.call(worker.group.all_to_all, [x + rank for rank in range(len(of))])
    return got, [each + worker.group.rank for each in of]


async def scan(worker, draw, of, x):
    return await worker.call(worker.group.scan, x), sum(of[: worker.group.rank + 1])


async def shared_array(worker, draw, of, x):
    """One of the above on shared arrays, which one rank sometimes does without."""
    group = worker.group
    if worker.shared is None or draw.random() < 0.2:
        worker.shared = await worker.call(group.empty, 1 << worker.largest, np.int64)
    length = max(len(x), draw.choice([1, 1 << worker.largest - 4]))
    of = [np.resize(each, length) for each in of]
    x = np.empty(length, np.int64) if draw.randrange(4 * len(of)) == group.rank else worker.shared
    x = x[len(x) - length :]
    x[:] = of[group.rank]
    operation = draw.choice([all_reduce, broadcast, all_gather, reduce_scatter])
    try:
        got, wanted = await operation(worker, draw, of, x)
        return got.copy(), wanted
    finally:
        x[:] = -1  # no peer may take this for a result


async def store(worker, draw, of, x):
    """Each addition counts once, and none is forgotten, through all generations and servers."""
    group = worker.group
    (key, count), worker.counter = worker.counter or (f"{group.generation} {group.rank}", 0), None
    got = await worker.call(group.store.add, key)
    worker.counter = key, got
    return got, count + 1


async def subgroup(worker, draw, of, x):
    group = worker.group
    half = await worker.call(group.split, group.rank % 2)
    async with worker.within(half):
        await worker.call(group.barrier)  # so that every member has the subgroup, or none uses it
        try:
            return await worker.call(half.all_reduce, x), sum(of[group.rank % 2 :: 2])
        except ringcomm.CommunicationError as error:
            error.ranks = [half.ranks[rank] for rank in error.ranks]
            raise


async def messages(worker, draw, of, x):
    """A few messages to the next rank. Rank 0 receives first, in case the sends have to wait."""
    group, count = worker.group, draw.randint(1, 3) if len(of) > 1 else 0
    dst, src = (group.rank + 1) % len(of), (group.rank - 1) % len(of)
    for _ in range(count if group.rank else 0):
        await worker.send(dst)
    for _ in range(count):
        out = np.empty_like(worker.message(src, group.rank, worker.received[src]))
        options = {"out": out} if draw.random() < 0.5 else {}
        worker.check_message(src, await worker.call(group.recv, src, **options))
    for _ in range(0 if group.rank else count):
        await worker.send(dst)
    return x, x


async def window(worker, draw, of, x):
    group = worker.group
    shards, mode = {"w": np.array_split(of[0], len(of))[group.rank]}, ("eager", "deferred")
    made = await worker.call(group.window, shards, draw.choice(mode))
    async with worker.within(made.epoch()):
        whole = await worker.call(made.gather, "w")
        await worker.call(made.scatter_accumulate, "w", x)
    wanted = [*of[:1], np.array_split(sum(of), len(of))[group.rank]]
    return np.concatenate([whole, made.accumulated["w"]]), np.concatenate(wanted)


OPERATIONS = (
    *(all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, scan, subgroup, window),
    *(shared_array, messages, store) * 3,
)
