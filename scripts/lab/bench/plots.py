"""Draws the timings against length, on logarithmic axes. One length alone makes no plot."""

from collections.abc import Sequence
from pathlib import Path

from ..plots import panel_grid, save_figure
from ..tables import Row
from .model import seconds_by_length

Curves = dict[str, dict[int, float]]


def _draw(panels: dict[str, Curves], unit: str, path: Path) -> None:
    panels = {title: curves for title, curves in panels.items() if any(len(c) > 1 for c in curves.values())}
    if not panels:
        return
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    figure, grid = panel_grid(len(panels), columns=2, width=5.5, height=4)
    for panel, (title, curves) in zip(grid, panels.items(), strict=True):
        panel.set(title=title, xlabel="tokens", ylabel=unit, yscale="log")
        panel.set_xscale("log", base=2)
        for name, curve in curves.items():
            panel.plot(list(curve), list(curve.values()), marker="o", color=f"C{names.index(name)}", label=name)
        panel.legend(fontsize="small")
    save_figure(figure, path)


def plot_kernel(rows: Sequence[Row], path: Path) -> None:
    panels: dict[str, Curves] = {}
    for row in rows:
        if row["measure"].startswith("forward"):
            curves = panels.setdefault(f"{row['form']}, batch {row['batch']}, {row['measure']}", {})
            for name, time in row.get("times", {}).items():
                curves.setdefault(name, {})[row["length"]] = time["seconds"] * 1e3
    _draw(panels, "milliseconds", path)


def plot_model(rows: Sequence[Row], path: Path) -> None:
    panels = {
        measure: {
            name: {length: (length if measure == "prefill" else 1) / seconds for length, seconds in curve.items()}
            for name, curve in seconds_by_length(rows, measure).items()
        }
        for measure in ("prefill", "decode")
    }
    _draw(panels, "tokens a second", path)
