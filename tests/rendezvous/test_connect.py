"""Meeting at the rendezvous, and leaving it."""

import asyncio
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from ringcomm import (
    ConfigurationError,
    DistributedError,
    NotInitializedError,
    ProcessGroup,
    RendezvousError,
    RendezvousServer,
    TcpBackend,
    TcpConfig,
    WorldInfo,
    connect,
)
from ringcomm.rendezvous.socket_client import SocketClient
from ringcomm.support import system
from ringcomm.transport.interface import is_mine
from tests.ranks import config


@pytest.fixture
def port():
    with system.reserved_port() as port:
        yield port


async def member(address, size, rank=None, value=1, settings=None, **options):
    """Its rank, and the sum of the members' values."""
    settings = config(**settings or {})
    async with connect(address, rank=rank, world_size=size, config=settings, **options) as group:
        return group.rank, int(await group.all_reduce(np.array(value)))


async def waiting(server, size, rank=None, **options):
    """A member's task, once the server has counted it."""
    jobs = server._running[1].state.jobs

    def count():
        return sum(len(job.members) for job in jobs.get("default", ()))

    before, task = count(), asyncio.create_task(member(server.address, size, rank, **options))
    while count() == before:
        await asyncio.sleep(0.002)
    return task


@pytest.mark.both_loops
@pytest.mark.filterwarnings("ignore:.*get_event_loop_policy:DeprecationWarning")
async def test_with_no_launcher_it_is_a_world_of_one():
    environment, policy = dict(os.environ), asyncio.get_event_loop_policy()
    group = connect()
    assert (group.rank, group.world_size) == (0, 1)
    with pytest.raises(NotInitializedError):
        await group.barrier()
    assert await group is group
    assert await group.all_gather_object("x") == ["x"]
    await group.close()
    await group.close()
    with pytest.raises(NotInitializedError):
        await group.barrier()
    assert (dict(os.environ), asyncio.get_event_loop_policy()) == (environment, policy)


async def test_ranks_may_start_before_the_server(port):
    early = asyncio.gather(*(member(f"127.0.0.1:{port}", 2, rank) for rank in range(2)))
    await asyncio.sleep(0.1)
    async with RendezvousServer(port=port):
        assert await early == [(0, 2), (1, 2)]


async def test_ranks_are_given_out_by_arrival_around_those_that_are_claimed():
    async with RendezvousServer() as server:
        with pytest.raises(NotInitializedError):
            _ = connect(server.address, world_size=4).rank
        tasks = [await waiting(server, 4, rank) for rank in (None, 1, None)]
        results = await asyncio.gather(*tasks, member(server.address, 4))
        assert results == [(rank, 4) for rank in range(4)]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
async def test_local_addresses_need_no_dns_and_take_the_configured_port(host, port, monkeypatch):
    if host == "[::1]" and not is_mine("::1"):
        pytest.skip("no IPv6 loopback")
    for name in ("getaddrinfo", "gethostbyname", "gethostbyaddr", "getfqdn"):
        monkeypatch.delattr(socket, name)
    settings = {"backend": "tcp", "tcp_port": port}
    members = (member(host, 2, rank, 1, settings, serve=rank == 1) for rank in range(2))
    assert await asyncio.gather(*members) == [(0, 2), (1, 2)]


async def test_many_jobs_share_a_server():
    async with RendezvousServer() as server:
        places = [(job, rank) for job in range(1, 5) for rank in range(job)]
        members = (member(server.address, job, rank, job, name=str(job)) for job, rank in places)
        assert await asyncio.gather(*members) == [(rank, job * job) for job, rank in places]


async def test_a_duplicate_rank_or_another_size_is_refused_and_the_job_goes_on():
    async with RendezvousServer() as server:
        first = await waiting(server, 2, 0)
        with pytest.raises(RendezvousError, match="duplicate rank 0"):
            await member(server.address, 2, 0)
        with pytest.raises(RendezvousError, match=r"world size is 3.* is 2"):
            await member(server.address, 3, 1)
        assert await asyncio.gather(first, member(server.address, 2, 1)) == [(0, 2), (1, 2)]


async def test_a_port_in_use_is_named():
    async with RendezvousServer() as server:
        port = int(server.address.rpartition(":")[2])
        with pytest.raises(RendezvousError, match=f"port {port} is already in use"):
            await member(server.address, 2, 0, serve=True)
        with pytest.raises(RendezvousError, match="already in use"):
            await RendezvousServer(port=port).__aenter__()


