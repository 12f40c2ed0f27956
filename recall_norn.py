"""Re-reading: before a reply, a copy of the cache reads the sentences that answer the question, and then the question.

The cache itself never holds them, so it depends only on the conversation's own tokens.
"""

from itertools import groupby
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .cache_norn import NornCache
from .configuration_norn import MOST_ARCHIVE_TOKENS
from .positions_norn import pad_left
from .recall_archive import PAGE, PASSAGE, Archive
from .recall_question import ABOUT_A_PICTURE, Question, find_question, wants_summary
from .recall_search import Search, joined
from .recall_transcript import Span, Transcript, Turn, skimmed_spans

SUMMARY_PASSAGES = 8
LEAST_ROOM = 256  # tokens that may be re-read, however small the window


class Source(TypedDict):
    text: str
    start: int  # it is tokens [start, end) of the row, without padding
    end: int
    role: str | None  # of the turn that it stands in


class Recollection(NamedTuple):
    ids: list[int]  # what the copy reads
    replaced: int  # of the prompt's last tokens: the opening of the reply, which `ids` end with instead
    sources: list[Source]


def start_search(backbone: PreTrainedModel, archive: Archive) -> Search | None:
    """None while the conversation fits the window, and when it does not end in something to answer."""
    config = backbone.config
    if backbone.holograms is None or archive.length <= config.sliding_window:
        return None
    transcript = Transcript(archive.ids(), backbone.spelling, config)
    if (question := find_question(transcript, config.sliding_window)) is None:
        return None
    has_pictures = config.image_token_id is not None and config.image_token_id in transcript.ids
    if has_pictures and ABOUT_A_PICTURE.search(transcript.string(*question.cue)):
        return None
    return Search(backbone, archive.indexed(backbone.write_holograms), transcript, question)


def recall(backbone: PreTrainedModel, archive: Archive) -> Recollection | None:
    """None also when nothing matches the question."""
    if (search := start_search(backbone, archive)) is None:
        return None
    config, transcript, question = backbone.config, search.transcript, search.question
    summarises = wants_summary(transcript.string(*question.cue))
    wanted = _spread(search) if summarises else search.best_sentences()
    if not wanted:
        return None
    # The best always comes. The others must leave room in the window for the question and some of its answer.
    room, spans = max(config.sliding_window * 3 // 4, LEAST_ROOM) - question.asked.size, wanted[:1]
    for span in wanted[1:]:
        if sum(each.size for each in joined([*spans, span])) <= room:
            spans.append(span)
    quoted = [(span, next(transcript.turns_before(span.start), None)) for span in joined(spans)]
    sources = [
        Source(
            text=transcript.string(*span).strip(),
            start=archive.first + span.start,
            end=archive.first + span.stop,
            role=turn.marker.role if turn else None,
        )
        for span, turn in quoted
    ]
    script = _script(transcript, question, quoted, config.recall_phrases, asks=not summarises)
    return Recollection(script, len(transcript) - (question.reply_opens_at or len(transcript)), sources)


def recall_rows(backbone: PreTrainedModel, cache: NornCache) -> list[Recollection | None]:
    """Rows with the same text, such as beams, share one search."""
    backbone.index_archives(cache)
    found = {archive: recall(backbone, archive) for archive in dict.fromkeys(cache.archives)}
    return [found[archive] for archive in cache.archives]


def reread(backbone: PreTrainedModel, cache: NornCache, recollections: list[Recollection | None]) -> Tensor:
    """Each row reads its recollection, if it has one. Returns the last hidden states, [rows, 1, hidden].

    From then on the cache is good for one reply only, and its archives hold that reply alone.
    """
    ids, mask = pad_left([each.ids if each else [] for each in recollections], backbone.device)
    cache.blank_last([each.replaced if each else 0 for each in recollections])
    blank = [Archive(MOST_ARCHIVE_TOKENS)] * len(recollections)
    cache.archives = blank
    hidden = backbone(
        ids, attention_mask=mask if len(ids) > 1 else None, cache=cache, return_dict=True
    ).last_hidden_state
    cache.archives = blank
    return hidden[:, -1:]


def skim_mask(backbone: PreTrainedModel, cache: NornCache, ids: Tensor, mask: Tensor | None) -> Tensor:
    """Which of a call's tokens [B, T] to skim, given what the cache has read before them."""
    skimmed = np.zeros(ids.shape, bool)
    for row, tokens in enumerate(ids.cpu().numpy()):
        real = slice(None) if mask is None else mask[row, -len(tokens) :].bool().cpu().numpy()
        before = cache.archives[row].ids() if row < cache.batch_size else tokens[:0]
        whole = np.concatenate([before, tokens[real]])
        marks = np.zeros(len(whole), bool)
        for span in skimmed_spans(
            Transcript(whole, backbone.spelling, backbone.config), backbone.config.sliding_window
        ):
            marks[span.start : span.stop] = True
        skimmed[row, real] = marks[len(before) :]
    return torch.from_numpy(skimmed).to(ids.device)


def _spread(search: Search) -> list[Span]:
    """A sentence of about half a passage from the middle of each of several equal stretches, after the system turn."""
    turns = [turn for turn in search.transcript.turns_before(search.start + PAGE) if turn.marker.role != "system"]
    first = max(search.start, turns[-1].start if turns else 0)
    stretch = (len(search.transcript) - first) / SUMMARY_PASSAGES
    chosen = []
    for start in (first + int((number + 0.5) * stretch) for number in range(SUMMARY_PASSAGES)):
        sentences = [each for each in search.sentences_around(Span(start, start + PASSAGE)) if each.start >= first]
        chosen += sorted(sentences, key=lambda each: abs(each.size - PASSAGE // 2))[:1]
    return chosen


def _script(
    transcript: Transcript,
    question: Question,
    quoted: list[tuple[Span, Turn | None]],
    phrases: dict[str, list[int]],
    asks: bool,
) -> list[int]:
    """The quotations in their order, each in a turn of its own speaker, and then the question.

    A quotation holds no control token, and text from a system turn comes back as the user's.
    """

    def ids_of(span: Span) -> list[int]:
        return transcript.ids[span.start : span.stop].tolist()

    gap = phrases["gap"]
    if question.reply_opens_at is None:
        return [token for span in (*(span for span, _ in quoted), question.asked) for token in gap + ids_of(span)]
    user = transcript.markers[0]
    said = [(turn.marker if turn and turn.marker.role != "system" else user, ids_of(span)) for span, turn in quoted]
    # A tool's description or an earlier reply is no text to answer from: the model should stay free to act.
    of_documents = all(turn is None or turn.marker.role in ("user", "tool") for _, turn in quoted)
    request = phrases["request"] if asks and question.is_explicit and of_documents else []
    ids: list[int] = []
    for marker, run in groupby([*said, (user, request + ids_of(question.asked))], lambda pair: pair[0]):
        first, *others = (text for _, text in run)
        heading = phrases["heading"] if marker == user and others else []
        ids += marker.opening + heading + first + [token for text in others for token in gap + text] + marker.closing
    return ids + ids_of(Span(question.reply_opens_at, len(transcript)))
