"""The adapter bank (`adapter_bank=True`): low-rank adapters that a memory layer runs only on surprising tokens."""

from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig
from .linear_norn import linear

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
