"""The fair protocol: every arm tries the same learning rates on one seed, then runs the other seeds at its best."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ...results import note
from ...tables import Tables
from .arms import ARMS, Arm
from .models import matched_mlp_width
from .results import TaskResults, open_task_results
from .settings import TaskPlan
from .summary import best_rate
from .training import TaskRun, train


def compare_memories(
    plans: Mapping[str, TaskPlan],
    arms: Sequence[Arm] | None = None,
    *,
    seeds: int = 3,
    path: str | Path | None = None,
    device: str | torch.device = "cpu",
    workers: int = 1,
) -> Tables:
    """Trains each arm on each task, and returns a table for each. Runs that the file `path` holds are not repeated."""
    with open_task_results(Path(path) if path else None) as results:
        compare(plans, arms, seeds, results, torch.device(device), workers)
        return results.tables()


def compare(
    plans: Mapping[str, TaskPlan],
    arms: Sequence[Arm] | None,
    seeds: int,
    results: TaskResults,
    device: torch.device,
    workers: int = 1,
) -> None:
    """Adds what `results` lacks. With `arms` None, each task takes those of its plan."""
    contests = [(task, plan, arm) for task, plan in plans.items() for arm in arms or map(ARMS.__getitem__, plan.arms)]
    for _, plan, arm in contests:
        matched_mlp_width(arm, plan.shape, plan.task.vocabulary)  # refuses an arm now, not hours in

    def at_best_rate(task: str, plan: TaskPlan, arm: Arm) -> list[TaskRun]:
        rate = best_rate([run for run in results.runs if (run["task"], run["arm"]) == (task, arm.name)])
        return [TaskRun(task, plan, arm, rate, seed) for seed in range(1, seeds)]

    search = [TaskRun(task, plan, arm, rate, 0) for task, plan, arm in contests for rate in plan.rates]
    _train_all("search", search, results, device, workers)
    _train_all("seeds", [run for contest in contests for run in at_best_rate(*contest)], results, device, workers)


def _train_all(stage: str, runs: list[TaskRun], results: TaskResults, device: torch.device, workers: int) -> None:
    from joblib import Parallel, delayed  # an extra, which `from norn import *` must not need

    if not (runs := results.lacking(runs)):
        return
    results.file.scratch.mkdir(exist_ok=True)
    parallel = Parallel(min(workers, len(runs)), return_as="generator_unordered", batch_size=1)
    for count, finished in enumerate(parallel(delayed(train)(run, device, results.file.scratch) for run in runs), 1):
        results.add(finished)
        last = finished["validation"][-1]
        note(
            f"{stage} {count}/{len(runs)}: {finished['task']}, {finished['arm']}, rate {finished['rate']:g}, "
            f"seed {finished['seed']}: validation accuracy {last['accuracy']:.3f}, {last['bits']:.3f} bits"
        )
    with suppress(OSError):  # it still holds the checkpoints of other, interrupted runs
        results.file.scratch.rmdir()
