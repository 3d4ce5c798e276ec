"""A task farm: rank 0 gives the next task to whichever worker answers first.

If a worker is lost, another gets its task. With --die-at, that task kills its first worker.

ringcomm run -n 4 --min-ranks 2 examples/farm.py --die-at 30
"""

import argparse
import asyncio
import os
import signal
from dataclasses import dataclass

import ringcomm

WORK, STOP = 1, 2
TASKS, WIDTH = 40, 2_500
LOSSES = ringcomm.PeerLostError, ringcomm.AbortedError
"""A rank has died, or has left by an exception."""


@ringcomm.register_type
@dataclass
class Result:
    task: int
    primes: list[int]


def solve(task: int) -> Result:
    """The primes among the task's numbers. Later tasks take longer."""
    numbers = range(max(2, task * WIDTH), (task + 1) * WIDTH)
    return Result(task, [n for n in numbers if all(n % d for d in range(2, int(n**0.5) + 1))])


async def manage(group: ringcomm.ProcessGroup, fatal: int | None) -> None:
    todo, idle = list(range(TASKS)), set(range(1, group.world_size))
    busy: dict[int, int] = {}
    done: dict[int, list[int]] = {}
    while idle or busy:
        try:
            if todo and idle:
                worker, task = min(idle), todo[-1]
                await group.send_object((task, task == fatal), worker, WORK)
                idle.remove(worker)
                busy[worker], fatal = todo.pop(), None if task == fatal else fatal
            elif busy:
                worker, result = await group.recv_any_object()
                done[result.task] = result.primes
                busy.pop(worker)
                idle.add(worker)
            else:
                await group.send_object(None, min(idle), STOP)
                idle.remove(min(idle))
        except LOSSES:
            for worker in group.accept_losses():
                idle.discard(worker)
                if worker in busy:
                    print(f"rank {worker} was lost, so task {busy[worker]} goes to another")
                    todo.append(busy.pop(worker))
    if todo:
        raise SystemExit("no worker is left")
    print(f"{sum(map(len, done.values()))} primes below {TASKS * WIDTH}, in {len(done)} tasks")


async def work(group: ringcomm.ProcessGroup) -> None:
    result = None
    while True:
        try:
            if result:
                await group.send_object(result, 0)
                result = None
            status = await group.probe(0)
            if not status or status.tag == STOP:
                return
            task, fatal = await group.recv_object(0, WORK)
            if fatal:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            result = solve(task)
        except LOSSES as error:
            if 0 in (*group.accept_losses(), *error.ranks):
                raise


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--die-at", type=int, metavar="TASK")
    fatal = parser.parse_args().die_at
    async with ringcomm.connect() as group:
        if group.world_size < 2:
            raise SystemExit("a farm needs a worker: ringcomm run -n 4 examples/farm.py")
        await (work(group) if group.rank else manage(group, fatal))


asyncio.run(main())
