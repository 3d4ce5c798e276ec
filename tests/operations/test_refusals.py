"""What a rank is told when its own call is refused."""

import dataclasses

import numpy as np
import pytest

import ringcomm
from tests.processes import Job, done, hear, opposite_modes


async def refusal(call, *args, **kwargs):
    with pytest.raises((TypeError, ValueError)) as caught:
        await done(call(*args, **kwargs))
    return str(caught.value)


@opposite_modes
def test_a_refused_collective_says_that_the_others_wait_and_can_be_made_again(mode):
    async def body(group, line):
        if group.rank:
            texts = [
                await refusal(group.all_reduce, np.ones(1), algorithm=["ring"]),
                await refusal(group.broadcast, np.ones(1), 2),
                await refusal(group.barrier, timeout="soon"),
                await refusal(group.new_group, [5]),
                await refusal(group.window, {"w": np.ones((2, 2))}),
            ]
            assert texts[0].startswith("algorithm must be a name, not list")
            assert all("the other ranks still wait for this call" in text for text in texts)
            assert "wait" not in await refusal(group.send, np.ones(1), 2)
            assert "wait" not in await refusal(group.recv, 0, timeout=-1)
        return await done(group.all_reduce(np.array(1)))

    with Job(mode) as job:
        assert hear(job.ranks(2, body)) == [2, 2]


@opposite_modes
def test_a_type_that_a_receiver_has_not_registered_leaves_the_group_usable(mode):
    @dataclasses.dataclass
    class Point:
        x: int

    async def body(group, line):
        if group.rank:
            assert "Point" in (text := await refusal(group.broadcast_object))
            assert "wait" not in text
            assert "Point" in await refusal(group.all_gather_object, 1)
        else:
            await done(group.broadcast_object(ringcomm.register_type(Point)(1)))
            assert await done(group.all_gather_object(Point(2))) == [Point(2), 1]
        return await done(group.all_reduce(np.array(1)))

    with Job(mode) as job:
        assert hear(job.ranks(2, body)) == [2, 2]
