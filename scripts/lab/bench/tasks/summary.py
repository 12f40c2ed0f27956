"""Turns runs into one table a task. An arm's row comes from the rate that did best on the validation set."""

import math
from statistics import median

from ...tables import Row, Tables, by_arm, grouped, median_and_range
from .arms import ARMS

SOLVED = 0.9
LEARNED = 0.2  # below this, the share of its accuracy that an arm keeps is a ratio of two guesses
COSTS = ("parameters", "flops_a_token", "activation_bytes_a_token", "state_bytes", "memory_floats")
TIMES = ("seconds", "cpu_seconds")


def best_rate(runs: list[Row]) -> float:
    """Of one arm's runs on one task, by the measure that is reported. Only the first seed tries every rate."""

    def badness(run: Row) -> tuple[float, ...]:
        last = run["validation"][-1]
        return 0 if run["task"] == "characters" else -last["accuracy"], last["bits"], run["rate"]

    return min((run for run in runs if run["seed"] == 0), key=badness)["rate"]


def summarise(runs: list[Row]) -> Tables:
    order = {name: place for place, name in enumerate(ARMS)}
    return {
        key["task"]: sorted(map(_row, by_arm(rows).values()), key=lambda row: order.get(row["arm"], len(order)))
        for key, rows in grouped(runs, "task")
    }


def with_costs_apart(tables: Tables) -> Tables:
    """Two tables a task, which a terminal has room for."""
    apart = {}
    for task, rows in tables.items():
        apart[task] = [{name: row[name] for name in row if name not in COSTS + TIMES} for row in rows]
        apart[f"{task}: costs"] = [{name: row[name] for name in ("arm", *COSTS, *TIMES)} for row in rows]
    return apart


def _row(runs: list[Row]) -> Row:
    rate = best_rate(runs)
    seeds = sorted((run for run in runs if run["rate"] == rate), key=lambda run: run["seed"])
    first = seeds[0]
    row = {"arm": first["arm"], "rate": rate, "rates_tried": len({run["rate"] for run in runs}), "seeds": len(seeds)}
    tests = [{test["size"]: test for test in run["test"]} for run in seeds]
    trained, longest = first["trained_size"], max(tests[0])
    if first["task"] == "characters":
        row["bits"] = median_and_range([test[trained]["bits"] for test in tests])
    else:
        accuracies = [test[trained]["accuracy"] for test in tests]
        row["accuracy"] = median_and_range(accuracies)
        row["solve_rate"] = round(sum(accuracy > SOLVED for accuracy in accuracies) / len(seeds), 2)
        needed = median(map(_sequences_to_solve, seeds))
        row["sequences_to_solve"] = round(needed) if needed < math.inf else None
    if len(tests[0]) > 1:
        row |= {f"at_{size}": round(median(test[size]["accuracy"] for test in tests), 4) for size in tests[0]}
    if longest > trained and row["accuracy"]["value"] > LEARNED:
        row["kept"] = median_and_range(
            [test[longest]["accuracy"] / max(test[trained]["accuracy"], 1e-9) for test in tests]
        )
    times = {name: round(median(run[name] for run in seeds), 1) for name in TIMES}
    return row | {name: first[name] for name in COSTS} | times


def _sequences_to_solve(run: Row) -> float:
    return next((check["sequences"] for check in run["validation"] if check["accuracy"] > SOLVED), math.inf)
