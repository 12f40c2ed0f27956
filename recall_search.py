"""Finds the sentences of an archive that answer a question.

The holograms and an exact match on words choose a few passages. Those pass through the model's first layers again,
and each of their sentences is scored by how much of the question it covers.
"""

import re
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from .recall_archive import PAGE, PASSAGE, Archive
from .recall_question import Question, is_identifier, is_question, leans_back, offsets_of, words_of
from .recall_transcript import OTHER_TURN, SAME_LINE, Span, Transcript

PROBES = 16  # of a question's rarest tokens, with which the holograms are read
LOOKED_AT = 8  # pairs of passages
MARGIN = 48  # tokens around them, so that their first and last sentences are whole
COMMON, LEAST_RARITY = 4.0, 0.1  # a token's rarity is -ln of its frequency in the archive, less COMMON
SATURATION = 1.2  # BM25's k1
SHORTEST_COUNTED = 2**15  # tokens; in a shorter archive, a word that stands once would seem common
CONTEXT_WEIGHT, BORROWED_WORDS = 0.25, 2  # of the exchange that a question leans on
IDENTIFIER_WEIGHT = 2.5
EXACT_WEIGHT = 0.75  # of a sentence's coverage; the rest is from its states
REACHES = (0, 1, 3)  # a sentence scores the mean coverage of itself with so many neighbours on each side
ASSISTANT_WEIGHT = 0.7  # an earlier reply echoes its question, right or wrong
# Something is recalled if it has all of the question's words, or if its coverage times the improbability of the words
# that it has reaches this. An improbability of 1 is that of a word which only one passage holds.
ENOUGH = 0.55
CLOSE = 0.85  # of the best score, for another sentence to be recalled with it
MOST_SENTENCES = 3
WORTH_ADDING, WORTH_FETCHING = 0.1, 0.25  # coverage that a neighbour must add; and a sentence from elsewhere


class Cue(NamedTuple):
    states: Tensor  # [tokens, hidden]
    rarity: Tensor  # [tokens]
    hits: list[np.ndarray]  # for each word, the places where it stands
    idf: np.ndarray  # [words]


class Candidate(NamedTuple):
    score: float
    sentence: Span
    place: int  # among those of its stretch
    stretch: list[Span]
    covered: Tensor  # [stretch, tokens + words] of the question, weighted so that all of it comes to 1


