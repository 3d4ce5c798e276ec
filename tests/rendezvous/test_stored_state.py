"""The server's state outlasts it, in SQLite and in etcd."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import sqlite3
import stat
from pathlib import Path

import pytest
from etcd3gw.client import Etcd3Client

from bench import etcd
from ringcomm import (
    AbortedError,
    ConfigurationError,
    RendezvousError,
    RendezvousServer,
    connect,
    store,
)
from ringcomm.rendezvous.agents import JobStatus
from ringcomm.rendezvous.socket_client import SocketClient
from ringcomm.rendezvous.storage import etcd as etcd_storage
from ringcomm.testing import Simulation
from ringcomm.transport.address import Address
from ringcomm.transport.handshake import Credentials
from tests.launch.processes import RINGCOMM, started
from tests.ranks import config, each

TOKEN = "a token that is never stored"


@pytest.fixture
def in_etcd():
    if not shutil.which("etcd"):
        pytest.skip("needs etcd: apt-get install etcd-server")
    with etcd.running(flags=["--heartbeat-interval=10", "--election-timeout=100"]) as members:
        yield f"etcd://{','.join(members)}/jobs/test"


@contextlib.contextmanager
def etcd_client(state):
    location, _, prefix = state.removeprefix("etcd://").partition("/")
    client = Etcd3Client(*Address.parse(location, 0))
    client.session.trust_env = False
    with client.session:
        yield client, f"/{prefix}/"


def contents(state):
    if not state.startswith("etcd:"):
        with open(state, "rb") as file:
            return file.read()
    with etcd_client(state) as (client, prefix):
        return b"".join(each["key"] + value for value, each in client.get_prefix(prefix))


def serve(state, port=0):
    return started(*RINGCOMM, "serve", "--port", port, "--state", state)


def address_of(server):
    return server.stdout.readline().decode().split()[-1]


async def jobs_outlast_their_server(state):
    settings, large = config(token=TOKEN), random.Random(0).randbytes(3 << 20)
    (port,) = etcd.free_ports(1)
    server = RendezvousServer(port=port, token=TOKEN, state=state)
    with server:
        groups = await asyncio.gather(
            *(connect(server.address, rank=r, world_size=2, config=settings) for r in (0, 1))
        )
        store = groups[0].store
        await asyncio.gather(store.set("large", large), store.add("n", 5), store.set("gone", 1))
        await store.delete("gone")
        waiting = asyncio.create_task(groups[1].store.get("later"))
        late = asyncio.ensure_future(connect(server.address, late=True, config=settings))
        await groups[0].changed()
    adding = asyncio.create_task(store.add("n"))
    assert await each(groups, lambda group: group.all_reduce(1)) == [2, 2]
    assert TOKEN.encode() not in contents(state)
    with server:
        assert (await adding, await store.get("large") == large) == (6, True)
        assert not await store.delete("gone")
        await store.set("later", "here")
        assert await waiting == "here"
        await each(groups, lambda group: group.commit())
        groups = [*await each(groups, lambda group: group.regroup(3)), await late]
        assert [group.previous_ranks for group in groups] == [[0, 1, None]] * 3
        await each(groups, lambda group: group.close())
    with server:  # the job has ended, and its store with it
        async with connect(server.address, world_size=1, config=settings) as group:
            assert await group.store.add("n") == 1
    with server:
        assert not server._running[1].state.jobs


async def test_jobs_outlast_their_server_in_a_file(tmp_path):
    await jobs_outlast_their_server(str(tmp_path / "state.db"))
    assert stat.S_IMODE((tmp_path / "state.db").stat().st_mode) == 0o600 or os.name == "nt"


async def test_jobs_outlast_their_server_in_etcd(in_etcd):
    await jobs_outlast_their_server(in_etcd)


async def test_no_acknowledged_write_is_lost_to_a_kill(tmp_path):
    (port,), sums = etcd.free_ports(1), []

    async def count(group):
        while True:
            sums.append(await group.store.add("n"))

    async def until_more():
        target = len(sums) + 20
        while len(sums) < target:
            assert not counting.done()
            await asyncio.sleep(0.002)

    with contextlib.ExitStack() as servers:
        server = servers.enter_context(serve(tmp_path / "state.db", port))
        async with connect(address_of(server), world_size=1, config=config()) as group:
            counting = asyncio.create_task(count(group))
            for _ in range(2):
                await until_more()
                server.kill()
                server = servers.enter_context(serve(tmp_path / "state.db", port))
            await until_more()
            counting.cancel()
            await asyncio.wait([counting])
    assert sums == list(range(1, len(sums) + 1))


async def test_a_state_that_has_lost_acknowledged_writes_ends_its_job(tmp_path):
    """As when a backup is put back, or the file is moved without SQLite's log."""
    (port,), state = etcd.free_ports(1), tmp_path / "state.db"
    server = RendezvousServer(port=port, state=state)
    with server:
        joins = (connect(server.address, rank=r, world_size=2, config=config()) for r in (0, 1))
        groups = await asyncio.gather(*joins)
        await groups[0].store.add("n")
    backup = state.read_bytes()
    with server:
        assert await groups[0].store.add("n") == 2
    state.write_bytes(backup)
    with server:
        with pytest.raises(RendezvousError, match="old or partial copy"):
            await groups[0].store.add("n")
        with pytest.raises(RendezvousError, match="old or partial copy"):
            await groups[1].store.get("n")
        await each(groups, lambda group: group.close())
    with server:
        async with connect(server.address, late="auto", world_size=1) as group:
            assert await group.store.add("n") == 1


