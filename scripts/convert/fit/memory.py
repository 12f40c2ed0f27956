"""Fits one memory layer to what the fixed cache has lost: the gap between the donor's stream and Norn's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....titans_hrr_layer import HRRMemory
from ...common.schedules import triangle_schedule

HALF_LIVES = (2, 16)  # of the first and the last head, in windows: the window already holds what is more recent
LEARNING_RATE = 0.07  # as a share of each tensor's typical entry
RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


def fit_memory(memory: Any, x: Tensor, gap: Tensor, weight: Tensor, fade_in: Tensor, window: int) -> float:
    """`x` and `gap` are [sequences, T, hidden]; `weight` [sequences, T, 1] says how much a token's error counts.

    Returns the share of the gap that the memory explains on sequences that it was not trained on.
    """
    device, steps = fade_in.device, 2 * len(x)
    held_out = range(len(x) - max(1, len(x) // 6), len(x))
    trained_on = range(max(1, held_out.start))

    def example(row: int) -> tuple[Tensor, Tensor, Tensor]:
        row_weight = weight[row].to(device)
        return x[row, None].to(device), fade_in * row_weight, gap[row].to(device) * row_weight

    @torch.no_grad()
    def moments(rows: range) -> list[Tensor]:
        terms = []
        for inputs, gain, target in map(example, rows):
            features = _features(memory, inputs) * gain
            terms.append((features.T @ features, features.T @ target, target.square().sum()))
        return [torch.stack(column).sum(0).cpu().double() for column in zip(*terms, strict=True)]

    if isinstance(memory, HRRMemory):
        _start_from_data(memory, x, window)
    _solve_output(memory, moments(trained_on[:8]), moments(held_out[:2]))
    groups = [
        {"params": [parameter], "lr": LEARNING_RATE * _typical_entry(parameter)} for parameter in memory.parameters()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-12)
    schedule = triangle_schedule(optimizer, warm_up=4, steps=steps + 1)
    for step in range(steps):
        inputs, gain, target = example(trained_on[step % len(trained_on)])
        with torch.enable_grad():
            (memory(inputs)[0][0] * gain - target).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return _solve_output(memory, moments(trained_on), moments(held_out))


def _typical_entry(parameter: Tensor) -> float:
    """Of a tensor that starts at zero, one that would give outputs near 1."""
    return parameter.square().mean().sqrt().item() or parameter.shape[-1] ** -0.5


def _features(memory: Any, inputs: Tensor) -> Tensor:
    seen: list[Tensor] = []
    with memory.out_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        memory(inputs)
    return seen[0]


@torch.no_grad()
def _start_from_data(memory: HRRMemory, x: Tensor, window: int) -> None:
    """Starts as a running mean of what sets this document apart from others, which gradient descent then refines."""
    device, inner = memory.v_proj.weight.device, memory.v_proj.out_features
    stretch = max(1, window // 8)
    means = torch.cat([F.avg_pool1d(F.rms_norm(row, row.shape[-1:]).T, stretch).T for row in x])
    mean = means.mean(0)
    constant = (mean / mean.square().sum()).to(device)  # constant @ x is about 1: it stands in for a bias
    variances, directions = torch.linalg.eigh((means - mean).T.cov())
    top = torch.arange(inner) % len(mean)
    values = (directions.flip(1) / variances.flip(0).clamp(min=1e-6).pow(0.25)).T[top[torch.randperm(inner)]]
    values = values.to(device) * (1 / (values @ (means - mean).T).std())

    def centred(weight: Tensor) -> Tensor:
        return weight - (weight @ mean.to(device))[:, None] * constant

    def offsets(size: float) -> Tensor:
        return size * torch.randn(inner, 1, device=device) * constant

    memory.v_proj.weight.copy_(centred(values) + offsets(0.5))
    memory.k_proj.weight.copy_(centred(memory.k_proj.weight) + offsets(0.5))
    memory.q_proj.weight.copy_(memory.k_proj.weight)
    memory.gate_proj.weight.copy_(centred(torch.randn_like(values) * len(mean) ** -0.5) + constant)
    memory.gates.weight.zero_()
    shortest, longest = map(math.log, HALF_LIVES)
    half_lives = window * torch.linspace(shortest, longest, memory.heads).exp()
    memory.gates.bias[memory.heads :] = torch.expm1(math.log(2) / half_lives).log()


@torch.no_grad()
def _solve_output(memory: Any, trained_on: list[Tensor], held_out: list[Tensor]) -> float:
    """Ridge regression for the output weights, as strongly damped as the held-out sequences ask."""

    def solve(moments: list[Tensor], ridge: float) -> Tensor:
        gram, cross, _ = moments
        return torch.linalg.solve(gram + (ridge * gram.diag().mean() + 1e-30) * torch.eye(len(gram)), cross)

    def explained(ridge: float) -> float:
        (gram, cross, total), weights = held_out, solve(trained_on, ridge)
        return ((weights * (2 * cross - gram @ weights)).sum() / (total + 1e-30)).item()

    best = max(RIDGES, key=explained)
    memory.out_proj.weight.copy_(solve([a + b for a, b in zip(trained_on, held_out, strict=True)], best).T)
    return explained(best)
