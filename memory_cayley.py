"""The two memories of Verace V1, which turn their state and so keep its norm for ever. See docs/research.md.

The state starts as I, and each token multiplies it on the right by (I - A / 2)^-1 (I + A / 2), where
A = g v k^T + h k v^T. The matrix holds the state's transpose less I: that is all a read needs, it starts at zero, and
small writes are not rounded away beside the diagonal.
"""

import torch
from torch import Tensor

from .memory_low_rank import LowRankMemory, Update, unit


def cayley_update(q: Tensor, k: Tensor, v: Tensor, g: Tensor, h: Tensor) -> Update:
    """A has rank 2, so the factor is I + P M P^T with P = [v k] and a 2 x 2 matrix M. g and h are [N, T, 1, 1]."""
    keys = unit(torch.stack([v, k], 2))
    v, k = keys.split(1, 2)
    # The lengths are measured, not taken for 1, so that the factor is exact for any key.
    vv, kk, vk = ((x * y).sum(-1, keepdim=True) for x, y in ((v, v), (k, k), (v, k)))
    a, b = g / 2, h / 2
    both, left, right = a * b, 1 - a * vk, 1 - b * vk
    scale = 2 / (left * right - both * vv * kk)
    top = scale * torch.cat([both * kk, a * right], 2)  # the rows of M
    bottom = scale * torch.cat([b * left, both * vv], 2)
    return Update(unit(q), keys, values=top * v + bottom * k, erasure=-torch.cat([top, bottom], 3))


class RotationMemory(LowRankMemory):
    """A = strength (v k^T - k v^T), so the state is orthogonal. It reads state q - q."""

    strongest = 0.1
    can_decay = reads_first = False

    def update(self, q: Tensor, k: Tensor, v: Tensor, strength: Tensor) -> Update:
        return cayley_update(q, k, v, strength, -strength)


class UnitaryMemory(LowRankMemory):
    """A = i strength (v k^T + k v^T), so the state is unitary. It reads both parts of state q - q."""

    strongest = 0.1
    can_decay = reads_first = False
    reads_a_head = 2

    def update(self, q: Tensor, k: Tensor, v: Tensor, strength: Tensor) -> Update:
        return cayley_update(q, k, v, 1j * strength, 1j * strength)
