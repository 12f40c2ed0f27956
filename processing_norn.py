"""The processors: conversations to `input_ids` and `pixel_values`. They see a picture as a person does."""

import base64
import os
from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np
from huggingface_hub.utils import httpx
from torch import Tensor
from transformers import Idefics3Processor, ProcessorMixin
from transformers.utils import is_vision_available

if is_vision_available():  # this file also travels with models that read only text
    from PIL import Image, ImageCms, ImageOps

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow reads some others by running a program
DOWNLOAD_SECONDS = 60


def open_picture(source: Any, name: str = "the picture") -> "Image.Image":
    """An upright RGB picture, from a path, a file's bytes or a Pillow image."""
    if isinstance(source, str | os.PathLike):
        name = str(source)
        if not os.path.isfile(source):
            raise FileNotFoundError(f"there is no file {name}")
    try:
        if isinstance(source, Image.Image):
            return _as_seen(source)
        with Image.open(BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS) as picture:
            return _as_seen(picture)
    except Image.DecompressionBombError:
        raise ValueError(f"{name} is too large: the limit is {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"{name} is damaged, or is not in one of the formats {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


def from_base64(text: str) -> bytes:
    """The bytes in base64 text or in a data URL."""
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ValueError("a picture is not valid base64") from None


def _as_seen(picture: "Image.Image") -> "Image.Image":
    if picture.width * picture.height > MAX_PIXELS:  # known from the header, before anything is decoded
        raise Image.DecompressionBombError
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip it to white
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a broken profile
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, BytesIO(profile), srgb, outputMode="RGB") or picture
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _open_all(images: Any) -> Any:
    """Takes what transformers' processors take. Their own loader would drop transparency."""
    if isinstance(images, list | tuple):
        return [_open_all(image) for image in images]
    if isinstance(images, str) and images.startswith(("http://", "https://")):
        response = httpx.get(images, timeout=DOWNLOAD_SECONDS, follow_redirects=True).raise_for_status()
        return open_picture(response.content, images)
    if isinstance(images, str) and not os.path.isfile(images):
        with suppress(ValueError):  # then it was meant as a path
            images = from_base64(images)
    return open_picture(images) if isinstance(images, str | os.PathLike | bytes | Image.Image) else images


class SeesAsAPerson(ProcessorMixin):
    def apply_chat_template(self, conversation: Any, *args: Any, **kwargs: Any) -> Any:
        """Text in a message that spells the placeholder, or any other control token, stays text."""
        if kwargs.get("tokenize") and not kwargs.get("return_assistant_tokens_mask"):
            kwargs.setdefault("sanitize_control_tokens", True)
        return super().apply_chat_template(conversation, *args, **kwargs)

    def prepare_inputs_layout(self, images: Any = None, **kwargs: Any) -> Any:
        return super().prepare_inputs_layout(images=_open_all(images), **kwargs)

    def pixels_of(self, picture: "Image.Image") -> Tensor:
        """[tiles, channels, size, size]."""
        return self.image_processor(picture, return_tensors="pt").pixel_values.flatten(0, -4)


class NornProcessor(SeesAsAPerson):
    """Stretches a picture to one square."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        image_token: str,
        tokens_per_picture: int,
        chat_template: str | None = None,
    ) -> None:
        self.image_token, self.tokens_per_picture = image_token, tokens_per_picture
        self.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int, **kwargs: Any) -> str:
        return self.image_token * self.tokens_per_picture


class NornTilingProcessor(SeesAsAPerson, Idefics3Processor):
    """The donor's own, which cuts a picture into tiles and adds a small copy of the whole."""

    __call__ = ProcessorMixin.__call__  # Idefics3's asks for offsets, which text with escaped control tokens lacks
    unused_input_names = ["rows", "cols"]

    def prepare_inputs_layout(self, images: Any = None, **kwargs: Any) -> Any:
        return *super().prepare_inputs_layout(images, **kwargs), None, None  # no video, and no audio

    def ids_for(self, size: tuple[int, int]) -> list[int]:
        """What stands in a prompt for a picture of that width and height."""
        return self(Image.new("RGB", size), self.image_token, add_special_tokens=False).input_ids[0]


NornProcessor.register_for_auto_class()
NornTilingProcessor.register_for_auto_class()
