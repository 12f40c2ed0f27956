"""The names that the options take. Imports nothing heavy."""

from typing import NamedTuple

from ...common.arguments import names, numbers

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


class ModelSource(NamedTuple):
    """The model under test, and how to load it."""

    model: str
    donor: str | None
    device: str
    dtype: str
    four_bit: bool
    eight_bit: bool = False

    @property
    def is_quantised(self) -> bool:
        return self.four_bit or self.eight_bit

    @property
    def quantisation(self) -> dict[str, bool]:
        """As a results file states it."""
        return {"4bit": self.four_bit} | ({"8bit": True} if self.eight_bit else {})


def case_counts(text: str) -> dict[str, int]:
    """Reads "one=4,four=1". A kind with no count has one case."""
    counts = {}
    for part in text.split(","):
        kind, _, count = part.partition("=")
        counts[names("--cases", kind, KINDS)[0]] = numbers("a count in --cases", count or "1")[0]
    return {kind: counts[kind] for kind in KINDS if kind in counts}
