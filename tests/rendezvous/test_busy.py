"""A rank whose compiled code holds the GIL is busy. One that is stopped or cut off is lost."""

import asyncio
import contextlib
import ctypes
import os
import shutil
import signal
import sys
import time
import types

import psutil
import pytest

import ringcomm
from bench import namespaces
from ringcomm import PeerLostError
from ringcomm.rendezvous import watchdog
from ringcomm.support import limits, liveness
from ringcomm.transport.address import Address
from tests.processes import Job, Mode, assert_blames, failure, hear
from tests.ranks import config
from tests.rendezvous.test_partition import move_to

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGSTOP")
HEARTBEAT = 1.5


def hold_the_gil(line):
    """Until the test writes one byte."""
    ctypes.PyDLL(None).read(line.pipe.fileno(), ctypes.create_string_buffer(1), 1)


def let_go(process):
    os.write(process.pipe.fileno(), b"\0")


@pytest.fixture
def apart(monkeypatch):
    """Every process takes the others to be on other hosts."""
    monkeypatch.setattr(watchdog, "process_table", lambda: str(os.getpid()))


@pytest.mark.parametrize("place", ["together", "apart"])
def test_ranks_that_hold_the_gil_are_busy_until_they_are_stopped(place, request):
    """Rank 0 hosts the server, so each job tries one direction. They share the waiting."""
    if place == "apart":
        request.getfixturevalue(place)

    def body(busy):
        async def run(group, line):
            line.say(len(psutil.Process().children()))
            if group.rank == busy:
                hold_the_gil(line)
            line.say(await group.all_reduce(1))
            if group.rank == busy:
                hold_the_gil(line)
            return await failure(group.barrier)

        return run

    settings = {"hosted": True, "heartbeat_timeout": HEARTBEAT}
    with Job(**settings) as first, Job(**settings) as second:
        jobs = [first.ranks(2, body(0)), second.ranks(2, body(1))]
        assert hear(jobs[0] + jobs[1]) == [place == "apart"] * 4
        time.sleep(1.5 * HEARTBEAT)
        for busy, ranks in enumerate(jobs):
            let_go(ranks[busy])
            assert hear(ranks) == [2, 2]
            ranks[busy].freeze()
        for busy, ranks in enumerate(jobs):
            assert_blames([ranks[1 - busy].hear()], PeerLostError, [busy], f"{HEARTBEAT} s")


@pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")
def test_a_busy_rank_is_lost_once_its_host_is_cut_off():
    settings = config(backend="tcp", token="secret", heartbeat_timeout=HEARTBEAT)

    async def body(line, rank):
        move_to(hosts[rank])
        place = {"rank": rank, "world_size": 2, "serve": rank == 0}
        group = await ringcomm.connect(hosts[0].address, config=settings, **place)
        await group.barrier()
        line.say()
        return hold_the_gil(line) if rank else await failure(group.barrier)

    with namespaces.network(2) as hosts, Job(hosted=True) as job:
        ranks = [job.process(lambda line, rank=rank: body(line, rank)) for rank in range(2)]
        hear(ranks)
        assert not ranks[0].pipe.poll(1.3 * HEARTBEAT)
        hosts[1].cut()
        assert_blames([ranks[0].hear()], PeerLostError, [1], "cut off")


@pytest.mark.parametrize("backend", ["tcp", "auto"])
def test_a_rank_may_hold_the_gil_past_the_deadline_of_a_handshake(backend, monkeypatch, caplog):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 1.0)

    async def body(group, line):
        if group.rank == 0:
            line.hear()
            _, message = await group.recv_any_object()  # which dials nobody
            await group.send_object(None, 1)
            return message
        introduce = ringcomm.transport.handshake.Credentials.introduce

        async def introduce_late(*arguments):
            monkeypatch.undo()
            monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 1.0)
            ctypes.PyDLL(None).usleep(1_300_000)
            try:
                await introduce(*arguments)
            finally:
                line.say()

        monkeypatch.setattr("ringcomm.transport.handshake.Credentials.introduce", introduce_late)
        await group.send_object("hello", 0)
        await group.recv_object(0)
        return caplog.messages

    with Job(Mode(backend, False)) as job:
        receiver, sender = job.ranks(2, body)
        sender.hear()
        receiver.say()
        assert hear([receiver, sender]) == ["hello", []]


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
def test_other_systems_ask_ps_whether_a_process_is_stopped(monkeypatch):
    async def body(line):
        line.hear()

    monkeypatch.setattr(liveness, "sys", types.SimpleNamespace(platform="darwin"))
    with Job(hosted=True) as job:
        process = job.process(body)
        watch = liveness.ProcessWatch(process.pid)
        assert [watch.has_run(), watch.has_run()] == [False, True]
        process.freeze()
        assert not watch.has_run()


