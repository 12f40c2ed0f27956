"""The suite's tables and chart."""

from collections import Counter
from operator import sub
from pathlib import Path
from typing import Any

from ...plots import panel_grid, save_figure, values_and_ends
from ...tables import Row, Tables, accuracy, bootstrap, by_arm
from . import GROUPS

ALL = "all"


def summarise(rows: list[Row]) -> Tables:
    """The first model is the one that the others are compared with, on the questions that both have answered."""
    (first, *others), scores, pairs = list(by_arm(rows)), [], []
    for group in (*GROUPS, ALL):
        arms = by_arm(row for row in rows if group in (row["group"], ALL))
        scores += [{"group": group, "arm": arm, **_score(own)} for arm, own in arms.items()]
        for arm in others:
            if paired := _compare(arms.get(arm, []), arms.get(first, [])):
                pairs.append({"group": group, "arm": arm, **paired})
    return {"by group": scores, "against the first model": pairs}


def _score(rows: list[Row]) -> Row:
    verdicts = Counter(row["verdict"] for row in rows)
    return {
        **accuracy(rows),
        "guessing": round(sum(row["guessing"] for row in rows) / len(rows), 3),
        "unreadable": verdicts["unreadable"],
        "cut_off": verdicts["cut off"],
    }


def _compare(own: list[Row], first: list[Row]) -> Row | None:
    theirs = {row["case"]: row for row in first}
    pairs = [(row, theirs[row["case"]]) for row in own if row["case"] in theirs]
    if not pairs:
        return None
    return {
        "n": len(pairs),
        "difference": bootstrap(sub, "correct", own, first),
        "gained": sum(ours["correct"] > other["correct"] for ours, other in pairs),
        "lost": sum(ours["correct"] < other["correct"] for ours, other in pairs),
        "identical_replies": sum(ours["reply"] == other["reply"] for ours, other in pairs),
    }


def plot_reasoning(tables: Tables, path: Path) -> None:
    """Each model's accuracy and interval, over a bar for what guessing would get."""
    arms = by_arm(tables["by group"])
    fullest = {row["group"]: row for row in sorted(tables["by group"], key=lambda row: row["n"])}
    groups = [group for group in (*GROUPS, ALL) if group in fullest]
    figure, (panel,) = panel_grid(1, columns=1, width=7.5, height=1.4 + len(groups) * (0.16 + 0.09 * len(arms)))
    guessed = [100 * fullest[group]["guessing"] for group in groups]
    marks: list[Any] = [panel.barh(groups, guessed, 0.8, color="0.87")]
    for index, rows in enumerate(arms.values()):
        places = [groups.index(row["group"]) + 0.7 * ((index + 0.5) / len(arms) - 0.5) for row in rows]
        value, low, high = 100 * values_and_ends(row["accuracy"] for row in rows)
        panel.hlines(places, low, high, color=f"C{index}", linewidth=1.2)
        marks += panel.plot(value, places, "o", color=f"C{index}", markersize=4, clip_on=False)
    panel.set(xlabel="accuracy, %, with 95% intervals", xlim=(0, 100), ylim=(len(groups) - 0.5, -0.5))
    panel.axhline(len(groups) - 1.5, color="0.6", linewidth=0.6)
    panel.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(marks, ["guessing", *arms], loc="outside upper left", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_figure(figure, path, dpi=110)
