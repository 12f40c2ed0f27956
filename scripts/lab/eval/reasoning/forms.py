"""The forms that an answer takes. Each reads a whole short text into one spelling, or gives None."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from string import ascii_lowercase

Form = Callable[[str], str | None]

IMPOSSIBLE = "impossible"
NUMBER = re.compile(
    r"(?P<value>[-+]?(\d+/0*[1-9]\d*|(\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+))( ?%| (?P<unit>[a-z]+))?", re.ASCII
)
NOT_UNITS = re.compile(r"(hundred|thousand|[mb]illion|dozen|third|quarter)s?|k|m|halves|squared|cubed|factorial|pi")
BOXED = re.compile(r"\\boxed\{([^{}]*)\}")
MARKUP = re.compile(r"\*\*|\\[$()\[\]]|\\(?=%)|[$`]")
WORD_SEPARATOR = re.compile(r"(?:[\s,>\u2192-]|\band\b|\\to\b|\\rightarrow\b)+")
NUMBER_SEPARATOR = re.compile(r"(?:[\s,*x\u00d7]|\band\b|\\times|\\cdot)+")


def plain(text: str) -> str:
    """`text` in lower case, without Markdown, LaTeX, surrounding quotes or brackets, and a closing full stop."""
    text = MARKUP.sub(" ", BOXED.sub(r" \1 ", text.casefold().replace("\u2212", "-")))
    return " ".join(text.split()).lstrip(" *\"'([<").rstrip(" *\"')]>.")


def number(text: str) -> str | None:
    """An integer, decimal or fraction, exactly. One word may follow as its unit."""
    found = NUMBER.fullmatch(plain(text))
    if not found or NOT_UNITS.fullmatch(found["unit"] or ""):
        return None
    return str(Fraction(found["value"].replace(",", "")))


def number_or_impossible(text: str) -> str | None:
    return IMPOSSIBLE if plain(text) == IMPOSSIBLE else number(text)


def numbers(text: str) -> str | None:
    items = NUMBER_SEPARATOR.split(plain(text))
    return ", ".join(str(int(item)) for item in items) if all(item.isdecimal() for item in items) else None


def word(text: str) -> str | None:
    return plain(text) if plain(text).isalpha() else None


def one_of(*known: str) -> Form:
    return lambda text: plain(text) if plain(text) in known else None


def list_of(*known: str) -> Form:
    def read(text: str) -> str | None:
        items = WORD_SEPARATOR.split(plain(text))
        return ", ".join(items) if set(items) <= set(known) else None

    return read


def choice(options: Sequence[str]) -> Form:
    """An option's letter, its text, or the two together."""
    lettered = dict(zip(ascii_lowercase, map(plain, options), strict=False))

    def read(text: str) -> str | None:
        text = plain(text)
        if text in lettered:
            return text
        if (both := re.fullmatch(r"(\w)[.):] (.+)", text)) and lettered.get(both[1]) == plain(both[2]):
            return both[1]
        return next((letter for letter, option in lettered.items() if text and option == text), None)

    return read


yes_or_no = one_of("yes", "no")
