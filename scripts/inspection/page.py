"""Reads a text, and lays what the model kept of it out as a page."""

from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from ...cache_norn import NornCache
from ...modeling_norn import PREFILL_CHUNK, NornForCausalLM
from ...recall_archive import PASSAGE, Archive
from ...recall_norn import Source, recall, start_search
from ...recall_search import standardised
from ...trace_norn import memories_of, trace_memory
from ..chat.terminal import reading_bar
from ..common.prompts import encode_chat, encode_text

OVERVIEW_BARS = 160
SHADES = 10
LIT = (1.0, 5.0)  # deviations at which a passage starts to light up, and is brightest


@dataclass
class Reading:
    """The arrays have one value a token."""

    texts: list[str]  # empty for a token that ends inside a character
    kept: np.ndarray  # the share of all key/value heads that hold it in a sink or slot at the end
    surprise: np.ndarray | None  # None without memory layers, as is `strength`
    strength: np.ndarray | None
    window: int
    state_bytes: int
    memory_is_silent: bool
    question: str | None
    lit: np.ndarray | None  # how far the question's score for its passage stands above the mean, in deviations
    sources: list[Source]


class ShadedText(NamedTuple):
    position: int
    text: str
    kept_shade: int
    strength_shade: int
    lit_shade: int
    is_source: bool
    note: str


@torch.no_grad()
def read(model: NornForCausalLM, tokenizer: PreTrainedTokenizerBase, text: str, question: str | None = None) -> Reading:
    """With a question, the text is read as `norn chat` would read the two."""
    if question is None:
        ids = tokenizer.encode("") + encode_text(tokenizer, text)  # the first is the start token, if there is one
    elif model.config.archive_tokens:
        ids = encode_chat(tokenizer, [{"role": "user", "content": f"{text}\n\n{question.strip()}"}])
    else:
        raise ValueError("--prompt needs a model with an archive; `norn add-recall` gives it one")
    config, cache, traces = model.config, NornCache(), []
    with reading_bar() as bar:
        task = bar.add_task("", total=len(ids))
        for chunk in torch.tensor([ids], device=model.device).split(PREFILL_CHUNK, 1):
            if config.memory_layers or config.archive_tokens:
                traces.append(torch.cat(trace_memory(model, chunk, cache=cache)[:2]))
            else:
                model(chunk, cache=cache, logits_to_keep=1)
            bar.advance(task, chunk.numel())
    surprise, strength = torch.cat(traces, 1).cpu().numpy() if traces else (None, None)
    kept = torch.zeros(len(ids))
    if config.sliding_window and config.full_layers:
        heads = [head for layer in range(config.num_hidden_layers) for head in cache.kept_positions(layer)[0].cpu()]
        held = torch.cat(heads)
        kept = held[held >= 0].bincount(minlength=len(ids)) / len(heads)
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]
    silent = bool(traces) and not config.archive_tokens and _memory_is_silent(model)
    recalled = _recalled(model.get_decoder(), cache.archives[0]) if question else (None, [])
    return Reading(
        texts, kept.numpy(), surprise, strength, config.sliding_window, cache.nbytes, silent, question, *recalled
    )


def _recalled(backbone: Any, archive: Archive) -> tuple[np.ndarray | None, list[Source]]:
    if (search := start_search(backbone, archive)) is None:
        return None, []
    lit = np.zeros(archive.length)
    pairs = standardised(search.hologram_scores())  # each is of a passage and the next
    lit[archive.first :] = np.maximum(pairs, np.append(pairs[0], pairs[:-1])).repeat(PASSAGE)[: len(search.transcript)]
    recollection = recall(backbone, archive)
    return lit, recollection.sources if recollection else []


def render(reading: Reading, title: str, model_name: str, threshold: float) -> str:
    count, window_start = len(reading.texts), max(len(reading.texts) - reading.window, 0)
    facts = {
        "Tokens": f"{count:,}",
        "State": f"{reading.state_bytes / 1e6:.3g} MB",
        "In the window": f"{count - window_start:,}",
        "Older, kept by most heads": f"{np.count_nonzero(reading.kept > 0.5):,} of {window_start:,}",
    }
    scale, darkness = None, np.zeros(count)
    if reading.surprise is not None and reading.strength is not None:
        facts[f"Surprise above {threshold:g}"] = f"{np.count_nonzero(reading.surprise > threshold):,}"
        scale = np.percentile(reading.strength, [2, 98])  # a few extreme tokens would wash out the rest
        darkness = np.interp(reading.strength, scale, [0, 1])

    spans, brightness = [], np.zeros(count) if reading.lit is None else np.interp(reading.lit, LIT, [0, 1])
    for position, text in enumerate(reading.texts):
        kept = reading.kept[position]
        note = "in the window" if position >= window_start else f"kept by {kept:.0%} of heads"
        if reading.surprise is not None and reading.strength is not None:
            note += f", surprise {reading.surprise[position]:.2f}, write {reading.strength[position]:.2f}"
        if reading.lit is not None:
            note += f", hologram {reading.lit[position]:+.1f}"
        is_source = any(source["start"] <= position < source["end"] for source in reading.sources)
        if text:
            shades = _shade(kept), _shade(darkness[position]), _shade(brightness[position])
            spans.append(ShadedText(position, text, *shades, is_source, note))

    stretches = np.array_split(np.arange(count), min(count, OVERVIEW_BARS))
    template = jinja2.Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        title=title,
        model_name=model_name,
        facts=facts,
        scale=scale,
        memory_is_silent=reading.memory_is_silent,
        shades=SHADES,
        question=reading.question,
        sources=reading.sources,
        lights=[] if reading.lit is None else [(stretch[0], brightness[stretch].max()) for stretch in stretches],
        bars=[(stretch[0], reading.kept[stretch].mean(), stretch[0] >= window_start) for stretch in stretches],
        older=[span for span in spans if span.position < window_start],
        recent=[span for span in spans if span.position >= window_start],
    )


def _shade(share: float) -> int:
    return int(np.ceil(share * SHADES))


def _memory_is_silent(model: NornForCausalLM) -> bool:
    """Conversion starts every output projection at zero, and only training moves it. NF4 hides the weights."""
    projections = [memory.out_proj for memory in memories_of(model)]
    probe = partial(torch.randn, 1, device=model.device, dtype=model.dtype)
    return not any(projection(probe(projection.in_features)).any() for projection in projections)
