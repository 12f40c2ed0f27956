"""Measures JSON before it is parsed: a few megabytes of empty objects would become gigabytes."""

import numpy as np

from ..common.files import LARGEST_DOCUMENT
from .errors import ApiError

MAX_VALUES = 200_000
MAX_DEPTH = 80


class JsonAllowance:
    """What one request may still hold, in its body, in tool arguments that are strings there, and in files."""

    def __init__(self, token_ids: int = 0) -> None:
        self._limit, self._used = MAX_VALUES + token_ids, 0
        self._characters = 0

    def spend_on_file(self, text: str) -> None:
        """A small file can unpack to a long text."""
        self._characters += len(text)
        if self._characters > LARGEST_DOCUMENT:
            raise ApiError(413, f"the files hold more text than the limit of {LARGEST_DOCUMENT:,} characters", "body")

    def spend(self, text: bytes | bytearray) -> None:
        codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
        codes = codes[~np.logical_xor.accumulate(codes == ord('"'))]  # those outside strings
        opens, closes = ((codes == ord(one)) | (codes == ord(other)) for one, other in ("[{", "]}"))
        self._used += int(np.count_nonzero(opens | (codes == ord(","))))
        if self._used > self._limit:
            raise ApiError(413, f"the JSON is over the limit of {self._limit:,} values", "body")
        if np.where(opens[opens | closes], np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise ApiError(400, f"the JSON is nested over {MAX_DEPTH} deep", "body")
