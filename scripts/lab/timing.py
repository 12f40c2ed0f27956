"""Timings drift, so rivals take turns, and each figure is the median of its turns."""

import time
from collections.abc import Callable, Hashable, Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor

PATIENCE = 15.0  # seconds, after which a slow measurement takes no round past its second


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def seconds_a_call(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    start = now(device)
    for _ in range(calls):
        work()
    return (now(device) - start) / calls


def steady_timer(work: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Times `work`, which has been warmed up, over enough calls to fill 20 ms."""
    calls = max(1, int(0.02 / seconds_a_call(work, device)))
    return lambda: seconds_a_call(work, device, calls)


def take_turns[Name: Hashable](
    timers: Mapping[Name, Callable[[], float]], rounds: int, patience: float = PATIENCE
) -> dict[Name, dict[str, Any]]:
    """Runs every timer once a round, in reverse order every other round. Two rounds so cancel a steady drift."""
    samples: dict[Name, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + patience
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            samples[name].append(timers[name]())
        if turn and time.perf_counter() > deadline:
            break
    return {name: summary(values) for name, values in samples.items()}


def summary(samples: list[float]) -> dict[str, Any]:
    return {"seconds": median(samples), "samples": samples}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def saved_bytes(work: Callable[[], object]) -> int:
    """What `work` keeps for the backward pass."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = work()  # held, so that no address is used twice
    del outputs
    return sum(storages.values())
