"""A pool that serves HTTP requests while its workers, its scheduler and its server come and go.

    ringcomm serve --state pool.db
    python examples/pool.py worker           # any number of them
    python examples/pool.py scheduler
    curl localhost:8000/100000               # counts the primes below that number

Start them in any order, kill any of them, and start it again with the same command.
"""

import argparse
import asyncio
import contextlib
import itertools
import math

import ringcomm

ADDRESS = "127.0.0.1:29503"


def count_primes(limit):
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(2, limit))


async def work(pair):
    """A worker answers one scheduler, for as long as both live."""
    while True:
        limit = await pair.recv_object(0, timeout=math.inf)
        await pair.send_object(await asyncio.to_thread(count_primes, limit), 0)


class Scheduler:
    def __init__(self, store):
        self.store, self.requests = store, asyncio.Queue()

    async def serve_http(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
            path = (await reader.readuntil(b"\r\n\r\n")).partition(b" /")[2].partition(b" ")[0]
            if not (path.isdigit() and len(path) < 8):
                writer.write(b"HTTP/1.0 400 Bad Request\r\n\r\nask for a number below 10000000\n")
                return
            self.requests.put_nowait((int(path), answer := asyncio.Future()))
            primes = await answer
            number = await self.store.add("served")  # it outlasts this process, and the server
            writer.write(f"HTTP/1.0 200 OK\r\n\r\nrequest {number}: {primes} primes\n".encode())

    async def feed(self, pair):
        """Keep one worker busy. A request that it does not answer goes to another."""
        while True:
            limit, answer = request = await self.requests.get()
            try:
                await pair.send_object(limit, 1)
                answer.set_result(await pair.recv_object(1, timeout=math.inf))
            finally:
                if not answer.done():
                    self.requests.put_nowait(request)


async def use(pair, body):
    with contextlib.suppress(ringcomm.CommunicationError):
        async with pair:
            await body(pair)


async def pair_up(group, role, body, tasks):
    """Give each scheduler a subgroup with each worker. Those that exist are left to their work."""
    for partner in [partner for partner, task in tasks.items() if task.done()]:
        del tasks[partner]
    ids = group.member_ids
    roles, partners = zip(*await group.all_gather_object((role, list(tasks))), strict=True)
    for a, b in itertools.permutations(range(group.world_size), 2):
        is_paired = ids[b] in partners[a] and ids[a] in partners[b]
        if (
            (roles[a], roles[b]) == ("scheduler", "worker")
            and group.rank in (a, b)
            and not is_paired
        ):
            partner = ids[a + b - group.rank]
            pair = await group.new_group([a, b], members_only=True)
            if partner in tasks:  # a loss left only this end with the last one
                tasks[partner].cancel()
            tasks[partner] = asyncio.create_task(use(pair, body))
    print(f"generation {group.generation} has {roles.count('worker')} workers", flush=True)


async def main(role, address, port):
    async with ringcomm.connect(address, name="pool", late="auto", world_size=1) as group:
        body, tasks = work, {}
        if role == "scheduler":
            scheduler = Scheduler(group.store)
            body = scheduler.feed
            await asyncio.start_server(scheduler.serve_http, "127.0.0.1", port)
        while True:
            with contextlib.suppress(ringcomm.CommunicationError):
                await pair_up(group, role, body, tasks)
                await group.changed()
            group = await group.regroup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=["scheduler", "worker"])
    parser.add_argument("--address", default=ADDRESS, help="of `ringcomm serve`")
    parser.add_argument("--port", type=int, default=8000, help="the scheduler's, for HTTP")
    asyncio.run(main(**vars(parser.parse_args())))
