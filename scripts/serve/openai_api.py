"""OpenAI's chat completions, completions and models."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from functools import cache

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, StreamingResponse

from ..engine.events import Content, Done, Part, Progress, Reasoning, ToolCall
from . import logprobs
from .errors import ApiError
from .fields import Json
from .openai_bodies import ChatBody, ChoicesBody, CompletionBody
from .run import Admitted, Run, Step
from .service import Served, Service

FEW_SCORES = 256  # that can be written out without holding up other requests

router = APIRouter(prefix="/v1")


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

    def scored(step: Step) -> Json:
        wanted = run.choices[step.choice].job.settings.logprobs is not None
        return {"logprobs": {"content": logprobs.listed(service, step.scores), "refusal": None}} if wanted else {}

    if body.stream:
        head = _head(service, "chatcmpl", "chat.completion.chunk")
        opening = {"delta": {"role": "assistant", "content": ""}}
        return _stream(run, body, head, lambda step: {"delta": _delta(step.event), **scored(step)}, opening)
    head = _head(service, "chatcmpl", "chat.completion")
    return await _whole(run, body, head, lambda step: {"message": _message(step.done), **scored(step)})


@router.post("/completions")
async def complete(run: Admitted, service: Served) -> Response:
    body = await run.parse(CompletionBody)
    await run.start(body)
    echoed: set[int] = set()

    @cache
    def prompt_text(index: int) -> str:
        choice = run.choices[index]
        return "".join(choice.body.texts()) or service.tokenizer.decode(choice.job.prompt.ids)

    @cache
    def columns(index: int) -> logprobs.Columns:
        return logprobs.Columns(service, run.choices[index].job.prompt.ids, len(prompt_text(index)), body.echo)

    def fields_of(step: Step) -> Json:
        text = getattr(step.event, "text", "") if body.stream else step.done.content
        if body.echo and step.choice not in echoed:
            text = prompt_text(step.choice) + text
            echoed.add(step.choice)
        return {"text": text, "logprobs": None if body.logprobs is None else columns(step.choice).take(step.scores)}

    head = _head(service, "cmpl", "text_completion")
    return _stream(run, body, head, fields_of) if body.stream else await _whole(run, body, head, fields_of)


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def progress_comment(run: Run, progress: Progress) -> str:
    """Keeps a long wait alive. Clients of server-sent events pass over a comment."""
    is_long = progress.total - progress.read > run.service.engine.piece
    return f": read {progress.read} of {progress.total} tokens\n\n" if is_long else ""


def event_stream(lines: AsyncIterator[str]) -> Response:
    return StreamingResponse(lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _head(service: Service, prefix: str, kind: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": service.name}


def _choice(index: int, fields: Json, done: Done | None = None) -> Json:
    reason = done and ("tool_calls" if done.tool_calls and done.finish_reason == "stop" else done.finish_reason)
    return {"index": index, "logprobs": None, **fields, "finish_reason": reason}


def _message(done: Done) -> Json:
    message: Json = {"role": "assistant", "content": done.content or (None if done.tool_calls else "")}
    if done.reasoning:
        message |= _delta(Reasoning(done.reasoning))
    if done.tool_calls:
        message["tool_calls"] = [_call(call) for call in done.tool_calls]
    return message


def _delta(event: Progress | Part | Done) -> Json:
    match event:
        case Reasoning(text):
            return {"reasoning_content": text, "reasoning": text}  # clients are split between the two names
        case Content(text):
            return {"content": text}
        case ToolCall():
            return {"tool_calls": [{"index": event.index, **_call(event)}]}
    return {}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}


def _usage(body: ChoicesBody, ends: list[Step]) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = [end.done for end in ends if end.choice % body.n == 0]
    read, written = sum(len(done.prompt) for done in firsts), sum(len(end.done.tokens) for end in ends)
    usage = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        "completion_tokens_details": {"reasoning_tokens": sum(end.done.reasoning_tokens for end in ends)},
    }
    return {"usage": usage}


async def _whole(run: Run, body: ChoicesBody, head: Json, fields_of: Callable[[Step], Json]) -> Response:
    ends = await run.results()

    def respond() -> Response:
        choices = [_choice(end.choice, fields_of(end) | (end.report if ends[1:] else {}), end.done) for end in ends]
        return JSONResponse(head | {"choices": choices} | _usage(body, ends) | ends[0].report)

    return await run.in_thread(respond) if any(end.scores for end in ends) else respond()


def _stream(
    run: Run, body: ChoicesBody, head: Json, fields_of: Callable[[Step], Json], opening: Json | None = None
) -> Response:
    def data(fields: Json) -> str:
        return f"data: {json.dumps(fields)}\n\n"

    def chunk(step: Step) -> str:
        done = step.event if isinstance(step.event, Done) else None
        return data(head | {"choices": [_choice(step.choice, fields_of(step), done)]} | step.report)

    async def lines() -> AsyncIterator[str]:
        if opening:
            for index in range(len(run.choices)):
                yield data(head | {"choices": [_choice(index, opening)]})
        ends = []
        try:
            async for step in run:
                if isinstance(step.event, Progress):
                    yield progress_comment(run, step.event)
                else:
                    yield await run.in_thread(chunk, step) if len(step.scores) > FEW_SCORES else chunk(step)
                    ends += [step] if isinstance(step.event, Done) else []
            if body.stream_options.include_usage:
                yield data(head | {"choices": []} | _usage(body, ends))
        except ApiError as error:
            yield data(error.body(run.request))
        yield "data: [DONE]\n\n"

    return event_stream(lines())
