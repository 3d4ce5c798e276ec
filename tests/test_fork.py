"""A forked child cannot use what it has inherited, and so cannot disturb its parent."""

import asyncio
import threading

import numpy as np

from ringcomm import NotInitializedError
from tests.processes import Job, Process, done, every_mode, failure, hear


@every_mode
def test_every_call_in_a_child_raises_and_closing_does_nothing(mode):
    async def body(group, line):
        sub, x = await done(group.split(0)), await done(group.empty(3000))
        window = await done(group.window({"w": np.ones(2)}))
        await done(group.all_reduce(x))
        await done(group.send(np.full(3000, 1.0), 1 - group.rank))

        async def child(line):
            epoch = window.epoch()
            errors = [
                await failure(*call)
                for call in (
                    (group.send, np.full(3000, -1.0), 1 - group.rank),
                    (group.recv, 1 - group.rank),
                    (group.all_reduce, x),
                    (lambda: group.start.barrier() and None,),
                    (group.empty, 5),
                    (group.commit,),
                    (group.regroup,),
                    (group.new_group, [0]),
                    (sub.barrier,),
                    (group.store.get, "k"),
                    (group.store.set, "k", 1),
                    (window.gather, "w"),
                    (epoch.__enter__ if mode.blocking else epoch.__aenter__,),
                )
            ]
            await done(sub.close())
            await done(group.close())
            return {(type(error), str(error)) for error in errors}

        def hold_the_engine():
            group._comm.execute(lambda: (held.set(), forked.wait()))

        held, forked = threading.Event(), threading.Event()
        holder = asyncio.get_running_loop().run_in_executor(None, hold_the_engine)
        held.wait()
        process = Process(child)
        forked.set()
        try:
            errors = process.hear()
        finally:
            process.close()
        await holder
        assert set(await done(group.recv(1 - group.rank))) == {1.0}
        assert await done(sub.all_reduce(np.array(1))) == 2
        await done(group.commit())
        return errors

    with Job(mode) as job:
        expected = {(NotInitializedError, "a forked child cannot use its parent's group")}
        assert hear(job.ranks(2, body)) == [expected] * 2