def test_the_record_of_a_job_does_not_grow_with_its_failed_subgroups(monkeypatch):
    monkeypatch.setattr("ringcomm.rendezvous.job._FAILED_KEPT", 4)

    async def body(group):
        for _ in range(20):
            async with await group.new_group([0, 1]) as own:
                with contextlib.suppress(TimeoutError, AbortedError):
                    async with asyncio.timeout(None if group.rank else 0.001):
                        await asyncio.sleep(0.01 * group.rank)
                        await own.barrier()
        await group.commit()
        return len(group._backend._parts[0].state.running("default").save()["failed"])

    assert Simulation(2).run(body) == [4, 4]


async def test_a_standby_takes_over_from_a_frozen_server_which_then_decides_nothing(in_etcd):
    with serve(in_etcd) as first, contextlib.ExitStack() as stack:
        frozen = address_of(first)
        standby = stack.enter_context(RendezvousServer(state=in_etcd))
        address = f"{standby.address},{frozen}"
        async with connect(address, world_size=1, config=config()) as group:
            assert await group.store.add("n") == 1
            assert not standby._running[1].is_active
            first.send_signal(signal.SIGSTOP)
            assert await group.store.add("n") == 2  # the frozen one has this request too
            first.send_signal(signal.SIGCONT)
            while b"standing by, since" not in await asyncio.to_thread(first.stderr.readline):
                assert first.poll() is None
            assert await group.store.add("n") == 3
            stack.close()
            assert await group.store.add("n") == 4
            assert (await group.regroup()).address == address


def test_a_deposed_server_can_write_nothing_and_a_half_written_change_is_ignored(in_etcd):
    old, new = (etcd_storage.EtcdStorage(in_etcd.removeprefix("etcd://"), None) for _ in range(2))
    try:
        assert (old.acquire(), new.acquire()) == ({}, None)
        old.write({b"k": b"1"})
        transact = old._transact

        def lose_the_lease_after_a_piece(steps):
            transact(steps)
            old._cluster.ask("/lease/revoke", {"ID": old._lease})

        old._transact = lose_the_lease_after_a_piece
        with pytest.raises(RendezvousError, match="lease has expired"):
            old.write({b"k": b"2", b"large": bytes(2 << 20)})
        assert new.acquire() == {b"k": b"1"}
        for attempt in old.renew, lambda: old.write({b"k": b"3"}), lambda: old.write({}):
            with pytest.raises(RendezvousError, match="lease has expired"):
                attempt()
        new.write({b"other": b""})
        assert new.read() == {b"k": b"1", b"other": b""}
    finally:
        old.release()
        new.release()


def test_the_log_in_etcd_stays_short_and_matches_a_dict(in_etcd, monkeypatch):
    monkeypatch.setattr(etcd_storage, "_LONG_LOG", 8)
    monkeypatch.setattr(etcd_storage, "_PIECE", 700)
    rng, model = random.Random(1), {}
    storage = etcd_storage.EtcdStorage(in_etcd.removeprefix("etcd://"), None)
    with contextlib.ExitStack() as stack:
        stack.callback(storage.release)
        for _ in range(4):
            storage.release()
            assert storage.acquire() == {k: v for k, v in model.items() if v is not None}
            for _ in range(15):
                value = rng.choice([None, rng.randbytes(rng.randrange(900))])
                changes = {bytes([rng.randrange(5)]): value, b"always": b""}
                storage.write(changes)
                model |= changes
    with etcd_client(in_etcd) as (client, prefix):
        assert len(client.get_prefix(prefix)) < 30


async def test_an_etcd_of_three_outlives_the_member_in_use():
    if not shutil.which("etcd"):
        pytest.skip("needs etcd: apt-get install etcd-server")
    with (
        etcd.running(3, flags=["--heartbeat-interval=20", "--election-timeout=200"]) as members,
        RendezvousServer(state=f"etcd://{','.join(members)}/jobs") as server,
    ):
        async with connect(server.address, world_size=1, config=config()) as group:
            assert await group.store.add("n") == 1
            used = server._running[1]._keeper._storage._cluster._clients[0]
            members[f"{used.host}:{used.port}"].kill()
            assert [await group.store.add("n") for _ in range(2)] == [2, 3]
            await group.commit()


FORMAT_1 = Path(__file__).with_name("format_1")
"""What a server once wrote, which every later one must open. Never write these files again."""


