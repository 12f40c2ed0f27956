"""Finds the pictures of a conversation, and those that a question points to: by name, by number or by their text.

The word lists are English. In other languages a picture is found by its file's name, or through its caption.
"""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from .configuration_norn import NornConfig
from .recall_question import Question, leans_back, offsets_of, words_of
from .recall_transcript import Span, Transcript

CAPTION = 64  # tokens of the text beside a picture that count as its own
MOST_PICTURES = 2  # that are re-read together
FOLLOW_UPS = 6  # questions in a row that may each lean on the one before
NOUNS = "picture|image|photo|photograph|pic|screenshot|snapshot"
# These may also mean something in a document, so a sentence that answers the question comes first.
LOOSE_NOUNS = (
    "scan|frame|slide|page|figure|chart|graph|plot|diagram|drawing|sketch|painting|map|poster|sign|label|receipt"
    "|invoice|ticket|menu|logo|meme"
)
ANY_NOUN = f"{NOUNS}|{LOOSE_NOUNS}"
CARDINALS = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth"
)
TENS = {
    stem: 10 * n for n, stem in enumerate(("twent", "thirt", "fort", "fift", "sixt", "sevent", "eight", "ninet"), 2)
}
VALUES = {word: n for words in (CARDINALS, ORDINALS) for n, word in enumerate(words.split(), 1)}
VALUES |= {stem + ending: n for stem, n in TENS.items() for ending in ("y", "ieth")}
VALUES |= {"last": -1, "latest": -1, "final": -1, "previous": -1}
TEN = rf"(?:{'|'.join(TENS)})"
CARDINAL = rf"(?:\d{{1,6}}|(?:{TEN}y[- ])?(?:{CARDINALS.replace(' ', '|')})|{TEN}y)\b"
ORDINAL = (
    rf"(?:\d{{1,6}}(?:st|nd|rd|th)|(?:{TEN}y[- ])?(?:{ORDINALS.replace(' ', '|')})|{TEN}ieth"
    r"|last|latest|final|previous)\b"
)
AND = r"(?:\s*,\s*|\s+(?:and|or|with)\s+)(?:the\s+)?"
NUMBERED = re.compile(
    rf"\b(?P<noun>{ANY_NOUN})s?\s*(?:number|no\.?|#)?\s*(?P<after>{CARDINAL}(?:{AND}{CARDINAL})*)"
    rf"|\b(?P<before>{ORDINAL}(?:{AND}{ORDINAL})*)(?:\s+(?P<counted>{ANY_NOUN}|one)s?\b|(?=\W*$|\s+(?:say|show)))"
)
MENTION = re.compile(
    rf"\b(?:the|this|that|these|those|my|our|both|which)\s+(?:[\w-]+\s+){{0,2}}?"
    rf"(?:({NOUNS})s?\b|(?:{LOOSE_NOUNS})s?\b(?! of))"
)
SEVERAL = re.compile(r"\b(?:both|compare\w*|differ\w*|same|similar|these|those|two)\b")
FILE_NAME = re.compile(r"[\w.-]+\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif)\b")


class Shown(NamedTuple):
    """A picture in the conversation."""

    number: int  # from 1
    tokens: Span  # with the tags between and around its tiles
    message: int  # where its turn opens
    caption: Span


class Pointer(NamedTuple):
    pictures: list[Shown]
    is_sure: bool  # if not, text that answers the question comes first
    since: int  # the conversation from here on is said again after the pictures


def find_pictures(transcript: Transcript, config: NornConfig, tile_tokens: int) -> list[Shown]:
    def message_of(span: Span) -> int:
        return next((turn.opens_at for turn in transcript.turns_before(span.start)), 0)

    shown: list[Shown] = []
    for message, group in groupby(_picture_spans(transcript.ids, config, tile_tokens), message_of):
        spans = list(group)
        before, after = ([_text_beside(transcript, span, side) for span in spans] for side in (-1, 1))
        # Text between two pictures goes with the later one, unless the message opens with a picture.
        for span, leading, trailing in zip(spans, before, after, strict=True):
            shown.append(Shown(len(shown) + 1, span, message, leading if before[0].size and leading.size else trailing))
    return shown


def _picture_spans(ids: np.ndarray, config: NornConfig, tile_tokens: int) -> Iterator[Span]:
    """A tiled picture has two tags before each tile, of which the second marks the last, and one tag after that."""
    edges, start = np.flatnonzero(np.diff(ids == config.image_token_id, prepend=False, append=False)), None
    for first, stop in edges.reshape(-1, 2).tolist():
        if config.last_tile_id is None:
            yield from (Span(at, at + tile_tokens) for at in range(first, stop - tile_tokens + 1, tile_tokens))
        elif stop - first == tile_tokens and first >= 2:
            start = first - 2 if start is None else start
            if ids[first - 1] == config.last_tile_id:
                yield Span(start, min(stop + 1, len(ids)))
                start = None


