"""Times `generate` on one growing sequence, whose cache is kept so that decoding can be timed again."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, LogitsProcessor, PreTrainedModel, StaticCache

from ....recall_archive import Archive
from ..timing import now

SETTLING_TOKENS = 3  # not timed: a CUDA graph is recorded during a call's first steps


class _Clock(LogitsProcessor):
    """Notes when decoding has settled, and the logits of its first step."""

    def __init__(self) -> None:
        self.calls, self.settled, self.logits = 0, 0.0, torch.empty(0)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.calls == 1:
            self.logits = scores.clone()
        if self.calls == SETTLING_TOKENS:
            self.settled = now(scores.device)
        self.calls += 1
        return scores


def twin_of(model: PreTrainedModel) -> PreTrainedModel:
    """A second model on the same weights, so that the first stays as it was loaded."""
    return deepcopy(model, {id(weight): weight for weight in model.parameters()})


class TimedSequence:
    def __init__(self, model: PreTrainedModel, length: int, rows: int = 1) -> None:
        self.model, self.length = model, length
        seeded = torch.Generator().manual_seed(0)
        self.ids = torch.randint(model.config.vocab_size, (rows, length), generator=seeded).to(model.device)
        self.cache: Any = None
        self.options: dict[str, Any] = {}
        self.first_step_logits = torch.empty(0)

    def _generate(self, new_tokens: int, **options: Any) -> None:
        output = self.model.generate(
            self.ids,
            attention_mask=torch.ones_like(self.ids),
            cache=self.cache,
            max_new_tokens=new_tokens,
            return_dict_in_generate=True,
            **options,
        )
        self.ids, self.cache = output.sequences, output.cache

    def prefill(self) -> float:
        """Seconds from an empty cache to the first new token."""
        self.ids, self.cache = self.ids[:, : self.length], None
        start = now(self.model.device)
        self._generate(1)
        return now(self.model.device) - start

    def decode(self, tokens: int) -> float:
        """Seconds a token, over `tokens` further tokens."""
        clock = _Clock()
        self._generate(1 + SETTLING_TOKENS + tokens, logits_processor=[clock], **self.options)
        self.first_step_logits = clock.logits
        return (now(self.model.device) - clock.settled) / tokens

    def train(self) -> float:
        """Seconds for the loss on the prompt, and every weight's gradient."""
        start = now(self.model.device)
        self.model(self.ids, labels=self.ids, use_cache=False).loss.backward()
        self.model.zero_grad()
        return now(self.model.device) - start

    def fast(self, model: PreTrainedModel) -> TimedSequence:
        """A copy that goes on with `model`, a twin that decodes fast."""
        twin = TimedSequence(model, self.length)
        twin.ids, twin.cache = self.ids, deepcopy(self.cache)
        return twin

    def compiled(self, calls: int, tokens: int) -> TimedSequence:
        """A copy of a donor's that decodes through torch.compile, with room in its cache for `calls` of `decode`."""
        twin = TimedSequence(self.model, self.length)
        settings = CompileConfig(dynamic=False, mode="reduce-overhead" if self.ids.is_cuda else "default")
        settings._compile_all_devices = True  # generate otherwise compiles on accelerators only
        twin.ids, twin.options = self.ids, {"compile_config": settings}
        room = self.ids.shape[1] + calls * (1 + SETTLING_TOKENS + tokens)
        twin.cache = StaticCache(self.model.config, max_cache_len=room)
        for index, layer in enumerate(self.cache.layers):
            twin.cache.update(layer.keys, layer.values, index)
        return twin

    def moved_on(self, length: int) -> TimedSequence:
        """A copy of a Norn sequence whose counters say that it has read `length` tokens. A step's work is the same."""
        twin = TimedSequence(self.model, length)
        twin.cache, gap = deepcopy(self.cache), length - 1 - self.cache.get_seq_length()
        twin.cache.positions += gap
        twin.cache.columns += gap
        # The archives take the tokens so far as dropped unseen, or `generate` would refuse ids that they do not hold.
        twin.cache.archives = [Archive(each.capacity, first=length - 1, checksum=None) for each in twin.cache.archives]
        return twin
