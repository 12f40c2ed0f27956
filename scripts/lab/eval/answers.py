"""Reads a document once, and answers many questions about it without letting one see another."""

from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from ....cache_norn import NornCache
from ....positions_norn import pad_left
from ....recall_norn import skim_mask
from ...common.prompts import end_tokens
from .documents import DocumentQuestion
from .scoring import ANSWER_TOKENS, reply_row


def empty_cache(model: Any) -> Any:
    return NornCache() if model.config.model_type == "norn" else DynamicCache()


@torch.no_grad()
def read(model: Any, ids: list[int], cache: Any, skim: bool = False) -> None:
    tokens, skimming = torch.tensor([ids], device=model.device), {}
    if skim and getattr(model.config, "archive_tokens", 0):
        skimming["skimmed"] = skim_mask(model.get_decoder(), cache, tokens, None)
    model(tokens, cache=cache, use_cache=True, logits_to_keep=1, **skimming)


def ask(
    model: Any, tokenizer: Any, cache: Any, questions: list[DocumentQuestion], batch_size: int
) -> list[dict[str, Any]]:
    """One scored row a question. `cache` is left as it was."""
    replies: list[list[int]] = []
    for start in range(0, len(questions), batch_size):
        replies += generate(model, cache, [question.prompt for question in questions[start : start + batch_size]])
    texts = (tokenizer.decode(reply, skip_special_tokens=True) for reply in replies)
    return [reply_row(question, text) for question, text in zip(questions, texts, strict=True)]


@torch.no_grad()
def generate(model: Any, cache: Any, prompts: list[list[int]], limit: int = ANSWER_TOKENS) -> list[list[int]]:
    """Greedy continuations of `cache` by each prompt, with no repetition penalty."""
    stops = end_tokens(model)
    if isinstance(cache, NornCache):
        return _generate_on_copies(model, cache, prompts, limit, stops)
    branches = _SharedPrefix(model, cache)
    replies: list[list[int]] = [[] for _ in prompts]
    pending = dict(enumerate(prompts))
    for _ in range(limit):
        tokens = branches.feed(pending).argmax(-1).tolist()
        pending = {branch: [token] for branch, token in zip(pending, tokens, strict=True) if token not in stops}
        if not pending:
            break
        for branch, (token,) in pending.items():
            replies[branch].append(token)
    return replies


def _generate_on_copies(
    model: Any, cache: NornCache, prompts: list[list[int]], limit: int, stops: set[int]
) -> list[list[int]]:
    """Norn's cache is small, so each prompt has a row of its own."""
    ids, mask = pad_left(prompts, model.device)
    written = model.generate(
        ids,
        attention_mask=F.pad(mask, (cache.get_seq_length(), 0), value=1),
        cache=cache.select([0] * len(prompts)),
        max_new_tokens=limit,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=min(stops, default=0),
    )
    return [list(takewhile(lambda token: token not in stops, row)) for row in written[:, ids.shape[1] :].tolist()]


class _SharedPrefix:
    """A donor's cache is too large to copy for each branch, so all share one row and a mask keeps them apart."""

    def __init__(self, model: Any, cache: DynamicCache) -> None:
        self.model, self.cache = model, DynamicCache([(layer.keys, layer.values) for layer in cache.layers])
        self.prefix = cache.get_seq_length()
        self.owners: list[int] = []  # the branch of each column after the prefix

    def feed(self, tokens: dict[int, list[int]]) -> torch.Tensor:
        device = self.model.device
        ids = torch.tensor([token for row in tokens.values() for token in row], device=device)
        self.owners += [branch for branch, row in tokens.items() for _ in row]
        owners = torch.tensor(self.owners, device=device)
        # [new columns, columns after the prefix]
        visible = (owners[-len(ids) :, None] == owners).tril(len(owners) - len(ids))
        mask = torch.zeros(len(ids), self.prefix + len(owners), dtype=self.model.dtype, device=device)
        mask[:, self.prefix :].masked_fill_(~visible, -torch.inf)
        return self.model(
            ids[None],
            attention_mask=mask[None, None],
            position_ids=self.prefix + visible.sum(-1)[None] - 1,
            cache=self.cache,
            logits_to_keep=torch.tensor([len(row) for row in tokens.values()], device=device).cumsum(0) - 1,
        ).logits[0]
