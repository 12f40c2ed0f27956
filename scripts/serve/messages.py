"""A request's messages, with their pictures and files, and its tools."""

import base64
import mimetypes
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator
from pydantic_core import from_json

from ..common.files import Document, parse_document
from ..common.prompts import text_part
from .fields import Json, Schema, at_most, string_means, unsupported

MAX_MESSAGES, MAX_TOOLS, MAX_PARTS = 10_000, 512, 1024  # parts also counts a message's calls or images
INLINE = re.compile(r"(?:data:([^,;]{0,200})[^,]{0,200};base64,)?([A-Za-z0-9+/=\s]+)", re.ASCII)
NOT_INLINE = "send it as base64 or as a data URL; this server never opens a path or a URL"
NO_UPLOADS = "this server stores no files; send the file itself, as file_data"


def as_parts(value: Any) -> Any:
    """A string is a text part, alone or in the list."""
    parts = [value] if isinstance(value, str) else value
    return [text_part(part) if isinstance(part, str) else part for part in parts] if isinstance(parts, list) else parts


def _inline(data: str) -> str:
    if not INLINE.fullmatch(data):
        raise ValueError(NOT_INLINE)
    return data


def _as_arguments(value: Any, info: ValidationInfo) -> Any:
    """What is no JSON object goes back to the model as the text that it was."""
    if isinstance(value, str):
        if info.context:
            info.context.spend(value.encode())
        with suppress(ValueError):
            return parsed if isinstance(parsed := from_json(value or "{}"), dict) else value
    return value


Base64 = Annotated[str, AfterValidator(_inline)]
Pictures = Annotated[list[Base64], at_most(MAX_PARTS)]
Arguments = Annotated[Json | str, BeforeValidator(_as_arguments)]
Role = Annotated[
    Literal["system", "developer", "user", "assistant", "tool"],
    BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
]


class ImageUrl(Schema):
    url: Base64


class File(Schema):
    filename: Annotated[str, Field(max_length=1024)] = ""
    file_id: Annotated[str, unsupported(NO_UPLOADS)] = ""
    file_url: Annotated[str, unsupported(NOT_INLINE)] = ""
    file_data: Base64 = ""
    _document: Document | None = None

    def read(self, info: ValidationInfo) -> None:
        """Its format comes from its name or, if that has no ending, from the data URL's media type."""
        if not (found := INLINE.fullmatch(self.file_data)):
            raise ValueError("a file needs file_data")
        media_type, encoded = found.groups("")
        name = self.filename or "file"
        name += "" if PurePath(name).suffix else mimetypes.guess_extension(media_type) or ""
        try:
            data = base64.b64decode(encoded)
        except ValueError:
            raise ValueError(f"{name} is not valid base64") from None
        self._document = parse_document(name, data)
        if info.context:
            info.context.spend_on_file(self._document.text)


class ContentPart(Schema):
    type: Literal["text", "image_url", "file"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, string_means("url")] = None
    file: File | None = None

    @model_validator(mode="after")
    def _has_its_field(self, info: ValidationInfo) -> ContentPart:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the field {self.type}")
        if self.type == "file" and self.file:
            self.file.read(info)
        return self

    @property
    def document(self) -> Document | None:
        return self.file._document if self.file else None


class FunctionCall(Schema):
    name: str
    arguments: Arguments = {}


class CallEntry(Schema):
    function: FunctionCall


class Message(Schema):
    role: Role
    content: Annotated[list[ContentPart], at_most(MAX_PARTS), BeforeValidator(as_parts)] = []
    tool_calls: Annotated[list[CallEntry], at_most(MAX_PARTS)] = []
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    images: Pictures = []  # Ollama's, which stand before the text

    def picture_count(self) -> int:
        return len(self.images) + sum(part.type == "image_url" for part in self.content)

    def for_template(self) -> Json:
        parts = [{"type": "image", "base64": picture} for picture in self.images]
        for part, text in self._texts():
            picture = part.image_url if part.type == "image_url" else None
            parts.append({"type": "image", "base64": picture.url} if picture else text_part(text))
        optional = {
            "tool_calls": [{"type": "function", **entry.model_dump()} for entry in self.tool_calls],
            "reasoning_content": self.reasoning_content or self.reasoning or self.thinking,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": parts, **{key: value for key, value in optional.items() if value}}

    def documents(self) -> list[Document]:
        return [part.document for part in self.content if part.document]

    def place_among_files(self, offset: int) -> Json:
        """Where a character of what the model read stands: in one of the files, or in the text parts alone."""
        typed = ""
        for part, text in self._texts():
            if offset >= len(text):
                offset, typed = offset - len(text), typed + ("" if part.document else text)
            elif document := part.document:
                offset = max(offset - text.rindex(document.text + "\n\n"), 0)
                line = document.first_line and document.first_line + document.text.count("\n", 0, offset)
                return {"file": document.name, "section": document.label_at(offset), "offset": offset, "line": line}
            else:
                typed += text[:offset]
                break
        return {"offset": len(typed), "line": typed.count("\n") + 1}

    def _texts(self) -> Iterator[tuple[ContentPart, str]]:
        """A file stands under its name, in paragraphs of its own."""
        gap = ""
        for part in self.content:
            if part.document:
                text = f"{gap}File: {part.document.name}\n\n{part.document.text}\n\n"
            else:
                text = (part.text or "") if part.type == "text" else ""
            if text:
                gap = "" if text.endswith("\n\n") else "\n\n"
            yield part, text


class Function(Schema):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False

    def for_template(self) -> Json:
        return {"type": "function", "function": self.model_dump(include={"name", "description", "parameters"})}


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


Messages = Annotated[list[Message], at_most(MAX_MESSAGES)]
Tools = Annotated[list[Tool], at_most(MAX_TOOLS)]
