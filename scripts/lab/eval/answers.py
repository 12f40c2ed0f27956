"""Reads a document once, and answers many questions about it without letting one see another."""

from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from transformers import Cache, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from ....cache_norn import NornCache
from ....positions_norn import pad_left
from ....recall_norn import skim_mask
from ...common.prompts import end_tokens
from .documents import DocumentQuestion
from .scoring import ANSWER_TOKENS, reply_row

COPIED_BYTES = 2**30  # of a donor's cache, over the rows of a batch


def empty_cache(model: PreTrainedModel) -> Cache:
    return NornCache() if model.config.model_type == "norn" else DynamicCache()


@torch.no_grad()
def read(model: PreTrainedModel, ids: list[int], cache: Cache, skim: bool = False) -> None:
    tokens, skimming = torch.tensor([ids], device=model.device), {}
    if skim and isinstance(cache, NornCache) and model.config.archive_tokens:
        skimming["skimmed"] = skim_mask(model.get_decoder(), cache, tokens, None)
    model(tokens, cache=cache, use_cache=True, logits_to_keep=1, **skimming)


def ask(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    cache: Cache,
    questions: list[DocumentQuestion],
    batch_size: int,
) -> list[dict[str, Any]]:
    """One scored row a question. `cache` is left as it was."""
    replies: list[list[int]] = []
    for start in range(0, len(questions), batch_size):
        replies += generate(model, cache, [question.prompt for question in questions[start : start + batch_size]])
    texts = (tokenizer.decode(reply, skip_special_tokens=True) for reply in replies)
    return [reply_row(question, text) for question, text in zip(questions, texts, strict=True)]


def generate(
    model: PreTrainedModel, cache: Cache | None, prompts: list[list[int]], limit: int = ANSWER_TOKENS
) -> list[list[int]]:
    """Greedy continuations by each prompt, with no repetition penalty. Each has its own copy of `cache`, if any."""
    rows = len(prompts)
    if isinstance(cache, DynamicCache):  # it grows with the document, so a long one is copied for few rows at a time
        rows = max(1, COPIED_BYTES // sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers))
    stops, replies = end_tokens(model), []
    for start in range(0, len(prompts), rows):
        ids, mask = pad_left(prompts[start : start + rows], model.device)
        written = model.generate(
            ids,
            attention_mask=F.pad(mask, (0 if cache is None else cache.get_seq_length(), 0), value=1),
            cache=None if cache is None else _copies(cache, len(ids)),
            max_new_tokens=limit,
            do_sample=False,
            repetition_penalty=1.0,
            pad_token_id=min(stops, default=0),
        )
        replies += written[:, ids.shape[1] :].tolist()
    return [list(takewhile(lambda token: token not in stops, reply)) for reply in replies]


def _copies(cache: Cache, rows: int) -> Cache:
    if isinstance(cache, NornCache):
        return cache.select([0] * rows)
    shape = (rows, -1, -1, -1)
    return DynamicCache([(layer.keys.expand(shape), layer.values.expand(shape)) for layer in cache.layers])
