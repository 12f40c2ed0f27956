"""Times a training step of the published character model, and on a GPU `delta`'s solver beside a fused kernel."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .....configuration_norn import NornConfig
from .....memory_delta import FLA_DEVICE, DeltaMemory, gated_delta_kernel
from .....memory_low_rank import chunked
from ...tables import Row
from ...timing import relative_error, seconds_a_call, steady_timer, take_turns
from .arms import ARMS, Arm
from .models import build
from .problems import Batch
from .settings import LANGUAGE
from .training import adamw, train_step

TIMED = ("hrr", "delta", "rotation", "unitary")
VOCABULARY = 27  # of text8
ROWS = {256: 4, 4096: 1}  # by length
GPU_ROWS = {256: 64, 4096: 4}
ROUNDS = 5  # unless they take too long


def time_steps(arms: Sequence[Arm] | None, device: torch.device) -> list[Row]:
    steps = {}
    for arm in (ARMS["transformer"], *(arms or map(ARMS.__getitem__, TIMED))):
        model = build(arm, LANGUAGE, VOCABULARY, seed=0).to(device)
        steps[arm.name] = partial(train_step, model, (arm.optimizer or adamw)(model, 1e-3))
    table = []
    for length, rows in (ROWS if device.type == "cpu" else GPU_ROWS).items():
        batch = Batch(torch.randint(VOCABULARY, (rows, length)), None)
        for step in steps.values():  # a GPU compiles kernels for each shape
            step(Batch(batch.ids[:, :64], None) if device.type == "cpu" else batch)
        timers = {name: partial(seconds_a_call, partial(step, batch), device) for name, step in steps.items()}
        times = take_turns(timers, ROUNDS)
        for name, time in times.items():
            ratio = time["seconds"] / times["transformer"]["seconds"]
            figures = {"seconds": round(time["seconds"], 4), "against_transformer": round(ratio, 2)}
            table.append({"arm": name, "tokens": length, "rows": rows, "rounds": len(time["samples"]), **figures})
    return table


def time_kernels(device: torch.device) -> list[Row]:
    """Forward and backward, as a bf16 model calls them. Empty without a GPU and flash-linear-attention."""
    if device.type != FLA_DEVICE:
        return []
    memory = DeltaMemory(NornConfig(**LANGUAGE.fields("delta")))
    paths = {"norn": partial(chunked, read_first=True), "fla": partial(gated_delta_kernel, dtype=torch.bfloat16)}

    def run(path: Callable, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
        state, retention = q.new_zeros(len(q), memory.key_width, memory.width), torch.ones_like(gate)
        reads, _ = path(memory.update(q, k, v, gate[..., None, None]), retention, state)
        return reads, *torch.autograd.grad(reads, (q, k, v, gate), v.detach())

    table = []
    for length, rows in GPU_ROWS.items():
        shape = (rows * memory.heads, length)
        inputs = (*torch.randn(3, *shape, memory.width, device=device), torch.rand(shape, device=device))
        works = {
            name: partial(run, path, *(x.clone().requires_grad_() for x in inputs)) for name, path in paths.items()
        }
        error = max(map(relative_error, works["fla"](), works["norn"](), strict=True))
        times = take_turns({name: steady_timer(work, device) for name, work in works.items()}, ROUNDS)
        seconds = {f"{name}_seconds": round(time["seconds"], 6) for name, time in times.items()}
        table.append({"tokens": length, "rows": rows, **seconds, "relative_error": round(error, 5)})
    return table
