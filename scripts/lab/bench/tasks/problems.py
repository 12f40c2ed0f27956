"""The tasks. Each draws sequences of a given size from a generator, and knows which sizes it trains and tests on."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pydoc_data.topics import topics
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

Split = Literal["train", "validation", "test"]


class Batch(NamedTuple):
    ids: Tensor  # [rows, tokens]
    answers: Tensor | None  # [rows, A], wanted at the last A tokens; None if every token is to predict the next


def _distinct(rows: int, count: int, below: int, generator: Generator) -> Tensor:
    return torch.rand(rows, below, generator=generator).argsort(1)[:, :count]


@dataclass(frozen=True)
class Recall:
    """key value key value ... and then keys alone, each to be answered with its value. The size is the pairs."""

    pairs: int
    vocabulary: int

    @property
    def trained_sizes(self) -> tuple[int, ...]:
        return tuple(range(1, self.pairs + 1))

    @property
    def tested_sizes(self) -> tuple[int, ...]:
        return (self.pairs,)

    def draw(self, rows: int, size: int, generator: Generator, split: Split) -> Batch:
        half = self.vocabulary // 2
        keys = 1 + _distinct(rows, size, half - 1, generator)
        values = torch.randint(half, self.vocabulary, keys.shape, generator=generator)
        asked = torch.randint(size, (rows, self.pairs), generator=generator)
        stored = torch.stack([keys, values], 2).flatten(1)
        return Batch(torch.cat([stored, keys.gather(1, asked)], 1), values.gather(1, asked))


@dataclass(frozen=True)
class Induction:
    """Random tokens, among which a few cues occur once. The cues come again at the end: what followed each?

    Which tokens are cues changes with every sequence. The size is the length.
    """

    trained_sizes: tuple[int, ...]
    tested_sizes: tuple[int, ...]
    vocabulary: int = 32
    cues: int = 8

    def draw(self, rows: int, size: int, generator: Generator, split: Split) -> Batch:
        body = size - self.cues
        tokens = _distinct(rows, self.vocabulary, self.vocabulary, generator)
        cues, others = tokens[:, : self.cues], tokens[:, self.cues :]
        ids = others.gather(1, torch.randint(others.shape[1], (rows, body), generator=generator))
        # Spreading sorted places one further apart keeps a cue from standing in another's answer.
        places = _distinct(rows, self.cues, body - self.cues, generator).sort().values + torch.arange(self.cues)
        places = places.gather(1, _distinct(rows, self.cues, self.cues, generator))
        return Batch(torch.cat([ids.scatter(1, places, cues), cues], 1), ids.gather(1, places + 1))


@dataclass(frozen=True)
class SelectiveCopy:
    """Tokens, which may repeat, scattered among blanks (0) and recited after a marker (1). The size is their number."""

    tokens: int
    evenly_spaced: bool = False
    places_a_token: int = 4
    vocabulary: int = 32

    @property
    def trained_sizes(self) -> tuple[int, ...]:
        return tuple(range(1, self.tokens + 1))

    @property
    def tested_sizes(self) -> tuple[int, ...]:
        return (self.tokens,)

    def draw(self, rows: int, size: int, generator: Generator, split: Split) -> Batch:
        tokens, room = torch.randint(2, self.vocabulary, (rows, size), generator=generator), size * self.places_a_token
        if self.evenly_spaced:
            places = torch.arange(0, room, self.places_a_token).expand(rows, -1)
        else:
            places = _distinct(rows, size, room, generator).sort().values
        scattered = tokens.new_zeros(rows, room).scatter(1, places, tokens)
        return Batch(torch.cat([scattered, F.pad(tokens[:, :-1], (1, 0), value=1)], 1), tokens)


@dataclass(frozen=True, repr=False)
class Characters:
    """The next character of a text, split 90 : 5 : 5 in order as text8 is. The size is the context."""

    context: int
    text: str = "\n\n".join(topics.values())  # the manual that comes with Python

    def __post_init__(self) -> None:
        if len(self.text) < (fewest := 20 * self.context):
            raise ValueError(f"the character model needs {fewest} characters, and --text has {len(self.text)}")

    def __repr__(self) -> str:
        return f"Characters(context={self.context}, text={hashlib.sha256(self.text.encode()).hexdigest()[:12]})"

    @cached_property
    def ids(self) -> Tensor:
        codes = np.frombuffer(self.text.encode("utf-32-le"), dtype=np.uint32)
        return torch.from_numpy(np.unique(codes, return_inverse=True)[1])

    @property
    def vocabulary(self) -> int:
        return int(self.ids.max()) + 1

    @property
    def trained_sizes(self) -> tuple[int, ...]:
        return (self.context,)

    tested_sizes = trained_sizes

    def draw(self, rows: int, size: int, generator: Generator, split: Split) -> Batch:
        share = len(self.ids) // 20
        parts = dict(zip(("train", "validation", "test"), self.ids.tensor_split([-2 * share, -share]), strict=True))
        windows = parts[split].unfold(0, size, 1)
        return Batch(windows[torch.randint(len(windows), (rows,), generator=generator)], None)


Task = Recall | Induction | SelectiveCopy | Characters
