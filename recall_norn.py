"""Re-reading: before a reply, a copy of the cache reads the sentences that answer the question, and then the question.

The cache itself never holds them, so it depends only on the conversation's own tokens.
"""

from functools import partial
from itertools import groupby
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .cache_norn import NornCache
from .configuration_norn import MOST_ARCHIVE_TOKENS, NornConfig
from .positions_norn import pad_left
from .recall_archive import PAGE, PASSAGE, Archive
from .recall_pictures import Pointer, Shown, find_pictures, pointed_to
from .recall_question import ABOUT_A_PICTURE, Question, find_question, wants_summary, words_of
from .recall_search import Search, joined
from .recall_transcript import Span, Transcript, Turn, skimmed_spans

SUMMARY_PASSAGES = 8
LEAST_ROOM = 256  # tokens that may be re-read, however small the window


class Source(TypedDict):
    text: str
    start: int  # it is tokens [start, end) of the row, without padding
    end: int
    role: str | None  # of the turn that it stands in
    picture: NotRequired[int]  # its number in the conversation, from 1, if this is one


class Recollection(NamedTuple):
    ids: list[int]  # what the copy reads
    replaced: int  # of the prompt's last tokens: the opening of the reply, which `ids` end with instead
    sources: list[Source]
    pictures: bytes = b""  # the tokens of its placeholders. With any, the copy forgets all else first


def _question_of(backbone: PreTrainedModel, archive: Archive) -> tuple[Transcript, Question] | None:
    """None while the conversation fits the window, and when it does not end in something to answer."""
    config = backbone.config
    if backbone.holograms is None or archive.length <= config.sliding_window:
        return None
    transcript = Transcript(archive.ids(), backbone.spelling, config)
    question = find_question(transcript, config.sliding_window)
    return None if question is None else (transcript, question)


def start_search(backbone: PreTrainedModel, archive: Archive) -> Search | None:
    found = _question_of(backbone, archive)
    return None if found is None else Search(backbone, archive.indexed(backbone.write_holograms), *found)


def recall(backbone: PreTrainedModel, archive: Archive) -> Recollection | None:
    """None when there is no question, or nothing matches it."""
    if (found := _question_of(backbone, archive)) is None:
        return None
    config, (transcript, question) = backbone.config, found
    pictures = find_pictures(transcript, config, backbone.vision.tokens_per_picture) if backbone.vision else []
    cue, look_again = transcript.string(*question.cue), partial(_look_again, backbone, archive, *found)
    if not (archive.picture_capacity and question.reply_opens_at):
        if config.image_token_id and ABOUT_A_PICTURE.search(cue) and config.image_token_id in transcript.ids:
            return None  # only the slots hold it
        pictures = []
    pointer = pointed_to(transcript, question, pictures) if pictures else None
    if pointer and (pointer.is_sure or len(words_of(cue)) < 2):  # one word, such as "sign", stands in any long text
        return look_again(pointer, pictures)
    search, summarises = Search(backbone, archive.indexed(backbone.write_holograms), *found), wants_summary(cue)
    if not (wanted := _spread(search) if summarises else search.best_sentences()):
        return pointer and look_again(pointer, pictures)
    best = wanted[0]
    if not summarises and (captioned := [each for each in pictures if len(joined([each.caption, best])) == 1]):
        return look_again(Pointer(captioned[-1:], False, question.asked.start), pictures, with_caption=True)
    return _quote(search, wanted, asks=not summarises)


