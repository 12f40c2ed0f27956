"""Draws each measurement from its summary tables."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..plots import error_bars, panel_grid, save_figure, shared_legend
from ..tables import Row, Tables, by_arm
from .choices import ARMS, FINDERS, PRESSES

COLOURS = {arm: f"C{index}" for index, arm in enumerate(ARMS + PRESSES)}
COLOURS |= {arm: f"C{index}" for index, arm in enumerate(("bm25", "paragraph", "norn", "no-recall", "holograms"))}
COLOURS |= {"no-document": "0.6", "other-holograms": "C5"} | {arm: f"C{index}" for index, arm in enumerate(FINDERS)}
DEPTH_BINS = 5

_figure = partial(panel_grid, columns=3, width=4.2, height=3.4, legend_width=2)


def plot_recall(tables: Tables, path: Path) -> None:
    """A length-by-depth heat map for each arm, then accuracy by kind."""
    arms = by_arm(tables["by depth"])
    lengths = sorted({(row["length"], row["document_length"]) for row in tables["overall"]})
    names = [str(length) if length == whole else f"{length}\nof {whole}" for length, whole in lengths]
    figure, panels = _figure(len(arms) + len(lengths))
    for panel, (arm, rows) in zip(panels, arms.items(), strict=False):
        shares = np.full((DEPTH_BINS, len(lengths)), np.nan)
        for row in rows:
            y, x = round(row["depth"] * DEPTH_BINS), lengths.index((row["length"], row["document_length"]))
            shares[y, x] = share = row["accuracy"]["value"]
            count = f"{round(share * row['n'])}/{row['n']}"
            panel.text(x, y, count, ha="center", va="center", color="black" if share > 0.5 else "white")
        panel.imshow(shares, vmin=0, vmax=1, cmap="viridis", aspect="auto")
        panel.set(title=arm, xlabel="tokens read", ylabel="depth of the fact")
        panel.set_xticks(range(len(lengths)), names)
        panel.set_yticks(np.arange(DEPTH_BINS + 1) - 0.5, [f"{y / DEPTH_BINS:.0%}" for y in range(DEPTH_BINS + 1)])
    for panel, length, name in zip(panels[len(arms) :], lengths, names, strict=True):
        _bars(panel, [row for row in tables["by kind"] if (row["length"], row["document_length"]) == length], "kind")
        panel.set_title(f"{' '.join(name.split())} tokens")
    _save(figure, path)


def plot_questions(tables: Tables, path: Path) -> None:
    """For each data set, right answers against length."""
    rows = tables["answers"] or tables["found in 384 tokens"]
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    figure, panels = _figure(len(tasks))
    for panel, task in zip(panels, tasks, strict=True):
        _lines(panel, [row for row in rows if row["task"] == task], "length", "accuracy")
        panel.set(xlabel="tokens read", ylabel="share right", ylim=(0, None))
        panel.set_title(task, parse_math=False)
    _save(figure, path)


def plot_text(tables: Tables, path: Path) -> None:
    figure, (kl, perplexity) = _figure(2)
    _lines(kl, tables["by position"], "to", "kl").set(xlabel="position, up to", ylabel="KL from the donor, nats")
    _lines(perplexity, tables["by position"], "to", "perplexity").set(xlabel="position, up to", ylabel="perplexity")
    _save(figure, path)


def plot_qa(tables: Tables, path: Path) -> None:
    figure, (panel,) = _figure(1)
    _bars(panel, tables["by task"], "task")
    _save(figure, path)


def plot_short(tables: Tables, path: Path) -> None:
    plot_qa({"by task": [{**row, "task": f"{row['task']} {row['metric']}"} for row in tables["by task"]]}, path)


def plot_ruler(tables: Tables, path: Path) -> None:
    rows = [{**row, "task": f"{row['task']} {row['length']}", "accuracy": row["score"]} for row in tables["by task"]]
    plot_qa({"by task": rows}, path)


def plot_stream(tables: Tables, path: Path) -> None:
    figure, (drift, memory, recall) = _figure(3)
    stops = [{**row, "resident": {"value": row["resident_bytes"] / 1e6}} for row in tables["by position"]]
    _lines(drift, stops, "position", "perplexity").set(xlabel="tokens read", ylabel="perplexity of one passage")
    _lines(memory, stops, "position", "resident").set(xlabel="tokens read", ylabel="resident memory, MB", ylim=0)
    _lines(recall, tables["by age"], "age", "accuracy").set(xlabel="age of the fact, tokens", ylabel="recall")
    recall.set_ylim(-0.02, 1.02)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    shared_legend(figure)
    save_figure(figure, path, dpi=110)


def _lines(panel: Any, table: list[Row], x: str, field: str) -> Any:
    for arm, rows in by_arm(row for row in table if row[field]).items():
        values = error_bars(row[field] for row in rows)
        panel.errorbar([row[x] for row in rows], **values, fmt=".-", color=COLOURS[arm], label=arm)
    panel.set_xscale("log", base=2)
    return panel


def _bars(panel: Any, table: list[Row], x: str) -> None:
    groups, arms = list(dict.fromkeys(row[x] for row in table)), by_arm(table)
    width = 0.8 / len(arms)
    for index, (arm, rows) in enumerate(arms.items()):
        places = [groups.index(row[x]) - 0.4 + (index + 0.5) * width for row in rows]
        values = error_bars(row["accuracy"] for row in rows)
        panel.bar(places, values["y"], width, yerr=values["yerr"], color=COLOURS[arm], ecolor="0.4", label=arm)
    panel.set_xticks(range(len(groups)), groups, rotation=20, ha="right", parse_math=False)
    panel.set(ylabel="accuracy", ylim=(0, 1.02))
