"""How a model is trained. Imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What decides a run's result, beside the model and the data."""

    steps: int | None  # None is one pass over the data
    segment: int
    batch: int
    accumulate: int
    rate: float
    optimizer: str
    seed: int
