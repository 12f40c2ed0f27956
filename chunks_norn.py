"""Cuts a sequence into the chunks that a recurrence with one retention a token is solved in."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32


def chunks_with_decay(retention: Tensor, *sequences: Tensor) -> list[tuple[Tensor, ...]]:
    """Cuts [..., T, ...] into chunks of C tokens, each followed by its decay matrix [..., C + 1, C + 1].

    `retention` is [..., T]. Entry (t, j) of the matrix is the product of retention[j:t], and 0 for j > t. It takes the
    state entering the chunk and the C writes to the C + 1 states. Products, unlike sums of logarithms, are exact at a
    retention of 0.
    """
    time, length = retention.ndim - 1, retention.shape[-1]
    padded = F.pad(F.pad(retention, (0, -length % CHUNK), value=1.0).unflatten(time, (-1, CHUNK)), (1, 0))
    below = torch.ones(CHUNK + 1, CHUNK + 1, dtype=torch.bool, device=retention.device).tril(-1)
    *decays, last = torch.where(below, padded.unsqueeze(-1), 1.0).cumprod(-2).tril().unbind(time)
    size = length - CHUNK * len(decays) + 1
    return list(zip(*(x.split(CHUNK, time) for x in sequences), [*decays, last[..., :size, :size]], strict=True))
