"""Draws the timings against length, on logarithmic axes."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .model import Row, seconds_by_length

Curves = dict[str, dict[int, float]]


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
    figure.savefig(path, dpi=100)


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
