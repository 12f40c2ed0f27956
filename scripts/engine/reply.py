"""Turns logits into reasoning, content and tool calls: a thought ends in an answer, and that follows its grammar."""

from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing.token_ids import TokenIdDecoder

from .events import Content, Part, Score, Scores, Settings, ToolCall
from .reply_parser import QWEN, ReplyParser
from .sampling import Sampler, score_tokens

if TYPE_CHECKING:
    from .grammar import Matcher

PROMPT_TAIL = 16  # tokens in which a template may have opened a thought


class Reply:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: list[int], settings: Settings, end_tokens: Collection[int]
    ) -> None:
        self.tokens: list[int] = []
        self.parts: list[Part] = []
        self.reasoning_tokens = 0
        self.finish_reason: Literal["stop", "length"] | None = None
        self._settings, self._end_tokens, self._grammar = settings, end_tokens, settings.grammar

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        opens_turn = not (settings.raw or settings.continues)
        self._opener, self._closer = encode("<think>") if opens_turn else [], encode("\n</think>\n\n")
        self._call_opener, self._call_closer = encode(QWEN + "\n"), encode("</tool_call>")
        self._new_line, self._blank_line = encode("\n"), encode("\n\n")
        self._forced: deque[int] = deque()
        default_budget = int(settings.thinking_share * settings.max_tokens) - len(self._closer)
        self._budget = default_budget if settings.thinking_budget is None else settings.thinking_budget

        opening = tokenizer.decode(prompt[-PROMPT_TAIL:]) if opens_turn else ""
        thinking = opening.rstrip().endswith("<think>")
        accepts_call = self._grammar.accepts_call if self._grammar else None
        # After "Assistant:" the first space is the template's, which writes it again in the next turn.
        self._parser = ReplyParser(settings.tools, opens_turn, thinking, accepts_call, opening.endswith(":"))
        self._decoder = TokenIdDecoder(tokenizer)  # a control token that is spelled out stays text
        if not opens_turn:
            self._decoder.feed(self._new_line)  # SentencePiece drops the leading space of the first token it decodes
        self._is_free = not self._grammar or self._grammar.allows_text
        self._answer, self._stopped = _UntilStop(settings.stop if self._is_free else ()), False
        self._matcher: Matcher | None = None  # of the JSON answer or the call that is being written
        self._in_json_answer = self._has_called = False
        self._scores: list[Score] = []  # of tokens that have shown nothing yet

    @property
    def banned(self) -> Collection[int]:
        """After a thought, the turn may not end before something is said."""
        return self._end_tokens if self._parser.owes_answer and not self._parser.thinking else ()

    def write(self, logits: Tensor, sampler: Sampler) -> list[Scores | Part]:
        """Chooses and adds the next token. Checking one token is far cheaper than a mask, so that is tried first."""
        sampled = sampler.pick(logits, self.tokens, self.banned)
        if not (self._is_free or self._forced or self._matcher or self._parser.thinking):
            self._begin_next(sampled)
        if self._matcher and not self._matcher.allows(sampled):
            sampled = sampler.pick(self._matcher.masked(logits), self.tokens, self.banned)
        parts = self.add(sampled)
        if self._settings.logprobs is None:
            return [*parts]
        if self._parser.owes_answer:  # these tokens were a thought's
            self._scores = []
        else:
            self._scores += score_tokens(logits[None], self.tokens[-1:], self._settings.logprobs)
        if not (self._scores and (parts or self.finish_reason)):
            return [*parts]
        scores, self._scores = self._scores, []
        return [Scores(scores), *parts]

    def add(self, sampled: int) -> list[Part]:
        """Appends `sampled`, or the token that must stand in its place, and returns what can now be shown."""
        was_thinking, shown = self._parser.thinking, len(self.parts)
        if was_thinking and not self._forced and (sampled in self._end_tokens or len(self.tokens) >= self._budget):
            self._forced.extend(self._closer)
        token = self._forced.popleft() if self._forced else sampled
        self.tokens.append(token)
        if token in self._end_tokens:
            self.finish_reason = "stop"
        else:
            self._take(self._parser.feed(self._decoder.feed([token])))
            self._follow_grammar(token, was_thinking)
            if self._parser.owes_answer:
                self.reasoning_tokens = len(self.tokens)
            if len(self.tokens) >= self._settings.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            self._take(self._parser.feed(self._decoder.flush(), last=True))
            self._say(self._answer.flush())
        if self._stopped:
            self.finish_reason = "stop"
        return self.parts[shown:]

    def _begin_next(self, sampled: int) -> None:
        """Where no free text may stand, the model's own token chooses among a thought, a call, JSON and the end."""
        assert self._grammar
        if not self.tokens and [sampled] == self._opener:
            return
        if self._has_called:
            if sampled in (self._new_line[-1], self._call_opener[0]):
                self._forced.extend(self._new_line + self._call_opener)
            else:
                self._forced.append(min(self._end_tokens))
        elif not self._grammar.answer or (self._grammar.call and sampled == self._call_opener[0]):
            self._forced.extend(self._call_opener)
        else:
            self._matcher, self._in_json_answer = self._grammar.answer.copy(), True
            self._parser = ReplyParser(None, may_think=False)  # a tag in one of its strings means nothing
            self._decoder.flush()

    def _follow_grammar(self, token: int, was_thinking: bool) -> None:
        """A call is masked from its opening tag to the end of its JSON, and then closed for the model."""
        if self._grammar is None or self._forced:
            return
        if self._matcher:
            self._matcher.add(token)
            if self._matcher.is_complete and not self._in_json_answer:
                self._matcher = None
                self._forced.extend(self._call_closer)
        elif self._grammar.call and (written := self._parser.open_call) is not None:
            self._matcher = self._grammar.call.after(written)
            self._parser.call_is_masked = self._matcher is not None
        elif was_thinking and not (self._parser.thinking or self._is_free):
            self._forced.extend(self._blank_line)

    def _take(self, parts: list[Part]) -> None:
        for part in parts:
            if self._stopped:
                return
            if not isinstance(part, Content):
                self._say(self._answer.flush())
                self.parts.append(part)
                self._has_called |= isinstance(part, ToolCall)
                self._stopped = self._has_called and self._settings.single_call
            elif self._is_free or self._matcher or self._forced:  # not what a token adds to a spelled `</think>`
                self._say(self._answer.add(part.text))
                self._stopped = self._answer.stopped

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
