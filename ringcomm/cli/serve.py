"""`ringcomm serve`: a rendezvous server that outlives any rank."""

import contextlib
import logging
import time
from collections.abc import Iterator

import click

from ringcomm.config import DEFAULT_PORT, BackendConfig, TlsFiles
from ringcomm.rendezvous.server import RendezvousServer
from ringcomm.support import processes
from ringcomm.transport.address import Address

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
@click.option(
    "--state",
    metavar="FILE|URL",
    help="Keep the jobs in this SQLite file, or in etcd://HOST:PORT[,HOST:PORT...]/PREFIX.",
)
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    help="Show metrics for Prometheus on this port of --host, to anyone who reaches it.",
)
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without a token.")
@click.option("--tls-cert", type=_FILE, help="Encrypt, with this PEM certificate chain.")
@click.option("--tls-key", type=_FILE, help="Its private key, unless that is in the same file.")
def command(
    host: str,
    port: int,
    state: str | None,
    metrics_port: int | None,
    insecure: bool,
    tls_cert: str | None,
    tls_key: str | None,
) -> None:
    """Host a rendezvous for any number of jobs.

    Prints its address, logs each join, loss and regroup, and runs until it is interrupted. Ranks
    must prove the token in RINGCOMM_TOKEN, if that is set. With --state the jobs outlast it: start
    it again on the same address, or run several on one prefix in etcd and give the ranks all their
    addresses.
    """
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert")
    config = BackendConfig(insecure=insecure or None)
    files = TlsFiles.from_environment()._replace(cert=tls_cert, key=tls_key)
    tls = files.load() if tls_cert else config.tls
    received: list[int] = []
    processes.raise_descriptor_limit()
    server = RendezvousServer(
        host, port, token=config.token, tls=tls, insecure=config.insecure, state=state
    )
    with (
        processes.handling(processes.stop_signals(), received.append),
        _logging(),
        server,
        contextlib.ExitStack() as stack,
    ):
        lines = [f"listening on {server.address}"]
        if metrics_port is not None:
            lines.append(stack.enter_context(_metrics(server, metrics_port)))
        click.echo("\n".join(lines))
        while not received:
            time.sleep(0.1)


@contextlib.contextmanager
def _logging() -> Iterator[None]:
    log, handler = logging.getLogger("ringcomm"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextlib.contextmanager
def _metrics(server: RendezvousServer, port: int) -> Iterator[str]:
    """Yields a line that says where they are."""
    address = Address.parse(server.address, 0)._replace(port=port)
    try:
        from ringcomm.metrics import ServerCollector  # first, since it names the extra

        import prometheus_client  # isort: skip

        registry = prometheus_client.CollectorRegistry()
        registry.register(ServerCollector(server))
        http, thread = prometheus_client.start_http_server(port, address.host, registry)
    except (ModuleNotFoundError, OSError) as error:
        raise click.ClickException(f"cannot show metrics at {address}: {error}") from None
    with http:
        try:
            yield f"metrics at http://{address._replace(port=http.server_port)}/metrics"
        finally:
            http.shutdown()
            thread.join()