def _quote(search: Search, wanted: list[Span], asks: bool) -> Recollection:
    config, transcript, question = search.backbone.config, search.transcript, search.question
    # The best always comes. The others must leave room in the window for the question and some of its answer.
    room, spans = max(config.sliding_window * 3 // 4, LEAST_ROOM) - question.asked.size, wanted[:1]
    for span in wanted[1:]:
        if sum(each.size for each in joined([*spans, span])) <= room:
            spans.append(span)
    quoted = [(span, next(transcript.turns_before(span.start), None)) for span in joined(spans)]
    sources = [_source(search.archive, transcript, span, transcript.string(*span).strip()) for span, _ in quoted]
    script = _script(transcript, question, quoted, config.recall_phrases, asks)
    return Recollection(script, len(transcript) - (question.reply_opens_at or len(transcript)), sources)


def _source(archive: Archive, transcript: Transcript, span: Span, text: str) -> Source:
    role = next((turn.marker.role for turn in transcript.turns_before(span.start)), None)
    return Source(text=text, start=archive.first + span.start, end=archive.first + span.stop, role=role)


def _look_again(
    backbone: PreTrainedModel,
    archive: Archive,
    transcript: Transcript,
    question: Question,
    pointer: Pointer,
    pictures: list[Shown],
    with_caption: bool = False,
) -> Recollection | None:
    """A conversation of its own: the system turn, the pictures and the question. A small model mixes pictures up."""
    config, token_bytes = backbone.config, 2 * backbone.config.hidden_size
    message = next((turn.start for turn in transcript.turns_before(question.asked.start)), 0)
    if len(pictures) == 1 and max(message, len(transcript) - config.sliding_window) <= pictures[0].tokens.start:
        return None  # it has only just been shown, and what was said before may bear on it

    def tokens_of(picture: Shown) -> bytes:
        start, stop = picture.tokens
        kept = archive.picture_between(archive.first + start, archive.first + stop, token_bytes)
        is_whole = len(kept) == token_bytes * (transcript.ids[start:stop] == config.image_token_id).sum()
        return kept if is_whole else b""

    kept, sources = {picture: tokens_of(picture) for picture in pointer.pictures}, []
    for picture, tokens in kept.items():
        text = f"picture {picture.number}" + ("" if tokens else ", which the archive no longer holds")
        sources.append(_source(archive, transcript, picture.tokens, text))
        sources[-1]["picture"] = picture.number
    spans = [span for each in kept if kept[each] for span in (each.tokens, each.caption)[: 1 + with_caption]]
    if not spans:  # the reply goes on as it would have, and its source says why it cannot be trusted
        return Recollection(transcript.ids[-1:].tolist(), 1, sources)
    # As much is said again as fits the window and holds no other picture, and at least the question.
    latest_other = max((each.tokens.stop for each in pictures if not kept.get(each)), default=0)
    starts = sorted(at for at in (pointer.since, message, question.asked.start) if at >= latest_other)
    scripts = [joined([*spans, Span(start, len(transcript))]) for start in starts]
    if not scripts:
        return None
    script = next((each for each in scripts if sum(span.size for span in each) < config.sliding_window), scripts[-1])
    ids = [token for span in script for token in transcript.ids[slice(*span)].tolist()]
    return Recollection(_opening(transcript, archive, config) + ids, 0, sources, b"".join(kept.values()))


def _opening(transcript: Transcript, archive: Archive, config: NornConfig) -> list[int]:
    """The conversation up to the first word that the user said, or else the template's own start."""
    users = [turn for turn in transcript.turns_before(min(LEAST_ROOM, len(transcript))) if turn.marker.role == "user"]
    ids = transcript.ids[: users[-1].start].tolist() if users and not archive.first else []
    return ids if ids and config.image_token_id not in ids else [*(config.recall_phrases or {})["opening"]]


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
    inputs = {"input_ids": ids}
    if any(afresh := [bool(each and each.pictures) for each in recollections]):
        kept = torch.frombuffer(bytearray().join(each.pictures for each in recollections if each), dtype=torch.bfloat16)
        embeds, is_new = backbone.embed_tokens(ids), torch.tensor(afresh, device=ids.device)[:, None]
        placeholders = (ids == backbone.config.image_token_id) & is_new & mask.bool()
        embeds = embeds.masked_scatter(placeholders[..., None].to(embeds.device), kept.to(embeds))
        inputs = {"inputs_embeds": embeds, "position_ids": mask.cumsum(1) - is_new.long()}  # a 0 starts a document
    hidden = backbone(
        **inputs, attention_mask=mask if len(ids) > 1 else None, cache=cache, return_dict=True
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
