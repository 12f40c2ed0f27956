"""Divides the slots between the layers. A few layers do nearly all of a donor's looking back, and many do none."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ....configuration_norn import NornConfig

QUERIES = 256  # of each sequence, from its last third
OPENING = 8  # times the sinks: the first tokens draw attention, but a few slots hold them
DILUTION = 0.75  # below 1, as the stream grows with depth and so dilutes an early layer's change
FLOOR = 0.06  # of the mean, which even a layer with no need gets


def change_without_slots(
    config: NornConfig, output: Callable[[Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor, whole: Tensor
) -> tuple[Tensor, float]:
    """Some late queries' places, and how much their output changes when they see only the window and the opening.

    `q` and `k` are rotated, and `whole` is what the heads read with every token in sight. `output` gives what the
    heads add to the stream at some places.
    """
    window, sinks = config.sliding_window, config.num_sinks
    keys = torch.arange(k.shape[2], device=k.device)
    late = keys[max(window, len(keys) * 2 // 3) :]
    late = late[:: -(-len(late) // QUERIES)]
    near = (keys <= late[:, None]) & ((keys > late[:, None] - window) | (keys < OPENING * max(sinks, 1)))
    windowed = F.scaled_dot_product_attention(q[:, :, late], k, v, near, enable_gqa=True)
    change = output(whole[:, :, late], late).float() - output(windowed, late)
    # The variance, since the memory makes up for a change that is the same at every token.
    return late.cpu(), change[0].var(0).sum().item()


def need_for_slots(change: tuple[Tensor, float], stream: Tensor) -> float:
    """That change beside the size of the layer's output [T, hidden]."""
    late, variance = change
    return variance / stream[late].float().square().sum(1).median().item() ** DILUTION


def shares_for(needs: list[float]) -> list[float]:
    weights = torch.tensor(needs).clamp(min=1e-12)
    return [round(share, 3) for share in (FLOOR + (1 - FLOOR) * weights / weights.mean()).tolist()]
