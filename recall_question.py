"""Finds what a prompt asks, and the words by which its answer can be looked for.

The word lists are English. In other languages a question is found by its question mark or its place, and common
words count for little because they are common in the archive.
"""

import re
from typing import NamedTuple

from .recall_transcript import NEXT_PARAGRAPH, Span, Transcript, Turn

SHORT_MESSAGE = 160  # tokens; a longer one holds a document, and its question is looked for this far from each end
SHORT_PARAGRAPH = 96
LONGEST_OPENING = 128  # of a reply that the prompt has begun; past it, the reply goes on as it is
MOST_TERMS = 24
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts whose words are matched by character pairs


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRONOUNS = _words("he she it they him her them his hers its their theirs that those this these there then")
FUNCTION_WORDS = PRONOUNS | _words(
    "a an the and or but if of in on at to for from by with about as into so not no is are was were be been being am "
    "do does did has have had will would can could should may might s t what which who whom whose when where why how "
    "i me my we our us you your many much any some all very just also please tell give say question q answer according "
    "mentioned provided above following given text document passage article file book story paper report"
)
IRREGULAR_FORMS = {
    form: group.split("/")
    for group in _words(
        "become/became begin/began/begun bite/bit/bitten blow/blew/blown break/broke/broken bring/brought build/built "
        "buy/bought catch/caught choose/chose/chosen come/came dig/dug draw/drew/drawn drink/drank/drunk "
        "drive/drove/driven eat/ate/eaten fall/fell/fallen feed/fed feel/felt fight/fought find/found flee/fled "
        "fly/flew/flown forget/forgot/forgotten get/got give/gave/given go/went/gone grow/grew/grown hang/hung "
        "hear/heard hide/hid/hidden hold/held keep/kept know/knew/known lead/led leave/left lend/lent lose/lost "
        "make/made mean/meant meet/met pay/paid ride/rode/ridden ring/rang/rung rise/rose/risen run/ran see/saw/seen "
        "seek/sought sell/sold send/sent shake/shook shoot/shot sing/sang/sung sink/sank/sunk sit/sat sleep/slept "
        "speak/spoke/spoken spend/spent stand/stood steal/stole/stolen strike/struck swim/swam take/took/taken "
        "teach/taught think/thought throw/threw/thrown wake/woke wear/wore/worn weep/wept win/won write/wrote/written "
        "child/children man/men woman/women foot/feet mouse/mice wife/wives"
    )
    for form in group.split("/")
}
IDENTIFIER = re.compile(r"\w*(?:\d|\w_\w|[A-Z]{3}|[a-z][A-Z])\w*")
SUMMARY = re.compile(r"(?i)summar|overview|synopsis|gist|recap|tl;?dr|r[eé]sum|riassu|zusammenf|总结|要約|\babout\W*$")
SUMMARY_WORDS = _words(
    "main key points ideas topics themes brief briefly short write whole entire conversation chat so far read few one "
    "two three sentence sentences words paragraph everything tl dr bullet plot"
)
ABOUT_A_PICTURE = re.compile(r"(?i)\b(picture|image|photo|photograph|screenshot)s?\b")
QUESTION_MARK = re.compile(r"[?\uff1f\u061f]\s*$")
REQUEST = re.compile(
    r"(?i)\W*(?:question\b|q:|please\b|(?:what|who|when|where|why|how|which|tell|give|name|list|find|show|quote|explain"
    r"|describe|summari[sz]e|state|identify|remind|repeat)\b)"
)


class Question(NamedTuple):
    asked: Span  # what is said again after the recalled text
    cue: Span  # the part of it that names what is wanted
    is_explicit: bool  # the cue has a question mark, or a word that asks
    context: list[Span]  # what it may lean on: the rest of its message, and the exchange before
    reply_opens_at: int | None  # None in plain text, which has no turns


