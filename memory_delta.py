"""The delta-rule memory of Prizma-Seq: a write replaces what its key held. See docs/research.md."""

import random
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from .configuration_norn import NornConfig
from .kernels_norn import with_fallback
from .memory_low_rank import SOFTNESS, LowRankMemory, Update, unit

USUAL_FEATURE_DIM = 256
FLA_DEVICE = "cuda" if torch.version.cuda is not None and find_spec("fla") is not None else None
FLA_WIDEST_KEY = 256
FLA_FEWEST_TOKENS = 64  # one of its chunks


class DeltaMemory(LowRankMemory):
    strongest = 0.99

    def __init__(self, config: NornConfig) -> None:
        super().__init__(config)
        self.config, self.feature_kind = config, config.memory_features
        if self.feature_kind != "none":
            usual = min(max(USUAL_FEATURE_DIM, 2 * self.width), config.most_memory_features)
            self.key_width = config.memory_feature_dim or usual

    def features(self, x: Tensor) -> Tensor:
        """Widens a key or a query, so that more of them are nearly orthogonal."""
        x = unit(x)
        if self.feature_kind == "none":
            return x
        table = _feature_table(self.feature_kind, self.width, self.key_width, x.device)
        return unit(x @ table) if self.feature_kind == "rand_linear" else _quad2(x, table)

    def update(self, q: Tensor, k: Tensor, v: Tensor, strength: Tensor) -> Update:
        return Update(self.features(q), self.features(k).unsqueeze(2), strength * v.unsqueeze(2), strength)

    def solve(self, update: Update, retention: Tensor, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        fits = self.key_width <= FLA_WIDEST_KEY and self.key_width % 16 == self.width % 16 == 0
        suits = fits and dtype == torch.bfloat16 and retention.shape[1] >= FLA_FEWEST_TOKENS
        if suits and self.config.use_kernels and state.device.type == FLA_DEVICE:
            return with_fallback(
                "flash-linear-attention", gated_delta_kernel, super().solve, update, retention, state, dtype
            )
        return super().solve(update, retention, state, dtype)


def gated_delta_kernel(update: Update, retention: Tensor, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same reads and state from flash-linear-attention, whose products are in `dtype`."""
    query, keys, values, strength = update
    # It reads after each write, so it is given the next token's query. It multiplies the values by the strength.
    next_query = F.pad(query[:, 1:], (0, 0, 0, 1)).unsqueeze(2)
    reads, last = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        q=next_query.to(dtype),
        k=keys.to(dtype),
        v=(values / strength.clamp(min=1e-12)).to(dtype),
        g=retention.clamp(min=1e-12).log().unsqueeze(2),
        beta=strength.squeeze(3),
        scale=1.0,
        initial_state=state.unsqueeze(1),
        output_final_state=True,
    )
    return torch.cat([query[:, :1] @ state, reads[:, :-1, 0].float()], 1), last.squeeze(1)


def _quad2(x: Tensor, pairs: Tensor) -> Tensor:
    """unit([x; sqrt(D) x_i x_j]). The length is worked out from `x`, which saves most passes over the wide result."""
    other = F.pad(x * x.shape[-1] ** 0.5, (0, 1), value=1.0)
    paired = x.new_zeros(x.shape[-1], other.shape[-1]).index_put_(tuple(pairs), x.new_ones(()))
    squared_length = (x.square() @ paired * other.square()).sum(-1, keepdim=True)
    first, second = pairs[:, None, None].expand(-1, *x.shape[:2], -1)
    return (x * (squared_length + SOFTNESS).rsqrt()).gather(2, first) * other.gather(2, second)


@torch.compiler.assume_constant_result
def _feature_table(kind: str, width: int, size: int, device: torch.device) -> Tensor:
    return _draw_table(kind, width, size, device)


@cache
@torch.inference_mode(False)  # autograd may use it later
def _draw_table(kind: str, width: int, size: int, device: torch.device) -> Tensor:
    """Signs [width, size], or pairs i < j [2, size], in which a j of `width` stands for a factor of 1.

    The table is part of the format, and no file holds it: Python keeps the sequence of a seeded `random()` fixed.
    """
    draw = random.Random(0).random
    if kind == "rand_linear":
        signs = [[1 if draw() < 0.5 else -1 for _ in range(size)] for _ in range(width)]
        return torch.tensor(signs, dtype=torch.float32, device=device)
    pairs = sorted(combinations(range(width), 2), key=lambda _: draw())[: size - width]
    return torch.tensor([*((i, width) for i in range(width)), *pairs], device=device).T.contiguous()
