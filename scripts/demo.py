"""Reads Python's language reference with freshly drawn facts in it, and asks for them."""

import random
import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer
from rich.progress import track

from ..cache_norn import NornCache
from .eval.answers import ask, read
from .eval.arms import token_bytes
from .eval.documents import Corpus, Frame
from .eval.facts import TYPES, Facts
from .loading import load_norn, load_tokenizer
from .options import Device, Dtype, FourBit, Model

PIECE = 1024


def demo(
    model: Model,
    tokens: Annotated[int, typer.Option(min=1, help="How much to read.")] = 8192,
    seed: Annotated[int | None, typer.Option(help="Repeats an earlier run's facts.", show_default="fresh")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    four_bit: FourBit = False,
) -> None:
    """Read a long text in a fixed-size cache, and answer from far back in it."""
    norn, tokenizer = load_norn(model, device, dtype, four_bit, only_generates=True), load_tokenizer(model)
    seed = random.randrange(10**6) if seed is None else seed
    rng, corpus, frame = random.Random(seed), Corpus(tokenizer, []), Frame(tokenizer)
    facts, window = Facts(rng), norn.config.sliding_window
    drawn = [facts.draw("one", type, (place + rng.random()) / len(TYPES)) for place, type in enumerate(TYPES)]
    passages = [(fact.depth, fact.statement) for fact in drawn]
    ids, ends = corpus.plant(frame.head, passages, tokens, rng.random(), clear=2 * window)

    print(f"Reading {tokens:,} tokens of the {corpus.name} through a window of {window:,} (--seed {seed}), with:")
    for fact, end in zip(drawn, ends, strict=True):
        print(f"  at token {end:>7,}: {fact.statement}")
    cache, started = NornCache(), time.perf_counter()
    for start in track(range(0, tokens, PIECE), "Reading", transient=True):
        read(norn, ids[start : start + PIECE], cache)
    speed = int(cache.positions[0, 0]) / (time.perf_counter() - started)  # reading the count waits for a GPU

    rows = ask(norn, tokenizer, cache, [facts.question(fact, frame) for fact in drawn], len(drawn))
    for row in rows:
        verdict = "right" if row["correct"] else f"wrong: it is {row['answer']}"
        print(f"\n{row['question']}\n  {' '.join(row['reply'].split())}  [{verdict}]")
    precision = str(norn.dtype).removeprefix("torch.")
    print(f"\nRecalled  {sum(row['correct'] for row in rows)} of {len(rows)}")
    print(f"Speed     {speed:,.0f} tokens a second, reading on {norn.device} in {precision}")
    print(f"Cache     {cache.nbytes / 1e6:,.1f} MB, at any length")
    print(f"Donor's   {tokens * token_bytes(norn) / 1e6:,.1f} MB for this text, and growing with each token")


def run_script(command: Callable[..., None]) -> None:
    try:
        typer.run(command)
    except (OSError, ValueError) as error:
        sys.exit(f"norn: {error}")


if __name__ == "__main__":
    run_script(demo)
