"""Chooses one row's next token. Each request has its own generator, so a seed means the same in any batch."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from .events import Score, Settings

FALLBACKS = {"temperature": 1.0, "top_p": 1.0, "top_k": 50, "min_p": 0.0, "repetition_penalty": 1.0}  # transformers'
GREEDY_BELOW = 1e-4
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def score_tokens(logits: Tensor, tokens: list[int], alternatives: int) -> list[Score]:
    """`logits[i]` predicts `tokens[i]`."""
    logprobs = logits[: len(tokens)].log_softmax(-1, dtype=torch.float32).clamp_(min=LOWEST_LOGPROB)
    own = logprobs[range(len(tokens)), tokens].tolist()
    values, indices = (each.tolist() for each in logprobs.topk(alternatives))
    return [Score(token, own[at], list(zip(indices[at], values[at], strict=True))) for at, token in enumerate(tokens)]


class Sampler:
    def __init__(self, settings: Settings, generation_config: GenerationConfig) -> None:
        def choose(name: str) -> Any:
            values = (getattr(settings, name), getattr(generation_config, name), FALLBACKS[name])
            return next(value for value in values if value is not None)

        samples = generation_config.do_sample or settings.temperature is not None
        self._temperature = choose("temperature") if samples else 0.0
        self._top_k, self._repetition = (
            choose("top_k"),
            RepetitionPenaltyLogitsProcessor(float(choose("repetition_penalty"))),
        )
        top_p, min_p = choose("top_p"), choose("min_p")
        self._warpers = [TopPLogitsWarper(top_p)] * (top_p != 1) + [MinPLogitsWarper(min_p)] * (min_p != 0)
        if self._temperature >= GREEDY_BELOW:
            self._warpers.insert(0, TemperatureLogitsWarper(float(self._temperature)))
        self._presence, self._frequency = settings.presence_penalty, settings.frequency_penalty
        bias = settings.logit_bias or {}
        self._biased, self._biases = torch.tensor(list(bias), dtype=torch.long), Tensor(list(bias.values()))
        self._generator = torch.Generator()
        if settings.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(settings.seed % 2**64)

    def pick(self, logits: Tensor, written: list[int], banned: Collection[int]) -> int:
        """`logits` is fp32 [vocabulary] on the CPU."""
        logits = logits.clone()
        self._penalise(logits, written)
        logits.index_add_(0, self._biased, self._biases)
        if banned:
            logits[list(banned)] = -torch.inf
        if self._temperature < GREEDY_BELOW:
            return int(logits.argmax())
        scores, tokens = logits.topk(min(self._top_k or len(logits), len(logits)))
        scores = scores[None]
        for warper in self._warpers:
            scores = warper(None, scores)
        return int(tokens[torch.multinomial(scores[0].softmax(0), 1, generator=self._generator)])

    def _penalise(self, logits: Tensor, written: list[int]) -> None:
        """Only the reply's own tokens count: a penalty on the prompt would punish quoting a document."""
        if not written or (self._repetition.penalty, self._presence, self._frequency) == (1, 0, 0):
            return
        tokens, counts = torch.tensor(written).unique(return_counts=True)
        seen = self._repetition(tokens[None], logits[None])[0, tokens]
        logits[tokens] = seen - self._presence - self._frequency * counts
