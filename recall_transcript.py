"""Token ids as text, turns and sentences. The model holds its vocabulary's spelling, so this needs no tokenizer."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import initialization as init

from .configuration_norn import NornConfig

LONGEST_SENTENCE = 96  # tokens; a longer one is cut at a space or a comma
SAME_LINE, NEXT_LINE, NEXT_PARAGRAPH, OTHER_TURN = range(4)  # how far apart two sentences stand
SKIMMED_FROM = 8  # windows; the slots hold much of a shorter message
LONGEST_QUESTION = 1024  # tokens of a last paragraph that does not move the skimmed part
ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "St", "Prof", "No", "Jr", "vs", "e.g", "i.e", "[A-Z]")
SENTENCE_END = re.compile(
    "".join(rf"(?<!\b{short})" for short in ABBREVIATIONS).encode()
    + "[.!?]+(?:[\"')\\]]|\u201d|\u2019)*(?=\\s+[^\\sa-z])|\u3002|\uff01|\uff1f|(?=\n)".encode()
)
# A line that a hard wrap ended: several words, and nothing that code, logs and tables are made of.
WRAPPED_LINE = re.compile(rb"(?=.{40})(?:[^\s=|{}\[\]<>\t]+ +){5,}[^\s=|{}\[\]<>]*[^\s\d=|{}\[\]<>.!?:]\r?")
WRAPPED_ONTO = re.compile(rb"\n *[A-Za-z\"'(_\x80-\xff]")


class Spelling(nn.Module):
    """Token i is `text[starts[i] : starts[i + 1]]`, in UTF-8."""

    def __init__(self, config: NornConfig) -> None:
        super().__init__()
        self.text = nn.Buffer(torch.empty(config.spelling_bytes, dtype=torch.uint8))
        self.starts = nn.Buffer(torch.empty(config.spelling_tokens + 1, dtype=torch.int32))
        self.is_control = nn.Buffer(torch.empty(config.spelling_tokens, dtype=torch.bool))

    def reset_parameters(self) -> None:
        for buffer in self.buffers():
            init.zeros_(buffer)

    def forward(self, ids: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
        """The text, each token's offset in it and the end's, and the places of the control tokens.

        An id that the vocabulary lacks is a control token with no text.
        """
        text, starts, is_control = (buffer.cpu().numpy() for buffer in (self.text, self.starts, self.is_control))
        ids = np.where(ids < 0, len(is_control), np.minimum(ids, len(is_control)))
        lengths = np.append(np.diff(starts), np.int32(0)).take(ids)
        offsets = np.zeros(len(ids) + 1, np.int32)
        np.cumsum(lengths, out=offsets[1:])
        places = np.repeat(starts.take(ids) - offsets[:-1], lengths) + np.arange(offsets[-1], dtype=np.int32)
        return text.take(places).tobytes(), offsets, np.flatnonzero(np.append(is_control, True).take(ids))


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Marker(NamedTuple):
    """How the chat template opens and closes one role's turn."""

    role: str
    opening: list[int]
    closing: list[int]


class Turn(NamedTuple):
    marker: Marker
    opens_at: int
    start: int  # of its text


