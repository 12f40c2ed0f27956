"""The energy critic (`energy_critic=True`): it expects the next hidden state, and sampling prefers tokens that fit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel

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

    hidden: Tensor | None = None  # [B, 1, D] of each row's latest token

    def __init__(self, backbone: PreTrainedModel, cache: NornCache) -> None:
        self.backbone, self.cache = backbone, cache

    def note(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        """A forward hook of the backbone. Calls with any other cache are not this reply's."""
        if kwargs.get("cache") is self.cache:
            latest, mask = output.last_hidden_state[:, -1:], kwargs.get("attention_mask")
            is_real = None if mask is None else mask[:, -1:, None].to(latest.device, torch.bool)
            self.hidden = latest if is_real is None or self.hidden is None else latest.where(is_real, self.hidden)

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
    model: PreTrainedModel

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        sample = super()._sample  # type: ignore[misc]
        if not (self.config.energy_critic and kwargs["generation_config"].do_sample):
            return sample(*args, **kwargs)
        if kwargs.get("cache") is None:
            raise ValueError("sampling with energy_critic tries tokens on a cache; pass use_cache=True")
        chooser = Chooser(self.model, kwargs["cache"])
        kwargs["logits_processor"] = LogitsProcessorList([*kwargs["logits_processor"], chooser])
        with self.model.register_forward_hook(chooser.note, with_kwargs=True):
            return sample(*args, **kwargs)
