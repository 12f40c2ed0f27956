"""Runs what the command asks for, then prints and plots all that its file holds."""

import tempfile
from pathlib import Path

from joblib import cpu_count

from ..eval.tables import print_tables
from ..loading import pick_device
from . import TRAINED
from .arms import Arm
from .invariants import measure_invariants
from .plots import plot
from .protocol import compare
from .record import Record
from .settings import plan_for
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
    device = pick_device(device_name)
    plans = {task: plan_for(setting, task, text) for task in tasks if task in TRAINED}
    plans = {task: plan._replace(rates=rates or plan.rates, steps=steps or plan.steps) for task, plan in plans.items()}
    with tempfile.TemporaryDirectory() as temporary:
        record = Record(path or Path(temporary, "results.json"))
        try:
            if "speed" in tasks:  # first, while nothing else runs
                record.untrained |= {"speed": time_steps(arms, device), "kernels": time_kernels(device)}
                record.save()
            if "invariants" in tasks:
                record.untrained["invariants"] = measure_invariants(device, steps)
                record.save()
            workers = workers or (cpu_count() if device.type == "cpu" else 1)
            compare(plans, arms, seeds, record, device, workers)
        finally:
            print_tables(record.tables())
            if path and record.runs:
                plot(record.runs, path.with_suffix(".png"))
