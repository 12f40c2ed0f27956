"""Prompts with pictures in them."""

import base64
import hashlib
from collections.abc import Callable
from functools import lru_cache, partial
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...processing_norn import NornTilingProcessor, SeesAsAPerson, from_base64, open_picture
from ...recall_transcript import Span
from ..common.prompts import Message, encode_chat, text_part
from .snapshots import as_array

SKIMMED = 2**30  # a bit that no id has
NO_VISION = "this model reads no pictures; `norn convert --vision` makes one that does"


class Picture(NamedTuple):
    """Its pixels are made only when it is read: those of a tiled one take tens of megabytes."""

    start: int  # its tokens in the prompt
    stop: int
    tiles: int
    digest: Any  # a hashlib.shake_256 of what the model sees
    pixels: Callable[[], Tensor]  # [tiles, channels, size, size]


class Prompt(NamedTuple):
    ids: list[int]
    pictures: tuple[Picture, ...] = ()
    skimmed: tuple[Span, ...] | None = None  # None until the engine has decided

    def key(self) -> np.ndarray:
        """What a state depends on: the ids, which are skimmed, and numbers drawn from each picture."""
        key = as_array(self.ids)
        for start, stop in self.skimmed or ():
            key[start:stop] |= SKIMMED
        for start, stop, _, digest, _ in self.pictures:
            drawn = digest.digest(key[start:stop].nbytes)
            key[start:stop] = np.frombuffer(drawn, "<i4") | np.int32(-(2**31))
        return key

    def cut_after(self, length: int) -> int:
        """`length`, or the end of the picture that it would cut."""
        return next((stop for start, stop, *_ in self.pictures if start < length < stop), length)

    def head(self, length: int) -> Prompt:
        length = self.cut_after(length)
        pictures = tuple(picture for picture in self.pictures if picture.stop <= length)
        return self._replace(ids=self.ids[:length], pictures=pictures)

    def pixels_between(self, start: int, stop: int) -> list[Tensor]:
        return [picture.pixels() for picture in self.pictures if start <= picture.start < stop]


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    processor: SeesAsAPerson | None,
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
    ids, pictures = encode_chat(tokenizer, messages, *args, **kwargs), list[Picture]()
    places = np.flatnonzero(as_array(ids) == processor.image_token_id).tolist()
    if len(places) != len(encoded):
        raise ValueError(f"the model's chat template placed {len(places)} of the {len(encoded)} pictures")
    expanded = ids[: places[0]]
    for number, (text, (place, following)) in enumerate(zip(encoded, pairwise([*places, len(ids)]), strict=True), 1):
        opened = partial(_open, text, f"picture {number}")
        own, tiles, digest = _look_over(opened(), processor)
        pixels = partial(_pixels, opened, processor)
        pictures.append(Picture(len(expanded), len(expanded) + len(own), tiles, digest, pixels))
        expanded += own + ids[place + 1 : following]
    return Prompt(expanded, tuple(pictures))


def _open(encoded: str, name: str) -> Any:
    return open_picture(from_base64(encoded), name)


def _pixels(opened: Callable[[], Any], processor: SeesAsAPerson) -> Tensor:
    return processor.pixels_of(opened())


def _look_over(picture: Any, processor: SeesAsAPerson) -> tuple[list[int], int, Any]:
    """Its ids, its tiles and its digest. Every turn does this for every picture, so a tiled one is not cut here."""
    if not isinstance(processor, NornTilingProcessor):
        digest = hashlib.shake_256(processor.pixels_of(picture).numpy().tobytes())
        return [processor.image_token_id] * processor.tokens_per_picture, 1, digest
    ids, digest = _tiled_ids(processor, picture.size), hashlib.shake_256(repr(picture.size).encode())
    digest.update(picture.tobytes())
    return ids, ids.count(processor.image_token_id) // processor.image_seq_len, digest


_tiled_ids = lru_cache(maxsize=1024)(NornTilingProcessor.ids_for)


def image_part(source: Any, processor: SeesAsAPerson | None) -> dict[str, str]:
    """A file or a Pillow picture as part of a message, in a form that keeps a conversation small."""
    if processor is None:
        raise ValueError(NO_VISION)
    picture, settings, file = open_picture(source), processor.image_processor, BytesIO()
    if not isinstance(processor, NornTilingProcessor):
        picture = picture.resize((settings.size.width, settings.size.height), settings.resample)
    elif isinstance(source, Path):
        return {"type": "image", "base64": base64.b64encode(source.read_bytes()).decode()}
    picture.save(file, "PNG", icc_profile=None)
    return {"type": "image", "base64": base64.b64encode(file.getvalue()).decode()}


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [text_part(content)] if isinstance(content, str) else content
