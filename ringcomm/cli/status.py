"""`ringcomm status`: what every rank is doing, and who holds up the others."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import click

from ringcomm.config import BackendConfig, TlsFiles
from ringcomm.errors import RendezvousError, name_ranks, printable
from ringcomm.rendezvous import diagnosis, local_status
from ringcomm.rendezvous.socket_client import SocketClient
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Message
from ringcomm.transport.handshake import Credentials

_HEARTBEAT_TIMEOUT = 10.0
_REFRESH_INTERVAL = 1.0
_MOST_STACKS = 8
_Ask = Callable[[int | None], Awaitable[list[Message]]]
"""Gets the summaries of jobs, with the stacks of one rank in each if that is given."""


@click.command("status")
@click.argument("address", envvar="RINGCOMM_ADDRESS", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON instead of tables.")
@click.option("--stacks", is_flag=True, help="Add the Python stacks of the stragglers.")
@click.option("--watch", is_flag=True, help="Ask again every second, until interrupted.")
@click.option(
    "--tls-ca",
    type=click.Path(exists=True, dir_okay=False),
    help="Use TLS, trusting the certificates in this PEM file.",
)
def command(
    address: str | None, as_json: bool, stacks: bool, watch: bool, tls_ca: str | None
) -> None:
    """Show what each rank is doing, and who holds up the rest.

    With no ADDRESS, this shows every job in which you have a rank on this machine. Otherwise it
    shows those of the rendezvous server at that host:port, whose token is read from RINGCOMM_TOKEN.
    """

    async def show(look: Callable[[], Awaitable[list[Message]]]) -> None:
        while True:
            jobs = await look()
            if watch and not as_json:
                click.clear()
            click.echo(json.dumps({"jobs": jobs}) if as_json else _render(jobs, not address))
            if not watch:
                return
            await asyncio.sleep(_REFRESH_INTERVAL)

    async def show_server(address: str) -> None:
        client = await _dial(address, tls_ca)

        async def ask(stacks_of: int | None) -> list[Message]:
            summaries = await client.request("status", stacks_of=stacks_of)
            return [each | {"address": str(client.address)} for each in summaries]

        try:
            await show(partial(_look, ask, stacks))
        finally:
            await client.close()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(show_server(address) if address else show(partial(_look_here, stacks)))


async def _dial(addresses: str, tls_ca: str | None) -> SocketClient:
    config = BackendConfig()
    tls = TlsFiles.from_environment()._replace(ca=tls_ca).load() if tls_ca else config.tls
    credentials = Credentials(config.token, tls)
    address, *others = Address.parse_all(addresses, config.tcp_port)
    try:
        return await SocketClient.dial(address, credentials, _HEARTBEAT_TIMEOUT, standbys=others)
    except OSError as error:
        why = str(error) or "timed out"
        raise RendezvousError(f"no rendezvous server answers at {address} ({why})") from None


async def _look_here(stacks: bool) -> list[Message]:
    """A job that cannot be shown gets a line on stderr, and is an error if no other can be."""
    looks = [_look(partial(local_status.ask, names), stacks) for names in local_status.find()]
    jobs, troubles = dict[object, Message](), []
    for found in await asyncio.gather(*looks, return_exceptions=True):
        if isinstance(found, RendezvousError):
            troubles.append(str(found))
        elif isinstance(found, BaseException):
            raise found
        else:  # ranks that reach one server by two addresses have each told of their job
            jobs |= {_identity(job): job for job in found}
    if troubles and not jobs:
        raise RendezvousError("\n".join(troubles))
    for trouble in troubles:
        click.echo(printable(trouble), err=True)
    return list(jobs.values())


async def _look(ask: _Ask, stacks: bool) -> list[Message]:
    jobs = {_identity(job): job for job in map(_job, await ask(None))}
    wanted = {rank for job in jobs.values() for rank in _asked_for_stacks(job)} if stacks else ()
    for rank, summaries in zip(wanted, await asyncio.gather(*map(ask, wanted)), strict=True):
        for summary in summaries:
            if (job := jobs.get(_identity(_job(summary)))) and rank in _asked_for_stacks(job):
                report = summary["ranks"][rank]["report"]
                job["ranks"][rank]["stacks"] = report and report.get("stacks")
    return list(jobs.values())


def _asked_for_stacks(job: Message) -> list[int]:
    return [] if job["generation"] is None else job["stragglers"][:_MOST_STACKS]


def _identity(job: Message) -> object:
    processes = tuple((rank["host"], rank["pid"]) for rank in job["ranks"])
    return job["address"].rpartition(":")[2], job["name"], job["generation"], processes


def _job(summary: Message) -> Message:
    started, members = summary["generation"] >= 0, summary["ranks"]
    reports = {each["rank"]: each["report"] for each in members if started and not each["fate"]}
    return {
        "name": summary["name"],
        "address": summary["address"],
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


def _render(jobs: list[Message], with_address: bool) -> str:
    return "\n\n".join("\n".join(_lines(job, with_address)) for job in jobs) or "no jobs"


def _lines(job: Message, with_address: bool) -> Iterator[str]:
    started, size = job["generation"] is not None, job["world_size"]
    stage = f"generation {job['generation']}, world size" if started else f"{len(job['ranks'])} of"
    waiting = f", {job['waiting']} waiting to join" if job["waiting"] else ""
    where = f" at {printable(job['address'])}" if with_address else ""
    yield f"job {job['name']!r}{where}: {stage} {size}{'' if started else ' have joined'}{waiting}"
    rows = [["", "RANK", "HOST", "PID", "STATE", "FOR", "OPERATION"]]
    rows += [_row(each, each["rank"] in job["stragglers"]) for each in job["ranks"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    if job["stragglers"]:
        yield f"The others are waiting for {name_ranks(job['stragglers'])}."
    for rank in job["ranks"]:
        if "stacks" in rank:
            yield from (printable(line).replace("\n", "\\n") for line in _stack_lines(rank))


def _stack_lines(rank: Message) -> Iterator[str]:
    if not rank["stacks"]:
        remedy = f"run `py-spy dump --pid {rank['pid']}` on {rank['host']}"
        yield from ("", f"rank {rank['rank']} does not answer, so {remedy}")
    for stack in rank["stacks"] or ():
        yield from ("", f"rank {rank['rank']}, {stack['name']} (most recent call last):")
        for frame in stack["frames"]:
            yield f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}'


def _row(rank: Message, straggles: bool) -> list[str]:
    seconds = rank["heartbeat_age"] if rank["state"] == "silent" else rank["seconds"]
    doing = rank["operation"] or ""
    if rank["state"] == "alive" and not doing:
        doing = f"none; the last was {rank['last_operation'] or 'to connect'}"
    cells: list[Any] = [">" if straggles else "", rank["rank"], rank["host"], rank["pid"]]
    cells += rank["state"], None if seconds is None else f"{seconds:.1f} s", doing
    return ["" if cell is None else printable(str(cell)).replace("\n", "\\n") for cell in cells]
