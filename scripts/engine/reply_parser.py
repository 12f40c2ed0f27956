"""Splits a reply's text into reasoning, content and tool calls, in the call format of any donor's family.

The grammar is written as generators that pause when they need more text, so how the text is cut cannot change what it
means. transformers' parser ends a call at the first closing tag, even one that an argument quotes.
"""

import json
import re
import sys
import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing.token_ids import MARKER

from .events import Content, Part, Reasoning, ToolCall

type Reading[T] = Generator[None, None, T]
Call = tuple[str, dict[str, Any]]

MAX_DEPTH = 64  # of a call's JSON
QWEN, LLAMA, MISTRAL = "<tool_call>", "<|python_tag|>", "[TOOL_CALLS]"
FUNCTION, PARAMETER = "<function=", "<parameter="
DEEPSEEK, DEEPSEEK_END, DEEPSEEK_CALL, DEEPSEEK_CALL_END, DEEPSEEK_SEPARATOR = (
    "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"
    for name in ("tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep")
)
SPACES, NAME = re.compile(r"\s*"), re.compile(r"[\w.:/-]*")
PLAIN_TEXT, UNTAGGED_TEXT = re.compile(r"[^<\[]*"), re.compile(r"[^<]*")
STRING_TEXT, JSON_SCALARS = re.compile(r'[^"\\]*'), re.compile(r"[\w\s,:.+-]*")
JSON_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


class _NotACallError(Exception):
    pass


