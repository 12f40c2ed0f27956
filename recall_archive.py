"""The archive: one row's latest token ids, a hologram for each of their passages, and its latest pictures.

An Archive never changes. Adding tokens gives a new one that shares every finished page with the old, so copying a
cache copies none of it. It stays in main memory on any device, and grows only up to its capacity.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

PASSAGE = 64  # tokens that share a hologram
PAGE = 512  # tokens that are stored, indexed and dropped together
HOLOGRAM_BYTES = 1024
ID = np.dtype("<i4")
NO_ID = -1  # stands for a token that was given as an embedding


class Archive(NamedTuple):
    """Positions count the real tokens of the row's document, from 0."""

    capacity: int
    first: int = 0  # the position at which the first page starts
    checksum: int | None = 0  # of the ids before that; None if any was not seen
    pages: tuple[bytes, ...] = ()
    tail: bytes = b""  # the ids after the last whole page
    holograms: tuple[bytes, ...] = ()  # a page each; the latest pages may be waiting for theirs
    picture_capacity: int = 0  # bytes
    pictures: tuple[tuple[int, bytes], ...] = ()  # runs of projected tokens in bf16, each with its position

    @property
    def length(self) -> int:
        return self.first + len(self.pages) * PAGE + len(self.tail) // ID.itemsize

    @property
    def dropped(self) -> int:
        """How many of the document's first tokens can no longer be recalled."""
        return max(self.first, self.length - self.capacity)

    def ids(self) -> np.ndarray:
        """From position `first` on."""
        return np.frombuffer(b"".join((*self.pages, self.tail)), ID)

    def extended(self, ids: np.ndarray) -> "Archive":
        data, size = self.tail + ids.astype(ID).tobytes(), PAGE * ID.itemsize
        whole = len(data) - len(data) % size
        if not whole:
            return self._replace(tail=data)
        pages = self.pages + tuple(data[start : start + size] for start in range(0, whole, size))
        excess = max(len(pages) - _page_count(self.capacity), 0)
        dropped, checksum = b"".join(pages[:excess]), None
        if self.checksum is not None and NO_ID not in np.frombuffer(dropped, ID):
            checksum = zlib.crc32(dropped, self.checksum)
        first, holograms = self.first + excess * PAGE, self.holograms[excess:]
        return self._replace(
            first=first, checksum=checksum, pages=pages[excess:], tail=data[whole:], holograms=holograms
        )

    def emptied(self) -> "Archive":
        return Archive(self.capacity, picture_capacity=self.picture_capacity)

    def with_picture(self, position: int, tokens: bytes) -> "Archive":
        """The oldest make room for it."""
        runs = (*self.pictures, (position, tokens))
        sizes = np.cumsum([len(run) for _, run in reversed(runs)])
        return self._replace(pictures=runs[len(runs) - int(sizes.searchsorted(self.picture_capacity, "right")) :])

    def picture_between(self, start: int, stop: int, token_bytes: int) -> bytes:
        """What is still kept of the pictures' tokens at those positions."""
        cuts = (run[max(start - at, 0) * token_bytes : max(stop - at, 0) * token_bytes] for at, run in self.pictures)
        return b"".join(cuts)

    def indexed(self, write: Callable[[np.ndarray], bytes]) -> "Archive":
        """With the holograms that its whole pages lack."""
        waiting = self.pages[len(self.holograms) :]
        if not waiting:
            return self
        return self._replace(holograms=self.holograms + tuple(write(np.frombuffer(page, ID)) for page in waiting))

    def first_difference(self, ids: np.ndarray) -> int | None:
        """Where `ids` stop being this document: -1 if among the dropped pages, and None if they begin with it."""
        held, given = self.ids(), ids[self.first : self.length]
        differs = np.flatnonzero((held[: len(given)] != given) & (held[: len(given)] != NO_ID))
        if self.checksum not in (None, zlib.crc32(ids[: self.first].astype(ID).tobytes())):
            return -1
        if len(differs):
            return self.first + int(differs[0])
        return len(ids) if len(ids) < self.length else None

    @classmethod
    def unpack(cls, capacity: int, first: int, checksum: int | None, ids: np.ndarray, holograms: bytes) -> "Archive":
        size = PAGE // PASSAGE * HOLOGRAM_BYTES
        pages = tuple(holograms[start : start + size] for start in range(0, len(holograms), size))
        return cls(capacity, first, checksum).extended(ids)._replace(holograms=pages)


def _page_count(capacity: int) -> int:
    """With no capacity one page is still kept, by which `generate` checks that it is given the cache's own text."""
    return max(-(-capacity // PAGE), 1)


def archive_bytes(capacity: int) -> int:
    """The size of a full archive."""
    page = PAGE * ID.itemsize + PAGE // PASSAGE * HOLOGRAM_BYTES
    return _page_count(capacity) * page + PAGE * ID.itemsize if capacity else 0
