"""Turns sampled tokens into reasoning, content and tool calls, and sees to it that a thought ends in an answer."""

import json
import uuid
from collections import deque
from collections.abc import Collection
from importlib.resources import files
from typing import Any, Literal

from .events import Content, Part, Reasoning, Settings, ToolCall

RESPONSE_TEMPLATE = json.loads(files("norn").joinpath("tokenizer_config.json").read_text())["response_template"]
THINKING_SHARE = 0.75  # of max_tokens
PROMPT_TAIL = 16  # tokens in which a template may have opened a thought


class Reply:
    def __init__(self, tokenizer: Any, prompt: list[int], settings: Settings, end_tokens: Collection[int]) -> None:
        self.tokens: list[int] = []
        self.parts: list[Part] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._settings, self._end_tokens = settings, end_tokens

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        self._opener, self._closer = encode("<think>"), encode("\n</think>\n\n")
        self._call_opening = encode(_call_opening(settings.must_call))
        self._forced: deque[int] = deque()
        default_budget = int(THINKING_SHARE * settings.max_tokens) - len(self._closer)
        self._budget = default_budget if settings.thinking_budget is None else settings.thinking_budget

        self._thinking = not settings.raw and tokenizer.decode(prompt[-PROMPT_TAIL:]).rstrip().endswith("<think>")
        self._owes_answer = self._thinking
        self._thought = _Trimmed()
        self._answer = _UntilStop(settings.stop)
        self._call_text = ""
        self._parser = tokenizer.get_response_parser(
            _template_for(settings), prefix="<think>" if self._thinking else "", tools=settings.tools, token_ids=True
        )
        if settings.raw:
            self._parser.feed(encode("\n"))  # SentencePiece drops the leading space of the first token it decodes

    @property
    def banned(self) -> Collection[int]:
        """After a thought, the turn may not end before something is said."""
        return self._end_tokens if self._owes_answer and not self._thinking else ()

    def add(self, sampled: int) -> list[Part]:
        """Appends `sampled`, or the token that must stand in its place, and returns what can now be shown."""
        token = self._steer(sampled)
        self.tokens.append(token)
        shown = len(self.parts)
        if token in self._end_tokens:
            self.finish_reason = "stop"
        else:
            self._take(self._parser.feed([token]))
            if self.tokens == self._opener and not self._settings.raw:  # the parser waits one more token to say so
                self._thinking = self._owes_answer = True
            if len(self.tokens) >= self._settings.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            self._take(self._parser.finalize()[1])
            self._show(Content, self._answer.flush())
        if self._answer.stopped:
            self.finish_reason = "stop"
        return self.parts[shown:]

    def _steer(self, sampled: int) -> int:
        if not self._forced:
            if self._thinking:
                if sampled in self._end_tokens or len(self.tokens) >= self._budget:
                    self._forced.extend(self._closer)
            elif self.tokens or [sampled] != self._opener:
                self._forced.extend(self._call_opening)
                self._call_opening = []
        return self._forced.popleft() if self._forced else sampled

    def _take(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if self._answer.stopped:
                return
            match event["field"], event["type"]:
                case "reasoning_content", "region_chunk":
                    self._show(Reasoning, self._thought.add(event["text"]))
                case "reasoning_content", kind:
                    self._thinking, self._owes_answer = kind == "region_open", True
                case "content", "region_chunk":
                    self._say(event["text"])
                case "tool_calls", "region_chunk":
                    self._call_text += event["text"]
                case "tool_calls", "region_close":
                    self._end_call(event["value"]["function"])

    def _say(self, text: str) -> None:
        if self._owes_answer:
            text = text.lstrip()
            self._owes_answer = not text
        self._show(Content, self._answer.add(text))

    def _end_call(self, call: Any) -> None:
        """A call that is cut short or malformed is shown as the text it was."""
        text, self._call_text = self._call_text, ""
        match {"arguments": {}, **call} if isinstance(call, dict) else None:
            case {"name": str(name), "arguments": dict(arguments)} if _is_strict_json(call):
                self._show(Content, self._answer.flush())
                index = sum(isinstance(part, ToolCall) for part in self.parts)
                self.parts.append(ToolCall(name, arguments, index, f"call_{uuid.uuid4().hex[:24]}"))
                self._owes_answer = False
            case _:
                self._say(f"<tool_call>{text}")

    def _show(self, kind: type[Reasoning | Content], text: str) -> None:
        if text:
            self.parts.append(kind(text))


class _Trimmed:
    """Streams a text without its leading and trailing white space."""

    def __init__(self) -> None:
        self._held, self._started = "", False

    def add(self, text: str) -> str:
        text = self._held + text if self._started else text.lstrip()
        shown = text.rstrip()
        self._held, self._started = text[len(shown) :], self._started or bool(shown)
        return shown


class _UntilStop:
    """Streams a text up to its first stop string, holding back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._held, self.stopped = [stop for stop in stops if stop], "", False

    def add(self, text: str) -> str:
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _is_strict_json(value: Any) -> bool:
    """Python's parser lets NaN and half a surrogate pair through, and clients' parsers do not."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return False
    return True


def _call_opening(must_call: bool | str) -> str:
    if isinstance(must_call, str):
        return f'<tool_call>\n{{"name": {json.dumps(must_call)}, "arguments":'
    return '<tool_call>\n{"name": "' if must_call else ""


def _template_for(settings: Settings) -> dict[str, Any]:
    """The engine ends a turn by token id, so content needs no closing pattern."""
    wanted = {"reasoning_content": not settings.raw, "tool_calls": bool(settings.tools)}
    fields = {name: RESPONSE_TEMPLATE["fields"][name] for name, is_wanted in wanted.items() if is_wanted}
    return {**RESPONSE_TEMPLATE, "fields": {**fields, "content": {}}}
