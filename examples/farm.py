"""A task farm: rank 0 gives the next task to whichever worker answers first.

ringcomm run -n 4 examples/farm.py
"""

import asyncio
from dataclasses import dataclass

import ringcomm

WORK, STOP = 1, 2
TASKS, WIDTH = 40, 2_500


@ringcomm.register_type
@dataclass
class Result:
    task: int
    primes: list[int]


def solve(task: int) -> Result:
    """The primes among the task's numbers. Later tasks take longer."""
    numbers = range(max(2, task * WIDTH), (task + 1) * WIDTH)
    return Result(task, [n for n in numbers if all(n % d for d in range(2, int(n**0.5) + 1))])


async def manage(group: ringcomm.ProcessGroup) -> None:
    todo, done, busy = list(range(TASKS)), {}, group.world_size - 1
    while busy:
        worker, result = await group.recv_any_object()
        if result:
            done[result.task] = result.primes
        if todo:
            await group.send_object(todo.pop(), worker, WORK)
        else:
            await group.send_object(None, worker, STOP)
            busy -= 1
    print(f"{sum(map(len, done.values()))} primes below {TASKS * WIDTH}, in {len(done)} tasks")


async def work(group: ringcomm.ProcessGroup) -> None:
    await group.send_object(None, 0)  # asks for the first task
    while (await group.probe(0)).tag == WORK:
        await group.send_object(solve(await group.recv_object(0, WORK)), 0)


async def main() -> None:
    async with ringcomm.connect() as group:
        if group.world_size < 2:
            raise SystemExit("a farm needs a worker: ringcomm run -n 4 examples/farm.py")
        await (work(group) if group.rank else manage(group))


asyncio.run(main())
