"""ringcomm between hosts with links of limited speed. Needs root, to make the hosts."""

import click

from bench import report, tasks
from bench.interleave import Budget, Contender, time_all
from bench.namespaces import GBIT, MBIT, available, network
from bench.pool import start_pool
from bench.report import Row, Target
from ringcomm.cli.benchmark.units import bus_factor, format_time
from ringcomm.support.limits import MIB

HOSTS, SIZE = 4, 16 * MIB
COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "reduce")


def _beside_gloo(budget: Budget, rate: int) -> dict[str, dict[str, float]]:
    with (
        network(HOSTS, rate=rate) as hosts,
        start_pool("ringcomm", hosts) as ours,
        start_pool("gloo", hosts) as gloo,
    ):
        contenders = {"ringcomm": Contender(ours), "gloo": Contender(gloo)}
        return {name: time_all(contenders, budget, name, SIZE) for name in COLLECTIVES}


def link(budget: Budget) -> Row:
    """At 1 Gbit/s the link is the limit."""
    times, rows = _beside_gloo(budget, GBIT), []
    for name, pair in times.items():
        busy = SIZE * bus_factor(name, HOSTS) * 8 / GBIT
        share, peer = (100 * busy / seconds for seconds in pair.values())
        rows.append([name, Target(90).beside(share, "%"), f"{report.number(peer)}%"])
    title = f"{HOSTS} hosts at 1 Gbit/s, 16 MiB: bus bandwidth as a share of the link"
    report.table(title, ["collective", "ringcomm (target)", "Gloo"], rows)
    return {"seconds": times}


def fast_link(budget: Budget) -> Row:
    """At 10 Gbit/s the CPU is the limit."""
    times, rows = _beside_gloo(budget, 10 * GBIT), []
    for name, pair in times.items():
        ours, peer = pair.values()
        rows.append([name, format_time(ours), format_time(peer), Target(1).beside(peer / ours)])
    headings = ["collective", "ringcomm", "Gloo", "times faster (target)"]
    report.table(f"{HOSTS} hosts at 10 Gbit/s, 16 MiB", headings, rows)
    return {"seconds": times}


def compress(budget: Budget) -> Row:
    with network(4, rate=GBIT) as hosts, start_pool("ringcomm", hosts) as pool:
        contenders = {"plain": Contender(pool), "bf16": Contender(pool, {"compress": "bf16"})}
        times = time_all(contenders, budget, "all_reduce", SIZE, bits=8)  # exact in bf16
    _show_gain("4 hosts at 1 Gbit/s, 16 MiB all-reduce: compression", times, Target(1.6))
    return {"seconds": times}


def streams(budget: Budget) -> Row:
    with (
        network(2, rate=GBIT, flow_rate=200 * MBIT) as hosts,
        start_pool("ringcomm", hosts, parameters={"tcp_streams": 1}) as one,
        start_pool("ringcomm", hosts, parameters={"tcp_streams": 4}) as four,
    ):
        times = time_all(
            {"1 stream": Contender(one), "4 streams": Contender(four)}, budget, "all_reduce", SIZE
        )
    _show_gain("2 hosts, each flow capped at 200 Mbit/s, 16 MiB all-reduce", times, Target(3))
    return {"seconds": times}


def hierarchy(budget: Budget) -> Row:
    sent = {}
    with (
        network(2, rate=GBIT) as (first, second),
        start_pool("ringcomm", [first, first, second, second]) as pool,
    ):
        contenders = {
            name: Contender(pool, {"algorithm": name}) for name in ("hierarchical", "ring")
        }
        contenders["auto"] = Contender(pool)
        times = time_all(contenders, budget, "all_reduce", SIZE)
        for name in contenders:
            before = {host: host.bytes_sent() for host in (first, second)}
            pool.ask(tasks.time_round, name=name, seconds=0)  # exactly one call
            sent[name] = max(host.bytes_sent() - count for host, count in before.items())
    report.table(
        "2 hosts of 2 ranks at 1 Gbit/s, 16 MiB all-reduce",
        ["algorithm", "time", "bytes on the link / array (1 is the least possible)"],
        ([name, format_time(times[name]), f"{sent[name] / SIZE:.2f}"] for name in contenders),
    )
    return {"seconds": times, "bytes_sent": sent}


def _show_gain(title: str, times: dict[str, float], target: Target) -> None:
    before, after = times.values()
    cells = [format_time(before), format_time(after), target.beside(before / after)]
    report.table(title, [*times, "times faster (target)"], [cells])


PARTS = {part.__name__: part for part in (link, fast_link, compress, streams, hierarchy)}


@click.command(help=__doc__)
@report.choices("--parts", PARTS)
@report.rounds(5)
@report.seconds(0.1)
@report.keep
def main(parts: list[str], rounds: int, seconds: float, keep: bool) -> None:
    if not available():
        raise click.ClickException("making hosts needs root on Linux, and iproute2")
    rows = [{"part": name, **PARTS[name](Budget(rounds, seconds))} for name in parts]
    if keep:
        report.save("network", rows, ["part"])


if __name__ == "__main__":
    main()
