"""Draws the timings against length, on logarithmic axes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ...common.outputs import save_figure
from .model import Row, seconds_by_length

Curves = dict[str, dict[int, float]]
ENDS = ("value", "low", "high")
OVERVIEW_STYLES: dict[str, dict[str, Any]] = {
    "donor": {"label": "the donor", "color": "0.45", "marker": "s", "markersize": 4},
    "norn": {"label": "Norn", "color": "C0", "marker": "o", "markersize": 4},
    "norn compiled": {"label": "Norn, compiled", "color": "C0", "marker": "o", "markersize": 4, "linestyle": ":"},
    "window": {"label": "a window of Norn's bytes", "color": "C1", "marker": "^", "markersize": 5},
}


def _draw(panels: dict[str, Curves], unit: str, path: Path) -> None:
    panels = {title: curves for title, curves in panels.items() if curves}
    if not panels:
        return
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    lines = (len(panels) + 1) // 2
    figure = Figure(figsize=(11, 4 * lines), layout="constrained")
    for index, (title, curves) in enumerate(panels.items()):
        panel = figure.add_subplot(lines, 2, index + 1, title=title, xlabel="tokens", ylabel=unit, yscale="log")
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


def plot_overview(rows: Sequence[Row], recall: Sequence[Row], path: Path) -> None:
    """Memory, speed and recall against length, from `norn bench model`'s rows and `norn eval recall`'s totals."""
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    memory, reading, writing, recalling = figure.subplots(1, 4, sharex=True)
    prefill, decode = seconds_by_length(rows, "prefill"), seconds_by_length(rows, "decode")
    lengths = sorted({length for curve in decode.values() for length in curve})
    for name, style in OVERVIEW_STYLES.items():
        for row in rows:
            if (row["measure"], row.get("contender")) == ("largest batch", name):
                growth = [1 if name == "norn" else length / row["length"] for length in lengths]
                memory.plot(lengths, [row["bytes"]["cache_a_row"] / 1e6 * factor for factor in growth], **style)
        if name in prefill:
            reading.plot(list(prefill[name]), [length / time for length, time in prefill[name].items()], **style)
        if name in decode:
            writing.plot(list(decode[name]), [1 / time for time in decode[name].values()], **style)
        if scores := [row for row in recall if row["arm"] == name and row["length"] == row["document_length"]]:
            value, low, high = (100 * np.array([row["accuracy"][end] for row in scores]) for end in ENDS)
            recalling.errorbar(
                [row["length"] for row in scores], value, [value - low, high - value], capsize=3, **style
            )
    memory.set(title="Cache, MB", yscale="log")
    reading.set(title="Reading, tokens a second", ylim=0)
    writing.set(title="Writing, tokens a second", ylim=0)
    recalling.set(title="Planted facts recalled, %", ylim=(0, 100))
    for panel in figure.axes:
        panel.set_xscale("log", base=2)
        panel.set_xlabel("tokens read")
        panel.xaxis.set_major_formatter(lambda length, _: f"{length / 1024:g}K" if length >= 1024 else f"{length:g}")
        panel.spines[["top", "right"]].set_visible(False)
    panels = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in figure.axes)
    marks = {label: mark for panel in panels for mark, label in panel}
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=len(marks), frameon=False)
    save_figure(figure, path, dpi=110)
