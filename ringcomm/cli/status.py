"""`ringcomm status`: what every rank on a server is doing, and who holds up the others."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import click

from ringcomm.config import BackendConfig, TlsFiles
from ringcomm.errors import RendezvousError, name_ranks, printable
from ringcomm.rendezvous import diagnosis
from ringcomm.rendezvous.socket_client import SocketClient
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Message
from ringcomm.transport.handshake import Credentials

_HEARTBEAT_TIMEOUT = 10.0
_REFRESH_INTERVAL = 1.0


@click.command("status")
@click.argument("address", envvar="RINGCOMM_ADDRESS")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON instead of tables.")
@click.option("--watch", is_flag=True, help="Ask again every second, until interrupted.")
@click.option(
    "--tls-ca",
    type=click.Path(exists=True, dir_okay=False),
    help="Use TLS, trusting the certificates in this PEM file.",
)
def command(address: str, as_json: bool, watch: bool, tls_ca: str | None) -> None:
    """Show what each rank is doing, and who holds up the rest.

    ADDRESS is the rendezvous server's host:port. Its token is read from RINGCOMM_TOKEN.
    """
    config = BackendConfig()
    tls = TlsFiles.from_environment()._replace(ca=tls_ca).load() if tls_ca else config.tls
    credentials = Credentials(config.token, tls)
    where = Address.parse_all(address, config.tcp_port)

    def show(jobs: list[Message]) -> None:
        if watch and not as_json:
            click.clear()
        click.echo(json.dumps({"jobs": jobs}) if as_json else _render(jobs))

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_ask(where, credentials, show, watch))


async def _ask(
    addresses: list[Address],
    credentials: Credentials,
    show: Callable[[list[Message]], None],
    watch: bool,
) -> None:
    address, *others = addresses
    try:
        client = await SocketClient.dial(address, credentials, _HEARTBEAT_TIMEOUT, standbys=others)
    except OSError as error:
        why = str(error) or "timed out"
        raise RendezvousError(f"no rendezvous server answers at {address} ({why})") from None
    try:
        while True:
            show([_job(summary) for summary in await client.request("status")])
            if not watch:
                return
            await asyncio.sleep(_REFRESH_INTERVAL)
    finally:
        await client.close()


def _job(summary: Message) -> Message:
    started, members = summary["generation"] >= 0, summary["ranks"]
    reports = {each["rank"]: each["report"] for each in members if started and not each["fate"]}
    return {
        "name": summary["name"],
        "generation": summary["generation"] if started else None,
        "world_size": summary["world_size"],
        "waiting": summary["waiting"],
        "stragglers": diagnosis.stragglers(reports) if started else summary["missing"],
        "ranks": [_rank(each, started) for each in members],
    }


def _rank(member: Message, started: bool) -> Message:
    report = member["report"] or {}
    state = "joining" if not started else "alive" if report else "silent"
    return {
        "rank": member["rank"],
        "host": member["hostname"],
        "pid": member["pid"],
        "state": member["fate"] or state,
        "heartbeat_age": None if member["fate"] else round(member["silence"], 1),
        "operation": report.get("doing"),
        "seconds": report.get("seconds"),
        "last_operation": report.get("last"),
    }


def _render(jobs: list[Message]) -> str:
    return "\n\n".join("\n".join(_lines(job)) for job in jobs) or "no jobs"


def _lines(job: Message) -> Iterator[str]:
    started, size = job["generation"] is not None, job["world_size"]
    stage = f"generation {job['generation']}, world size" if started else f"{len(job['ranks'])} of"
    waiting = f", {job['waiting']} waiting to join" if job["waiting"] else ""
    yield f"job {job['name']!r}: {stage} {size}{'' if started else ' have joined'}{waiting}"
    rows = [["", "RANK", "HOST", "PID", "STATE", "FOR", "OPERATION"]]
    rows += [_row(each, each["rank"] in job["stragglers"]) for each in job["ranks"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    if job["stragglers"]:
        yield f"The others are waiting for {name_ranks(job['stragglers'])}."


def _row(rank: Message, straggles: bool) -> list[str]:
    seconds = rank["heartbeat_age"] if rank["state"] == "silent" else rank["seconds"]
    doing = rank["operation"] or ""
    if rank["state"] == "alive" and not doing:
        doing = f"none; the last was {rank['last_operation'] or 'to connect'}"
    cells: list[Any] = [">" if straggles else "", rank["rank"], rank["host"], rank["pid"]]
    cells += rank["state"], None if seconds is None else f"{seconds:.1f} s", doing
    return ["" if cell is None else printable(str(cell)).replace("\n", "\\n") for cell in cells]