@pytest.mark.usefixtures("apart")
def test_a_watchdog_ends_with_its_group_or_its_process_and_not_by_a_scheduler_s_signal():
    async def body(group, line):
        (child,) = psutil.Process().children()
        line.say(child.pid)
        line.hear()
        await group.close()
        return psutil.Process().children()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def wait_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with Job() as job:
        ranks = job.ranks(2, body)
        kept, orphaned = map(psutil.Process, hear(ranks))
        wait_until(lambda: kept.net_connections("tcp"))
        kept.send_signal(signal.SIGTERM)
        ranks[1].kill()
        wait_until(lambda: has_ended(orphaned))
        assert not has_ended(kept)
        ranks[0].say()
        assert ranks[0].hear() == []


def test_a_rank_that_holds_the_gil_outlives_its_connection_until_it_is_stopped(
    monkeypatch, tmp_path
):
    """A reset on one host and between two, and a server's restart. They share the waiting."""

    def connections(group):
        own = psutil.Process().net_connections("tcp")
        port = int(group.address.rpartition(":")[2])
        return [each.fd for each in own if each.raddr and each.raddr.port == port]

    async def body(group, line):
        if group.rank == 1:
            descriptors, libc = connections(group) * line.hear(), ctypes.PyDLL(None)
            line.say()
            # Linux aborts a connection on a connect to AF_UNSPEC.
            assert not any(libc.connect(fd, bytes(16), 16) for fd in descriptors)
            hold_the_gil(line)
        line.say(await group.commit())
        if group.rank == 1:
            assert not any(libc.connect(fd, bytes(16), 16) for fd in connections(group))
            os.kill(os.getpid(), signal.SIGSTOP)
        return await failure(group.barrier)

    async def serve(line):
        port = int(restarted.address.rpartition(":")[2])
        with ringcomm.RendezvousServer(port=port, state=tmp_path / "state.db"):
            line.say()
            line.pipe.recv()

    settings = {"heartbeat_timeout": HEARTBEAT}
    with contextlib.ExitStack() as stack:
        restarted = stack.enter_context(Job(hosted=True, **settings))
        restarted.hosted, server = False, restarted.process(serve)
        server.hear()
        jobs = [restarted.ranks(2, body), stack.enter_context(Job(**settings)).ranks(2, body)]
        monkeypatch.setattr(watchdog, "process_table", lambda: str(os.getpid()))
        jobs.append(stack.enter_context(Job(**settings)).ranks(2, body))
        for is_reset, (_, busy) in zip((False, True, True), jobs, strict=True):
            busy.say(is_reset)
            busy.hear()
        server.kill()
        restarted.process(serve).hear()
        time.sleep(1.5 * HEARTBEAT)
        for ranks in jobs:
            let_go(ranks[1])
            assert hear(ranks) == [None, None]
        for ranks in jobs:
            assert_blames([ranks[0].hear()], PeerLostError, [1], f"{HEARTBEAT} s")


async def test_only_the_holder_of_a_session_s_key_can_vouch_for_it():
    with ringcomm.RendezvousServer() as server:
        async with ringcomm.connect(server.address, world_size=1) as group:
            (id, key), vouched = group._backend._member.client.session, []
            server._running[1]._watch._alive = vouched.append
            address = Address.parse(server.address, 0)
            for claim in (id, bytes(16)), (id + 1, key), (id, key):
                liveness._vouch(address, *claim, 20)
            while not vouched:
                await asyncio.sleep(0.005)
            await group.commit()
            assert vouched == [id]
