"""The fair protocol: every arm tries the same learning rates on one seed, then runs the other seeds at its best."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from joblib import Parallel, delayed

from ...record import note
from .arms import ARMS, Arm
from .models import matched_mlp_width
from .record import Record
from .settings import TaskPlan
from .summary import best_rate
from .training import TaskRun, train


def compare(
    plans: Mapping[str, TaskPlan],
    arms: Sequence[Arm] | None,
    seeds: int,
    record: Record,
    device: torch.device,
    workers: int = 1,
) -> None:
    """Adds what `record` lacks. With `arms` None, each task takes those of its plan."""
    contests = [(task, plan, arm) for task, plan in plans.items() for arm in arms or map(ARMS.__getitem__, plan.arms)]
    for _, plan, arm in contests:
        matched_mlp_width(arm, plan.shape, plan.task.vocabulary)  # refuses an arm now, not hours in

    def at_best_rate(task: str, plan: TaskPlan, arm: Arm) -> list[TaskRun]:
        rate = best_rate([run for run in record.runs if (run["task"], run["arm"]) == (task, arm.name)])
        return [TaskRun(task, plan, arm, rate, seed) for seed in range(1, seeds)]

    search = [TaskRun(task, plan, arm, rate, 0) for task, plan, arm in contests for rate in plan.rates]
    _train_all("search", search, record, device, workers)
    _train_all("seeds", [run for contest in contests for run in at_best_rate(*contest)], record, device, workers)


def _train_all(stage: str, runs: list[TaskRun], record: Record, device: torch.device, workers: int) -> None:
    if not (runs := record.lacking(runs)):
        return
    record.checkpoints.mkdir(exist_ok=True)
    parallel = Parallel(min(workers, len(runs)), return_as="generator_unordered", batch_size=1)
    for count, result in enumerate(parallel(delayed(train)(run, device, record.checkpoints) for run in runs), 1):
        record.add(result)
        last = result["validation"][-1]
        note(
            f"{stage} {count}/{len(runs)}: {result['task']}, {result['arm']}, rate {result['rate']:g}, "
            f"seed {result['seed']}: validation accuracy {last['accuracy']:.3f}, {last['bits']:.3f} bits"
        )
    with suppress(OSError):  # it still holds the checkpoints of other, interrupted runs
        record.checkpoints.rmdir()
