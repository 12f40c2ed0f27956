"""What recall must know of a tokenizer: how each token is spelled, and how its chat template marks a turn."""

import re
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from tokenizers import decoders
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..common.prompts import control_tokens, encode_chat, encode_text, shared_length

ARCHIVE_TOKENS = 2**20
# What stands around recalled text. Without it a small model is far more likely to make its answer up.
PHRASES = {"heading": "Context:\n", "gap": "\n\n", "request": "Answer from the context, in its own words.\n\n"}
TEXTS = ("Alpha", "Bravo", "Delta", "Omega")
CALL = {"id": "a" * 9, "type": "function", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}


class Vocabulary(NamedTuple):
    settings: dict[str, Any]  # NornConfig fields
    tensors: dict[str, Tensor]


def hologram_depth(layers: int) -> int:
    return max(1, round(layers / 10))


def describe_vocabulary(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    spelled, is_control = _spell_tokens(tokenizer), control_tokens(tokenizer).fullmatch
    controls = {token for token, entry in tokenizer.added_tokens_decoder.items() if is_control(entry.content)}
    tensors = {
        "text": torch.frombuffer(bytearray(b"".join(spelled)), dtype=torch.uint8),
        "starts": torch.tensor([0, *accumulate(map(len, spelled))], dtype=torch.int32),
        "is_control": torch.tensor([token in controls for token in range(len(spelled))]),
    }
    settings = {
        "spelling_tokens": len(spelled),
        "spelling_bytes": len(tensors["text"]),
        "turn_markers": _turn_markers(tokenizer, spelled, controls),
        "recall_phrases": {name: encode_text(tokenizer, text) for name, text in PHRASES.items()}
        | {"opening": _opening(tokenizer)},
    }
    return Vocabulary(settings, {f"model.spelling.{name}": tensor for name, tensor in tensors.items()})


def _opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the template puts before a user's first word."""
    one, other = (encode_chat(tokenizer, [{"role": "user", "content": text}]) for text in TEXTS[:2])
    return one[: shared_length(one, other)]


def _spell_tokens(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    """Decoding would not do, since a token may hold part of a character."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    is_byte_level = isinstance(tokenizer.backend_tokenizer.decoder, decoders.ByteLevel)
    added = {token: entry.content for token, entry in tokenizer.added_tokens_decoder.items()}

    def spell(token: int, name: str) -> bytes:
        if token in added:
            return added[token].encode()
        if is_byte_level:
            return bytes(byte_of[character] for character in name)
        return bytes.fromhex(name[3:5]) if re.fullmatch(r"<0x\w\w>", name) else name.replace("\u2581", " ").encode()

    names = {token: name for name, token in tokenizer.get_vocab().items()}
    return [spell(token, names.get(token, "")) for token in range(max(names) + 1)]


def _turn_markers(tokenizer: PreTrainedTokenizerBase, spelled: list[bytes], controls: set[int]) -> list[dict[str, Any]]:
    """Read off what the template puts between messages. Empty if it does not mark turns with control tokens."""

    def gaps(encode: Any, *messages: dict[str, Any]) -> list[list[int]]:
        """The ids before, between and after the messages' texts."""
        try:
            ids = encode([{**message, "content": text} for message, text in zip(messages, TEXTS, strict=False)])
        except TemplateError, TypeError, ValueError:  # templates refuse the roles that they do not know
            return []
        text, ends = b"".join(spelled[token] for token in ids), list(accumulate(len(spelled[token]) for token in ids))
        found = [match.span() for match in re.finditer("|".join(TEXTS).encode(), text)]
        bounds = zip([0, *(stop for _, stop in found)], [*(start for start, _ in found), len(text)], strict=True)
        return [[token for token, end in zip(ids, ends, strict=True) if a < end <= b] for a, b in bounds]

    def split(gap: list[int]) -> tuple[list[int], list[int]]:
        """One turn's closing and the next one's opening."""
        places = [place for place, token in enumerate(gap) if token in controls]
        cut = places[min(1, len(places) - 1)] if places else len(gap)
        return gap[:cut], gap[cut:]

    user, assistant = {"role": "user"}, {"role": "assistant"}
    encoders = (partial(encode_chat, tokenizer), partial(tokenizer.apply_chat_template, return_dict=False))
    if len(chat := gaps(encoders[0], user, assistant, user)) != 4:
        return []
    (user_closing, assistant_opening), (assistant_closing, user_opening) = split(chat[1]), split(chat[2])
    if not (user_opening and assistant_opening) or user_opening == assistant_opening:
        return []
    found = [("user", user_opening, user_closing), ("assistant", assistant_opening, assistant_closing)]
    if not user_closing and len(controls.intersection(chat[0])) == 1:  # SmolVLM's first turn follows no other's end
        found.append(("user", chat[0], []))
    if system := gaps(encoders[0], {"role": "system"}, user):
        starts = [place for place, token in enumerate(system[0]) if token == user_opening[0]]
        found += [("system", system[0][place:][: len(user_opening)], []) for place in starts[-1:]]
    for encode in encoders:  # the commands spell a tool's turn out for a template that does not know tools
        exchange = gaps(
            encode, user, {**assistant, "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": CALL["id"]}, assistant
        )
        if len(exchange) >= 4 and assistant_closing and assistant_closing[0] in (before := exchange[-3]):
            opening = split(before[len(before) - 1 - before[::-1].index(assistant_closing[0]) :])[1]
            found.append(("tool", opening, exchange[-2][: _index_of(assistant_opening, exchange[-2])]))
    markers: dict[tuple[int, ...], dict[str, Any]] = {}
    for role, opening, closing in found:
        if opening and opening[0] in controls:
            markers.setdefault(tuple(opening), {"role": role, "opening": opening, "closing": closing})
    return list(markers.values())


def _index_of(part: list[int], whole: list[int]) -> int:
    return next((place for place in range(len(whole)) if whole[place : place + len(part)] == part), len(whole))
