"""With no token, only the processes of one user get in."""

import asyncio
import os
import socket
import sys
import types

import pytest

import ringcomm
from ringcomm import AuthenticationError, RendezvousServer
from ringcomm.support import users
from ringcomm.transport.channel import Channel
from ringcomm.transport.handshake import Credentials
from tests.processes import Job, Mode, failure, hear
from tests.ranks import config, on_ranks
from tests.transport.wiretap import data_address

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
as_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root")
NOBODY = 65534


@pytest.fixture(autouse=True)
def _load_modules_that_another_user_may_not_read():
    asyncio.run(on_ranks(2, lambda group: group.all_reduce(1)))


def as_nobody(body):
    async def run(line):
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        os.environ["HOME"] = "/nonexistent"
        return await body(line)

    return run


async def serve(line, **options):
    with RendezvousServer(**options) as server:
        line.say(server.address)
        line.pipe.recv()


async def add_up(address, size, **settings):
    async with ringcomm.connect(address, world_size=size, config=config(**settings)) as group:
        return await group.all_reduce(1)


@as_root
def test_another_user_can_neither_join_nor_pose_as_the_server():
    with Job() as job:
        theirs = job.process(as_nobody(lambda line: serve(line, insecure=True))).hear()
        refused = [
            job.process(as_nobody(lambda _: failure(add_up, job.address, 1, insecure=True))),
            job.process(lambda _: failure(add_up, theirs, 1)),
        ]
        for error in hear(refused):
            assert type(error) is AuthenticationError
            assert "different users" in str(error)


@as_root
def test_another_user_is_refused_by_a_rank():
    async def body(group, line):
        line.say(data_address(group))
        line.hear()

    async def dial(line):
        channel = await Channel.dial(address)
        return await failure(Credentials(insecure=True).introduce, channel, address.host)

    with Job(Mode("tcp", False)) as job:
        address = job.ranks(1, body)[0].hear()
        assert type(job.process(as_nobody(dial)).hear()) is AuthenticationError


@as_root
def test_a_user_with_no_home_gets_in_and_insecure_lets_users_mix():
    with Job(hosted=True) as job:
        own = job.process(as_nobody(serve)).hear()
        shared = job.process(lambda line: serve(line, insecure=True)).hear()
        ranks = [job.process(as_nobody(lambda _: add_up(own, 2))) for _ in range(2)]
        ranks.append(job.process(as_nobody(lambda _: add_up(shared, 2, insecure=True))))
        ranks.append(job.process(lambda _: add_up(shared, 2, insecure=True)))
        assert hear(ranks) == [2] * 4


@as_root
@pytest.mark.parametrize("ask", [users._ask_netlink, users._read_tables])
@pytest.mark.parametrize("ip", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_both_ways_of_asking_find_the_owner_of_a_connection_that_is_open(ask, ip):
    family = socket.AF_INET6 if ip == "::1" else socket.AF_INET
    with socket.create_server(("::1" if ip == "::1" else "127.0.0.1", 0), family=family) as server:
        dialler = socket.create_connection((ip, server.getsockname()[1]))
        os.fchown(dialler.fileno(), 4321, -1)
        with server.accept()[0] as accepted:
            ends = users._End.of(accepted.getpeername()), users._End.of(accepted.getsockname())
            with dialler:
                assert (ask(*ends), ask(*reversed(ends))) == (4321, 0)
            assert ask(*ends) is None


@on_linux
def test_elsewhere_a_private_file_holds_the_user_s_secret(monkeypatch, tmp_path):
    monkeypatch.setattr(users, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert asyncio.run(on_ranks(2, lambda group: group.all_reduce(1))) == [2, 2]
    (secret,) = tmp_path.iterdir()
    assert secret.stat().st_mode & 0o777 == 0o600
    with Job() as job:
        monkeypatch.setenv("HOME", str(other := tmp_path / "other"))
        other.mkdir()
        assert "different users" in str(asyncio.run(failure(add_up, job.address, 1)))
        (other / secret.name).chmod(0o644)
        assert "not this user's alone" in str(asyncio.run(failure(add_up, job.address, 1)))
