"""`ringcomm serve`: a rendezvous server that outlives any rank."""

import ssl
import time

import click

from ringcomm.config import DEFAULT_PORT, BackendConfig, Tls
from ringcomm.rendezvous.server import RendezvousServer
from ringcomm.support import processes

_FILE = click.Path(exists=True, dir_okay=False)


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    envvar="RINGCOMM_TCP_PORT",
    show_default=True,
    help="0 takes any free port.",
)
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without a token.")
@click.option("--tls-cert", type=_FILE, help="Encrypt, with this PEM certificate chain.")
@click.option("--tls-key", type=_FILE, help="Its private key, unless that is in the same file.")
def command(
    host: str, port: int, insecure: bool, tls_cert: str | None, tls_key: str | None
) -> None:
    """Host a rendezvous for any number of jobs.

    Prints its address, and runs until it is interrupted. Ranks must prove the token in
    RINGCOMM_TOKEN, if that is set.
    """
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert")
    config = BackendConfig(insecure=insecure or None)
    tls = _load_tls(tls_cert, tls_key) if tls_cert else None
    received: list[int] = []
    processes.raise_descriptor_limit()
    server = RendezvousServer(host, port, token=config.token, tls=tls, insecure=config.insecure)
    with processes.handling(processes.stop_signals(), received.append), server:
        click.echo(f"listening on {server.address}")
        while not received:
            time.sleep(0.1)


def _load_tls(cert: str, key: str | None) -> Tls:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key)
    except OSError as error:
        raise click.UsageError(f"cannot load a PEM certificate and its key: {error}") from None
    return Tls(server=context, client=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
