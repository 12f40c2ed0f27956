"""OpenAI's responses. A whole response is what the last event of its stream holds."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from ..engine.events import Content, Done, Progress, Reasoning, ToolCall
from . import logprobs
from .errors import ApiError
from .fields import Json
from .openai_api import arguments_of, event_stream, progress_comment
from .responses_body import ResponsesBody
from .run import Admitted, Step
from .service import Served, Service

router = APIRouter(prefix="/v1")


@router.post("/responses")
async def respond(run: Admitted, service: Served) -> Response:
    body = await run.parse(ResponsesBody)
    await run.start(body)
    writer = _Writer(service, body)
    if not body.stream:
        async for step in run:
            list(writer.take(step))
        return JSONResponse(writer.response)

    async def lines() -> AsyncIterator[str]:
        numbers = count()

        def spelled(events: Iterator[Json]) -> str:
            numbered = (event | {"sequence_number": next(numbers)} for event in events)
            return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in numbered)

        yield spelled(writer.begin())
        try:
            async for step in run:
                event = step.event
                yield progress_comment(run, event) if isinstance(event, Progress) else spelled(writer.take(step))
        except ApiError as error:
            yield spelled(writer.fail(error))

    return event_stream(lines())


class _Writer:
    """Builds the response and yields the events that tell of it. They share its dicts, so write each out at once."""

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        self._service, named = service, body.tool_use().named
        self._output: list[Json] = []
        self._open: type[Reasoning | Content] | None = None  # the kind of the last item, while its text grows
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "tools": [{"type": "function", **tool.model_dump()} for tool in body.tools],
            "tool_choice": {"type": "function", "name": named} if named else body.tool_choice.type,
            "text": {"format": body.text.format.model_dump(by_alias=True, exclude_none=True)},
            **body.model_dump(include={"instructions", "metadata", "parallel_tool_calls", "temperature", "top_p"}),
        }

    def begin(self) -> Iterator[Json]:
        yield _event("created", response=self.response)
        yield _event("in_progress", response=self.response)

    def take(self, step: Step) -> Iterator[Json]:
        scored = logprobs.listed(self._service, step.scores)
        match event := step.event:
            case Reasoning() | Content():
                yield from self._write(event, scored)
            case ToolCall():
                yield from self._close_text()
                yield from self._call(event)
            case Done():
                status = "completed" if event.finish_reason == "stop" else "incomplete"
                if not self._output or (scored and self._open is Content):
                    yield from self._write(Content(""), scored)
                yield from self._close_text(status)
                details = None if status == "completed" else {"reason": "max_output_tokens"}
                self.response |= {"status": status, "incomplete_details": details, "usage": _usage(event)} | step.report
                yield _event(status, response=self.response)

    def fail(self, error: ApiError) -> Iterator[Json]:
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield _event("failed", response=self.response)

    def _write(self, part: Reasoning | Content, scored: list[Json]) -> Iterator[Json]:
        if type(part) is not self._open:
            yield from self._close_text()
            self._open = type(part)
            if isinstance(part, Content):
                yield self._add_item("msg", type="message", role="assistant", content=[])
                empty: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            else:
                yield self._add_item("rs", type="reasoning", summary=[], content=[])
                empty = {"type": "reasoning_text", "text": ""}
            self._output[-1]["content"].append(empty)
            yield self._about_text("content_part.added", part=empty)
        (held,) = self._output[-1]["content"]
        held["text"] += part.text
        extra = {"logprobs": scored} if "logprobs" in held else {}
        held.get("logprobs", []).extend(scored)
        yield self._about_text(f"{held['type']}.delta", delta=part.text, **extra)

    def _close_text(self, status: str = "completed") -> Iterator[Json]:
        if self._open:
            self._open, (held,) = None, self._output[-1]["content"]
            yield self._about_text(
                f"{held['type']}.done", **{key: held[key] for key in held.keys() & {"text", "logprobs"}}
            )
            yield self._about_text("content_part.done", part=held)
            yield self._close_item(status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield self._add_item("fc", type="function_call", call_id=call.id, name=call.name, arguments="")
        self._output[-1]["arguments"] = arguments = arguments_of(call)
        yield self._about_item("function_call_arguments.delta", delta=arguments)
        yield self._about_item("function_call_arguments.done", name=call.name, arguments=arguments)
        yield self._close_item("completed")

    def _add_item(self, prefix: str, **fields: object) -> Json:
        self._output.append({"id": _new_id(prefix), "status": "in_progress", **fields})
        return _event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close_item(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return _event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _about_item(self, kind: str, **fields: object) -> Json:
        return _event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _about_text(self, kind: str, **fields: object) -> Json:
        return self._about_item(kind, content_index=0, **fields)


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _usage(done: Done) -> Json:
    return {
        "input_tokens": len(done.prompt),
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(done.tokens),
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": len(done.prompt) + len(done.tokens),
    }
