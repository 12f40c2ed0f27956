"""Constrained decoding, on llguidance: which tokens keep an answer or a tool call true to its JSON schema."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from .schemas import Schema, SchemaError, prepared

ANY_OBJECT: Schema = {"type": "object"}
ANSWER_LAYOUT = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}  # bounded, or a model may write nothing else
CALL_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # as templates write it
LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """A place in a grammar."""

    def __init__(self, vocabulary: LLTokenizer, state: LLMatcher) -> None:
        self._vocabulary, self._state, self._end_tokens = vocabulary, state, vocabulary.eos_tokens
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._state.is_accepting()

    def copy(self) -> Matcher:
        return Matcher(self._vocabulary, self._state.deep_copy())

    def after(self, text: str) -> Matcher | None:
        """A copy that has read `text`, if the grammar allows that."""
        tokens, copy = self._vocabulary.tokenize_str(text), self.copy()
        return copy if copy._state.try_consume_tokens(tokens) == len(tokens) else None

    def allows(self, token: int) -> bool:
        if token in self._end_tokens:
            return self.is_complete
        return token < self._vocabulary.vocab_size and self._state.validate_tokens([token]) == 1

    def masked(self, logits: Tensor) -> Tensor:
        """A model may have more logits than its tokenizer has tokens."""
        bits = np.frombuffer(self._state.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed[self._end_tokens] = self.is_complete
        return logits.where(torch.from_numpy(allowed), -torch.inf)

    def add(self, token: int) -> None:
        self._state.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._state.is_error():
            reason = " ".join(self._state.get_error().split()).partition(". Enable '")[0]  # an option that we lack
            raise SchemaError(f"the schema cannot be enforced: {reason[:400]}")


@dataclass(frozen=True)
class Grammar:
    """A reply is a JSON `answer`, or calls; with `allows_text`, it is any text with calls in it."""

    answer: Matcher | None
    call: Matcher | None  # what follows `<tool_call>`
    allows_text: bool
    strict: dict[str, Schema]  # the parameters of each strict tool

    def accepts_call(self, name: str, arguments: dict[str, Any]) -> bool:
        """For a call in another family's form, which was written without a mask."""
        if not self.call or name not in self.strict:
            return True
        listed = {key: arguments[key] for key in self.strict[name].get("properties", ()) if key in arguments}
        end = self.call.after(json.dumps({"name": name, "arguments": listed | arguments}, ensure_ascii=False) + "\n")
        return end is not None and end.is_complete


def answer_matcher(vocabulary: LLTokenizer, schema: Schema) -> Matcher:
    return _compile(vocabulary, LLMatcher.grammar_from_json_schema(prepared(schema, ANSWER_LAYOUT)))


def call_matcher(vocabulary: LLTokenizer, parameters: dict[str, Schema], strict: Collection[str]) -> Matcher:
    """A tool that is not strict is held to as much of its schema as can be enforced."""
    rules = []
    for name, schema in parameters.items():
        try:
            arguments = prepared(schema | ANY_OBJECT, CALL_LAYOUT | {"lenient": name not in strict})
            _compile(vocabulary, LLMatcher.grammar_from_json_schema(arguments))
        except SchemaError as error:
            if name in strict:
                raise SchemaError(f"{name}: {error}") from None
            arguments = prepared(ANY_OBJECT, CALL_LAYOUT)
        opening = json.dumps({"name": name, "arguments": None}, ensure_ascii=False).removesuffix("null}")
        rules.append(f"{json.dumps(opening, ensure_ascii=False)} %json {arguments}")
    return _compile(vocabulary, 'start: "\\n"? call "}\\n"\ncall: ' + "\n| ".join(rules))


def _compile(vocabulary: LLTokenizer, grammar: str) -> Matcher:
    return Matcher(vocabulary, LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS))
