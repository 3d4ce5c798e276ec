"""Only those who hold the token get in, and nobody else can learn it. TLS hides the rest."""

import asyncio
import base64
import contextlib
import ctypes
import logging
import shutil
import signal
import ssl
import subprocess
import sys

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import ringcomm
from ringcomm import AuthenticationError, ConfigurationError, RendezvousServer, Tls
from ringcomm.cli import main
from ringcomm.testing import local_groups
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Channel
from ringcomm.transport.handshake import Credentials
from tests.processes import Job, Mode, failure
from tests.ranks import config, each, on_ranks
from tests.transport.wiretap import data_address, stranger, tap, until_dropped

TOKEN = "correct horse battery staple"
PLAIN = b"these bytes are the payload"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Self-signed, for 127.0.0.1: the job's, and one that the job does not trust."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    paths = [tmp_path_factory.mktemp("tls") / "both.pem" for _ in range(2)]
    for path in paths:
        words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        words += " -subj /CN=ringcomm -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
        path.write_bytes(subprocess.run(words.split(), check=True, capture_output=True).stdout)
    return paths


def tls_of(own, trusted=None):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(own)
    return Tls(server, ssl.create_default_context(cafile=trusted or own))


async def recorded_job(**settings):
    """The bytes of two ranks' control connections, and of the data connection between them."""
    settings = config(backend="tcp", token=TOKEN, **settings)
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(RendezvousServer(token=TOKEN, tls=settings.tls))
        address, control = await stack.enter_async_context(tap(Address.parse(server.address, 0)))
        joins = [
            ringcomm.connect(str(address), rank=r, world_size=2, config=settings) for r in (0, 1)
        ]
        a, b = await asyncio.gather(*joins)
        detour, data = await stack.enter_async_context(tap(data_address(b)))
        contacts = a._generation._dialler._contacts
        contacts[1] = contacts[1]._replace(port=detour.port)
        await a.store.set("k", PLAIN)
        await a.send_object(PLAIN, 1)
        await b.store.get("k")
        while not b._open.peers[0].links:  # or its receive would dial, around the tap
            await asyncio.sleep(0.005)
        assert await b.recv_object(0) == PLAIN
        shown = [repr(each) for each in (a, a.config, server, a._backend._member._credentials)]
        await asyncio.gather(a.close(), b.close())
    return control, data, shown


async def test_the_token_is_not_on_the_wire_in_the_log_or_in_a_repr(caplog):
    caplog.set_level(logging.DEBUG)
    control, data, shown = await recorded_job()
    assert all(any(PLAIN in way for way in ways) for ways in (control, data))
    everything = b"".join([*control, *data, caplog.text.encode(), *map(str.encode, shown)])
    secret = TOKEN.encode()
    for spelling in (secret, secret.hex().encode(), base64.b64encode(secret)[:-4]):
        assert spelling not in everything


async def test_tls_hides_control_and_data(certificates):
    control, data, _ = await recorded_job(tls=tls_of(certificates[0]))
    assert (len(control), len(data)) == (4, 2)
    assert not any(PLAIN in way for way in control + data)


@pytest.mark.both_loops
@pytest.mark.parametrize("streams", [1, 2])
async def test_arrays_of_every_size_cross_tls(certificates, streams):
    async def body(group):
        for count in (0, 1, 2040, 2049, 9000, 1_500_000):
            x = await group.all_reduce(np.arange(count) * (group.rank + 1))
            assert np.array_equal(x, np.arange(count) * 6)

    tls, parameters = tls_of(certificates[0]), {"tcp_streams": streams, "tcp_buffer_size": 1000}
    await on_ranks(3, body, backend="tcp", tls=tls, token=TOKEN, parameters=parameters)


async def test_tls_refuses_an_unknown_certificate_and_a_plain_end(certificates):
    with RendezvousServer(tls=tls_of(certificates[0])) as server:
        for tls, why in [(tls_of(*certificates), "CERTIFICATE_VERIFY"), (None, "only one end")]:
            with pytest.raises(AuthenticationError, match=why):
                await ringcomm.connect(server.address, world_size=1, config=config(tls=tls))
        arguments = ["status", server.address, "--tls-ca", str(certificates[0])]
        assert (await asyncio.to_thread(CliRunner().invoke, main, arguments)).output == "no jobs\n"


