"""Hosts are cut off silently, between network namespaces."""

import ctypes
import os

import numpy as np
import pytest

import ringcomm
from bench import namespaces
from ringcomm import PeerLostError, RendezvousError
from tests.processes import HEARTBEAT, Job, assert_blames, done, failure, hear
from tests.ranks import config

pytestmark = pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")


def move_to(host):
    namespace = os.open(f"/run/netns/{host.namespace}", os.O_RDONLY)
    assert ctypes.CDLL(None).setns(namespace, 0) == 0


@pytest.mark.parametrize(("blocking", "hosted"), [(False, False), (True, True)])
def test_only_the_side_with_the_server_goes_on(blocking, hosted):
    """Ranks 2 and 3 share the host that is cut off, so they still hear each other."""
    settings = config(backend="tcp", token="secret", heartbeat_timeout=HEARTBEAT)
    connect = ringcomm.sync.connect if blocking else ringcomm.connect

    async def serve(line):
        move_to(hosts[0])
        with ringcomm.RendezvousServer(hosts[0].address, 29503, token="secret"):
            line.pipe.recv()

    async def train(group, steps):
        while True:
            await done(group.all_reduce(np.zeros(1000), algorithm="ring"))
            await done(group.commit())
            steps.append(None)

    async def body(line, rank):
        move_to(hosts[min(rank, 2)])
        place = {"rank": rank, "world_size": 4, "serve": hosted and rank == 0}
        group, steps = await done(connect(hosts[0].address, config=settings, **place)), []
        await done(group.all_reduce(np.zeros(1000), algorithm="ring"))  # dials before the cut
        await done(group.commit())
        line.say()
        error = await failure(train, group, steps)
        if rank >= 2:
            line.say()
            line.hear()  # the network has healed, which must not let this side back in
            return error, await failure(group.regroup)
        group = await done(group.regroup())
        await done(group.commit())
        return error, (len(steps), group.previous_ranks)

    with namespaces.network(3) as hosts, Job(hosted=True) as job:
        if not hosted:
            job.process(serve)
        ranks = [job.process(lambda line, rank=rank: body(line, rank)) for rank in range(4)]
        hear(ranks)
        hosts[2].cut()
        errors, outcomes = zip(*hear(ranks[:2]), strict=True)
        hear(ranks[2:])
        hosts[2].heal()
        for process in ranks[2:]:
            process.say()
        stopped, refused = zip(*hear(ranks[2:]), strict=True)
    assert errors[0].ranks in ([2], [3])
    assert_blames(errors, PeerLostError, errors[0].ranks, "cut off")
    assert outcomes == ((outcomes[0][0], [0, 1]),) * 2
    assert all(isinstance(error, PeerLostError | RendezvousError) for error in stopped)
    assert_blames(refused, RendezvousError, None)
