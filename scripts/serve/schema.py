"""What the two protocols' requests have in common. An unknown field is ignored; one we cannot honour is refused."""

import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from ...processing_norn import NornProcessor
from ..common.prompts import encode_in_windows
from ..engine.events import Settings
from ..engine.pictures import Prompt, encode_prompt
from ..engine.sources import message_text
from .errors import ApiError
from .json_size import JsonAllowance


def unsupported(reason: str, *harmless: object) -> AfterValidator:
    """Refuses every value but an empty one and those that change nothing."""

    def check(value: Any) -> Any:
        if value and value not in harmless:
            raise ValueError(reason)
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _inline(picture: str) -> str:
    if not INLINE.fullmatch(picture):
        raise ValueError(NOT_INLINE)
    return picture


def _from_json(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    if info.context:
        info.context.spend(value.encode())
    return from_json(value or "{}")


def at_most(length: int) -> Any:
    """A list's limit. Only its first wrong item is reported, so the rest are not examined."""
    return Field(max_length=length, fail_fast=True)


NOT_INLINE = "send a picture as base64 or as a data URL; this server never opens a path or a URL"
INLINE = re.compile(r"(data:[^,]{0,200};base64,)?[A-Za-z0-9+/=\s]+", re.ASCII)
NO_FORMAT = "constrained output is not supported; ask for the format in the prompt"
NO_LOGPROBS = "log probabilities are not supported"

MAX_MESSAGES, MAX_TOOLS, MAX_PARTS, MAX_STOPS = 10_000, 512, 1024, 32  # parts also counts a message's calls or images
THINKING_SHARES = {"minimal": 0.1, "low": 0.25, "medium": 0.5}  # of max_tokens; higher efforts get the default

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.1, le=10)]
Base64Picture = Annotated[str, AfterValidator(_inline)]
Pictures = Annotated[list[Base64Picture], at_most(MAX_PARTS)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    takes_token_ids: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


Body = TypeVar("Body", bound=Schema)


def parse_body(schema: type[Body], text: bytes | bytearray, max_prompt_tokens: int) -> Body:
    allowance = JsonAllowance(max_prompt_tokens * schema.takes_token_ids)
    allowance.spend(text)
    try:
        return schema.model_validate_json(text, context=allowance)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    raise ApiError(400, first["msg"].removeprefix("Value error, "), field or "body")


class Sampling(Schema):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], at_most(MAX_STOPS), BeforeValidator(_as_list)] = []

    def sampling(self) -> dict[str, Any]:
        fields = self.model_dump(include=set(Sampling.model_fields))
        return {**fields, "stop": tuple(self.stop), "top_k": self.top_k and max(self.top_k, 0)}


class GenerationBody(Schema):
    """A request for a reply. `model` is not checked: there is one, and the response names it."""

    prompt_field: ClassVar[str]

    model: str = ""
    thinking_budget: Annotated[int, Field(ge=0)] | None = None
    recall: bool = True
    skim: bool = True
    memory: bool = False
    surprise_threshold: Probability = 0.5
    logprobs: Annotated[Any, unsupported(NO_LOGPROBS)] = None

    def encode(self, tokenizer: PreTrainedTokenizerBase, processor: NornProcessor | None, limit: int) -> Prompt:
        messages, settings = [message.for_template() for message in self.conversation()], self.settings()
        options = {"enable_thinking": self.effort() != "none", "continue_final_message": settings.continues}
        return encode_prompt(tokenizer, processor, messages, settings.tools, token_limit=limit, **options)

    def effort(self) -> Effort:
        return "high"

    def conversation(self) -> list["Message"]:
        return []

    def texts(self) -> list[str]:
        """Those in which a source may stand."""
        if isinstance(prompt := getattr(self, "prompt", None), str):
            return [prompt]
        return [message_text(message.for_template()) for message in self.conversation()]

    def picture_count(self) -> int:
        return sum(part["type"] == "image" for message in self.conversation() for part in message.parts())

    def settings(self) -> Settings:
        raise NotImplementedError

    def extensions(self) -> dict[str, Any]:
        share = THINKING_SHARES.get(self.effort(), Settings.thinking_share)
        thinking = {"thinking_share": share, "thinking_budget": self.thinking_budget}
        return thinking | {"recall": self.recall, "skim": self.skim, "reports_surprise": self.memory}


class ImageUrl(Schema):
    url: Base64Picture


class ContentPart(Schema):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[
        ImageUrl | None, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ] = None

    @model_validator(mode="after")
    def _has_its_field(self) -> "ContentPart":
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the field {self.type}")
        return self

    def for_template(self) -> dict[str, Any]:
        if self.type == "image_url" and self.image_url:
            return {"type": "image", "base64": self.image_url.url}
        return {"type": "text", "text": self.text}


class FunctionCall(Schema):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}


class CallEntry(Schema):
    function: FunctionCall


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], at_most(MAX_PARTS), BeforeValidator(_as_parts)] = []
    tool_calls: Annotated[list[CallEntry], at_most(MAX_PARTS)] = []
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    images: Pictures = []  # Ollama's, which stand before the text

    def parts(self) -> list[dict[str, Any]]:
        pictures = [{"type": "image", "base64": picture} for picture in self.images]
        return pictures + [part.for_template() for part in self.content]

    def for_template(self) -> dict[str, Any]:
        optional = {
            "tool_calls": [{"type": "function", **entry.model_dump()} for entry in self.tool_calls],
            "reasoning_content": self.reasoning_content or self.reasoning or self.thinking,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.parts(), **{key: value for key, value in optional.items() if value}}


class Function(Schema):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


Messages = Annotated[list[Message], at_most(MAX_MESSAGES)]
Tools = Annotated[list[Tool], at_most(MAX_TOOLS)]


def tool_schemas(tools: list[Tool]) -> list[dict[str, Any]] | None:
    return [tool.model_dump() for tool in tools] or None


def encode_raw(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> Prompt:
    """The caller writes the whole prompt here, so its control tokens count as such."""
    return Prompt(encode_in_windows(tokenizer.encode, text, limit))
