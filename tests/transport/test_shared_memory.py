"""What is particular to shared memory. The conformance suite covers the rest."""

import errno
import logging
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from ringcomm import ConfigurationError, RendezvousServer
from ringcomm.support import memory, system
from ringcomm.testing import local_groups
from ringcomm.transport.shared import OUTBOX_SIZE
from tests.operations.cases import fake_hosts
from tests.ranks import config, each, on_ranks


async def transports(group):
    pieces = [np.arange(9000) + group.rank] * group.world_size
    for rank, piece in enumerate(await group.all_to_all(pieces)):
        assert np.array_equal(piece, np.arange(9000) + rank)
    return [group.transport_to(rank) for rank in range(group.world_size) if rank != group.rank]


def outboxes(pid="self"):
    paths = Path(f"/proc/{pid}/fd").iterdir()
    return [path for path in paths if "memfd:ringcomm" in os.path.realpath(path)]


async def test_auto_uses_it_within_a_host_and_tcp_between(monkeypatch, caplog):
    fake_hosts(monkeypatch, "aab")
    with caplog.at_level(logging.INFO):
        assert await on_ranks(3, transports) == [["shm", "tcp"], ["shm", "tcp"], ["tcp", "tcp"]]
    assert "is on another host" in caplog.text
    with pytest.raises(ConfigurationError, match="different hosts"):
        await on_ranks(3, transports, backend="cpu")


@pytest.mark.parametrize(
    ("hosts", "backend", "counts"),
    [
        ("a/1 a/2 a/3 a/4", "auto", range(1, 5)),  # at most one a rank, for six connections
        ("a/1 a/2 a/3 a/4", "tcp", [0]),
        ("a/1 b/1 ab/2 c", "auto", [0]),
    ],
)
async def test_containers_on_one_machine_warn_once(monkeypatch, caplog, hosts, backend, counts):
    fake_hosts(monkeypatch, hosts.split())
    assert await on_ranks(4, transports, backend=backend) == [["tcp"] * 3] * 4
    warned = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert len(warned) in counts
    assert all("in another network namespace" in text for text in warned)


def test_it_works_on_a_python_without_memfd_create_such_as_condas():
    script = (
        "import os; vars(os).pop('memfd_create', None); import ringcomm.support.memory as memory;"
        "print(len(memory.create_shared_memory(4096).read()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "4096\n"


async def test_without_room_for_it_auto_says_so_and_cpu_raises(monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with caplog.at_level(logging.WARNING):
        assert await on_ranks(2, transports) == [["tcp"], ["tcp"]]
    assert "No space left" in caplog.text
    with pytest.raises(ConfigurationError, match="No space left"):
        await on_ranks(2, transports, backend="cpu")


@pytest.mark.parametrize("size", [0, 1, 1 << 19, (1 << 19) + 1, 1 << 20, (3 << 20) - 1])
def test_a_copy_in_pieces_fills_its_target_and_nothing_more(size):
    source = np.random.default_rng(size).integers(1, 256, size, np.uint8)
    room = np.zeros(size + 2, np.uint8)
    memory.copy_bytes(room[1:-1].data, source.data)
    assert np.array_equal(room, np.pad(source, 1))
    with pytest.raises(ValueError, match="different structures"):
        memory.copy_bytes(room.data, source.data)


async def test_a_late_reader_is_not_overwritten_and_holds_up_nobody():
    async with local_groups(3, config=config(backend="cpu")) as (a, late, c):
        await each([a, late, c], transports)
        others = (await each([a, late, c], lambda group: group.new_group([0, 2])))[::2]
        x = np.arange(40_000)
        with late._generation.engine.progress.lock:  # so it reads nothing
            for _ in range(3):
                await a.send(x, 1)
                x += 1
            for total in await each(others, lambda g: g.all_reduce(np.arange(3_000_000))):
                assert np.array_equal(total, 2 * np.arange(3_000_000))
        for n in range(3):
            assert np.array_equal(await late.recv(0), np.arange(40_000) + n)


async def test_each_rank_has_one_private_outbox_of_fixed_size():
    async with local_groups(6, config=config(backend="cpu")) as groups:
        await each(groups, lambda group: group.all_to_all(np.ones((6, 300_000))))
        found = {info.st_ino: info for info in map(os.stat, outboxes())}.values()
        assert [(each.st_size, stat.S_IMODE(each.st_mode)) for each in found] == [
            (OUTBOX_SIZE, 0o600)
        ] * 6


async def test_it_is_not_handed_to_another_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    monkeypatch.setattr(system, "send_descriptors", lambda *_: pytest.fail("it was handed over"))
    assert await on_ranks(2, transports, timeout=5, token="shared") == [["tcp"], ["tcp"]]


RANK = """
import sys, time, numpy, ringcomm.sync
group = ringcomm.sync.connect(sys.argv[1], world_size=2, config="cpu")
print(group.all_reduce(numpy.ones(500_000)).sum(), flush=True)
time.sleep(60)
"""


def test_nothing_is_left_after_sigkill(tmp_path):
    with RendezvousServer() as server:
        command, env = [sys.executable, "-c", RANK, server.address], {"TMPDIR": str(tmp_path)}
        ranks = [
            subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) for _ in "ab"
        ]
        try:
            assert [rank.stdout.readline() for rank in ranks] == [b"1000000.0\n"] * 2
            assert all(outboxes(rank.pid) for rank in ranks)
            for rank in ranks:
                maps = Path(f"/proc/{rank.pid}/maps").read_text()
                assert "/dev/shm" not in maps
                assert "SYSV" not in maps
                assert {path.stat().st_nlink for path in outboxes(rank.pid)} == {0}
                names = [each.laddr for each in psutil.Process(rank.pid).net_connections("unix")]
                assert not any(map(os.path.exists, filter(None, names)))
        finally:
            for rank in ranks:
                rank.kill()
                rank.communicate()
    assert not list(tmp_path.iterdir())
