"""Trains a model on conversations: all its weights, or adapters that are then merged into them."""

import random
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..common.data import read_records
from ..common.loading import load_norn, load_stored, load_tokenizer
from .run import TrainingRun
from .sequences import PackedSequences, TokenDocument, chat_documents, text_document, up_to


def finetune(
    run: TrainingRun,
    name: str,
    *,
    data: list[str],
    rehearse: list[str],
    share: float,
    length: int,
    method: str,
    rank: int,
) -> None:
    tokenizer = load_tokenizer(name)
    records = (record for source in data for record in read_records(source))
    documents = [document for record in records for document in chat_documents(tokenizer, record)]
    length = max(length, *(len(document.ids) for document in documents))
    wanted = int(sum(len(document.ids) for document in documents) * share / (1 - share))
    if wanted:
        documents += up_to(_rehearsal(tokenizer, rehearse, min(length, max(wanted, 2))), wanted)
    random.Random(run.recipe.seed).shuffle(documents)
    dataset = PackedSequences(documents, length)

    def with_adapters(model: PreTrainedModel) -> Any:
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))

    model = load_norn(name, run.device, "float32" if method == "full" else run.dtype, four_bit=method == "qlora")
    job = [model.config.weights_id, dataset.digest(), method, rank]
    trainer = run.train(model if method == "full" else with_adapters(model), dataset, job)

    def build(weights: dict[str, Tensor]) -> Any:
        stored = load_stored(name)  # never the NF4 copy, whose rounding would stay in the result
        if method == "full":
            stored.load_state_dict(weights)
            return stored
        adapted = with_adapters(stored)
        adapted.load_state_dict({key: value for key, value in weights.items() if "lora_" in key}, strict=False)
        return adapted.merge_and_unload()

    note = f"Then fine-tuned ({method}) for {trainer.state.global_step} steps, so it no longer equals its donor."
    run.finish(trainer, tokenizer, build, note)


def _rehearsal(tokenizer: PreTrainedTokenizerBase, sources: list[str], length: int) -> Iterator[TokenDocument]:
    """Takes from the sources in turn."""

    def documents(source: str) -> Iterator[TokenDocument]:
        for record in read_records(source):
            if "messages" in record.fields:
                yield from chat_documents(tokenizer, record)
            else:
                yield from text_document(tokenizer, record.text()).cut(length)

    for group in zip_longest(*map(documents, sources)):
        yield from filter(None, group)
