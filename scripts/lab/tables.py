"""Turns rows of measurements into tables of estimates with 95% intervals, and prints them."""

from collections.abc import Callable, Iterable, Sequence
from math import sqrt
from statistics import median
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Row = dict[str, Any]
Tables = dict[str, list[Row]]
Estimate = dict[str, float]

Z = 1.959964
RESAMPLES = 1000


def grouped(rows: Iterable[Row], *fields: str) -> list[tuple[Row, list[Row]]]:
    """Each combination of the fields' values, in order, with its rows."""
    groups: dict[tuple, list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[field] for field in fields), []).append(row)
    return [(dict(zip(fields, values, strict=True)), groups[values]) for values in sorted(groups)]


def by_arm(rows: Iterable[Row]) -> dict[str, list[Row]]:
    arms: dict[str, list[Row]] = {}
    for row in rows:
        arms.setdefault(row["arm"], []).append(row)
    return arms


def accuracy(rows: Sequence[Row]) -> Row:
    """The count, and the share correct with Wilson's interval, which holds at 0, at 1 and for few cases.

    One document's questions succeed or fail together, so the interval is widened to that from resampling documents.
    """
    n, right = len(rows), sum(row["correct"] for row in rows)
    centre, reach = right + Z * Z / 2, Z * sqrt(right * (n - right) / n + Z * Z / 4)
    low, high = (centre - reach) / (n + Z * Z), (centre + reach) / (n + Z * Z)
    if (units := _units(rows)).max() + 1 < n:
        (shares,) = _resampled_means(np.array([[row["correct"] for row in rows]], dtype=float), units)
        low, high = min(low, np.quantile(shares, 0.025)), max(high, np.quantile(shares, 0.975))
    return {"n": n, "accuracy": _estimate(right / n, low, high)}


def bootstrap(statistic: Callable[..., Any], field: str, *arms: Sequence[Row]) -> Estimate | None:
    """`statistic` of each arm's mean `field`, over the cases that all have. The arms are resampled together.

    None if there are no such cases or the statistic is not finite. With one case there is no interval.
    """
    columns = [{row["case"]: row for row in rows if field in row} for rows in arms]
    cases = [case for case in columns[0] if all(case in column for column in columns)]
    if not cases:
        return None
    values = np.array([[column[case][field] for case in cases] for column in columns], dtype=float)  # [arms, cases]
    units = _units([columns[0][case] for case in cases])
    with np.errstate(all="ignore"):
        value, resampled = statistic(*values.mean(1)), statistic(*_resampled_means(values, units))
        interval = np.quantile(resampled[~np.isnan(resampled)], (0.025, 0.975)) if np.isfinite(value) else None
    if interval is None:
        return None
    return _estimate(value, *interval) if len(cases) > 1 and np.isfinite(interval).all() else _estimate(value)


def median_and_range(values: Sequence[float]) -> Estimate:
    """For a few seeds, which are too few for an interval. One value has no range."""
    ends = {"low": min(values), "high": max(values)} if len(values) > 1 else {}
    return {name: round(value, 4) for name, value in {"value": median(values), **ends}.items()}


def _units(rows: Sequence[Row]) -> np.ndarray:
    """Numbers what is drawn as one: a row's "document", or the row itself if there are not several documents."""
    numbers: dict[str | int, int] = {}
    keys = [repr(row["document"]) if "document" in row else place for place, row in enumerate(rows)]
    units = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    return units if len(numbers) > 1 else np.arange(len(rows))


def _resampled_means(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """[arms, cases] to [arms, RESAMPLES]."""
    sizes, sums = np.bincount(units), np.array([np.bincount(units, weights=arm) for arm in values])
    draws = np.random.default_rng(0).integers(len(sizes), size=(RESAMPLES, len(sizes)))
    return sums[:, draws].sum(2) / sizes[draws].sum(1)


def _estimate(*figures: float) -> Estimate:
    return {name: round(float(x), 6) + 0.0 for name, x in zip(("value", "low", "high"), figures, strict=False)}


def print_tables(tables: Tables) -> None:
    console = Console(width=200)  # a narrow terminal wraps lines; rich would cut the figures
    for title, rows in tables.items():
        columns = list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))
        table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(Text(_cell(row.get(name))) for name in columns))
        if rows:
            console.print(table)


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['value']:.4g}" + (f" ({value['low']:.3g} to {value['high']:.3g})" if "low" in value else "")
    return "" if value is None else str(value)
