"""Log probabilities, in the two forms that the protocols give them."""

import codecs

from ..engine.events import Score
from .fields import Json
from .service import Service


def listed(service: Service, scores: list[Score]) -> list[Json]:
    """An entry for each token but the one that ends the reply, as chats have them in both protocols."""

    def entry(token: int, logprob: float) -> Json:
        spelled = service.bytes_of(token)
        return {"token": _name(spelled), "logprob": logprob, "bytes": list(spelled)}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in likeliest]}
        for token, logprob, likeliest in scores
        if token not in service.engine.end_tokens
    ]


class Columns:
    """One choice of a plain completion. The token that ends it counts, since lm-eval drops the last entry unseen."""

    def __init__(self, service: Service, prompt: list[int], prompt_length: int, echoes: bool) -> None:
        """Offsets count from the start of the prompt's text, which has `prompt_length` characters."""
        self._bytes_of = service.bytes_of
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unscored = prompt[0] if echoes else None
        # A start token, or a space that the tokenizer adds, stands before the text.
        spelled = b"".join(map(service.bytes_of, prompt)).decode(errors="replace") if echoes else ""
        self._offset = prompt_length - len(spelled)

    def take(self, scores: list[Score]) -> Json:
        rows: list[tuple[int, float | None, Json | None]] = []
        if self._unscored is not None:
            rows.append((self._unscored, None, None))
            self._unscored = None
        for token, logprob, likeliest in scores:
            top: Json = {}
            for other, its_logprob in [*likeliest, (token, logprob)]:
                top.setdefault(_name(self._bytes_of(other)), its_logprob)
            rows.append((token, logprob, top))
        return {
            "tokens": [_name(self._bytes_of(token)) for token, _, _ in rows],
            "token_logprobs": [logprob for _, logprob, _ in rows],
            "top_logprobs": [top for _, _, top in rows],
            "text_offset": [self._pass(token) for token, _, _ in rows],
        }

    def _pass(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(self._bytes_of(token)))
        return max(start, 0)


def _name(spelled: bytes) -> str:
    """A token may hold only part of a character."""
    return spelled.decode(errors="backslashreplace")
