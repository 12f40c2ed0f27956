"""Re-reading: before a reply, a copy of the cache reads the sentences that answer the question, and then the question.

The cache itself never holds them, so it depends only on the conversation's own tokens.
"""

from itertools import groupby
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from .archive_norn import PASSAGE, Archive
from .cache_norn import NornCache
from .configuration_norn import MOST_ARCHIVE_TOKENS
from .inputs_norn import pad_left
from .question_norn import Question, find_question, wants_summary
from .search_norn import Search, joined
from .transcript_norn import Marker, Span, Transcript, skimmed_spans

SUMMARY_PASSAGES = 8
LEAST_ROOM = 256  # tokens that may be re-read, however small the window
MODE = "dangling"
ORDER = "time"


class Source(TypedDict):
    text: str
    start: int  # it is tokens [start, end) of the row, without padding
    end: int
    role: str | None  # of the turn that it stands in


class Recollection(NamedTuple):
    ids: list[int]  # what the copy reads
    sources: list[Source]


def recall(backbone: Any, archive: Archive) -> Recollection | None:
    """None while the conversation fits the window, and when nothing in it matches the question."""
    config = backbone.config
    if backbone.holograms is None or archive.length <= config.sliding_window:
        return None
    transcript = Transcript(archive.ids(), backbone.spelling, config)
    if (question := find_question(transcript, config.sliding_window)) is None:
        return None
    search = Search(backbone, archive.indexed(backbone.write_holograms), transcript, question)
    if wants_summary(transcript.string(*question.cue)):
        wanted = _spread(search)
    else:
        wanted = [found.span for found in search.best_sentences()]
    # The best always comes. The others must leave room in the window for the question and some of its answer.
    room, spans = max(config.sliding_window * 3 // 4, LEAST_ROOM) - question.asked.size, wanted[:1]
    for span in wanted[1:]:
        if sum(each.size for each in joined([*spans, span], 1)) <= room:
            spans.append(span)
    if not (spans := joined(spans, 1 if ORDER == "time" else 0)):
        return None
    if ORDER == "best":
        spans.sort(key=lambda s: -min(i for i, w in enumerate(wanted) if s.start <= w.start < s.stop))
    turns = [next(transcript.turns_before(span.start), None) for span in spans]
    sources = [
        Source(
            text=transcript.string(*span).strip(),
            start=archive.first + span.start,
            end=archive.first + span.stop,
            role=turn and turn.marker.role,
        )
        for span, turn in zip(spans, turns, strict=True)
    ]
    quoted = [(turn and turn.marker, span) for span, turn in zip(spans, turns, strict=True)]
    return Recollection(_script(transcript, question, quoted, config.line_break_ids or []), sources)


def recall_rows(backbone: Any, cache: NornCache) -> list[Recollection | None]:
    """Rows with the same text, such as beams, share one search."""
    backbone.index_archives(cache)
    found = {archive: recall(backbone, archive) for archive in dict.fromkeys(cache.archives)}
    return [found[archive] for archive in cache.archives]


def reread(backbone: Any, cache: NornCache, recollections: list[Recollection | None]) -> Tensor:
    """Each row reads its recollection, if it has one. Returns the last hidden states, [rows, 1, hidden].

    From then on the cache is good for one reply only, and its archives hold that reply alone.
    """
    ids, mask = pad_left([each.ids if each else [] for each in recollections], backbone.device)
    blank = [Archive(MOST_ARCHIVE_TOKENS)] * len(recollections)
    cache.archives = blank
    hidden = backbone(ids, mask if len(ids) > 1 else None, cache=cache, return_dict=True).last_hidden_state
    cache.archives = blank
    return hidden[:, -1:]


def skim_mask(backbone: Any, cache: NornCache, ids: Tensor, mask: Tensor | None) -> Tensor:
    """Which of a call's tokens [B, T] to skim, given what the cache has read before them."""
    skimmed = np.zeros(ids.shape, bool)
    for row, tokens in enumerate(ids.cpu().numpy()):
        real = slice(None) if mask is None else mask[row, -len(tokens) :].bool().cpu().numpy()
        before = cache.archives[row].ids() if row < cache.batch_size else tokens[:0]
        whole = np.concatenate([before, tokens[real]])
        marks = np.zeros(len(whole), bool)
        for span in skimmed_spans(Transcript(whole, backbone.spelling, backbone.config), backbone.config.sliding_window):
            marks[span.start : span.stop] = True
        skimmed[row, real] = marks[len(before) :]
    return torch.from_numpy(skimmed).to(ids.device)


def _spread(search: Search) -> list[Span]:
    """From each of several equal stretches, the longest sentence that leaves room for the others."""
    first = max(search.start, next((turn.start for turn in _first_user_turn(search.transcript)), 0))
    starts = np.linspace(first, max(first, len(search.transcript) - 2 * PASSAGE), SUMMARY_PASSAGES).astype(int).tolist()
    chosen = []
    for start in starts:
        sentences = [each for each in search.sentences_around(Span(start, start + PASSAGE)) if each.start >= first]
        chosen += sorted(sentences, key=lambda each: abs(each.size - PASSAGE // 2))[:1]
    return chosen


def _first_user_turn(transcript: Transcript) -> list[Any]:
    return [turn for turn in transcript.turns_before(len(transcript)) if turn.marker.role == "user"][-1:]


def _script(
    transcript: Transcript, question: Question, quoted: list[tuple[Marker | None, Span]], line_break: list[int]
) -> list[int]:
    """The quotations in their order, each in a turn of its own speaker, and then the question.

    A quotation holds no control token, and text from a system turn comes back as the user's.
    """

    def paragraphs(spans: list[Span]) -> list[int]:
        ids = [token for span in spans for token in (*line_break * 2, *transcript.ids[slice(*span)].tolist())]
        return ids[2 * len(line_break) :]

    if question.reply_opens_at is None:
        return line_break * 2 + paragraphs([*(span for _, span in quoted), question.asked])
    user, assistant = transcript.markers[:2]
    spoken = [(user if marker is None or marker.role == "system" else marker, span) for marker, span in quoted]
    ids = [] if MODE == "dangling" else list(assistant.closing)
    for marker, run in groupby([*spoken, (user, question.asked)], lambda pair: pair[0]):
        ids += marker.opening + paragraphs([span for _, span in run]) + marker.closing
    return ids + transcript.ids[question.reply_opens_at :].tolist()
