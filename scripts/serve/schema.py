"""What the two protocols' requests have in common. An unknown field is ignored; one we cannot honour is refused."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from ..engine.events import Settings
from ..prompts import encode_chat
from .errors import ApiError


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


def _from_json(value: Any) -> Any:
    return from_json(value or "{}") if isinstance(value, str) else value


NO_IMAGES = "this server reads only text, and never opens a path or a URL"
NO_FORMAT = "constrained output is not supported; ask for the format in the prompt"
NO_LOGPROBS = "log probabilities are not supported"

Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.1, le=10)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


Body = TypeVar("Body", bound=Schema)


def field_error(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False, include_url=False)[0]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    return ApiError(400, first["msg"].removeprefix("Value error, "), field or "body")


class Sampling(Schema):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=32), BeforeValidator(_as_list)] = []

    def sampling(self) -> dict[str, Any]:
        fields = self.model_dump(include=set(Sampling.model_fields))
        return {**fields, "stop": tuple(self.stop), "top_k": self.top_k and max(self.top_k, 0)}


class GenerationBody(Schema):
    """A request for a reply. `model` is not checked: there is one, and the response names it."""

    prompt_field: ClassVar[str]

    model: str = ""
    thinking_budget: Annotated[int, Field(ge=0)] | None = None
    memory: bool = False
    surprise_threshold: Probability = 0.5
    logprobs: Annotated[Any, unsupported(NO_LOGPROBS)] = None

    def encode(self, tokenizer: Any) -> list[int]:
        raise NotImplementedError

    def settings(self) -> Settings:
        raise NotImplementedError

    def extensions(self) -> dict[str, Any]:
        return {"thinking_budget": self.thinking_budget, "trace": self.memory}


class TextPart(Schema):
    type: Annotated[str, unsupported(NO_IMAGES, "text")]
    text: str


class FunctionCall(Schema):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}


class CallEntry(Schema):
    function: FunctionCall


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], BeforeValidator(_as_parts)] = []
    tool_calls: list[CallEntry] = []
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    images: Annotated[Any, unsupported(NO_IMAGES)] = None

    def for_template(self) -> dict[str, Any]:
        optional = {
            "tool_calls": [{"type": "function", **entry.model_dump()} for entry in self.tool_calls],
            "reasoning_content": self.reasoning_content or self.reasoning or self.thinking,
        }
        role = "system" if self.role == "developer" else self.role
        content = [part.model_dump() for part in self.content]
        return {"role": role, "content": content, **{key: value for key, value in optional.items() if value}}


class Function(Schema):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


def tool_schemas(tools: list[Tool]) -> list[dict[str, Any]] | None:
    return [tool.model_dump() for tool in tools] or None


def encode_messages(tokenizer: Any, messages: list[Message], settings: Settings, think: bool) -> list[int]:
    return encode_chat(
        tokenizer, [message.for_template() for message in messages], settings.tools, enable_thinking=think
    )