@pytest.mark.parametrize("embedded", [False, True])
async def test_a_join_that_times_out_lists_the_missing_ranks(embedded, port):
    async with RendezvousServer(port=0 if embedded else port):
        members = [
            member(f"127.0.0.1:{port}", 5, r, 1, {"timeout": 3}, serve=embedded and not r)
            for r in (0, 2, 3)
        ]
        for error in await asyncio.gather(*members, return_exceptions=True):
            assert isinstance(error, RendezvousError)
            assert "missing: ranks 1, 4" in str(error)


async def test_a_join_with_no_server_times_out(port):
    with pytest.raises(RendezvousError, match=f"no rendezvous server answers at 127.0.0.1:{port}"):
        await member(f"127.0.0.1:{port}", 2, 1, settings={"timeout": 0.1})


async def test_a_cancelled_join_gives_up_its_rank():
    async with RendezvousServer() as server:
        first = await waiting(server, 2, 0)
        first.cancel()
        await asyncio.wait([first])
        members = (member(server.address, 2, rank) for rank in range(2))
        assert await asyncio.gather(*members) == [(0, 2), (1, 2)]


async def test_the_host_may_finish_first(port):
    async def run(rank):
        address = f"127.0.0.1:{port}"
        async with connect(address, rank=rank, world_size=3, serve=not rank) as group:
            if rank:
                await asyncio.sleep(0.2)
                await group.store.set(str(rank), rank)
                await group.send_object(await group.store.get(str(3 - rank)), 3 - rank)
                assert await group.recv_object(3 - rank) == rank

    await asyncio.gather(*map(run, range(3)))


@pytest.mark.parametrize("how", ["embedded", "standalone", "by arrival"])
async def test_connecting_several_times_in_a_row(how, port):
    async def run(rank):
        serve, claimed = how == "embedded" and not rank, None if how == "by arrival" else rank
        return [
            (await member(f"127.0.0.1:{port}", 3, claimed, n, serve=serve))[1] for n in range(6)
        ]

    async with RendezvousServer(port=0 if how == "embedded" else port):
        assert await asyncio.gather(*map(run, range(3))) == [[0, 3, 6, 9, 12, 15]] * 3


@pytest.mark.parametrize(
    "arguments",
    [
        {"address": "127.0.0.1:1"},
        {"address": "127.0.0.1:x", "world_size": 2},
        {"address": "127.0.0.1:1", "world_size": 2, "rank": 2},
        {"world_size": 0},
        {"world_size": 2},
        {"name": ""},
    ],
)
def test_nonsense_is_refused_at_once(arguments):
    with pytest.raises(ConfigurationError):
        connect(**arguments)


@pytest.mark.parametrize("order", ["group only", "init, group", "group, init"])
async def test_the_life_of_a_backend_and_its_group(port, order):
    async def run(rank):
        backend, world = TcpBackend(TcpConfig()), WorldInfo(rank, 2, rank, 2, "127.0.0.1", port)
        await backend.cleanup()
        for _ in range(2):
            for name in ("rank", "world_size"):
                with pytest.raises(NotInitializedError):
                    getattr(backend, name)
            if order == "init, group":
                await backend.init(world)
            group = ProcessGroup(backend, world)
            assert (group.rank, group.world_size) == (rank, 2)
            if order == "group, init":
                await backend.init(world)
                await group.barrier()
            await group
            assert (backend.rank, backend.world_size) == (rank, 2)
            assert await group.all_reduce(np.array(rank + 1)) == 3
            assert group.transport_to(1 - rank) == "tcp"
            await asyncio.gather(backend.cleanup(), backend.cleanup())
            with pytest.raises(NotInitializedError):
                await group.barrier()

    await asyncio.gather(run(0), run(1))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("delay", [0, 0.05])
async def test_cleanup_during_init_makes_it_raise(port, rank, delay):
    backend = TcpBackend()
    init = asyncio.create_task(backend.init(WorldInfo(rank, 2, master_port=port)))
    await asyncio.sleep(delay)
    await backend.cleanup()
    with pytest.raises(DistributedError):
        await init


SCRIPT = """
import asyncio, numpy, ringcomm
async def main():
    group = await ringcomm.connect()
    if group.rank:
        await asyncio.sleep(0.2)
        print((await group.recv(0)).sum())
    else:
        await group.send(numpy.ones(500_000), 1)
asyncio.run(main())
"""


def test_a_script_that_never_closes_exits_cleanly(port):
    command, pipes = [sys.executable, "-Werror", "-c", SCRIPT], subprocess.PIPE
    worlds = [WorldInfo(rank, 2, master_port=port).to_env() for rank in range(2)]
    ranks = [
        subprocess.Popen(command, env=os.environ | w, stdout=pipes, stderr=pipes) for w in worlds
    ]
    assert [rank.communicate() for rank in ranks] == [(b"", b""), (b"500000.0\n", b"")]
    assert [rank.returncode for rank in ranks] == [0, 0]


