"""The depth buffer (`depth_buffer=True`): a layer reads what the same token was at some earlier layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_norn import NornConfig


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
