"""One figure: recall against state, how soon it is learned, accuracy against length, and every task's result."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ...plots import error_bars, panel_grid, save_figure
from ...tables import Row
from .arms import ARMS
from .summary import summarise

MARKERS = "osD^vP*X<>"
SHARES = (-0.04, 1.04)


def plot(runs: list[Row], path: Path) -> None:
    if not (tables := summarise(runs)):
        return
    names = sorted({run["arm"] for run in runs}, key=lambda name: [*ARMS, name].index(name))
    # An ablation has its memory's colour and a marker of its own.
    families = list(dict.fromkeys(name.split("-")[0] for name in (*ARMS, *names)))
    styles: dict[str, Row] = {}
    for index, family in enumerate(families):
        members = [name for name in dict.fromkeys([*ARMS, *names]) if name.split("-")[0] == family]
        for place, name in enumerate(members):
            styles[name] = {"color": f"C{index}", "marker": MARKERS[place % len(MARKERS)], "ls": ":" if place else "-"}

    panels = [(_results, task) for task in tables if task not in ("recall", "length")]
    panels = [(_against_length, "length")] * ("length" in tables) + panels
    panels = [(_against_state, "recall"), (_learning, "recall")] * ("recall" in tables) + panels
    figure, grid = panel_grid(len(panels), columns=2, width=5, height=3.6, legend_width=2)
    for panel, (draw, task) in zip(grid, panels, strict=True):
        chosen = {(task, row["arm"], row["rate"], 0) for row in tables[task]}
        first = {run["arm"]: run for run in runs if (run["task"], run["arm"], run["rate"], run["seed"]) in chosen}
        panel.set_title(task)
        for row in tables[task]:
            draw(panel, row, first[row["arm"]], styles[row["arm"]])
        panel.grid(alpha=0.25)
    handles = [Line2D([], [], label=name, **styles[name]) for name in names]
    figure.legend(handles=handles, loc="outside right upper")  # type: ignore[call-overload]  # the stubs lack it
    save_figure(figure, path)


def _median_and_range(panel: Axes, x: Any, figures: Row, style: Row) -> None:
    panel.errorbar([x], **error_bars([figures]), markersize=7, **style)


def _against_state(panel: Axes, row: Row, run: Row, style: Row) -> None:
    _median_and_range(panel, row["state_bytes"], row["accuracy"], style)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:,.0f}")
    panel.set(xlabel="state bytes", ylabel=f"accuracy at {run['trained_size']} pairs", ylim=SHARES)


def _learning(panel: Axes, row: Row, run: Row, style: Row) -> None:
    checks = run["validation"]
    panel.plot([check["sequences"] for check in checks], [check["accuracy"] for check in checks], ms=4, **style)
    panel.set(xlabel="training sequences", ylabel="validation accuracy, first seed", ylim=SHARES)


def _against_length(panel: Axes, row: Row, run: Row, style: Row) -> None:
    sizes = [test["size"] for test in run["test"]]
    panel.plot(sizes, [row[f"at_{size}"] for size in sizes], **style)
    panel.set(xscale="log", xlabel=f"tokens; trained at {run['trained_size']}", ylabel="accuracy", ylim=SHARES)
    panel.set_xticks(sizes, map(str, sizes))
    panel.minorticks_off()


def _results(panel: Axes, row: Row, run: Row, style: Row) -> None:
    if "bits" in row:
        _median_and_range(panel, row["arm"], row["bits"], style)
        panel.set(ylabel="bits a character")
    else:
        _median_and_range(panel, row["arm"], row["accuracy"], style)
        panel.set(ylabel="accuracy", ylim=SHARES)
    panel.tick_params("x", labelrotation=20)
