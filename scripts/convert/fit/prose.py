"""Calibration text that needs no data set: prose that the donor writes, and modules of Python's standard library."""

import inspect
import random
import textwrap
from importlib import import_module
from typing import Any

import torch
from rich.progress import Progress
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from ....positions_norn import pad_left

PASSAGE_TOKENS = 160
PASSAGES = 6  # a text; they share its opening, so that later ones look back at earlier ones
BATCH = 48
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


def _plan(calibration_tokens: int) -> tuple[list[str], int]:
    """The prompts, and how many tokens follow each. Passages are reused, so a fifth of the calibration is enough."""
    wanted = calibration_tokens // 5
    prompts = [
        opening for opening in OPENINGS[: -(-wanted // (PASSAGES * PASSAGE_TOKENS)) or 1] for _ in range(PASSAGES)
    ]
    return prompts, min(PASSAGE_TOKENS, max(8, wanted // len(prompts)))


@torch.no_grad()
def write_prose(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, calibration_tokens: int, seed: int, bars: Progress
) -> list[str]:
    torch.manual_seed(seed)
    prompts, length = _plan(calibration_tokens)
    task = bars.add_task("The model writes prose", total=-(-len(prompts) // BATCH) * length)
    rows, pad = tokenizer(prompts).input_ids, tokenizer.eos_token_id or 0
    settings = GenerationConfig(
        do_sample=True,
        temperature=0.9,
        top_k=100,
        top_p=1.0,
        max_new_tokens=length,
        min_new_tokens=length,
        suppress_tokens=[token for token in tokenizer.all_special_ids if token < model.config.vocab_size],
        pad_token_id=pad,
    )

    def count_step(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        bars.advance(task)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    passages = []
    for start in range(0, len(rows), BATCH):
        ids, mask = pad_left(rows[start : start + BATCH], model.device, pad)
        written = model.generate(
            ids, settings, attention_mask=mask, stopping_criteria=StoppingCriteriaList([count_step])
        )
        passages += tokenizer.decode(written, skip_special_tokens=True)
    rng = random.Random(seed)
    joined = ["\n\n".join(passages[start : start + PASSAGES]) for start in range(0, len(passages), PASSAGES)]
    return [_hard_wrap(text) if rng.random() < 0.4 else text for text in joined]


def _hard_wrap(text: str) -> str:
    """As books and manuals in plain text are."""
    return "\n".join(textwrap.fill(line, 72) for line in text.split("\n"))
