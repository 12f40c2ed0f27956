"""Runs what the command asks for, then prints and plots all that its file holds."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from joblib import cpu_count

from ....common.loading import pick_device
from ...tables import Tables, print_tables
from . import TRAINED
from .arms import Arm
from .invariants import measure_invariants
from .plots import plot
from .protocol import compare
from .results import open_task_results
from .settings import TaskPlan, plan_for
from .speed import time_kernels, time_steps


@dataclass(kw_only=True)
class Comparison:
    """Which arms are trained, how often and where, and the file that their results go to."""

    arms: list[Arm] | None
    seeds: int
    workers: int | None
    device: str
    path: Path | None

    def run(self, plans: dict[str, TaskPlan], measure: Callable[[torch.device], Tables]) -> None:
        """`measure` gives the tables that need no training. It goes first, while nothing else runs."""
        device = pick_device(self.device)
        workers = self.workers or (cpu_count() if device.type == "cpu" else 1)
        with open_task_results(self.path) as results:
            try:
                if untrained := measure(device):
                    results.add(**untrained)
                compare(plans, self.arms, self.seeds, results, device, workers)
            finally:
                print_tables(results.tables())
                results.file.draw(plot, results.runs)


def run(
    comparison: Comparison,
    tasks: list[str],
    *,
    setting: str,
    rates: tuple[float, ...] | None,
    steps: int | None,
    text: list[str],
) -> None:
    def measure(device: torch.device) -> Tables:
        tables: Tables = {}
        if "speed" in tasks:
            tables |= {"speed": time_steps(comparison.arms, device), "kernels": time_kernels(device)}
        return tables | ({"invariants": measure_invariants(device, steps)} if "invariants" in tasks else {})

    plans = {task: plan_for(setting, task, text) for task in tasks if task in TRAINED}
    plans = {task: plan._replace(rates=rates or plan.rates, steps=steps or plan.steps) for task, plan in plans.items()}
    comparison.run(plans, measure)