def _text_beside(transcript: Transcript, picture: Span, side: int) -> Span:
    """Up to the next control token."""
    edge = picture.start if side < 0 else picture.stop
    start, stop = (max(edge - CAPTION, 0), edge) if side < 0 else (edge, min(edge + CAPTION, len(transcript)))
    return next((transcript.trimmed(*run) for run in transcript.runs(start, stop) if edge in run), Span(edge, edge))


def pointed_to(transcript: Transcript, question: Question, pictures: list[Shown]) -> Pointer | None:
    users = (turn for turn in transcript.turns_before(question.asked.start) if turn.marker.role == "user")
    turns = list(islice(users, FOLLOW_UPS + 1))
    asked = [question.asked, *(_last_text(transcript, turn.start) for turn in turns[1:])]
    pointer = None
    for span, message in reversed(list(zip(asked, [turn.opens_at for turn in turns] or [0], strict=True))):
        pointer = _point(transcript, span, message, [each for each in pictures if each.message <= message], pointer)
    return pointer


def _last_text(transcript: Transcript, start: int) -> Span:
    """Of the turn whose text begins at `start`."""
    opening = next(transcript.turns_before(start))
    later = (int(at) for at in transcript.controls[transcript.controls.searchsorted(start) :])
    stop = next((at for at in later if next(transcript.turns_before(at)) != opening), len(transcript))
    run = transcript.last_text(start, stop)
    return Span(max(run.start, run.stop - CAPTION), run.stop)


def _point(
    transcript: Transcript, asked: Span, message: int, pictures: list[Shown], earlier: Pointer | None
) -> Pointer | None:
    """`earlier` is what the question before pointed to."""
    text, own = transcript.string(*asked).lower(), [each for each in pictures if each.message == message]
    if not pictures:
        return None

    def caption(picture: Shown) -> str:
        start, stop = picture.caption
        return transcript.string(
            start, max(start, min(stop, asked.start)) if stop > asked.start >= start else stop
        ).lower()

    def pointer(chosen: list[Shown], is_sure: bool, since: int = asked.start) -> Pointer | None:
        return Pointer(sorted(set(chosen)), is_sure, since) if 0 < len(set(chosen)) <= MOST_PICTURES else None

    names = {each: FILE_NAME.findall(caption(each)) for each in pictures}
    if asked_for := FILE_NAME.findall(text):
        latest = {name: each for each in pictures for name in names[each] if name in asked_for}
        # A conversation's first picture is given no title while it is the only one.
        return pointer([*latest.values()] or [each for each in pictures[:1] if not names[each]], True)
    if matches := list(NUMBERED.finditer(text)):
        among = own if len(own) > 1 else pictures
        chosen = [each for match in matches for each in _numbered(match, among, bool(own), [*map(caption, among)])]
        nouns = [match["noun"] or match["counted"] for match in matches]
        if any(noun not in (None, "one") for noun in nouns) or own or earlier:
            return pointer(chosen, bool(own) or any(re.fullmatch(NOUNS, noun or "") for noun in nouns))
    mention = MENTION.search(text)
    if not (mention or own):
        return pointer(earlier.pictures, False, earlier.since) if earlier and leans_back(text) else None
    is_sure = bool(mention and mention[1])
    if len(pictures) > 1 and SEVERAL.search(text):
        return pointer(own if len(own) > 1 else pictures[-2:], is_sure)
    among = own or pictures
    likeliest = own or (earlier.pictures if earlier else pictures[-1:])
    best = _best_described(text, among, [*map(caption, among)])
    return pointer([each for each in likeliest if each in best] or best[-1:], is_sure)


def _numbered(match: re.Match[str], pictures: list[Shown], has_own: bool, captions: list[str]) -> Iterator[Shown]:
    """A number that a caption gives, as in "page 12", counts before the order."""
    for word in re.findall(CARDINAL if match["after"] else ORDINAL, match["after"] or match["before"]):
        number = (
            int(digits[0])
            if (digits := re.match(r"\d+", word))
            else sum(map(VALUES.__getitem__, re.split("[- ]", word)))
        )
        number -= word == "previous" and has_own
        label = re.compile(rf"{match['noun'] or match['counted']}[\W_]*0*{number}(?!\d)")
        labelled = [each for each, caption in zip(pictures, captions, strict=True) if label.search(caption)]
        if labelled or 0 < abs(number) <= len(pictures):
            yield labelled[-1] if labelled else pictures[number - (number > 0)]


def _best_described(text: str, pictures: list[Shown], captions: list[str]) -> list[Shown]:
    """Those whose captions have the most of the question's words. A word counts for less the more captions have it."""
    scores = np.zeros(len(pictures))
    for word in words_of(text):
        if not re.fullmatch(f"(?:{NOUNS})s?", word):
            has_it = np.array([bool(offsets_of(word, caption.encode())) for caption in captions])
            scores += has_it / max(int(has_it.sum()), 1)
    return [each for each, score in zip(pictures, scores, strict=True) if score == scores.max()]