@pytest.mark.parametrize(("theirs", "mine"), [(TOKEN, "wrong"), (TOKEN, None), (None, TOKEN)])
async def test_the_server_refuses_another_token(theirs, mine, caplog):
    caplog.set_level(logging.DEBUG)
    with RendezvousServer(token=theirs) as server, pytest.raises(AuthenticationError) as caught:
        await ringcomm.connect(server.address, world_size=1, config=config(token=mine))
    assert TOKEN not in str(caught.value) + caplog.text


async def test_a_rank_refuses_another_token_and_an_old_generations_seal():
    async def call(group, token, nonce):
        channel = await Channel.dial(data_address(group), lambda _: None)
        with contextlib.closing(channel):
            await Credentials(token).introduce(channel, "127.0.0.1")
            await channel.send({"nonce": nonce, "from": 0, "to": 1, "stream": 0})
            return await channel.receive()

    async with local_groups(2, config=config(backend="tcp", token=TOKEN)) as groups:
        old_seal = groups[1]._generation._dialler._nonce
        groups = await each(groups, lambda group: group.regroup())
        nonce = groups[1]._generation._dialler._nonce
        with pytest.raises(AuthenticationError):
            await call(groups[1], "wrong", nonce)
        with pytest.raises(ConnectionError):
            await call(groups[1], TOKEN, old_seal)
        await each(groups, lambda group: group.barrier())
        assert await call(groups[1], TOKEN, nonce) == {
            "answered": False
        }  # heard, but linked already


async def test_a_recorded_handshake_is_no_use_a_second_time():
    control, _, _ = await recorded_job()
    recording = next(way for way in control if b"join" in way)
    with RendezvousServer(token=TOKEN) as server:
        async with stranger(Address.parse(server.address, 0)) as (reader, writer):
            writer.write(recording[:75])  # the greeting and the proof
            assert (await until_dropped(reader))[43:] == bytes(32)


async def test_nothing_listens_beyond_loopback_by_default_or_without_a_token():
    async with local_groups(2, config=config()):
        sockets = psutil.Process().net_connections()
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"] * 3
    with pytest.raises(ConfigurationError, match="needs a token"), RendezvousServer("0.0.0.0"):
        pass
    with pytest.raises(ConfigurationError, match="needs a token"):
        await ringcomm.connect(config=config(parameters={"tcp_interface": "0.0.0.0"}))
    Credentials(TOKEN).check_may_listen("0.0.0.0")
    Credentials(insecure=True).check_may_listen("0.0.0.0")


def test_run_and_spawn_make_random_tokens_and_keep_them_off_command_lines(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""if True:
        import psutil, ringcomm, ringcomm.sync, sys

        def look(group):
            me = psutil.Process()
            lines = [" ".join(each.cmdline()) for each in (me, *me.parents()[:3])]
            assert not any(group.config.token in line for line in lines)
            return group.config.token

        if __name__ == "__main__" and sys.argv[1] == "spawn":
            print(*ringcomm.spawn(look, 1), *ringcomm.spawn(look, 1))
        elif __name__ == "__main__":
            print(look(ringcomm.sync.connect()))
    """)
    tokens = []
    for command in ([script, "spawn"], ["-m", "ringcomm", "run", "-n", "1", script, "run"]):
        output = subprocess.run([sys.executable, *command], check=True, capture_output=True).stdout
        tokens += [word for word in output.split() if len(word) >= 32]
    assert len(set(tokens)) == 3


def test_writing_to_a_lost_peer_over_tls_raises_no_sigpipe(certificates):
    async def body(group, line):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        group.barrier()
        if group.rank:
            line.hear()
        stream = group._comm.peers[1].links[0].stream

        def write_until_broken():  # inside the engine, which thus cannot see the end first
            line.say()
            line.hear()
            for _ in range(100):
                with contextlib.suppress(OSError):
                    stream.sendmsg((b"x", memoryview(b"")), (), 0)

        group._comm.execute(write_until_broken)
        return await failure(group.barrier)

    with Job(Mode("tcp", True), tls=tls_of(certificates[0])) as job:
        survivor, victim = job.ranks(2, body)
        survivor.hear()
        victim.kill()
        survivor.say()
        assert type(survivor.hear()) is ringcomm.PeerLostError


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_watchdogs_vouch_for_a_busy_rank_beneath_tls(certificates, monkeypatch):
    async def body(group, line):
        if group.rank:
            ctypes.PyDLL(None).sleep(2)  # with the GIL
        return await group.all_reduce(1)

    monkeypatch.setattr("ringcomm.rendezvous.watchdog.process_table", lambda: None)
    with Job(tls=tls_of(certificates[0]), heartbeat_timeout=1.5) as job:
        assert [rank.hear() for rank in job.ranks(2, body)] == [2, 2]
