"""`ringcomm run`: start a script as every rank of a job."""

import os
import shutil
import sys
from pathlib import Path

import click

from ringcomm.launch.agent import Agent
from ringcomm.launch.mpi import mpi_variables
from ringcomm.launch.registry_client import NodeLayout
from ringcomm.support import limits, system
from ringcomm.world import WorldInfo


def _count(_: click.Context, __: click.Parameter, text: str) -> int:
    if text in ("auto", "cpu"):
        return system.cpu_count()
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= limits.LOCAL_RANKS):
        raise click.BadParameter(f"give a number from 1 to {limits.LOCAL_RANKS}, or auto")
    return int(text)


def _seconds(_: click.Context, __: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not seconds >= 0:
        raise click.BadParameter("give a number of seconds, 0 or more")
    return seconds


def _variables(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs]
    for key, equals, _value in parts:
        if not (key and equals):
            raise click.BadParameter("write KEY=VALUE")
        if key == "RINGCOMM_TOKEN":
            raise click.BadParameter("others can read command lines: export RINGCOMM_TOKEN instead")
        if key in WorldInfo().to_env():
            raise click.BadParameter(f"the launcher sets {key}")
    return {key: value for key, _equals, value in parts}


def _spellings(name: str) -> tuple[str, str]:
    """torchrun takes hyphens or underscores."""
    return f"--{name}", f"--{name.replace('-', '_')}"


@click.command(
    "run",
    short_help="Start the ranks of a job.",
    context_settings={"allow_interspersed_args": False, "show_default": True},
)
@click.option(
    "-n",
    "-np",
    "--np",
    *_spellings("nproc-per-node"),
    "per_node",
    default="1",
    metavar="N",
    callback=_count,
    help="Ranks on this machine; auto is one for each CPU that it may use.",
)
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.option(*_spellings("no-python"), is_flag=True, help="SCRIPT is a program of any kind.")
@click.option(
    "--env", multiple=True, metavar="KEY=VALUE", callback=_variables, help="Set in every rank."
)
@click.option("--prefix/--no-prefix", default=True, help="Start each line with its rank.")
@click.option(
    *_spellings("min-ranks"),
    type=click.IntRange(1),
    metavar="M",
    help="Go on after a failure while M ranks are left. By default all are needed.",
)
@click.option(
    *_spellings("max-restarts"),
    type=click.IntRange(0),
    default=0,
    metavar="K",
    help="Replace up to K failed ranks, without restarting the living.",
)
@click.option(
    *_spellings("shutdown-timeout"),
    type=float,
    metavar="SECONDS",
    callback=_seconds,
    help="How long ranks may take to exit before they are killed."
    " By default 30 after a signal, and 5 after a rank has failed.",
)
@click.option("--nnodes", type=click.IntRange(1), default=1, help="Machines in the job.")
@click.option(*_spellings("node-rank"), type=click.IntRange(0), help="Which of them this is.")
@click.option(*_spellings("master-addr"), metavar="HOST", help="The address of node 0.")
@click.option(
    *_spellings("master-port"),
    type=click.IntRange(1, 65535),
    help="MASTER_PORT. By default a free port, or 29500 with several nodes.",
)
@click.option(
    "--rendezvous",
    metavar="ADDRESS",
    help="Use this `ringcomm serve` and host none, so that node 0 too may be lost and return.",
)
@click.option("--name", metavar="NAME", help="The job's name on that server.")
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE",
    help="Write a Chrome/Perfetto trace of every rank's calls.",
)
@click.option(
    *_spellings("replace-gloo"), is_flag=True, help="Serve torch's Gloo groups with ringcomm."
)
@click.option(*_spellings("replace-mpi"), is_flag=True, help="Stand in for mpi4py's MPI module.")
@click.option("--standalone", is_flag=True, hidden=True, expose_value=False)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    per_node: int,
    module: bool,
    no_python: bool,
    env: dict[str, str],
    prefix: bool,
    min_ranks: int | None,
    max_restarts: int,
    shutdown_timeout: float | None,
    nnodes: int,
    node_rank: int | None,
    master_addr: str | None,
    master_port: int | None,
    rendezvous: str | None,
    name: str | None,
    trace: Path | None,
    replace_gloo: bool,
    replace_mpi: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as N ranks, which form a group by calling ringcomm.connect().

    When a rank fails, the others are stopped, the first cause is shown, and its exit code becomes
    this command's. Everything after SCRIPT is passed to it.
    """
    if nnodes > 1 and (node_rank is None or not (master_addr or rendezvous)):
        raise click.UsageError("--nnodes needs --node-rank and --master-addr, or --rendezvous")
    if rendezvous and not name:
        raise click.UsageError("--rendezvous needs --name, since that server may have other jobs")
    if name and len(name) > 256:
        raise click.UsageError("--name takes at most 256 characters")
    if rendezvous and trace and nnodes > 1:
        raise click.UsageError("--trace gathers on node 0's own server, so not with --rendezvous")
    if (node_rank or 0) >= nnodes:
        raise click.UsageError(f"--node-rank must be less than --nnodes, which is {nnodes}")
    layout = NodeLayout(
        per_node, nnodes, node_rank or 0, master_addr, master_port, rendezvous, name
    )
    if layout.world_size > limits.WORLD_SIZE:
        raise click.UsageError(f"a job has at most {limits.WORLD_SIZE} ranks")
    if (min_ranks or 0) > layout.world_size:
        raise click.UsageError(f"--min-ranks is more than the job's {layout.world_size} ranks")
    program = [*_interpreter(script, module, no_python), script, *args]
    if replace_gloo:
        env["RINGCOMM_REPLACE_GLOO"] = "1"
    env |= mpi_variables(replace_mpi, env)
    os.environ.update({key: value for key, value in env.items() if key.startswith("RINGCOMM_")})
    min_ranks = min_ranks or layout.world_size
    agent = Agent(program, layout, env, min_ranks, max_restarts, prefix, trace, shutdown_timeout)
    sys.exit(agent.run())


def _interpreter(script: str, module: bool, no_python: bool) -> list[str]:
    if module and no_python:
        raise click.UsageError("--module and --no-python exclude each other")
    if no_python:
        return []
    if not module and not os.path.exists(script):
        hint = ": to run that program, add --no-python" if shutil.which(script) else ""
        raise click.UsageError(f"there is no script {script!r}{hint}")
    return [sys.executable, "-m" if module else "--"]
