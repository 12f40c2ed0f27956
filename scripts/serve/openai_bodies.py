"""The bodies of OpenAI's chat completions and completions."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from transformers import PreTrainedTokenizerBase

from ...processing_norn import SeesAsAPerson
from ..engine.events import DEFAULT_MAX_TOKENS, Settings
from ..engine.grammar import ANY_OBJECT
from ..engine.pictures import Prompt
from .errors import ApiError
from .fields import Json, Schema, string_means, unsupported
from .messages import Function, Message, Messages, Tools
from .schema import Alternatives, Effort, GenerationBody, Length, RepetitionPenalty, Sampling, ToolUse, encode_raw

MAX_CHOICES = 128  # of all of a request's prompts together


def _not_zero(tokens: int) -> int:
    if not tokens:
        raise ValueError("give at least 1, or -1 for the server's limit")
    return tokens


def _as_count(logprobs: Any) -> Any:
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


ReplyLength = Annotated[Length, AfterValidator(_not_zero)]
LogitBias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(Schema):
    include_usage: bool = False


class NamedSchema(Schema):
    json_schema: Annotated[Json, Field(alias="schema")] = ANY_OBJECT


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: NamedSchema | None = None
    flat_schema: Annotated[Json | None, Field(alias="schema")] = None  # as /v1/responses and llama.cpp have it

    def answer_schema(self, field: str) -> Json | None:
        schema = self.json_schema.json_schema if self.json_schema else self.flat_schema
        if self.type == "json_schema" and schema is None:
            raise ApiError(400, "the type json_schema needs a schema", field)
        return None if self.type == "text" else ANY_OBJECT if schema is None else schema


class ToolChoice(Schema):
    type: Annotated[str, unsupported("use auto, none, required, or a function", "auto", "none", "required", "function")]
    function: Function | None = None
    name: str | None = None  # as /v1/responses has it

    def among(self, functions: list[Function]) -> ToolUse:
        named = (self.function.name if self.function else self.name) if self.type == "function" else None
        names = [function.name for function in functions]
        if (self.type == "required" and not names) or (self.type == "function" and named not in names):
            raise ApiError(400, "it must choose among the request's tools", "tool_choice")
        return ToolUse([] if self.type == "none" else functions, self.type in ("required", "function"), named)


class TemplateOptions(Schema):
    enable_thinking: bool = True


class ReasoningOptions(Schema):
    effort: Effort | None = None
    enabled: bool = True


class OpenAIBody(GenerationBody, Sampling):
    stream: bool = False
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: LogitBias = {}

    def common_settings(self) -> Json:
        bias = {int(token): bias for token, bias in self.logit_bias.items()}
        own = {"repetition_penalty": self.repetition_penalty, "logit_bias": bias}
        return super().common_settings() | self.sampling() | own


class ConversationBody(OpenAIBody):
    """What chat completions and responses share."""

    parallel_tool_calls: bool = True
    tool_choice: Annotated[ToolChoice, string_means("type")] = ToolChoice(type="auto")
    reasoning_effort: Effort = "high"
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    top_logprobs: Alternatives = 0

    def common_settings(self) -> Json:
        return super().common_settings() | {"single_call": bool(self.tool_use().named) or not self.parallel_tool_calls}

    def effort(self) -> Effort:
        thinks = self.chat_template_kwargs.enable_thinking and self.reasoning.enabled
        return (self.reasoning.effort or self.reasoning_effort) if thinks else "none"


class ChoicesBody(OpenAIBody):
    """What chat completions and completions share."""

    format_field = "response_format"

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat()

    def answer_schema(self) -> Json | None:
        return self.response_format.answer_schema(self.format_field)

    def choices_per_prompt(self) -> int:
        return self.n


class ChatBody(ConversationBody, ChoicesBody):
    prompt_field = "messages"

    messages: Annotated[Messages, Field(min_length=1)]
    continue_final_message: bool = False
    max_tokens: ReplyLength = DEFAULT_MAX_TOKENS
    max_completion_tokens: ReplyLength | None = None
    tools: Tools = []
    logprobs: bool = False
    functions: Annotated[Any, unsupported("send them as tools")] = None
    modalities: Annotated[Any, unsupported("the model writes only text", ["text"])] = None

    def settings(self) -> Settings:
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise ApiError(400, "the last message must be the assistant's", "continue_final_message")
        return Settings(
            continues=self.continue_final_message,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            **self.common_settings(),
        )

    def conversation(self) -> list[Message]:
        return self.messages

    def tool_use(self) -> ToolUse:
        return self.tool_choice.among([tool.function for tool in self.tools])


class CompletionBody(ChoicesBody):
    prompt_field = "prompt"
    takes_token_ids = True

    prompt: Any
    max_tokens: Length = 16
    logprobs: Annotated[Alternatives | None, BeforeValidator(_as_count)] = None
    echo: bool = False
    suffix: Annotated[str, unsupported("filling in is not supported")] = ""
    best_of: int = 1

    def settings(self) -> Settings:
        if self.best_of > self.n:
            raise ApiError(400, "choosing among candidates is not supported; ask for n of them", "best_of")
        scores_prompt = self.echo and self.logprobs is not None
        if scores_prompt and self.memory:
            raise ApiError(400, "ask for it or for the prompt's log probabilities, not for both", "memory")
        return Settings(
            max_tokens=self.max_tokens,
            raw=True,
            logprobs=self.logprobs,
            scores_prompt=scores_prompt,
            **self.common_settings(),
        )

    def for_each_prompt(self) -> list[GenerationBody]:
        match self.prompt:
            case [str() | list(), *_] if len(self.prompt) * self.n > MAX_CHOICES:
                raise ApiError(400, f"a request may ask for at most {MAX_CHOICES} choices in all", "prompt")
            case [str() | list(), *_]:
                return [self.model_copy(update={"prompt": prompt}) for prompt in self.prompt]
        return [self]

    def encode(self, tokenizer: PreTrainedTokenizerBase, processor: SeesAsAPerson | None, limit: int) -> Prompt:
        vocabulary = range(len(tokenizer))
        match self.prompt:
            case str(text):
                return encode_raw(tokenizer, text, limit)
            case list(ids) if all(type(token) is int and token in vocabulary for token in ids):
                return Prompt(ids)
        raise ValueError(f"a prompt is a string, or a list of token ids below {len(vocabulary)}")
