"""Finds a reply's sources in the texts that its prompt was made from."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from ...modeling_norn import NornForCausalLM
from ..common.prompts import Message
from .events import Done
from .pictures import parts_of
from .snapshots import as_array


class Place(NamedTuple):
    message: int  # its index among the texts
    offset: int  # in characters
    line: int  # from 1


def message_text(message: Message) -> str:
    return "".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def locate_sources(model: NornForCausalLM, done: Done, texts: Sequence[str]) -> list[Place | None]:
    """None for a picture, and for what the chat template wrote. A sentence is told from its twins by counting."""
    if not done.sources:
        return []
    spelled, offsets, _ = model.get_decoder().spelling(as_array(done.prompt))
    return [
        None
        if "picture" in source
        else _find(source["text"], spelled.count(source["text"].encode(), 0, offsets[source["start"]]), texts)
        or _find(source["text"], 0, [unicodedata.normalize("NFC", text) for text in texts])  # as some tokenizers do
        for source in done.sources
    ]


def _find(quote: str, earlier: int, texts: Sequence[str]) -> Place | None:
    for index, text in enumerate(texts):
        if (count := text.count(quote)) > earlier:
            offset = len(text) - len(text.split(quote, earlier + 1)[-1]) - len(quote)
            return Place(index, offset, text.count("\n", 0, offset) + 1)
        earlier -= count
    return None
