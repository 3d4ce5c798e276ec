"""The README's plot: each library's all-reduce speed as a multiple of Open MPI's."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bench.pool import LIBRARIES, REPOSITORY
from bench.report import Row
from ringcomm.cli.benchmark.units import format_size

PATH = REPOSITORY / "docs" / "benchmark.png"
_PEER = "mpi-shm"
_STYLES = {
    "ringcomm-empty": {"color": "#0072b2", "marker": "o", "linestyle": "--", "mfc": "white"},
    "ringcomm": {"color": "#0072b2", "marker": "o", "linewidth": 2.6, "zorder": 3},
    _PEER: {"color": "#e69f00", "marker": "s", "linewidth": 2},
    "gloo": {"color": "#666666", "marker": "^"},
}


def draw(rows: list[Row]) -> None:
    """Draw the all-reduce of the fewest ranks that were measured beside Open MPI."""
    rows = [row for row in rows if row["collective"] == "all_reduce" and _PEER in row["seconds"]]
    if not rows:
        return
    ranks = min(row["ranks"] for row in rows)
    rows = [row for row in rows if row["ranks"] == ranks]
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for library, style in _STYLES.items():
        speeds = {
            position: row["seconds"][_PEER] / row["seconds"][library]
            for position, row in enumerate(rows)
            if library in row["seconds"]
        }
        if speeds:
            axes.plot(list(speeds), list(speeds.values()), label=LIBRARIES[library], **style)
    _label(axes, rows)
    title = f"float32 all-reduce, {ranks} ranks on one host, median call (higher is better)"
    axes.set_title(title, fontweight="bold")
    figure.legend(loc="outside lower center", ncols=len(_STYLES), frameon=False, fontsize=9)
    figure.savefig(PATH, dpi=120)


def _label(axes: Axes, rows: list[Row]) -> None:
    axes.set_xticks(range(len(rows)), [format_size(row["bytes"]) for row in rows])
    axes.margins(x=0.08)
    axes.set_ylabel("times faster than Open MPI")
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