class Search:
    """One question's search of one archive, whose whole pages have their holograms."""

    def __init__(self, backbone: PreTrainedModel, archive: Archive, transcript: Transcript, question: Question) -> None:
        self.backbone, self.archive, self.transcript, self.question = backbone, archive, transcript, question
        self.start = archive.dropped - archive.first
        self.passages = -(-len(transcript) // PASSAGE)
        self.exact_weight = EXACT_WEIGHT * backbone.config.recall_exact_match
        self.cue = self._cue()

    def _states(self, span: Span) -> Tensor:
        return self.backbone.holograms(self.backbone.early_states(self.transcript.ids[span.start : span.stop]))

    def _cue(self) -> Cue:
        transcript, question = self.transcript, self.question
        context = question.context if leans_back(transcript.string(*question.cue)) else []
        ids = transcript.ids.clip(min=0)
        counts, states, rarity = np.bincount(ids), [], []
        for span in (question.cue, *context):
            surprisal = -np.log(counts[ids[span.start : span.stop]] / max(len(ids), SHORTEST_COUNTED))
            surprisal[[not words_of(transcript.string(place, place + 1)) for place in range(*span)]] = 0
            rarity.append((surprisal - COMMON).clip(min=LEAST_RARITY) * (1 if span == question.cue else CONTEXT_WEIGHT))
            states.append(self._states(span))

        text = transcript.text.lower()

        def places_of(word: str) -> np.ndarray:
            offsets = np.array(offsets_of(word, text), np.int32)
            places = transcript.offsets.searchsorted(offsets, "right") - 1
            for start, stop in (question.asked, *context):
                places = places[(places < start) | (places >= stop)]
            return places

        hits = {word: places_of(word) for word in words_of(transcript.string(*question.cue))}
        earlier = " ".join(transcript.string(*span) for span in context)
        borrowed = {word: places for word in words_of(earlier) if word not in hits and len(places := places_of(word))}
        names = set(map(str.lower, re.findall(r"(?<=\w )[A-Z]\w+", earlier)))
        likeliest = sorted(borrowed, key=lambda word: (word not in names, len(borrowed[word])))[:BORROWED_WORDS]
        hits |= {word: borrowed[word] for word in likeliest}

        holding = np.array([len(np.unique(places // PASSAGE)) for places in hits.values()])
        weights = np.array(
            [IDENTIFIER_WEIGHT if is_identifier(word, transcript.string(*question.cue)) else 1 for word in hits]
        )
        idf = np.log1p((self.passages - holding + 0.5) / (holding + 0.5)) * weights
        return Cue(torch.cat(states), torch.from_numpy(np.concatenate(rarity)).float(), list(hits.values()), idf)

    def hologram_scores(self) -> np.ndarray:
        """One for each passage together with the next."""
        holograms, tail = self.archive.holograms, self.transcript.ids[len(self.archive.holograms) * PAGE :]
        unfinished = self.backbone.write_holograms(tail) if len(tail) else b""
        rarity, rarest = self.cue.rarity.topk(min(PROBES, len(self.cue.rarity)))
        held = self.backbone.holograms.score(b"".join((*holograms, unfinished)), self.cue.states[rarest])
        # A token counts once for the two, and only by as much as it stands out there.
        held = ((held - held.mean(0)) / (held.std(0, correction=0) + 1e-9)).clamp(min=0)
        return (torch.maximum(held, F.pad(held[1:], (0, 0, 0, 1))) @ rarity).numpy()

    def exact_scores(self) -> np.ndarray:
        """BM25, likewise."""
        scores = np.zeros(self.passages)
        for places, idf in zip(self.cue.hits, self.cue.idf, strict=True):
            counts = np.bincount(places // PASSAGE, minlength=self.passages + 1)
            counts = counts[:-1] + counts[1:]
            scores += idf * counts / (counts + SATURATION)
        return scores

    def scores(self) -> np.ndarray:
        return standardised(self.hologram_scores()) + standardised(self.exact_scores()) * bool(self.exact_weight)

    def best_passages(self, scores: np.ndarray, count: int) -> list[Span]:
        """Pairs that do not overlap, best first. Of equals the latest wins."""
        scores, spans = scores.astype(float), list[Span]()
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
        # The first and the last may have been cut.
        if start > 0 and sentences and sentences[0].stop <= span.start:
            del sentences[0]
        if stop < end and sentences and sentences[-1].start >= span.stop:
            del sentences[-1]
        return [each for each in sentences if each.stop <= asked.start or each.start >= asked.stop]

    def best_sentences(self) -> list[Span]:
        """Best first, each with the neighbours that it needs. Empty if nothing covers enough of the question."""
        candidates = self.candidates()
        if not candidates or not self._is_evidence(candidates[0]):
            return []
        best, chosen = candidates[0], candidates[:1]
        for each in candidates[1:]:
            # Beside a chosen sentence it scores well on that one's account, so it must cover as much itself.
            beside = any(
                each.stretch is other.stretch and abs(each.place - other.place) <= REACHES[-1] for other in chosen
            )
            earns_it = not beside or each.covered[each.place].sum() >= CLOSE * best.covered[best.place].sum()
            if each.score >= CLOSE * best.score and earns_it and len(chosen) < MOST_SENTENCES:
                chosen.append(each)
        widened = [self._widened(each) for each in chosen]
        held = torch.stack([each.covered[places].amax(0) for each, places in zip(chosen, widened, strict=True)]).amax(0)
        spans = [
            Span(each.stretch[places.start].start, each.stretch[places.stop - 1].stop)
            for each, places in zip(chosen, widened, strict=True)
        ]
        # The rest of the question may be answered far away, as by a table's header.
        gain, sentence = max((_gain(each.covered[each.place], held), each.sentence) for each in candidates)
        return [spans[0], sentence, *spans[1:]] if gain >= WORTH_FETCHING else spans

    def _is_evidence(self, candidate: Candidate) -> bool:
        """Re-reading a chance match would spoil the answer to a question about something else."""
        coverage = candidate.score / self._trust(candidate.sentence)
        if not self.exact_weight:
            return coverage >= ENOUGH / 2
        nearby = candidate.covered[max(candidate.place - 1, 0) : candidate.place + 2]
        present = nearby[:, len(self.cue.rarity) :].any(0).numpy()
        if present.all():
            return self.question.is_explicit or len(present) > 1
        return coverage * self.cue.idf[present].sum() / np.log1p(self.passages) >= ENOUGH

    def candidates(self) -> list[Candidate]:
        """Best first; of equals, the latest."""
        if not self.cue.hits:
            return []
        rarity, idf = self.cue.rarity, torch.from_numpy(self.cue.idf).float()
        weights = torch.cat([(1 - self.exact_weight) * rarity / rarity.sum(), self.exact_weight * idf / idf.sum()])
        candidates = []
        for passages in joined(self.best_passages(self.scores(), LOOKED_AT), 2 * MARGIN):
            if not (stretch := self.sentences_around(passages)):
                continue
            trust = torch.tensor([self._trust(sentence) for sentence in stretch])
            covered = self._coverage(stretch) * weights * trust[:, None]
            scores = torch.stack([F.max_pool1d(covered.T, 2 * reach + 1, 1, reach).sum(0) for reach in REACHES]).mean(0)
            candidates += [
                Candidate(score, stretch[place], place, stretch, covered)
                for place, score in enumerate(scores.tolist())
                if trust[place]
            ]
        return sorted(candidates, key=lambda each: each[:2], reverse=True)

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

    def _widened(self, candidate: Candidate) -> slice:
        """The places in its stretch that are re-read with it."""
        _, _, place, stretch, covered = candidate

        def breaks(before: int) -> int:
            inside = 0 <= before < len(stretch) - 1
            return self.transcript.breaks_between(*stretch[before : before + 2]) if inside else OTHER_TURN

        first = place - (breaks(place - 1) == SAME_LINE)
        last = place + (breaks(place) == SAME_LINE)
        for other in (place - 1, place + 1, place - 2, place + 2):
            reachable = all(breaks(before) < OTHER_TURN for before in range(min(other, place), max(other, place)))
            if reachable and _gain(covered[other], covered[first : last + 1].amax(0)) >= WORTH_ADDING:
                first, last = min(first, other), max(last, other)
        goes_on = self.transcript.string(*stretch[last]).rstrip().endswith(tuple(":?=([{"))
        return slice(first, last + 1 + (goes_on and breaks(last) < OTHER_TURN))


def _gain(covered: Tensor, held: Tensor) -> float:
    return float((covered - held).clamp(min=0).sum())


def joined(spans: list[Span], gap: int = 0) -> list[Span]:
    """In order, with those made one that overlap or are at most `gap` apart."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].stop + gap:
            span = Span(merged[-1].start, max(merged.pop().stop, span.stop))
        merged.append(span)
    return merged


def standardised(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean()) / (scores.std() + 1e-9)
