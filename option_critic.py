"""The energy critic (`energy_critic=True`): it expects the next hidden state, and sampling prefers tokens that fit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LogitsProcessor, LogitsProcessorList

from .cache_norn import NornCache
from .configuration_norn import NornConfig

ENERGY_WEIGHT = 0.01  # in the training loss


class EnergyCritic(nn.Module):
    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.next_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor, following: Tensor) -> Tensor:
        """How badly each `following` hidden state [..., D] fits the one before it."""
        return (following.detach().float() - self.next_proj(hidden).float()).square().mean(-1)

    def loss(self, hidden: Tensor) -> Tensor:
        """[B, T]: each token's term, which like its cross-entropy is about the token after it."""
        return ENERGY_WEIGHT * F.pad(self(hidden[:, :-1], hidden[:, 1:]), (0, 1))


class Chooser(LogitsProcessor):
    """Tries a few sampled tokens on copies of the cache, and leaves `generate` only the best to pick."""

    hidden: Tensor  # [B, 1, D] of the latest token; the model's forward sets it

    def __init__(self, backbone: Any, cache: NornCache) -> None:
        self.backbone, self.cache = backbone, cache

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        config, log_chances = self.backbone.config, scores.log_softmax(-1)
        candidates = torch.multinomial(log_chances.exp(), config.critic_candidates, replacement=True)
        copies = self.cache.select(torch.arange(len(scores)).repeat_interleave(config.critic_candidates))
        following = self.backbone(candidates.view(-1, 1).to(self.backbone.device), cache=copies).last_hidden_state
        energy = self.backbone.critic(self.hidden, following.view(*candidates.shape, -1)).to(scores)
        best = (log_chances.gather(1, candidates) - config.critic_weight * energy).argmax(1, keepdim=True)
        return torch.full_like(scores, -torch.inf).scatter(1, candidates.gather(1, best), 0.0)


class CriticSamplingMixin:
    config: NornConfig
    model: Any

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        if self.config.energy_critic and kwargs["generation_config"].do_sample:
            if kwargs.get("cache") is None:
                raise ValueError("sampling with energy_critic tries tokens on a cache; pass use_cache=True")
            kwargs["chooser"] = Chooser(self.model, kwargs["cache"])
            kwargs["logits_processor"] = LogitsProcessorList([*kwargs["logits_processor"], kwargs["chooser"]])
        return super()._sample(*args, **kwargs)  # type: ignore[misc]
