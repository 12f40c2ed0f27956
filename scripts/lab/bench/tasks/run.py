"""Runs what the command asks for, then prints and plots all that its file holds."""

import tempfile
from collections.abc import Callable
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
from .record import Record
from .settings import TaskPlan, plan_for
from .speed import time_kernels, time_steps


def run(
    setting: str,
    tasks: list[str],
    arms: list[Arm] | None,
    seeds: int,
    rates: tuple[float, ...] | None,
    steps: int | None,
    text: list[str],
    workers: int | None,
    device_name: str,
    path: Path | None,
) -> None:
    def measure(device: torch.device) -> Tables:
        tables = {"speed": time_steps(arms, device), "kernels": time_kernels(device)} if "speed" in tasks else {}
        return tables | ({"invariants": measure_invariants(device, steps)} if "invariants" in tasks else {})

    plans = {task: plan_for(setting, task, text) for task in tasks if task in TRAINED}
    plans = {task: plan._replace(rates=rates or plan.rates, steps=steps or plan.steps) for task, plan in plans.items()}
    run_plans(plans, arms, seeds, measure, workers, device_name, path)


def run_plans(
    plans: dict[str, TaskPlan],
    arms: list[Arm] | None,
    seeds: int,
    measure: Callable[[torch.device], Tables],
    workers: int | None,
    device_name: str,
    path: Path | None,
) -> None:
    """`measure` gives the tables that need no training. It goes first, while nothing else runs."""
    device = pick_device(device_name)
    with tempfile.TemporaryDirectory() as temporary:
        record = Record(path or Path(temporary, "results.json"))
        try:
            if untrained := measure(device):
                record.add(**untrained)
            compare(plans, arms, seeds, record, device, workers or (cpu_count() if device.type == "cpu" else 1))
        finally:
            print_tables(record.tables())
            if path:
                plot(record.runs, path.with_suffix(".png"))
