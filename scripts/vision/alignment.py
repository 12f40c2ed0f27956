"""Stage one: trains the projector against the embedding table alone, without running the language model.

A picture's tokens must spell its caption, one token each: a frozen model can then read a name or a coordinate off them
as it would off text. Those that stand for a class's name must also predict it, against the whole vocabulary.
"""

import copy
import random
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ...modeling_norn import NornForCausalLM
from ..common.prompts import encode_text
from ..common.schedules import triangle_schedule
from .examples import Example
from .features import Features

NORM_WEIGHT = 2.5
CONCEPT_WEIGHT = 4  # at 1, spelling wins, and a rare token with a long embedding often outscores the class
PICTURES, TOKENS = 64, 8  # of a step, and of each of its pictures
RATE = 1e-3
COMMON_WEIGHT = 0.1  # how often a token that every caption has in that place is drawn, beside a rare one
SAMPLED = 256  # pictures from which the features' means and scales are taken


class StandardisedProjector(nn.Module):
    """An fp32 copy of a projector that standardises its input. It computes the same, and learns much faster."""

    def __init__(self, projector: Any, features: Features) -> None:
        super().__init__()
        count = len(features.files)
        rows = features[range(0, count, -(-count // SAMPLED))].flatten(0, 1)
        self.mean, self.scale = nn.Buffer(rows.mean(0)), nn.Buffer(rows.std(0, correction=0) + 0.05)
        self.projector = copy.deepcopy(projector).to(rows).requires_grad_()
        first = self.projector.linear_1
        first.bias.data += first.weight.data @ self.mean
        first.weight.data *= self.scale

    def forward(self, rows: Tensor, *places: Tensor) -> Tensor:
        return self.projector((rows - self.mean) / self.scale, *places)

    def plain_weights(self) -> dict[str, Tensor]:
        """For a projector that reads the features as they are."""
        weights = self.projector.state_dict()
        first = weights["linear_1.weight"] / self.scale
        return weights | {"linear_1.weight": first, "linear_1.bias": weights["linear_1.bias"] - first @ self.mean}


class Alignment:
    """The loss of stage one. The last three arguments are for ablations."""

    def __init__(
        self,
        model: NornForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        examples: Sequence[Example],
        features: Features,
        spell: bool = True,
        prefix: str = " ",
        norm_weight: float = NORM_WEIGHT,
    ) -> None:
        self.features, self.spell, self.norm_weight = features, spell, norm_weight
        self.embeddings = model.get_input_embeddings().weight.detach().float()
        self.text_norm = self.embeddings.norm(dim=1).mean()
        self.usable = [index for index, example in enumerate(examples) if example.caption]
        length, line_break = model.model.vision.tokens_per_picture, encode_text(tokenizer, "\n")[-1]
        self.concepts = torch.full((len(examples),), -1)  # the first token of each class's name
        self.targets = torch.zeros(len(examples), length, dtype=torch.long)
        for index in self.usable:
            ids = encode_text(tokenizer, f" {examples[index].caption}")
            if concept := examples[index].concept:
                name = encode_text(tokenizer, prefix + concept)
                self.concepts[index] = name[0]
                ids = (ids if len(ids) <= length else name) if spell else name[:1]
            self.targets[index] = torch.tensor((ids * max(length // len(ids), 1) + [line_break] * length)[:length])
        # The share of captions of its kind, labelled or not, that have another token in each place.
        self.rarity = torch.zeros(self.targets.shape)
        for kind in (self.concepts >= 0, self.concepts < 0):
            in_place = self.targets[kind] * length + torch.arange(length)
            _, which, counts = in_place.unique(return_inverse=True, return_counts=True)
            self.rarity[kind] = 1 - counts[which] / kind.sum()

    def loss(self, projector: nn.Module, rng: random.Random, common_weight: float = COMMON_WEIGHT) -> Tensor:
        chosen = rng.choices(self.usable, k=PICTURES)
        generator = torch.Generator().manual_seed(rng.getrandbits(63))
        places = (self.rarity[chosen] + common_weight + 1e-6).multinomial(TOKENS, True, generator=generator)
        tokens = projector(self.features[chosen][torch.arange(PICTURES)[:, None], places], places).float()
        targets = self.targets[chosen].gather(1, places)
        names = targets == self.concepts[chosen, None]
        named = names.any(1)
        logits, concepts = self._logits(tokens[named], names[named]), self.concepts[chosen][named]
        loss = CONCEPT_WEIGHT * F.cross_entropy(logits, concepts.to(logits.device), reduction="sum") / PICTURES
        if self.spell:
            words = F.normalize(self.embeddings[targets], dim=-1) * self.text_norm
            loss = loss + (tokens - words).square().sum(-1).mean()
        return loss + self.norm_weight * self.norm_loss(tokens)

    def names_its_class(self, index: int, tokens: Tensor) -> bool:
        """Whether the class's token is the top one of the vocabulary, for this example's tokens [1, N, hidden]."""
        return bool(
            self._logits(tokens, self.targets[[index]] == self.concepts[index]).argmax() == self.concepts[index]
        )

    def _logits(self, tokens: Tensor, names: Tensor) -> Tensor:
        """[pictures, vocabulary], from the mean of the tokens [pictures, N, hidden] that stand for the class's name."""
        weights = (names / names.sum(1, keepdim=True)).to(tokens)
        return (tokens * weights[..., None]).sum(1) @ self.embeddings.T

    def norm_loss(self, tokens: Tensor) -> Tensor:
        return (tokens.norm(dim=-1) - self.text_norm).square().mean()

    def train(self, projector: nn.Module, steps: int, seed: int) -> None:
        if not (steps and self.usable):
            return
        optimizer = torch.optim.AdamW(projector.parameters(), RATE, betas=(0.9, 0.95), fused=True)
        rng, schedule = random.Random(seed), triangle_schedule(optimizer, warm_up=20, steps=steps)
        for _ in range(steps):
            self.loss(projector, rng).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
