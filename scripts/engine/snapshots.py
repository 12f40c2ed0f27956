"""Copies of the state, each found again by the exact tokens and pictures that it has read."""

import hashlib
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ...cache_norn import NornCache


class Snapshot(NamedTuple):
    length: int
    digest: str  # of its tokens, so that a snapshot's size does not depend on them
    cache: NornCache


def as_array(tokens: list[int]) -> np.ndarray:
    return np.asarray(tokens, dtype="<i4")


def digest_of(tokens: np.ndarray) -> str:
    return hashlib.sha256(tokens.data).hexdigest()


class Snapshots:
    """Holds at most `capacity`, and drops the least recently used. Each is found only by its owner."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._kept: OrderedDict[tuple[int, str], Snapshot] = OrderedDict()

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, snapshot: Snapshot, owner: int = 0) -> None:
        self._kept[owner, snapshot.digest] = snapshot
        self._kept.move_to_end((owner, snapshot.digest))
        if len(self._kept) > self.capacity:
            self._kept.popitem(last=False)

    def longest_prefix(self, tokens: np.ndarray, owner: int = 0) -> Snapshot | None:
        best, digest, hashed = None, hashlib.sha256(), 0
        for length in sorted({kept.length for kept in self._kept.values() if kept.length <= len(tokens)}):
            digest.update(tokens[hashed:length].data)
            best, hashed = self._kept.get((owner, digest.hexdigest()), best), length
        if best:
            self._kept.move_to_end((owner, best.digest))
        return best


def snapshot_places(prompt: np.ndarray, end_tokens: Collection[int], piece: int) -> set[int]:
    """After the first and the last turn, and 0, 1, 2, 4, 8... whole pieces before the end."""
    turn_ends = (np.flatnonzero(np.isin(prompt, list(end_tokens))) + 1).tolist()
    pieces = (len(prompt) - 1) // piece
    gaps = [0, *(2**power for power in range(pieces.bit_length()))]
    places = {*turn_ends[:1], *((pieces - gap) * piece for gap in gaps)}
    # Each place costs a call of the model, which a few tokens since the place before do not repay.
    if turn_ends and not any(0 <= turn_ends[-1] - place < piece // 4 for place in places):
        places.add(turn_ends[-1])
    return places - {0}
