"""Turns sampled tokens into reasoning, content and tool calls, and sees to it that a thought ends in an answer."""

import json
from collections import deque
from collections.abc import Collection
from typing import Literal

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing.token_ids import TokenIdDecoder

from .events import Content, Part, Settings, ToolCall
from .reply_parser import ReplyParser

PROMPT_TAIL = 16  # tokens in which a template may have opened a thought


class Reply:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: list[int], settings: Settings, end_tokens: Collection[int]
    ) -> None:
        self.tokens: list[int] = []
        self.parts: list[Part] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._settings, self._end_tokens = settings, end_tokens

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        self._opener, self._closer = encode("<think>"), encode("\n</think>\n\n")
        self._call_opening = encode(_call_opening(settings.must_call))
        self._forced: deque[int] = deque()
        default_budget = int(settings.thinking_share * settings.max_tokens) - len(self._closer)
        self._budget = default_budget if settings.thinking_budget is None else settings.thinking_budget

        opens_turn = not (settings.raw or settings.continues)
        thinking = opens_turn and tokenizer.decode(prompt[-PROMPT_TAIL:]).rstrip().endswith("<think>")
        self._parser = ReplyParser(settings.tools, opens_turn, thinking)
        self._decoder = TokenIdDecoder(tokenizer)  # a control token that is spelled out stays text
        if not opens_turn:
            self._decoder.feed(encode("\n"))  # SentencePiece drops the leading space of the first token it decodes
        self._answer, self._stopped = _UntilStop(settings.stop), False

    @property
    def banned(self) -> Collection[int]:
        """After a thought, the turn may not end before something is said."""
        return self._end_tokens if self._parser.owes_answer and not self._parser.thinking else ()

    def add(self, sampled: int) -> list[Part]:
        """Appends `sampled`, or the token that must stand in its place, and returns what can now be shown."""
        token = self._steer(sampled)
        self.tokens.append(token)
        shown = len(self.parts)
        if token in self._end_tokens:
            self.finish_reason = "stop"
        else:
            self._take(self._parser.feed(self._decoder.feed([token])))
            if len(self.tokens) >= self._settings.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            self._take(self._parser.feed(self._decoder.flush(), last=True))
            self._say(self._answer.flush())
        if self._stopped:
            self.finish_reason = "stop"
        return self.parts[shown:]

    def _steer(self, sampled: int) -> int:
        if not self._forced:
            if self._parser.thinking:
                if sampled in self._end_tokens or len(self.tokens) >= self._budget:
                    self._forced.extend(self._closer)
            elif self.tokens or [sampled] != self._opener:
                self._forced.extend(self._call_opening)
                self._call_opening = []
        return self._forced.popleft() if self._forced else sampled

    def _take(self, parts: list[Part]) -> None:
        for part in parts:
            if self._stopped:
                return
            if isinstance(part, Content):
                self._say(self._answer.add(part.text))
                self._stopped = self._answer.stopped
            else:
                self._say(self._answer.flush())
                self.parts.append(part)
                self._stopped = isinstance(part, ToolCall) and self._settings.single_call

    def _say(self, text: str) -> None:
        if text:
            self.parts.append(Content(text))


class _UntilStop:
    """Streams a text up to its first stop string, holding back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._held, self.stopped = [stop for stop in stops if stop], "", False
        self._longest = max(map(len, self._stops), default=0)

    def add(self, text: str) -> str:
        text = self._held + text
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)[1]]  # the first to be completed, however the text was cut
        starts = (
            at
            for at in range(max(len(text) - self._longest, 0), len(text))
            if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _call_opening(must_call: bool | str) -> str:
    if isinstance(must_call, str):
        return f'<tool_call>\n{{"name": {json.dumps(must_call)}, "arguments":'
    return '<tool_call>\n{"name": "' if must_call else ""