async def test_joining_goes_on_if_the_server_ends_just_after_its_greeting(monkeypatch):
    dial, greeted = SocketClient.dial, []

    async def dial_and_lose_the_first(*arguments, **options):
        greeted.append(await dial(*arguments, **options))
        if len(greeted) == 1:
            greeted[0].server_gone("is gone")
        return greeted[-1]

    monkeypatch.setattr(SocketClient, "dial", dial_and_lose_the_first)
    async with RendezvousServer() as server, connect(server.address, world_size=1) as group:
        assert (group.rank, len(greeted)) == (0, 2)


@pytest.mark.parametrize("forever", [float("inf"), 1e300])
@pytest.mark.parametrize("loop", [system.new_event_loop, asyncio.SelectorEventLoop])
async def test_a_timeout_may_be_endless(forever, loop, monkeypatch):
    monkeypatch.setattr(system, "new_event_loop", loop)
    async with connect(config=config(timeout=forever, heartbeat_timeout=forever)) as group:
        assert await group.store.add("n", 2) == 2
        assert (await group.regroup()).generation == 1


def resolver(monkeypatch, answer):
    """Every name resolves to the loopback addresses that `answer()` gives, or to none."""

    def getaddrinfo(host, port, **_):
        if not (ips := answer()):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        families = [socket.AF_INET6 if ":" in ip else socket.AF_INET for ip in ips]
        return [
            (f, socket.SOCK_STREAM, 0, "", (ip, port)) for f, ip in zip(families, ips, strict=True)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs 127.0.0.2, and a backlog that drops")
async def test_every_address_of_a_name_is_tried_even_past_a_silent_one(port, monkeypatch):
    resolver(monkeypatch, lambda: ["::1", "127.0.0.2", "127.0.0.1"])
    with (
        socket.create_server(("127.0.0.2", port), backlog=0),
        socket.socket() as filler,
    ):
        filler.connect(("127.0.0.2", port))  # the backlog is now full, so further calls are dropped
        async with RendezvousServer(port=port):
            assert await member(f"master:{port}", 1) == (0, 1)


@pytest.mark.parametrize("launch_id", [None, "job"])
async def test_a_name_that_does_not_resolve_fails_long_before_the_timeout(launch_id, monkeypatch):
    resolver(monkeypatch, list)
    monkeypatch.setattr("ringcomm.transport.address._NAME_SECONDS", 0.1)
    world = WorldInfo(1, 2, master_addr="master", launch_id=launch_id)
    with pytest.raises(RendezvousError, match=r"'master' does not resolve.*Set MASTER_ADDR"):
        await ProcessGroup(config(timeout=3600), world)


@pytest.mark.parametrize("kubernetes", [False, True])
async def test_a_name_may_appear_late(kubernetes, port, monkeypatch):
    answers = [[], []]
    resolver(monkeypatch, lambda: answers.pop() if answers else ["127.0.0.1"])
    monkeypatch.setattr("ringcomm.transport.address._NAME_RETRY", 0.01)
    if kubernetes:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setattr("ringcomm.transport.address._NAME_SECONDS", 0)
    async with RendezvousServer(port=port):
        assert await member(f"master:{port}", 1) == (0, 1)


@pytest.mark.parametrize(("token", "local_size"), [(None, 1), ("secret", 2)])
async def test_localhost_stays_on_loopback_with_no_token_or_no_other_host(port, token, local_size):
    async def run(rank):
        world = WorldInfo(rank, 2, 0, local_size, "localhost", port)
        async with ProcessGroup(config(token=token), world) as group:
            await group.barrier()
            return group.address

    assert (await asyncio.gather(run(0), run(1)))[0] == f"127.0.0.1:{port}"


WRITE_AFTER_THE_END = """
import signal, socket
from ringcomm.transport.channel import Channel
from ringcomm.transport.service import ServiceLoop
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
near, far = socket.socketpair()
far.close()
async def write_as_openssl_does():
    near.send(b"x")
for write in Channel(near).send({}), write_as_openssl_does():
    print(type(ServiceLoop("test").submit(write).exception()).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere SIGPIPE goes to any thread")
def test_a_control_channel_raises_no_sigpipe():
    done = subprocess.run([sys.executable, "-c", WRITE_AFTER_THE_END], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"BrokenPipeError\n" * 2)