async def go_on_from_format_1(state):
    """Rank 2 of generation 1 is lost, and rank 0 has not heard the answer to its request 9."""
    sessions = json.loads((FORMAT_1 / "sessions.json").read_text())
    async with RendezvousServer(state=state) as server, contextlib.AsyncExitStack() as stack:
        clients = []
        for id, key in sessions:
            client = SocketClient([Address.parse(server.address, 0)], Credentials(), 30, False)
            client.session, client._ids = [id, bytes.fromhex(key)], itertools.count(9)
            stack.push_async_callback(client.close)
            clients.append(client)
        agent, first, second = clients
        repeated = asyncio.create_task(first.request("store", verb="add", key="n", value=1))
        await asyncio.gather(*(client.open() for client in clients))
        assert await repeated == 42
        assert await second.request("store", verb="add", key="n", value=1) == 43
        value = await second.request("store", verb="get", key="cl\u00e9")
        assert store._decode(value) == {"step": 7, "name": "text"}
        vote = {"generation": 1, "context": 5, "call": 0}
        assert await first.request("vote", ranks=None, **vote) == {"agreed": False, "gone": 2}
        report = {"name": "pool", "node": 0, "shape": [1, 3], "report": [2, True, None]}
        status = JobStatus.decode(await agent.request("agent", **report))
        assert (status.started, status.running, len(status.admitted)) == (True, True, 3)
        regroup = {"generation": 1, "info": {"pid": 1}, "min_size": 2, "exclude": []}
        answers = await each([first, second], lambda client: client.request("regroup", **regroup))
        assert [(answer["generation"], answer["rank"]) for answer in answers] == [(2, 0), (2, 1)]


async def test_a_file_of_format_1_opens(tmp_path):
    await go_on_from_format_1(shutil.copy(FORMAT_1 / "state.db", tmp_path))


async def test_a_prefix_of_format_1_opens(in_etcd):
    with etcd_client(in_etcd) as (client, prefix):
        for key, value in json.loads((FORMAT_1 / "etcd.json").read_text()).items():
            client.put(prefix + key, base64.b64decode(value))
    await go_on_from_format_1(in_etcd)


async def leave_a_job_in(state):
    with RendezvousServer(state=state) as server:
        group = await connect(server.address, world_size=1)
        await group.store.set("k", "a value to damage")
    await group._exit(RuntimeError())


def assert_refused(state, reason):
    before = contents(state)
    with pytest.raises(RendezvousError, match=f"state {re.escape(state)}: .*{reason}"):
        RendezvousServer(state=state).__enter__()
    assert contents(state) == before


async def test_a_damaged_foreign_or_newer_file_is_refused_and_left_alone(tmp_path):
    await leave_a_job_in(good := tmp_path / "good.db")
    data = good.read_bytes()
    for number, (content, statement, reason) in enumerate(
        [
            (b"a letter\n" * 100, None, "not a ringcomm state"),
            (b"", "CREATE TABLE people (name)", "another program's"),
            (data, "PRAGMA user_version = 2", "a newer ringcomm"),
            (data, "DELETE FROM records WHERE instr(key, CAST('store' AS BLOB))", "damaged"),
            (data.replace(b"to damage", b"to dumage"), None, "damaged"),
            (data[: len(data) // 2], None, "damaged"),
        ]
    ):
        (path := tmp_path / f"{number}.db").write_bytes(content)
        if statement:
            with contextlib.closing(sqlite3.connect(path)) as database, database:
                database.execute(statement)
        assert_refused(str(path), reason)
    with RendezvousServer(state=good), pytest.raises(RendezvousError, match="another server"):
        RendezvousServer(state=good).__enter__()


async def test_a_damaged_foreign_or_newer_prefix_is_refused_and_left_alone(in_etcd):
    await leave_a_job_in(in_etcd)
    with etcd_client(in_etcd) as (client, prefix):
        (head,), (piece, last) = client.get(f"{prefix}head"), client.get_prefix(f"{prefix}log")[-1]
        for key, value, original, reason in [
            (last["key"], piece.replace(b"to damage", b"to dumage"), piece, "damaged"),
            (last["key"], piece[:-5], piece, "damaged"),
            (f"{prefix}head", head.replace(b'"ringcomm": 1', b'"ringcomm": 2'), head, "a newer"),
            (f"{prefix}head", b"someone else's", head, "another program's"),
        ]:
            client.put(key, value)
            assert_refused(in_etcd, reason)
            client.put(key, original)
        client.delete(f"{prefix}head")
        assert_refused(in_etcd, "another program's")


def test_places_that_cannot_hold_a_state(tmp_path):
    (closed,) = etcd.free_ports(1)
    for state, kind, words in [
        ("redis://127.0.0.1/jobs", ConfigurationError, "a file or etcd://"),
        (f"etcd://127.0.0.1:{closed}", ConfigurationError, "needs a prefix"),
        (f"etcd://127.0.0.1:{closed}/jobs", RendezvousError, f"etcd at 127.0.0.1:{closed} failed"),
        (tmp_path / "missing" / "state.db", RendezvousError, "state.db: No such file"),
    ]:
        with pytest.raises(kind, match=words):
            RendezvousServer(state=state).__enter__()
