"""The names that the options take. Imports nothing heavy."""

from collections.abc import Sequence

SWAPS = ("other-slots", "other-memory")
ARMS = ("donor", "window", "norn", *SWAPS, "no-slots")
PRESSES = ("kvzip", "expected-attention", "compactor", "keydiff")
DONOR_READERS = ("no-document", "paragraph", "bm25")
FINDERS = ("find-bm25", "find-token-bm25", "find-holograms", "find-both")
READERS = (*DONOR_READERS, "norn", "no-recall")
QUESTION_ARMS = (*READERS, "holograms", "other-holograms", *FINDERS)
KINDS = ("one", "four", "lookalike", "corrected", "instruction")
TASKS = ("lambada", "piqa", "arc-easy")
RULER_TASKS = ("niah_single_1", "niah_multikey_2", "niah_multikey_3", "vt", "cwe", "fwe")


def names(option: str, text: str, known: Sequence[str]) -> list[str]:
    given = [name.strip() for name in text.split(",")]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{option} has {unknown[0]!r}; the choices are {', '.join(known)}")
    return [name for name in known if name in given]


def numbers(option: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError(f"{option} takes positive whole numbers separated by commas, not {text!r}")
    return sorted({int(part) for part in parts})


def case_counts(text: str) -> dict[str, int]:
    """Reads "one=4,four=1". A kind with no count has one case."""
    counts = {}
    for part in text.split(","):
        kind, _, count = part.partition("=")
        counts[names("--cases", kind, KINDS)[0]] = numbers("a count in --cases", count or "1")[0]
    return {kind: counts[kind] for kind in KINDS if kind in counts}
