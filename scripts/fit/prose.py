"""Calibration text that needs no data set: prose that the donor writes, and modules of Python's standard library."""

import inspect
import random
import textwrap
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteriaList

from ...precision_norn import fast_products

PASSAGE_TOKENS = 160
PASSAGES = 6  # a text; they share its opening, so that later ones look back at earlier ones
BATCH = 24
MODULES = ("difflib", "argparse", "pickletools", "doctest", "statistics")
OPENINGS = (
    'Chapter IV\n\n"You cannot mean it," said Mrs. Aldridge, and Captain Thorne',
    "Chapter XI\n\nIt was nearly dark when we came down to the harbour, and I",
    "Hallam Abbey is a ruined monastery in the north of England. In 1538,",
    "The Battle of Verrin was fought between the armies of",
    "Abstract. We measure the growth of alpine lichens over twelve years. The",
    "LONDON (Tuesday) - The transport minister, Ellen Marsh, said",
    'The boy looked at his grandmother. "Why did you never tell me?" he asked. She',
    "Of all the opinions which men have held concerning liberty, there is none",
    "To install the server, first edit its configuration file. The",
    "Dear Margaret,\n\nI have been meaning to write since the autumn, but",
    "Photosynthesis is the process by which",
    "The old man said nothing for a long while. Outside, the rain",
)


def library_texts() -> list[str]:
    return [inspect.getsource(import_module(name)) for name in MODULES]


def count_steps(texts: int) -> int:
    return -(-min(texts, len(OPENINGS)) * PASSAGES // BATCH) * PASSAGE_TOKENS


@torch.no_grad()
def write_prose(model: Any, tokenizer: Any, texts: int, seed: int, on_step: Callable[[], None]) -> list[str]:
    torch.manual_seed(seed)
    prompts = [opening for opening in OPENINGS[:texts] for _ in range(PASSAGES)]
    rows, pad = tokenizer(prompts).input_ids, tokenizer.eos_token_id or 0
    settings = GenerationConfig(
        do_sample=True,
        temperature=0.9,
        top_k=100,
        top_p=1.0,
        max_new_tokens=PASSAGE_TOKENS,
        min_new_tokens=PASSAGE_TOKENS,
        suppress_tokens=[token for token in tokenizer.all_special_ids if token < model.config.vocab_size],
        pad_token_id=pad,
    )

    def count_step(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        on_step()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    passages = []
    for start in range(0, len(rows), BATCH):
        batch = [torch.tensor(row, device=model.device) for row in rows[start : start + BATCH]]
        ids = torch.nn.utils.rnn.pad_sequence(batch, True, -1, padding_side="left")
        with fast_products(torch.empty(len(ids), 1, 0, dtype=model.dtype, device=model.device)):
            written = model.generate(
                ids.where(ids >= 0, pad),
                settings,
                attention_mask=(ids >= 0).long(),
                stopping_criteria=StoppingCriteriaList([count_step]),
            )
        passages += tokenizer.decode(written, skip_special_tokens=True)
    rng = random.Random(seed)
    joined = ["\n\n".join(passages[start : start + PASSAGES]) for start in range(0, len(passages), PASSAGES)]
    return [_hard_wrap(text) if rng.random() < 0.4 else text for text in joined]


def _hard_wrap(text: str) -> str:
    """As books and manuals in plain text are."""
    return "\n".join(textwrap.fill(line, 72) for line in text.split("\n"))
