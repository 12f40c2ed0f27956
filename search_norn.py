"""Finds the sentences of an archive that answer a question.

The holograms and an exact match on words choose a few passages. Those pass through the model's first layers again,
and each of their sentences is scored by how much of the question it covers.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .archive_norn import PAGE, PASSAGE, Archive
from .question_norn import Question, is_question, leans_back, pattern_for, words_of
from .transcript_norn import Span, Transcript

LOOKED_AT = 8  # pairs of passages
MARGIN = 48  # tokens around them, so that their first and last sentences are whole
COMMON, LEAST_RARITY = 4.0, 0.1  # a token's rarity is -ln of its frequency in the archive, less COMMON
SATURATION = 1.2  # BM25's k1
CONTEXT_WEIGHT = 0.5  # of what a question leans on
EXACT_WEIGHT = 0.5  # of a sentence's coverage; the rest is from its states
NEIGHBOURS = 2  # sentences on each side, whose coverage counts too
NEIGHBOUR_WEIGHT = 0.5
ASSISTANT_WEIGHT = 0.7  # an earlier reply echoes its question, right or wrong
ENOUGH = 0.0  # coverage below which nothing is recalled
CLOSE = 0.9  # of the best score, for another sentence to be recalled with it
MOST_SENTENCES = 3
WORTH_ADDING = 0.1  # coverage that a neighbour must add
BEFORE, AFTER = 1, 0
PAD = 0


class Cue(NamedTuple):
    states: Tensor  # [tokens, hidden]
    rarity: Tensor  # [tokens]
    hits: list[np.ndarray]  # for each word, the places where it stands
    idf: np.ndarray  # [words]


class Found(NamedTuple):
    span: Span
    score: float


class Search:
    """One question's search of one archive, whose whole pages have their holograms."""

    def __init__(self, backbone: Any, archive: Archive, transcript: Transcript, question: Question) -> None:
        self.backbone, self.archive, self.transcript, self.question = backbone, archive, transcript, question
        self.start = archive.dropped - archive.first
        self.passages = -(-len(transcript) // PASSAGE)
        self.cue = self._cue()

    def _states(self, span: Span) -> Tensor:
        return self.backbone.holograms(self.backbone.early_states(self.transcript.ids[span.start : span.stop]))

    def _cue(self) -> Cue:
        transcript, question = self.transcript, self.question
        parts = [(question.cue, 1.0)]
        if leans_back(transcript.string(*question.cue)):
            parts += [(span, CONTEXT_WEIGHT) for span in question.context]
        ids = transcript.ids.clip(min=0)
        counts, states, rarity, words = np.bincount(ids), [], [], {}
        for span, weight in parts:
            surprisal = -np.log(counts[ids[span.start : span.stop]] / max(len(ids), 2**15))
            rarity.append(weight * (surprisal - COMMON).clip(min=LEAST_RARITY))
            states.append(self._states(span))
            words = dict.fromkeys(words_of(transcript.string(*span)), weight) | words
        text, hits = transcript.text.lower(), []
        for word in words:
            offsets = np.array([match.start() for match in pattern_for(word).finditer(text)], np.int32)
            places = transcript.offsets.searchsorted(offsets, "right") - 1
            hits.append(places[(places < question.asked.start) | (places >= question.asked.stop)])
        holding = np.array([len(np.unique(places // PASSAGE)) for places in hits])
        idf = np.log1p((self.passages - holding + 0.5) / (holding + 0.5)) * np.array(list(words.values()))
        return Cue(torch.cat(states), torch.from_numpy(np.concatenate(rarity)).float(), hits, idf)

    def hologram_scores(self) -> np.ndarray:
        """One for each passage together with the next."""
        holograms, tail = self.archive.holograms, self.transcript.ids[len(self.archive.holograms) * PAGE :]
        unfinished = self.backbone.write_holograms(tail) if len(tail) else b""
        scores = self.backbone.holograms.score(b"".join((*holograms, unfinished)), self.cue.states, self.cue.rarity)
        return scores + np.append(scores[1:], scores.mean())

    def exact_scores(self) -> np.ndarray:
        """BM25, likewise."""
        scores = np.zeros(self.passages)
        for places, idf in zip(self.cue.hits, self.cue.idf, strict=True):
            counts = np.bincount(places // PASSAGE, minlength=self.passages + 1)
            counts = counts[:-1] + counts[1:]
            scores += idf * counts / (counts + SATURATION)
        return scores

    def scores(self) -> np.ndarray:
        return _standardised(self.hologram_scores()) + _standardised(self.exact_scores())

    def best_passages(self, scores: np.ndarray, count: int) -> list[Span]:
        """Pairs that do not overlap, best first. Of equals the latest wins."""
        scores, spans = scores.astype(float), []
        scores[: self.start // PASSAGE] = -np.inf
        while len(spans) < count and scores.max() > -np.inf:
            best = len(scores) - 1 - int(scores[::-1].argmax())
            scores[max(best - 1, 0) : best + 2] = -np.inf
            spans.append(Span(max(best * PASSAGE, self.start), min((best + 2) * PASSAGE, len(self.transcript))))
        return spans

    def sentences_around(self, span: Span) -> list[Span]:
        """Whole ones, but for the question and what follows it."""
        asked, end = self.question.asked, self.question.reply_opens_at or len(self.transcript)
        start, stop = max(span.start - MARGIN, self.start), min(span.stop + MARGIN, end)
        sentences = self.transcript.sentences(start, stop) if start < stop else []
        if len(sentences) > 2:  # the first and the last may have been cut
            sentences = sentences[start > 0 and sentences[0].stop < span.start : -1 if stop < end and sentences[-1].start > span.stop else None]
        return [each for each in sentences if each.stop <= asked.start or each.start >= asked.stop]

    def best_sentences(self) -> list[Found]:
        """Best first, each with the neighbours that it needs. Empty if nothing covers enough of the question."""
        if not self.cue.hits:
            return []
        weights = torch.cat(
            [
                (1 - EXACT_WEIGHT) * self.cue.rarity / self.cue.rarity.sum(),
                EXACT_WEIGHT * torch.from_numpy(self.cue.idf / self.cue.idf.sum()).float(),
            ]
        )
        candidates = []
        for stretch in joined(self.best_passages(self.scores(), LOOKED_AT), 2 * MARGIN):
            if not (sentences := self.sentences_around(stretch)):
                continue
            covered = self._coverage(sentences) * weights
            nearby = F.max_pool1d(covered.T, 2 * NEIGHBOURS + 1, 1, NEIGHBOURS).T
            scores = torch.lerp(covered.sum(1), nearby.sum(1), NEIGHBOUR_WEIGHT).tolist()
            for index, (sentence, score) in enumerate(zip(sentences, scores, strict=True)):
                candidates.append((score * self._trust(sentence), sentence, index, sentences, covered))
        candidates.sort(key=lambda candidate: candidate[:2], reverse=True)
        if not candidates or (best := candidates[0][0]) < ENOUGH:
            return []
        return [
            Found(self._widened(sentences, index, covered), score)
            for score, _, index, sentences, covered in candidates[:MOST_SENTENCES]
            if score >= CLOSE * best
        ]

    def _coverage(self, sentences: list[Span]) -> Tensor:
        """[sentences, tokens + words] how well each holds each of the question's tokens, and then each of its words."""
        first = sentences[0].start
        likeness = (self._states(Span(first, sentences[-1].stop)) @ self.cue.states.T).square().float().cpu()
        soft = torch.stack([likeness[start - first : stop - first].amax(0) for start, stop in sentences])
        exact = np.stack([np.diff(places.searchsorted(np.array(sentences)))[:, 0] > 0 for places in self.cue.hits], 1)
        return torch.cat([soft, torch.from_numpy(exact)], 1)

    def _trust(self, sentence: Span) -> float:
        """An earlier question is no answer."""
        transcript = self.transcript
        turn = next(transcript.turns_before(sentence.start), None)
        if turn and turn.marker.role == "assistant":
            return ASSISTANT_WEIGHT
        later = transcript.controls[transcript.controls.searchsorted(sentence.stop) :]
        ends_turn = turn and len(later) and later[0] - sentence.stop < PASSAGE // 2
        return 0.0 if ends_turn and is_question(transcript, sentence) else 1.0

    def _widened(self, sentences: list[Span], index: int, covered: Tensor) -> Span:
        def breaks(before: int) -> int:
            inside = 0 <= before < len(sentences) - 1
            return self.transcript.breaks_between(*sentences[before : before + 2]) if inside else 3

        first = last = index
        for _ in range(NEIGHBOURS):
            held = covered[first : last + 1].amax(0)
            for other in (index - 1, index + 1, index - 2, index + 2):
                apart = max(breaks(before) for before in range(min(other, index), max(other, index)))
                if apart < 3 and (covered[other] - held).clamp(min=0).sum() >= WORTH_ADDING:
                    first, last = min(first, other), max(last, other)
                    break
        while index - first < BEFORE and breaks(first - 1) == 0:
            first -= 1
        while last - index < AFTER and breaks(last) == 0:
            last += 1
        if self.transcript.string(*sentences[last]).rstrip().endswith((":", "?", "=", "(", "[", "{")) and breaks(last) < 3:
            last += 1
        return Span(sentences[first].start, sentences[last].stop)


def joined(spans: list[Span], gap: int = 0) -> list[Span]:
    """In order, with those made one that overlap or are at most `gap` apart."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].stop + gap:
            span = Span(merged[-1].start, max(merged.pop().stop, span.stop))
        merged.append(span)
    return merged


def _standardised(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean()) / (scores.std() + 1e-9)
