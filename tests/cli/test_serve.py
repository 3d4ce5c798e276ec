import asyncio
import shutil
import signal
import socket
import ssl
import subprocess

import pytest

import ringcomm
from tests.launch.processes import RINGCOMM, finish, started

SERVE = [*RINGCOMM, "serve", "--port", 0]


def address_of(server):
    return server.stdout.readline().decode().removeprefix("listening on ").strip()


async def gather_ranks(address, **settings):
    async def rank():
        config = ringcomm.BackendConfig(timeout=20, **settings)
        async with ringcomm.connect(address, world_size=2, config=config) as group:
            return await group.all_gather_object(group.rank)

    return await asyncio.gather(rank(), rank())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_it_serves_holders_of_the_token_until_a_signal(number):
    with started(*SERVE, env={"RINGCOMM_TOKEN": "secret"}) as server:
        address = address_of(server)
        with pytest.raises(ringcomm.AuthenticationError):
            await ringcomm.connect(address, world_size=1)
        assert await gather_ranks(address, token="secret") == [[0, 1]] * 2
        server.send_signal(number)
        done = finish(server)
    assert (done.returncode, done.stdout) == (0, "")
    assert "Traceback" not in done.stderr
    assert "secret" not in done.stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_tls(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    tls = ringcomm.Tls(
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    tls.server.load_cert_chain(cert, key)
    tls.client.load_verify_locations(cert)
    with started(*SERVE, "--tls-cert", cert, "--tls-key", key) as server:
        address = address_of(server)
        assert await gather_ranks(address, tls=tls) == [[0, 1]] * 2
        with pytest.raises(ringcomm.AuthenticationError, match="TLS"):
            await ringcomm.connect(address, world_size=1)


def test_refusals():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, complaint in [
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--tls-cert", __file__], "cannot load a PEM certificate"),
            (["--tls-key", __file__], "needs --tls-cert"),
        ]:
            with started(*SERVE, *arguments) as server:
                done = finish(server)
            assert done.returncode != 0
            assert complaint in done.stderr
            assert "Traceback" not in done.stderr
