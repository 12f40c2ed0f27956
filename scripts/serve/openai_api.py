"""OpenAI's chat completions, completions and models."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BeforeValidator, Field
from transformers import PreTrainedTokenizerBase

from ...processing_norn import NornProcessor
from ..engine.events import DEFAULT_MAX_TOKENS, Content, Done, Part, Progress, Reasoning, Settings, ToolCall
from ..engine.pictures import Prompt
from .errors import ApiError
from .run import Admitted, Run
from .schema import (
    NO_FORMAT,
    Effort,
    Function,
    GenerationBody,
    Message,
    Messages,
    RepetitionPenalty,
    Sampling,
    Schema,
    TokenCount,
    Tools,
    encode_raw,
    tool_schemas,
    unsupported,
)
from .service import Served, Service

router = APIRouter(prefix="/v1")
Json = dict[str, Any]


class StreamOptions(Schema):
    include_usage: bool = False


class OpenAIBody(GenerationBody, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenCount = DEFAULT_MAX_TOKENS
    repetition_penalty: RepetitionPenalty | None = None
    n: Annotated[TokenCount, unsupported("one choice a request; send several requests, which run together", 1)] = 1
    logit_bias: Annotated[Any, unsupported("logit biases are not supported")] = None
    response_format: Annotated[Any, unsupported(NO_FORMAT, {"type": "text"})] = None

    def shared_settings(self) -> Json:
        return {**self.sampling(), **self.extensions(), "repetition_penalty": self.repetition_penalty}


class ToolChoice(Schema):
    type: Annotated[str, unsupported("use auto, none, required, or a function", "auto", "none", "required", "function")]
    function: Function | None = None


class TemplateOptions(Schema):
    enable_thinking: bool = True


class ReasoningOptions(Schema):
    effort: Effort | None = None
    enabled: bool = True


class ChatBody(OpenAIBody):
    prompt_field = "messages"

    messages: Annotated[Messages, Field(min_length=1)]
    continue_final_message: bool = False
    max_completion_tokens: TokenCount | None = None
    tools: Tools = []
    parallel_tool_calls: bool = True
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = ToolChoice(type="auto")
    reasoning_effort: Effort = "high"
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    functions: Annotated[Any, unsupported("send them as tools")] = None

    def settings(self) -> Settings:
        choice, names = self.tool_choice, [tool.function.name for tool in self.tools]
        named = choice.function.name if choice.function else None
        if (choice.type == "required" and not names) or (choice.type == "function" and named not in names):
            raise ApiError(400, "it must choose among the request's tools", "tool_choice")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise ApiError(400, "the last message must be the assistant's", "continue_final_message")
        return Settings(
            continues=self.continue_final_message,
            single_call=not self.parallel_tool_calls,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            tools=None if choice.type == "none" else tool_schemas(self.tools),
            must_call=named if named and choice.type == "function" else choice.type == "required",
            **self.shared_settings(),
        )

    def conversation(self) -> list[Message]:
        return self.messages

    def effort(self) -> Effort:
        thinks = self.chat_template_kwargs.enable_thinking and self.reasoning.enabled
        return (self.reasoning.effort or self.reasoning_effort) if thinks else "none"


class CompletionBody(OpenAIBody):
    prompt_field = "prompt"
    takes_token_ids = True

    prompt: Any
    max_tokens: TokenCount = 16
    echo: Annotated[bool, unsupported("echoing the prompt is not supported")] = False
    suffix: Annotated[str, unsupported("filling in is not supported")] = ""
    best_of: Annotated[int, unsupported("one candidate a request", 1)] = 1

    def settings(self) -> Settings:
        return Settings(max_tokens=self.max_tokens, raw=True, **self.shared_settings())

    def encode(self, tokenizer: PreTrainedTokenizerBase, processor: NornProcessor | None, limit: int) -> Prompt:
        vocabulary = range(len(tokenizer))
        match self.prompt:
            case str(text) | [str(text)]:
                return encode_raw(tokenizer, text, limit)
            case [list(ids)] | list(ids) if all(type(token) is int and token in vocabulary for token in ids):
                return Prompt(ids)
        raise ValueError(f"send one string, or one list of token ids below {len(vocabulary)}")


@router.get("/models")
async def list_models(service: Served) -> Json:
    return {"object": "list", "data": [await describe_model(service.name, service)]}


@router.get("/models/{name:path}")
async def describe_model(name: str, service: Served) -> Json:
    if name != service.name:
        raise ApiError(404, f"this server has only {service.name}", "model", "model_not_found")
    return {"id": name, "object": "model", "created": service.created, "owned_by": "norn"}


@router.post("/chat/completions")
async def chat(run: Admitted, service: Served) -> Response:
    body = await run.parse(ChatBody)
    await run.start(body)
    if body.stream:
        head = _head(service, "chatcmpl", "chat.completion.chunk")
        opening = {"delta": {"role": "assistant", "content": ""}}
        return _stream(run, body, head, lambda part: {"delta": _delta(part)}, opening)
    done = await run.result()
    message: Json = {"role": "assistant", "content": done.content or (None if done.tool_calls else "")}
    if done.reasoning:
        message |= _delta(Reasoning(done.reasoning))
    if done.tool_calls:
        message["tool_calls"] = [_call(call) for call in done.tool_calls]
    return _whole(run, done, _head(service, "chatcmpl", "chat.completion"), {"message": message})


@router.post("/completions")
async def complete(run: Admitted, service: Served) -> Response:
    body = await run.parse(CompletionBody)
    await run.start(body)
    head = _head(service, "cmpl", "text_completion")
    if body.stream:
        return _stream(run, body, head, lambda part: {"text": getattr(part, "text", "")})
    done = await run.result()
    return _whole(run, done, head, {"text": done.content})


def _head(service: Service, prefix: str, kind: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": service.name}


def _choices(fields: Json, done: Done | None = None) -> Json:
    reason = done and ("tool_calls" if done.tool_calls and done.finish_reason == "stop" else done.finish_reason)
    return {"choices": [{"index": 0, **fields, "logprobs": None, "finish_reason": reason}]}


def _delta(part: Part | None) -> Json:
    match part:
        case Reasoning(text):
            return {"reasoning_content": text, "reasoning": text}  # clients are split between the two names
        case Content(text):
            return {"content": text}
        case ToolCall():
            return {"tool_calls": [{"index": part.index, **_call(part)}]}
    return {}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _usage(done: Done) -> Json:
    usage = {
        "prompt_tokens": len(done.prompt),
        "completion_tokens": len(done.tokens),
        "total_tokens": len(done.prompt) + len(done.tokens),
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
    }
    return {"usage": usage}


def _whole(run: Run, done: Done, head: Json, fields: Json) -> Response:
    return JSONResponse(head | _choices(fields, done) | _usage(done) | run.report)


def _stream(
    run: Run,
    body: OpenAIBody,
    head: Json,
    fields_of: Callable[[Part | None], Json],
    opening: Json | None = None,
) -> Response:
    def data(fields: Json) -> str:
        return f"data: {json.dumps(fields)}\n\n"

    async def lines() -> AsyncIterator[str]:
        if opening:
            yield data(head | _choices(opening))
        try:
            async for event in run:
                if isinstance(event, Progress):
                    if event.total - event.read > run.service.engine.piece:  # a comment, which keeps a long wait alive
                        yield f": read {event.read} of {event.total} tokens\n\n"
                elif isinstance(event, Done):
                    yield data(head | _choices(fields_of(None), event) | run.report)
                    if body.stream_options.include_usage:
                        yield data(head | {"choices": []} | _usage(event))
                else:
                    yield data(head | _choices(fields_of(event)))
        except ApiError as error:
            yield data(error.body(run.request))
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
