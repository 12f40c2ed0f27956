"""Guesses a reply's next tokens from where its last ones stand in the conversation. The model then checks the guess."""

import numpy as np

from ...decoding_norn import STEP_TOKENS
from .snapshots import as_array

DRAFT = STEP_TOKENS - 1
# Tokens that must match. Checking a draft can cost two plain steps, so it should be right more often than not.
SHORTEST_MATCH, LONGEST_MATCH = 3, 16


class Drafter:
    def __init__(self, prompt: list[int], placeholder: int | None) -> None:
        """A picture's `placeholder` is never drafted: the model would look for its picture."""
        self._text, self._prompt_length, self._placeholder = as_array(prompt), len(prompt), placeholder
        self._length, self._needed = len(prompt), SHORTEST_MATCH

    def draft(self, reply: list[int]) -> list[int]:
        """DRAFT tokens, or none. They followed the longest match, and of several such the latest."""
        text = self._with(reply)
        ends, matched = np.flatnonzero(text[:-DRAFT] == text[-1]), 1
        while matched < LONGEST_MATCH and len(ends):
            longer = ends[(ends >= matched) & (text[ends - matched] == text[-1 - matched])]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if not len(ends) or matched < self._needed:
            return []
        draft = text[ends[-1] + 1 :][:DRAFT].tolist()
        return [] if self._placeholder in draft else draft

    def learn(self, accepted: int) -> None:
        """A reply that only seems to quote must match for longer before its next draft."""
        if not accepted:
            self._needed = min(self._needed + 2, LONGEST_MATCH)
        elif accepted == DRAFT:
            self._needed = max(self._needed - 1, SHORTEST_MATCH)

    def _with(self, reply: list[int]) -> np.ndarray:
        known, self._length = self._length, self._prompt_length + len(reply)
        if self._length > len(self._text):
            self._text = np.pad(self._text, (0, self._length - len(self._text) + len(reply)))
        self._text[known : self._length] = reply[known - self._prompt_length :]
        return self._text[: self._length]
