"""Draws the remarks that calibration plants in text: the kind of thing a user mentions once and asks about later."""

import random
import re
import string
import tomllib
from collections.abc import Callable
from pathlib import Path

GRAMMAR = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
ONSETS = (*"bcdfghjklmnprstvwyz", "br", "ch", "dr", "gl", "ld", "nd", "qu", "sh", "st", "tr")
VOWELS = (*"aaeeiioou", "ai", "ea", "ou")


class Statements:
    def __init__(self, rng: random.Random, words: list[str]) -> None:
        self.rng = rng
        self.leaves: dict[str, Callable[[], str]] = {
            "word": lambda: rng.choice(words),
            "Word": lambda: rng.choice(words).capitalize(),
            "invented": self._invented_word,
            "Invented": lambda: self._invented_word().capitalize(),
            "digit": lambda: str(rng.randint(1, 5)),
            "small": lambda: str(rng.randint(10, 29)),
            "number": lambda: str(rng.randrange(10 ** rng.randint(2, 8))),
            "label": self._label,
        }

    def draw(self) -> str:
        text = self._expand("remark")
        return text[0].upper() + text[1:]

    def _expand(self, name: str) -> str:
        if name in self.leaves:
            return self.leaves[name]()
        return re.sub(r"{(\w+)}", lambda match: self._expand(match[1]), self.rng.choice(GRAMMAR[name]))

    def _invented_word(self) -> str:
        choice = self.rng.choice
        syllables = (choice(ONSETS) + choice(VOWELS) for _ in range(self.rng.randint(1, 3)))
        return "".join(syllables) + choice(["", "n", "r", "s", "th", "ck", "ld"])

    def _label(self) -> str:
        alphabets = [string.ascii_uppercase, string.digits, string.ascii_uppercase + string.digits, "0123456789abcdef"]
        groups = (
            "".join(self.rng.choices(self.rng.choice(alphabets), k=self.rng.randint(2, 5)))
            for _ in range(self.rng.randint(1, 3))
        )
        return self.rng.choice(["-", "-", ""]).join(groups)
