"""What every plot is made with: a grid of panels, estimates with their intervals, a legend, and the file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ...files_norn import staged_file
from ..common.outputs import ANY_PLOT_MARK, check_output
from .tables import Estimate


def panel_grid(
    count: int, columns: int, width: float, height: float, legend_width: float = 0
) -> tuple[Figure, list[Any]]:
    """`count` panels, each of that width and height in inches, and at most `columns` in a row."""
    rows, columns = -(-count // columns), min(count, columns)
    figure = Figure(figsize=(width * columns + legend_width, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def values_and_ends(estimates: Iterable[Estimate]) -> np.ndarray:
    """[3, estimates]: the values, and their intervals' low and high ends. With no interval, the ends are the value."""
    return np.array([[each.get(end, each["value"]) for end in ("value", "low", "high")] for each in estimates]).T


def error_bars(estimates: Iterable[Estimate]) -> dict[str, Any]:
    """As matplotlib takes them."""
    value, low, high = values_and_ends(estimates)
    return {"y": value, "yerr": np.abs([value - low, high - value])}


def shared_legend(figure: Figure) -> None:
    """One entry for each label in any panel."""
    marks = {name: mark for panel in figure.axes for mark, name in zip(*panel.get_legend_handles_labels(), strict=True)}
    figure.legend(marks.values(), marks.keys(), loc="outside right upper", frameon=False)


def save_figure(figure: Figure, path: Path, dpi: int = 100) -> None:
    check_output(path, overwrite=True, mark=ANY_PLOT_MARK)
    with staged_file(path) as partial:
        figure.savefig(partial, dpi=dpi, metadata={"Author": "Norn"})
