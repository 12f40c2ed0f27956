"""One run: an arm trained on a task at one learning rate from one seed, and then tested."""

import math
import random
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from ....common.devices import pick_dtype
from ....common.jobs import Checkpoint, digest
from ...tables import Row
from ...timing import now
from .arms import Arm
from .models import build, costs
from .problems import Batch, Split
from .settings import TaskPlan

WARM_UP = 0.1  # of the steps
CHECKS = 8  # on the validation set, evenly through a run
SAVE_EVERY = 60.0  # seconds
SCORED_TOKENS = 4096  # at a time
DIVERGED = 1e6  # stands for a loss that is not finite, which JSON cannot hold


class TaskRun(NamedTuple):
    task: str
    plan: TaskPlan
    arm: Arm
    rate: float
    seed: int

    @property
    def label(self) -> Row:
        """All that decides the result."""
        plan, arm = self.plan, self.arm
        optimizer = None if arm.optimizer is None else getattr(arm.optimizer, "__name__", "its own")
        return {
            "task": self.task,
            "arm": arm.name,
            "rate": self.rate,
            "seed": self.seed,
            "plan": f"{plan.task}, {plan.shape}, {plan.steps} steps of {plan.rows}, {plan.test_rows} test rows",
            "recipe": digest([arm.overrides, optimizer]),
        }


def draw(plan: TaskPlan, split: Split, rows: int, stream: object, size: int | None = None) -> Batch:
    """Every arm meets the same sequences. Each split has seeds of its own; `size` defaults to a trained one."""
    seeded = random.Random(f"{split} {stream}")
    generator = torch.Generator().manual_seed(seeded.getrandbits(32))
    return plan.task.draw(rows, size or seeded.choice(plan.task.trained_sizes), generator, split)


def adamw(model: PreTrainedModel, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), weight_decay=0.01, fused=True)


def train_step(model: PreTrainedModel, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    with _mixed_precision(model):
        if batch.answers is None:  # the model's own loss, with any auxiliary terms
            ids = batch.ids.to(model.device)
            loss = model(ids, labels=ids, use_cache=False).loss
        else:
            loss = F.cross_entropy(*_predict(model, batch))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def score(model: PreTrainedModel, plan: TaskPlan, split: Split, rows: int, size: int) -> Row:
    """The share of answers that are right, and their cross-entropy in bits."""
    ids, answers = draw(plan, split, rows, size, size)
    right, nats = [], []
    for part in torch.arange(rows).split(max(1, SCORED_TOKENS // ids.shape[1])):
        with _mixed_precision(model):
            logits, wanted = _predict(model, Batch(ids[part], None if answers is None else answers[part]))
        right.append(logits.argmax(1) == wanted)
        nats.append(F.cross_entropy(logits, wanted, reduction="none"))
    bits = (torch.cat(nats).mean() / math.log(2)).nan_to_num(DIVERGED, DIVERGED)
    return {"accuracy": round(torch.cat(right).float().mean().item(), 5), "bits": round(bits.item(), 5)}


def train(run: TaskRun, device: torch.device, folder: Path) -> Row:
    """Goes on from its checkpoint in `folder`, if it left one."""
    plan, job = run.plan, digest(run.label)
    checkpoint = Checkpoint(folder / f"{job}.safetensors", job)
    model = build(run.arm, plan.shape, plan.task.vocabulary, run.seed).to(device)
    optimizer = (run.arm.optimizer or adamw)(model, run.rate)
    warm_up = int(WARM_UP * plan.steps)
    schedule = get_cosine_with_min_lr_schedule_with_warmup(optimizer, warm_up, plan.steps, min_lr_rate=0.1)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    progress: Row = {"steps": 0, "seconds": 0.0, "cpu_seconds": 0.0, "curve": []}
    if saved := checkpoint.load():
        progress = saved["progress"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    hardest = max(plan.task.trained_sizes)  # longer sequences are for the test alone
    checks, saved_at = {-(-plan.steps * n // CHECKS) for n in range(1, CHECKS + 1)}, time.monotonic()
    for step in range(progress["steps"] + 1, plan.steps + 1):
        began, cpu_began = now(device), time.process_time()
        train_step(model, optimizer, draw(plan, "train", plan.rows, (run.seed, step)))
        schedule.step()
        progress["steps"] = step
        progress["seconds"] += now(device) - began
        progress["cpu_seconds"] += time.process_time() - cpu_began
        if step in checks:
            validation = score(model.eval(), plan, "validation", max(1, plan.test_rows // 4), hardest)
            progress["curve"].append({"sequences": step * plan.rows, **validation})
            model.train()
        if time.monotonic() - saved_at > SAVE_EVERY:
            state = {"progress": progress} | {name: part.state_dict() for name, part in parts.items()}
            checkpoint.save(tree_map_only(Tensor, Tensor.clone, state))  # tied weights share their memory
            saved_at = time.monotonic()

    counted = costs(model, draw(plan, "test", 1, 0, hardest).ids.to(device))
    model.eval()
    tests = [{"size": size, **score(model, plan, "test", plan.test_rows, size)} for size in plan.task.tested_sizes]
    checkpoint.path.unlink(missing_ok=True)
    times = {name: round(progress[name], 2) for name in ("seconds", "cpu_seconds")}
    return {**run.label, **counted, **times, "trained_size": hardest, "validation": progress["curve"], "test": tests}


def _predict(model: PreTrainedModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """Logits [answers, vocabulary], and the answers."""
    ids = batch.ids.to(model.device)
    if batch.answers is None:
        return model(ids[:, :-1], use_cache=False).logits.flatten(0, 1).float(), ids[:, 1:].flatten()
    logits = model(ids, use_cache=False, logits_to_keep=batch.answers.shape[1]).logits
    return logits.flatten(0, 1).float(), batch.answers.to(model.device).flatten()


def _mixed_precision(model: PreTrainedModel) -> AbstractContextManager:
    has_bf16 = model.device.type == "cuda" and pick_dtype("auto", model.device) == torch.bfloat16
    return torch.autocast("cuda", torch.bfloat16) if has_bf16 else nullcontext()
