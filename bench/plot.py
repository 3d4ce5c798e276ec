"""The README's plot: each library's all-reduce speed as a multiple of Gloo's."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bench.pool import LIBRARIES, REPOSITORY
from bench.report import Row
from ringcomm.cli.benchmark.units import format_size

PATH = REPOSITORY / "docs" / "benchmark.png"
_STYLES = {
    "ringcomm": {"color": "#0072b2", "marker": "o", "linewidth": 2.6, "zorder": 3},
    "ringcomm-tcp": {"color": "#0072b2", "marker": "o", "linestyle": "--", "mfc": "white"},
    "mpi-shm": {"color": "#e69f00", "marker": "s"},
    "mpi-tcp": {"color": "#e69f00", "marker": "s", "linestyle": "--", "mfc": "white"},
    "gloo": {"color": "#444444"},
}


def draw(rows: list[Row]) -> None:
    rows = [row for row in rows if row["collective"] == "all_reduce" and "gloo" in row["seconds"]]
    counts = sorted({row["ranks"] for row in rows})
    if not counts:
        return
    figure = Figure(figsize=(max(10, 3.6 * len(counts)), 4), layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for panel, count in zip(panels, counts, strict=True):
        _panel(panel, [row for row in rows if row["ranks"] == count])
        panel.set_title(f"{count} ranks", fontsize=11)
    panels[0].set_ylabel("times faster than Gloo")
    statistic = "median" if rows[0]["typical"] else "mean"
    title = f"float32 all-reduce on one host, {statistic} call (higher is better)"
    figure.suptitle(title, fontweight="bold")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(_STYLES), frameon=False)
    figure.savefig(PATH, dpi=120)


def _panel(panel: Axes, rows: list[Row]) -> None:
    for library, style in _STYLES.items():
        speedups = {
            place: row["seconds"]["gloo"] / row["seconds"][library]
            for place, row in enumerate(rows)
            if library in row["seconds"]
        }
        if speedups:
            panel.plot(list(speedups), list(speedups.values()), label=LIBRARIES[library], **style)
    panel.set_xticks(range(len(rows)), [format_size(row["bytes"]) for row in rows], fontsize=9)
    panel.margins(x=0.1)
    panel.set_yscale("log")
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter("{x:g}")
    panel.minorticks_off()
    panel.grid(axis="y", color="#e5e5e5")
    panel.spines[["top", "right"]].set_visible(False)
