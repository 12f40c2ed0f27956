"""Stage two: trains the projector through the frozen language model, on questions and answers."""

import random
import re
from collections.abc import Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...cache_norn import NornCache
from ...modeling_norn import NornForCausalLM
from ...positions_norn import pad_left
from ...processing_norn import NornProcessor
from ..common.data import read_documents
from ..common.prompts import IMAGE, Message, encode_chat, encode_text, end_tokens, shared_length, text_part
from .alignment import Alignment
from .examples import WORDINGS, Example
from .tree import Branch, Filler, answer_logits, as_filler, grow

# Chances: that a picture follows its one question, and that it also gets a question about something else;
PICTURE_LAST, UNRELATED = 0.15, 0.3
# and that a question stands behind a long text, or follows the answer before it.
FAR, FOLLOW_UP = 0.5, 0.2
ANCHOR = 0.3  # the weight of stage one's loss, which sees far more pictures than this stage can
OWN_ANSWER_TOKENS, SENTENCE_BREAK = 20, re.compile(r"(?<=[.!?])\s")
FILLERS, DOCUMENTS, CHARACTERS_A_TOKEN = 20, 10_000, 8


class ConversationLoss:
    """Draws conversations about pictures, and scores a projector on them."""

    def __init__(
        self,
        model: NornForCausalLM,
        processor: NornProcessor,
        examples: Sequence[Example],
        alignment: Alignment,
        text: list[str],
        seed: int,
    ) -> None:
        self.model, self.processor, self.examples, self.alignment = model, processor, examples, alignment
        opening, (start,) = self._encode([_user(IMAGE, text_part("?"))])
        self.far_start = start + processor.tokens_per_picture + 1  # after a first picture and its line break
        self.unrelated = self._own_answers(WORDINGS["unrelated"]["questions"])
        self.fillers = self._read_fillers(text, opening[:start], random.Random(seed)) if text else []

    def loss(self, projector: nn.Module, seeds: list[int]) -> Tensor:
        """Each seed draws one picture and its questions, so a resumed run goes on with the same ones."""
        chosen: list[int] = []
        branches: list[Branch] = []
        for rng in map(random.Random, seeds):
            chosen.append(rng.randrange(len(self.examples)))
            branches += self._branches(self.examples[chosen[-1]], len(chosen) - 1, rng)
        tree, tokens = grow(branches), projector(self.alignment.features[chosen]).flatten(0, 1).float()
        logits = answer_logits(self.model, tree, tokens, rng.choice(self.fillers) if tree.far.any() else None)
        loss = F.cross_entropy(logits.float(), tree.answers.to(logits.device), reduction="sum") / len(branches)
        loss = loss + self.alignment.norm_weight * self.alignment.norm_loss(tokens)
        if self.alignment.usable:  # the tokens that all captions share are left free to become instructions
            loss = loss + ANCHOR * self.alignment.loss(projector, rng, common_weight=0)
        return loss

    def _branches(self, example: Example, row: int, rng: random.Random) -> list[Branch]:
        topics = rng.sample(example.topics, len(example.topics))
        pairs = [(rng.choice(topic.questions), topic.answer) for topic in topics]
        if rng.random() < PICTURE_LAST:
            return [self._branch([_user(text_part(pairs[0][0]), IMAGE), _assistant(pairs[0][1])], row, far=False)]
        if len(topics) == 1:  # reading the picture costs more than a second wording does
            pairs.append((rng.choice(topics[0].questions), topics[0].answer))
        if rng.random() < UNRELATED:
            pairs.append(rng.choice(self.unrelated))
        branches: list[Branch] = []
        for question, answer in pairs:
            if not branches or rng.random() >= FOLLOW_UP:
                messages, far = [_user(IMAGE, text_part(question))], bool(self.fillers) and rng.random() < FAR
            else:
                messages = [*messages, _user(text_part(question))]
            messages = [*messages, _assistant(answer)]
            branches.append(self._branch(messages, row, far))
        return branches

    def _branch(self, messages: list[Message], row: int, far: bool) -> Branch:
        """The last message is the answer to learn, up to the token that ends the turn."""
        ids, (start,) = self._encode(messages, add_generation_prompt=False)
        answer_start = shared_length(ids, self._encode(messages[:-1])[0])
        ends = end_tokens(self.model, self.processor.tokenizer)
        stop = next((at + 1 for at in range(answer_start, len(ids)) if ids[at] in ends), len(ids))
        size = self.processor.tokens_per_picture
        ids[start : start + size] = range(-1 - row * size, -1 - (row + 1) * size, -1)
        return Branch(ids[:stop], answer_start, self.far_start if far else None)

    def _encode(self, messages: list[Message], add_generation_prompt: bool = True) -> tuple[list[int], list[int]]:
        ids = encode_chat(self.processor.tokenizer, messages, None, add_generation_prompt, enable_thinking=False)
        return expand_placeholders(ids, self.processor)

    def _own_answers(self, questions: list[str]) -> list[tuple[str, str]]:
        """The first sentence that the model says to each question, when there is no picture."""
        prompts = [self._encode([_user(text_part(question))])[0] for question in questions]
        ids, mask = pad_left(prompts, self.model.device)
        greedy = {"max_new_tokens": OWN_ANSWER_TOKENS, "do_sample": False, "repetition_penalty": 1.0}
        replies = self.model.generate(ids, attention_mask=mask, **greedy)[:, ids.shape[1] :]
        texts = self.processor.batch_decode(replies, skip_special_tokens=True)
        return [(question, SENTENCE_BREAK.split(text)[0]) for question, text in zip(questions, texts, strict=True)]

    def _read_fillers(self, sources: list[str], head: list[int], rng: random.Random) -> list[Filler]:
        """One user's turn made of excerpts that each fill the window, as the cache stands after each but the first."""
        window, text = self.model.config.sliding_window, "\n\n".join(islice(read_documents(sources), DOCUMENTS))
        if len(text) < (span := window * CHARACTERS_A_TOKEN):
            raise ValueError(f"--text must have at least {span:,} characters, and has {len(text):,}")
        fillers: list[Filler] = []
        self._read(head, cache := NornCache())
        while len(fillers) < FILLERS:
            start = rng.randint(0, len(text) - span)
            excerpt = text[start : start + span].rstrip() + "\n\n"
            self._read(encode_text(self.processor.tokenizer, excerpt)[-window:], cache)
            if cache.get_seq_length() > window + self.far_start:
                fillers.append(as_filler(self.model, cache, self.far_start))
        return fillers

    @torch.no_grad()
    def _read(self, ids: list[int], cache: NornCache) -> None:
        self.model(torch.tensor([ids], device=self.model.device), cache=cache, logits_to_keep=1)


class TrainedProjector(nn.Module):
    """What Trainer sees and checkpoints: the projector alone."""

    def __init__(self, projector: nn.Module, conversations: ConversationLoss) -> None:
        super().__init__()
        self.projector, self.conversations = projector, conversations

    def forward(self, seeds: Tensor, cache: object) -> dict[str, Tensor]:
        return {"loss": self.conversations.loss(self.projector, seeds.flatten().tolist())}


def _user(*parts: dict[str, str]) -> Message:
    return {"role": "user", "content": list(parts)}


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def expand_placeholders(ids: list[int], processor: NornProcessor) -> tuple[list[int], list[int]]:
    """Repeats each placeholder for all of its picture's tokens. Also returns where each picture starts."""
    expanded: list[int] = []
    starts = []
    for token in ids:
        if token == processor.image_token_id:
            starts.append(len(expanded))
            expanded += [token] * processor.tokens_per_picture
        else:
            expanded.append(token)
    return expanded, starts
