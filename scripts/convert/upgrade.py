"""Adds recall to a model that is already a Norn, so that a fine-tuned one keeps what it has learnt."""

import re
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress as Bars

from ...contents_norn import CARD
from ...recall_archive import PAGE
from ...recall_holograms import Holograms
from ...recall_transcript import Spelling
from ..common.files import staged_model_folder
from ..common.loading import load_norn, load_processor, load_stored, load_tokenizer
from .fit.calibration import build_calibration, read_texts
from .fit.holograms import fit_holograms
from .fit.prose import library_texts, write_prose
from .recall import ARCHIVE_TOKENS, describe_vocabulary, hologram_depth
from .sizing import cache_bytes

STATE_SIZE = re.compile(rb"(?<=a state of fixed size: ).*?(?= a sequence in)")  # in a card


def add_recall(
    name: str, out: Path, archive_tokens: int | None, sources: list[str], tokens: int, device: str, seed: int
) -> None:
    texts, tokenizer, processor = read_texts(sources, PAGE), load_tokenizer(name), load_processor(name)
    model, vocabulary = load_stored(name), describe_vocabulary(tokenizer)
    config = model.config
    config.update(vocabulary.settings | {"hologram_depth": hologram_depth(config.num_hidden_layers)})
    config.archive_tokens = archive_tokens or config.archive_tokens or ARCHIVE_TOKENS
    config.check()

    reader = load_norn(name, device, only_generates=True, archive_tokens=0, hologram_depth=config.hologram_depth)
    with Bars(console=Console(stderr=True)) as bars:
        texts = (texts or write_prose(reader, tokenizer, tokens, seed, bars)) + library_texts()[:1]
    pages = build_calibration(texts, tokenizer, -(-tokens // PAGE), PAGE, seed)
    hidden = torch.cat([reader.model.early_states(page.numpy()).cpu() for page in pages])
    torch.manual_seed(seed)
    model.model.holograms, model.model.spelling = Holograms(config).to(model.dtype), Spelling(config)
    model.load_state_dict(fit_holograms(config, hidden, pages.flatten()) | vocabulary.tensors, strict=False)

    if card := model.carried_files.get(CARD):
        size = f"at most {cache_bytes(config) / 1e6:.1f} MB, with an archive of {config.archive_tokens:,} tokens,"
        model.carried_files = {**model.carried_files, CARD: STATE_SIZE.sub(size.encode(), card)}

    with staged_model_folder(out) as folder:
        model.save_pretrained(folder)
        (processor or tokenizer).save_pretrained(folder)
    print(f"Wrote {out}, with an archive of {config.archive_tokens:,} tokens")
