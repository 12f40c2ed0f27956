"""The block options that add a module to a layer.

- `mlp_type="mixture"`: a bounded SwiGLU, plus the best few of many low-rank components.
- `depth_buffer=True`: a layer reads what the same token was at some earlier layers.
- `adapter_bank=True`: low-rank adapters that a memory layer runs only on surprising tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .linear_norn import linear

GATE_LIMIT, UP_LIMIT = 4.0, 25.0
BALANCE_WEIGHT = 0.01


class MixtureMLP(nn.Module):
    """Components that were not chosen are multiplied by zero, so their sum is two dense products, with no dispatch."""

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.components, self.chosen = config.mixture_components, config.mixture_top_k
        self.gate_proj = nn.Linear(hidden, inner, bias=bias)
        self.up_proj = nn.Linear(hidden, inner, bias=bias)
        self.down_proj = nn.Linear(inner, hidden, bias=bias)
        self.router = nn.Linear(hidden, self.components, bias=False)
        self.strength_proj = nn.Linear(hidden, self.components, bias=False)
        self.in_proj = nn.Linear(hidden, self.components * config.mixture_rank, bias=False)
        self.out_proj = nn.Linear(self.components * config.mixture_rank, hidden, bias=False)
        self.gain = nn.Parameter(torch.zeros(hidden))

    def reset_parameters(self) -> None:
        init.zeros_(self.gain)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = linear(self.gate_proj, x), linear(self.up_proj, x)
        bounded = (gate / GATE_LIMIT).tanh() * gate.sigmoid() * (up / UP_LIMIT).tanh() * (GATE_LIMIT * UP_LIMIT)
        logits = linear(self.router, x)
        best, which = logits.topk(self.chosen)
        weights = torch.zeros_like(logits).scatter(-1, which, best.softmax(-1).to(logits.dtype))
        weights = weights * linear(self.strength_proj, x).sigmoid()
        parts = linear(self.in_proj, x).unflatten(-1, (self.components, -1)) * weights.unsqueeze(-1)
        mixed = F.rms_norm(linear(self.out_proj, parts.flatten(-2)), x.shape[-1:], eps=1e-6)
        return linear(self.down_proj, bounded) + self.gain * mixed

    def imbalance(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """[B, T]: how much a token leans to the components that its row uses most; BALANCE_WEIGHT if all are even."""
        chances = self.router(x).float().softmax(-1)
        picks = torch.zeros_like(chances).scatter(-1, chances.topk(self.chosen).indices, 1.0)
        load = (picks if mask is None else picks * mask.unsqueeze(-1)).sum(1, keepdim=True)
        return BALANCE_WEIGHT * self.components * (chances * F.normalize(load, p=1, dim=-1)).sum(-1)


def store(stored: Tensor | None, hidden: Tensor) -> Tensor:
    """Adds normalised `hidden` [B, T, D] to the N vectors [B, T, N, D] of each token. No cache is involved."""
    entry = _normalised(hidden).unsqueeze(2)
    return entry if stored is None else torch.cat([stored, entry.to(stored)], 2)


class DepthRead(nn.Module):
    def __init__(self, config: NornConfig, index: int) -> None:
        super().__init__()
        self.gate, self.gain = (nn.Parameter(torch.zeros(config.hidden_size)) for _ in range(2))
        has_choice = index > config.depth_buffer_every
        self.query = nn.Parameter(torch.zeros(config.hidden_size)) if has_choice else None

    def reset_parameters(self) -> None:
        """An even read, which adds nothing until its gain is trained."""
        for parameter in self.parameters():
            init.zeros_(parameter)

    def forward(self, hidden: Tensor, stored: Tensor) -> Tensor:
        x = _normalised(hidden)
        if self.query is not None:
            scores = (stored * (x * self.query).unsqueeze(2)).sum(3, keepdim=True) * x.shape[-1] ** -0.5
            stored = stored * scores.softmax(2)
        return stored.sum(2) * (x * self.gate).sum(2, keepdim=True).sigmoid() * self.gain


def _normalised(hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:], eps=1e-6)


RAMP = 0.05  # of surprise, over which the adapters come in: a step would turn rounding into a different output


class AdapterBank(nn.Module):
    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.adapter_count * config.adapter_rank
        self.threshold = config.adapter_threshold
        self.router = nn.Linear(hidden, config.adapter_count, bias=False)
        self.in_proj = nn.Linear(hidden, inner, bias=False)
        self.out_proj = nn.Linear(inner, hidden, bias=False)

    def reset_parameters(self) -> None:
        init.zeros_(self.out_proj.weight)

    def forward(self, x: Tensor, surprise: Tensor) -> Tensor:
        """`x` is [B, T, hidden] and `surprise` [B, T, heads]."""
        share = ((surprise.mean(-1, keepdim=True) - self.threshold) / RAMP).clamp(0, 1).to(x.dtype)
        if x.shape[1] == 1:  # a step keeps its shapes, and does not wait for the device
            return self._adapt(x) * share
        chosen = share.squeeze(-1).nonzero(as_tuple=True)
        adapted = self._adapt(x[chosen]) * share[chosen]
        return adapted.new_zeros(x.shape).index_put(chosen, adapted)

    def _adapt(self, x: Tensor) -> Tensor:
        weights = linear(self.router, x).softmax(-1)
        parts = linear(self.in_proj, x).unflatten(-1, (weights.shape[-1], -1)) * weights.unsqueeze(-1)
        return linear(self.out_proj, parts.flatten(-2).to(x.dtype))
