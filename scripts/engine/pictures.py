"""Prompts with pictures in them."""

import base64
import hashlib
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...processing_norn import NornProcessor, from_base64, open_picture
from ...recall_transcript import Span
from ..common.prompts import Message, encode_chat, text_part
from .snapshots import as_array

SKIMMED = 2**30  # a bit that no id has
NO_VISION = "this model reads no pictures; `norn convert --vision` makes one that does"


class Picture(NamedTuple):
    start: int  # its placeholders in the prompt
    stop: int
    pixels: Tensor  # [channels, size, size]


class Prompt(NamedTuple):
    ids: list[int]
    pictures: tuple[Picture, ...] = ()
    skimmed: tuple[Span, ...] | None = None  # None until the engine has decided

    def key(self) -> np.ndarray:
        """What a state depends on: the ids, which are skimmed, and numbers drawn from each picture's pixels."""
        key = as_array(self.ids)
        for start, stop in self.skimmed or ():
            key[start:stop] |= SKIMMED
        for start, stop, pixels in self.pictures:
            drawn = hashlib.shake_256(pixels.numpy().tobytes()).digest(key[start:stop].nbytes)
            key[start:stop] = np.frombuffer(drawn, "<i4") | np.int32(-(2**31))
        return key

    def cut_after(self, length: int) -> int:
        """`length`, or the end of the picture that it would cut."""
        return next((stop for start, stop, _ in self.pictures if start < length < stop), length)

    def head(self, length: int) -> Prompt:
        length = self.cut_after(length)
        pictures = tuple(picture for picture in self.pictures if picture.stop <= length)
        return self._replace(ids=self.ids[:length], pictures=pictures)

    def pixels_between(self, start: int, stop: int) -> list[Tensor]:
        return [picture.pixels for picture in self.pictures if start <= picture.start < stop]


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    processor: NornProcessor | None,
    messages: list[Message],
    *args: Any,
    **kwargs: Any,
) -> Prompt:
    """As `encode_chat`. An image part holds its picture as `base64`: nothing here opens a path or an address."""
    encoded = [part["base64"] for message in messages for part in parts_of(message) if part["type"] == "image"]
    if not encoded:
        return Prompt(encode_chat(tokenizer, messages, *args, **kwargs))
    if processor is None:
        raise ValueError(NO_VISION)
    ids, starts = expand_placeholders(encode_chat(tokenizer, messages, *args, **kwargs), processor)
    if len(starts) != len(encoded):
        raise ValueError(f"the model's chat template placed {len(starts)} of the {len(encoded)} pictures")
    pictures = []
    for number, (start, text) in enumerate(zip(starts, encoded, strict=True), 1):
        seen = open_picture(from_base64(text), f"picture {number}")
        pixels = processor.image_processor(seen, return_tensors="pt").pixel_values[0]
        pictures.append(Picture(start, start + processor.tokens_per_picture, pixels))
    return Prompt(ids, tuple(pictures))


def expand_placeholders(ids: list[int], processor: NornProcessor) -> tuple[list[int], list[int]]:
    """Repeats each placeholder for all of its picture's tokens. Also returns where each picture starts."""
    expanded: list[int] = []
    starts = []
    for token in ids:
        if token == processor.image_token_id:
            starts.append(len(expanded))
            expanded += [token] * processor.tokens_per_picture
        else:
            expanded.append(token)
    return expanded, starts


def image_part(picture: Any, processor: NornProcessor | None) -> dict[str, str]:
    """A Pillow picture as part of a message: at the size that the model sees, so that a conversation stays small."""
    if processor is None:
        raise ValueError(NO_VISION)
    settings, file = processor.image_processor, BytesIO()
    picture.resize((settings.size.width, settings.size.height), settings.resample).save(file, "PNG", icc_profile=None)
    return {"type": "image", "base64": base64.b64encode(file.getvalue()).decode()}


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [text_part(content)] if isinstance(content, str) else content