class Transcript:
    """Places count from the first of `ids`."""

    def __init__(self, ids: np.ndarray, spelling: Spelling, config: NornConfig) -> None:
        self.ids = ids
        self.text, self.offsets, self.controls = spelling(ids)
        self.markers = [Marker(**marker) for marker in config.turn_markers or ()]
        openings = ((spelling(np.array(marker.opening))[0], marker) for marker in self.markers)
        self._openings = sorted(openings, key=lambda pair: -len(pair[0]))

    def __len__(self) -> int:
        return len(self.ids)

    def spell(self, start: int, stop: int) -> bytes:
        return self.text[self.offsets[start] : self.offsets[stop]]

    def string(self, start: int, stop: int) -> str:
        return self.spell(start, stop).decode(errors="ignore")

    def token_at(self, offset: int) -> int:
        return int(self.offsets.searchsorted(np.int32(offset), "right")) - 1

    def turns_before(self, place: int) -> Iterator[Turn]:
        """The turn that holds `place`, and then each earlier one."""
        for control in self.controls[: self.controls.searchsorted(place, "right")][::-1]:
            offset = self.offsets[control]
            for opening, marker in self._openings:
                # The opening's last white space may have merged with the text's first.
                if self.ids[control] == marker.opening[0] and self.text.startswith(opening.rstrip(), offset):
                    end = offset + len(opening if self.text.startswith(opening, offset) else opening.rstrip())
                    yield Turn(marker, int(control), self.token_at(end))
                    break

    def runs(self, start: int, stop: int) -> list[Span]:
        """The stretches of plain text: what lies between control tokens, without the name of a turn's role."""
        inside = self.controls[self.controls.searchsorted(start) : self.controls.searchsorted(stop)].tolist()
        spans = []
        for before, after in pairwise([start - 1, *inside, stop]):
            turn = next(self.turns_before(before + 1), None) if after > before + 1 else None
            spans.append(Span(max(before + 1, turn.start if turn else 0), after))
        return [span for span in spans if span.size > 0]

    def last_text(self, start: int, stop: int) -> Span:
        """A turn's last stretch of plain text, before the tokens that close it."""
        runs = (self.trimmed(*run) for run in reversed(self.runs(start, stop)))
        return next((run for run in runs if run.size), Span(start, start))

    def sentences(self, start: int, stop: int) -> list[Span]:
        """Sentences of prose, and lines of anything else. None holds a control token or only white space."""
        spans: list[Span] = []
        for run in self.runs(start, stop):
            text, base = self.spell(*run), self.offsets[run.start]
            ends = [match.end() for match in SENTENCE_END.finditer(text) if not _is_wrap(text, match)]
            edges = self.offsets.searchsorted(np.array(ends, np.int32) + base).tolist()
            for span in pairwise([run.start, *edges, run.stop]):
                spans += self._cut(self.trimmed(*span))
        return [span for span in spans if span.size > 0]

    def breaks_between(self, earlier: Span, later: Span) -> int:
        if self.controls.searchsorted(earlier.stop) < self.controls.searchsorted(later.start):
            return OTHER_TURN
        before = self.spell(*earlier)
        gap = before[len(before.rstrip()) :] + self.spell(earlier.stop, later.start + 1)
        breaks = min(gap[: len(gap) - len(gap.lstrip())].count(b"\n"), NEXT_PARAGRAPH)
        # In hard-wrapped prose a sentence may end where its line does.
        is_prose = before[:1].isalpha() or before[:1] in b' "'
        return SAME_LINE if breaks == NEXT_LINE and is_prose and b"\n" in before.strip() else breaks

    def trimmed(self, start: int, stop: int) -> Span:
        while start < stop and not self.spell(start, start + 1).strip():
            start += 1
        while start < stop and not self.spell(stop - 1, stop).strip():
            stop -= 1
        return Span(start, stop)

    def _cut(self, span: Span) -> Iterator[Span]:
        start = span.start
        while span.stop - start > LONGEST_SENTENCE:
            cut = max(range(start + LONGEST_SENTENCE // 2, start + LONGEST_SENTENCE), key=self._fitness_for_a_cut)
            yield Span(start, cut)
            start = cut
        yield Span(start, span.stop)

    def _fitness_for_a_cut(self, place: int) -> tuple[bool, bool, bool, int]:
        before, after = self.spell(place - 1, place), self.spell(place, place + 1)
        return before.endswith((b",", b";")), after[:1].isspace(), not b"\x80" <= after[:1] < b"\xc0", place


def _is_wrap(text: bytes, end: re.Match[bytes]) -> bool:
    if end[0] or not WRAPPED_ONTO.match(text, end.end()):
        return False
    line_start = text.rfind(b"\n", 0, end.end()) + 1
    line = text[line_start : end.end()]
    return len(line) < 130 and not line[:1].isdigit() and bool(WRAPPED_LINE.fullmatch(line.lstrip(b" ")))


def skimmed_spans(transcript: Transcript, window: int) -> list[Span]:
    """What only the archive reads: each long message's middle, leaving half a window before and a window after.

    The middle ends a whole number of windows from the message's start, counted up to its last paragraph. So one
    document is skimmed alike whatever question follows it, and a state that has read it serves them all.
    """
    spans = []
    edges = np.concatenate([[-1], transcript.controls, [len(transcript)]])
    for index in np.flatnonzero(np.diff(edges) > SKIMMED_FROM * window):
        start, stop = int(edges[index]) + 1, int(edges[index + 1])
        ending = transcript.spell(max(stop - LONGEST_QUESTION, start), stop)
        if (blank := ending.rstrip().rfind(b"\n\n")) >= 0:
            stop = transcript.token_at(transcript.offsets[stop] - len(ending) + blank)
        spans.append(Span(start + window // 2, start + ((stop - start) // window - 1) * window))
    return [span for span in spans if span.size > 0]