def find_question(transcript: Transcript, window: int) -> Question | None:
    turns = transcript.turns_before(len(transcript))
    reply = next(turns, None)
    if reply is None:
        return _last_sentence(transcript)
    if reply.marker.role != "assistant" or len(transcript) - reply.start > LONGEST_OPENING:
        return None
    stop, earlier = reply.opens_at, []
    for turn in turns:
        earlier.append((turn, transcript.last_text(turn.start, stop)))
        stop = turn.opens_at
        if sum(turn.marker.role == "user" for turn, _ in earlier) == 2:
            break
    else:
        if not earlier:  # the message began before the archive does
            earlier.append((Turn(transcript.markers[0], 0, 0), transcript.last_text(0, stop)))
    asker = next((index for index, (turn, _) in enumerate(earlier) if turn.marker.role == "user"), None)
    if asker is None or (asker and len(transcript) - earlier[asker][1].stop < window):
        return None  # a tool's result follows the question, and both are in the window
    if (found := _question_in(transcript, earlier[asker][1], window)) is None:
        return None
    asked, cue = found
    before = [
        Span(max(text.start, text.stop - SHORT_PARAGRAPH // 2), text.stop) for _, text in earlier[asker + 1 :][:2]
    ]
    context = [Span(asked.start, cue.start), *before]
    is_explicit = _cue_among(transcript, [cue]) is not None
    return Question(asked, cue, is_explicit, [span for span in context if span.size > 0], reply.opens_at)


def _last_sentence(transcript: Transcript) -> Question | None:
    """A question before it is taken along, as in "Who is she? Answer:"."""
    sentences = transcript.sentences(max(len(transcript) - SHORT_MESSAGE, 0), len(transcript))[-3:]
    if not sentences:
        return None
    cue = next((span for span in reversed(sentences) if is_question(transcript, span)), sentences[-1])
    return Question(Span(cue.start, len(transcript)), cue, is_question(transcript, cue), [], None)


def _question_in(transcript: Transcript, message: Span, window: int) -> tuple[Span, Span] | None:
    """The asking part of a message, and its cue. One that stands in a short paragraph beats one that does not."""
    last = transcript.sentences(max(message.stop - SHORT_MESSAGE, message.start), message.stop)
    if not last:
        return None
    if message.size <= min(SHORT_MESSAGE, window):
        return message, _cue_among(transcript, last) or message
    first = transcript.sentences(message.start, min(message.start + SHORT_MESSAGE, message.stop))
    ending, opening = _paragraphs(transcript, last), _paragraphs(transcript, first)
    found = []
    for paragraphs, is_last in ((ending[::-1], True), (opening, False)):
        for rank, paragraph in enumerate(paragraphs):
            whole = Span(paragraph[0].start, paragraph[-1].stop)
            apart = whole.size <= SHORT_PARAGRAPH and rank < len(paragraphs) - 1
            edge = paragraph[-3:] if is_last else paragraph[:3]
            if (apart or not rank) and (cue := _cue_among(transcript, paragraph if apart else edge)):
                own = whole if apart else cue
                asked = Span(own.start, message.stop) if is_last else Span(message.start, own.stop)
                found.append(((apart, not rank, is_last), asked, cue))
                break
    if found:
        return max(found)[1:]
    closing = Span(ending[-1][0].start, message.stop)  # such as a few keywords, or a request in another language
    return (closing, closing) if closing.size <= SHORT_PARAGRAPH // 3 or message.size <= SHORT_MESSAGE else None


def _paragraphs(transcript: Transcript, sentences: list[Span]) -> list[list[Span]]:
    paragraphs: list[list[Span]] = []
    for sentence in sentences:
        if not paragraphs or transcript.breaks_between(paragraphs[-1][-1], sentence) >= NEXT_PARAGRAPH:
            paragraphs.append([])
        paragraphs[-1].append(sentence)
    return paragraphs


def _cue_among(transcript: Transcript, sentences: list[Span]) -> Span | None:
    asking = [span for span in sentences if is_question(transcript, span)]
    asking = asking or [span for span in sentences if REQUEST.match(transcript.string(*span))]
    return Span(asking[0].start, asking[-1].stop) if asking else None


def is_question(transcript: Transcript, sentence: Span) -> bool:
    return bool(QUESTION_MARK.search(transcript.string(*sentence)))


def words_of(text: str) -> list[str]:
    """Those that name something. A compound such as KX-4821 counts whole, and in its parts."""
    text = text.lower()
    pairs = [run[at : at + 2] for run in re.findall(f"[{UNSPACED}]+", text) for at in range(max(len(run) - 1, 1))]
    text = re.sub(f"[{UNSPACED}]", " ", text)
    words = [*re.findall(r"[^\W_]+(?:[-_./:@][^\W_]+)+", text), *re.findall(r"[^\W_]+", text), *pairs]
    named = [word for word in dict.fromkeys(words) if word not in FUNCTION_WORDS]
    return sorted(named, key=len, reverse=True)[:MOST_TERMS]


def wants_summary(text: str) -> bool:
    """Whether it asks about the whole text and names nothing in it."""
    named = [word for word in words_of(text) if word not in SUMMARY_WORDS and not SUMMARY.match(word)]
    return bool(SUMMARY.search(text)) and not named


def leans_back(text: str) -> bool:
    """Whether a question refers to what came before it, as "and how old was he?" does."""
    words = re.findall(r"[^\W\d_]+", text)
    names_someone = any(word[0].isupper() for word in words[1:] if word != "I") or bool(re.search(r"\d", text))
    refers = bool(PRONOUNS & {word.lower() for word in words}) and not names_someone and len(words_of(text)) <= 3
    return refers or bool(re.match(r"(?i)\W*(and|what about|how about)\b", text)) or not words_of(text)


def is_identifier(word: str, text: str) -> bool:
    """Whether `text` spells it as a number, a code or a program's name, which no other word can stand for."""
    return bool(IDENTIFIER.search(word)) or word in map(str.lower, IDENTIFIER.findall(text))


def offsets_of(word: str, text: bytes) -> list[int]:
    """Where a word stands, in any inflection, in UTF-8 whose ASCII letters are lower case."""
    if word.isascii():
        patterns = {_pattern_for(form) for form in IRREGULAR_FORMS.get(word, [word])}
    else:
        patterns = {re.escape(form.encode().lower()) for form in (word, word.title(), word.upper())}
    return sorted({match.start() for pattern in patterns for match in re.finditer(pattern, text)})


def _pattern_for(word: str) -> bytes:
    stem, ending = word, ""
    if word.isalpha() and len(word) > 2:
        stem = re.sub(r"(?<=...)(?:(?:(?<=(.))\1)?(?:ing|ed)|ie[sd]|es|(?<!s)s|ly|e|y)$", "", word)
        ending = "[a-z]{0,4}" if len(stem) > 4 else f"{stem[-1]}?(?:ing|i?e[sd]?|s|l?y)?"
    stem, edge = re.escape(stem), "[0-9]" if word.isdigit() else "[a-z0-9]"
    return f"{stem}(?<!{edge}{stem}){ending}(?!{edge})".encode()  # it starts with a literal, which is found fast
