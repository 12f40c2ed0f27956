"""The body of OpenAI's responses, whose items become the messages of a chat."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from ..engine.events import DEFAULT_MAX_TOKENS, Settings
from ..engine.sources import Place
from .fields import Json, Schema, at_most, unsupported
from .messages import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Arguments,
    Base64,
    CallEntry,
    ContentPart,
    File,
    Function,
    FunctionCall,
    ImageUrl,
    Message,
    Role,
    as_parts,
)
from .openai_bodies import ConversationBody, ReplyLength, ResponseFormat
from .schema import ToolUse

NOT_STORED = "this server stores no responses; send the whole conversation as input, which is not read twice"


class InputPart(File):
    type: Literal["input_text", "output_text", "reasoning_text", "text", "input_image", "input_file"]
    text: str = ""
    image_url: Base64 = ""

    @model_validator(mode="after")
    def _has_its_data(self, info: ValidationInfo) -> "InputPart":
        if self.type == "input_image" and not self.image_url:
            raise ValueError("a part of type input_image needs the field image_url")
        if self.type == "input_file":
            self.read(info)
        return self

    def for_chat(self) -> ContentPart:
        if self.type == "input_image":
            return ContentPart(type="image_url", image_url=ImageUrl(url=self.image_url))
        if self.type == "input_file":
            return ContentPart.model_construct(type="file", file=self)  # without reading it again
        return ContentPart(type="text", text=self.text)


Parts = Annotated[list[InputPart], at_most(MAX_PARTS), BeforeValidator(as_parts)]


class Item(Schema):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Role | None = None
    content: Parts = []
    name: str = ""
    arguments: Arguments = {}
    output: Parts = []

    @model_validator(mode="before")
    @classmethod
    def _is_no_reference(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") == "item_reference":
            raise ValueError(NOT_STORED)
        return data

    @model_validator(mode="after")
    def _has_its_field(self) -> "Item":
        if (needed := {"message": "role", "function_call": "name"}.get(self.type)) and not getattr(self, needed):
            raise ValueError(f"an item of type {self.type} needs the field {needed}")
        return self

    def for_chat(self) -> Message:
        if self.type == "reasoning":
            return Message(role="assistant", reasoning="".join(part.text for part in self.content))
        if self.type == "function_call":
            call = FunctionCall.model_construct(name=self.name, arguments=self.arguments)
            return Message(role="assistant", tool_calls=[CallEntry(function=call)])
        role, parts = (self.role, self.content) if self.role and self.type == "message" else ("tool", self.output)
        return Message.model_construct(role=role, content=[part.for_chat() for part in parts])


class FunctionTool(Function):
    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type", "function") != "function":
            raise ValueError("only functions are supported; this server has no built-in tools")
        return data


class TextOptions(Schema):
    format: ResponseFormat = ResponseFormat()


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(ConversationBody):
    prompt_field = "input"
    format_field = "text.format"

    previous_response_id: Annotated[Any, unsupported(NOT_STORED)] = None
    stored_conversation: Annotated[Any, Field(alias="conversation"), unsupported(NOT_STORED)] = None
    stored_prompt: Annotated[Any, Field(alias="prompt"), unsupported("this server stores no prompts")] = None
    background: Annotated[bool, unsupported("this server stores no responses; stream this one instead")] = False
    input: Annotated[list[Item], at_most(MAX_MESSAGES), Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: ReplyLength = DEFAULT_MAX_TOKENS
    tools: Annotated[list[FunctionTool], at_most(MAX_TOOLS)] = []
    text: TextOptions = TextOptions()
    include: Annotated[list[str], at_most(MAX_PARTS)] = []
    metadata: Json = {}

    def settings(self) -> Settings:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if scored else None
        return Settings(max_tokens=self.max_output_tokens, logprobs=logprobs, **self.common_settings())

    def conversation(self) -> list[Message]:
        return [message for _, message in self.turns]

    def tool_use(self) -> ToolUse:
        return self.tool_choice.among([*self.tools])

    def answer_schema(self) -> Json | None:
        return self.text.format.answer_schema(self.format_field)

    def describe(self, place: Place) -> Json:
        return super().describe(place) | {"message": self.turns[place.message][0]}

    @cached_property
    def turns(self) -> list[tuple[int | None, Message]]:
        """Each message, with the index of the item that holds its text. A thought, a text and calls are one turn."""
        turns: list[tuple[int | None, Message]] = []
        if self.instructions:
            turns.append((None, Message.model_validate({"role": "system", "content": self.instructions})))
        for index, item in enumerate(self.input):
            message = item.for_chat()
            start, last = turns[-1] if turns else (None, None)
            if last and last.role == message.role == "assistant" and not (last.content and message.content):
                last.content, last.reasoning = last.content or message.content, last.reasoning + message.reasoning
                last.tool_calls += message.tool_calls
                turns[-1] = (index if message.content else start, last)
            else:
                turns.append((index, message))
        return turns