class ReplyParser:
    """Text that only looks like the start of a call is content, unchanged. Calls are sought only if there are tools.

    `MARKER`, with which transformers breaks up a control token that was spelled out, is removed from all parts.
    """

    def __init__(
        self,
        tools: list[dict[str, Any]] | None,
        may_think: bool = True,
        thinking: bool = False,
        accepts: Callable[[str, dict[str, Any]], bool] | None = None,
        skips_spaces: bool = False,
    ) -> None:
        self.thinking = self.owes_answer = thinking
        self.call_is_masked = False  # set from outside: the open call follows its schema, so it is taken as written
        self._accepts, self._in_call = accepts, False
        functions = [tool.get("function", tool) for tool in tools or ()]
        self._schemas = {function["name"]: function.get("parameters") for function in functions}
        self._text, self._at, self._ended = "", 0, False
        self._parts: list[Part] = []
        self._spaces = ""  # shown only once more text follows, since white space around a call or a thought is not
        self._skips_spaces, self._has_said, self._calls = thinking or skips_spaces, False, 0
        self._reading = self._reply(may_think)

    @property
    def open_call(self) -> str | None:
        """What has followed `<tool_call>`, while that call is being read."""
        return self._text[len(QWEN) :] if self._in_call else None

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._text += text
        self._ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _reply(self, may_think: bool) -> Reading[None]:
        if may_think and not self.thinking:
            yield from self._run(SPACES)
            self.thinking = self.owes_answer = yield from self._accept("<think>")
            self._skips_spaces |= self.thinking
            self._at = self._at if self.thinking else 0
        if self.thinking:
            yield from self._thought()
        yield from self._answer()
        if not self._skips_spaces and self._spaces:
            self._parts.append(Content(self._spaces))

    def _thought(self) -> Reading[None]:
        while (yield from self._has_more()) and not (yield from self._accept("</think>")):
            self._show(Reasoning, self._take_text(UNTAGGED_TEXT))
        self.thinking, self._skips_spaces, self._has_said, self._spaces = False, True, False, ""

    def _answer(self) -> Reading[None]:
        while (yield from self._has_more()):
            self._text, self._at = self._text[self._at :], 0
            self.owes_answer &= self._text[0].isspace()  # even if what has begun is not yet shown
            try:
                calls = (yield from self._any_calls()) if self._schemas else []
            except _NotACallError:
                self._show(Content, self._text[: self._at])
                continue
            finally:
                self._in_call = self.call_is_masked = False
            for name, arguments in calls:
                self._parts.append(ToolCall(name, arguments, self._calls, f"call_{uuid.uuid4().hex[:24]}"))
                self._calls, self._skips_spaces = self._calls + 1, True
            if calls:
                self._spaces = ""
            else:
                self._show(Content, self._take_text(PLAIN_TEXT if self._has_said else SPACES))

    def _show(self, kind: type[Reasoning | Content], text: str) -> None:
        text = text.replace(MARKER, "")
        if self._skips_spaces and not self._has_said:
            text, self._spaces = text.lstrip(), ""
        if shown := text.rstrip() if kind is Reasoning or self._schemas else text:
            self._parts.append(kind(self._spaces + shown))
            self._spaces, self._skips_spaces, self._has_said = "", False, True
        self._spaces += text[len(shown) :]

    # The call formats. Each raises _NotACallError only after it has taken some text.

    def _any_calls(self) -> Reading[list[Call]]:
        if (yield from self._accept(QWEN)):
            self._in_call = True
            call = yield from self._function() if (yield from self._skip(FUNCTION)) else self._json_call()
            yield from self._close("</tool_call>")
            return [call]
        if (yield from self._accept(MISTRAL)):
            return (yield from self._mistral_calls())
        if (yield from self._accept(DEEPSEEK)):
            return (yield from self._deepseek_calls())
        if (yield from self._accept(FUNCTION)):
            return [(yield from self._function())]
        tagged = yield from self._accept(LLAMA)
        if tagged or (not self._has_said and self._text[0] == "{"):  # Llama 3 answers with the JSON alone
            call = yield from self._json_call(is_bare=not tagged)
            yield from self._accept(";")
            return [call]
        return []

    def _json_call(self, is_bare: bool = False) -> Reading[Call]:
        value = yield from self._json()
        call = self._as_call(value)
        if is_bare and not (call[0] in self._schemas and value.keys() & {"parameters", "arguments"}):
            raise _NotACallError
        return call

    def _mistral_calls(self) -> Reading[list[Call]]:
        yield from self._run(SPACES)
        if name := (yield from self._run(NAME)):
            yield from self._expect("[ARGS]")
            return [self._call(name, (yield from self._json()))]
        listed = yield from self._json()
        return [self._as_call(value) for value in (listed if listed and isinstance(listed, list) else [listed])]

    def _deepseek_calls(self) -> Reading[list[Call]]:
        calls: list[Call] = []
        while (yield from self._skip(DEEPSEEK_CALL)):
            yield from self._expect("function" + DEEPSEEK_SEPARATOR)
            name = yield from self._run(NAME)
            yield from self._expect("```json")
            calls.append(self._call(name, (yield from self._json())))
            yield from self._expect("```")
            yield from self._close(DEEPSEEK_CALL_END)
        if not calls:
            raise _NotACallError
        yield from self._close(DEEPSEEK_END)
        return calls

    def _function(self) -> Reading[Call]:
        """After `<function=`: Llama 3.1's JSON arguments, or Qwen3-Coder's tags."""
        name = yield from self._tag_name()
        yield from self._run(SPACES)
        arguments = (yield from self._json()) if self._text.startswith("{", self._at) else {}
        while (yield from self._skip(PARAMETER)):
            key = yield from self._tag_name()
            arguments[key] = yield from self._parameter_value()
        yield from self._expect("</function>")
        return self._call(name, arguments)

    def _tag_name(self) -> Reading[str]:
        name = yield from self._run(NAME)
        yield from self._expect(">")
        return name

    def _parameter_value(self) -> Reading[str]:
        start = self._at
        while (yield from self._has_more()):
            end = self._at
            if not (yield from self._accept("</parameter>")):
                self._take_text(UNTAGGED_TEXT)
                continue
            yield from self._run(SPACES)
            if (yield from self._is_next(PARAMETER)) or (yield from self._is_next("</function>")):
                return self._text[start:end].replace(MARKER, "").removeprefix("\n").removesuffix("\n")
        raise _NotACallError

    def _json(self) -> Reading[Any]:
        """An object or a list. Its end is found by counting brackets outside strings."""
        yield from self._run(SPACES)
        start, depth = self._at, 0
        while (yield from self._has_more()) and depth <= MAX_DEPTH:
            character = self._text[self._at]
            if character not in ('{}[]"' if depth else "{["):
                break
            self._at += 1
            depth += (character in "{[") - (character in "}]")
            if not depth:
                text = self._text[start : self._at].replace(MARKER, "")
                return _strict_json(text, _finite_float if self.call_is_masked else float)
            if character == '"':
                yield from self._string()
            yield from self._run(JSON_SCALARS)
        raise _NotACallError

    def _string(self) -> Reading[None]:
        yield from self._run(STRING_TEXT)
        while (yield from self._accept("\\")) and (yield from self._has_more()):
            self._at += 1
            yield from self._run(STRING_TEXT)
        yield from self._accept('"')

    def _as_call(self, value: Any) -> Call:
        match value:
            case {"function": dict(function)}:
                return self._as_call(function)
            case {"name": str(name)}:
                arguments = value.get("arguments", value.get("parameters", {}))
                return self._call(name, _strict_json(arguments) if isinstance(arguments, str) else arguments)
        raise _NotACallError

    def _call(self, name: str, arguments: Any) -> Call:
        if not (name and isinstance(arguments, dict)):
            raise _NotACallError
        if self.call_is_masked:
            return name, arguments
        match self._schemas.get(name):
            case {"properties": dict(schemas)}:
                arguments = {key: _as_declared(value, schemas.get(key)) for key, value in arguments.items()}
        if self._accepts and not self._accepts(name, arguments):
            raise _NotACallError
        return name, arguments

    # Reading, with a pause wherever the text so far does not decide.

    def _has_more(self) -> Reading[bool]:
        while self._at == len(self._text) and not self._ended:
            yield
        return self._at < len(self._text)

    def _is_next(self, literal: str) -> Reading[bool]:
        while (seen := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(seen):
                return False
            yield
        return True

    def _accept(self, literal: str) -> Reading[bool]:
        if found := (yield from self._is_next(literal)):
            self._at += len(literal)
        return found

    def _skip(self, literal: str) -> Reading[bool]:
        """As `_accept`, after any white space."""
        yield from self._run(SPACES)
        return (yield from self._accept(literal))

    def _expect(self, literal: str) -> Reading[None]:
        if not (yield from self._skip(literal)):
            raise _NotACallError

    def _close(self, literal: str) -> Reading[None]:
        """The end of the reply does as well as a closing tag."""
        if not (yield from self._skip(literal)):
            if not literal.startswith(self._text[self._at :]):
                raise _NotACallError
            self._at = len(self._text)

    def _run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of `characters`."""
        start = self._at
        while (yield from self._has_more()) and self._take(characters):
            pass
        return self._text[start : self._at]

    def _take_text(self, characters: re.Pattern[str]) -> str:
        """The run of `characters` that has arrived, or else one other character."""
        if text := self._take(characters):
            return text
        self._at += 1
        return self._text[self._at - 1]

    def _take(self, characters: re.Pattern[str]) -> str:
        run = characters.match(self._text, self._at)
        assert run  # it may be empty
        self._at = run.end()
        return run[0]


def _finite_float(text: str) -> float:
    """JSON lets a model write 1e999."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _strict_json(text: str, parse_float: Callable[[str], float] = float) -> Any:
    """Python's parser lets NaN and half a surrogate pair through, and clients' parsers do not."""
    try:
        value = json.loads(text, strict=False, parse_float=parse_float)  # models write real line breaks in strings
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise _NotACallError from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not groups:
            return value
        level = [item for group in groups for item in group]
    raise _NotACallError


def _as_declared(value: Any, schema: Any) -> Any:
    """A string becomes the number, list or other value that it spells, if the tool takes that and no string."""
    types = _declared_types(schema)
    if isinstance(value, str) and "string" not in types:
        with suppress(_NotACallError):
            spelled = _strict_json({"True": "true", "False": "false", "None": "null"}.get(value, value))
            if JSON_TYPES.get(type(spelled), {"null"} if spelled is None else set()) & types:
                return spelled
    return value


def _declared_types(schema: Any) -> set[str]:
    """A schema is the client's, and may hold anything."""
    if isinstance(schema, str):
        return {schema}
    if isinstance(schema, dict):
        return _declared_types([schema.get(key) for key in ("type", "anyOf", "oneOf")])
    return set().union(*map(_declared_types, schema)) if isinstance(schema, list) else set()
