"""Ollama's chat, generate, tags, ps, show and version."""

import json
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BeforeValidator
from transformers import PreTrainedTokenizerBase

from ...contents_norn import public_donor
from ...processing_norn import SeesAsAPerson
from ..engine.events import DEFAULT_MAX_TOKENS, Content, Done, Part, Progress, Reasoning, Settings, ToolCall, text_of
from ..engine.grammar import ANY_OBJECT
from ..engine.pictures import Prompt
from . import logprobs
from .errors import ApiError
from .fields import Json, Schema, unsupported
from .messages import Message, Messages, Pictures, Tools
from .run import Admitted, Run, Step
from .schema import Alternatives, Effort, GenerationBody, Length, RepetitionPenalty, Sampling, ToolUse, encode_raw
from .service import Served, Service

PROTOCOL_VERSION = "0.9.0"  # clients compare it with Ollama's releases; this one added `think`
NEVER = "9999-01-01T00:00:00Z"

router = APIRouter(prefix="/api")


def _as_effort(think: Any) -> Any:
    return ("high" if think else "none") if isinstance(think, bool) else think


def _as_schema(format: Any) -> Any:
    if isinstance(format, str) and format not in ("", "json"):
        raise ValueError('give "json" or a JSON schema')
    return ANY_OBJECT if format == "json" else format or None


class Options(Sampling):
    num_predict: Length = DEFAULT_MAX_TOKENS
    repeat_penalty: RepetitionPenalty | None = None


class OllamaBody(GenerationBody):
    format_field = "format"

    stream: bool = True
    options: Options = Options()
    think: Annotated[Effort, BeforeValidator(_as_effort)] = "high"
    format: Annotated[Json | None, BeforeValidator(_as_schema)] = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def answer_schema(self) -> Json | None:
        return self.format

    def effort(self) -> Effort:
        return self.think

    def common_settings(self) -> Json:
        options = self.options
        return {
            **options.sampling(),
            **super().common_settings(),
            "seed": None if options.seed == -1 else options.seed,
            "max_tokens": options.num_predict,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "repetition_penalty": options.repeat_penalty,
        }


class ChatBody(OllamaBody):
    prompt_field = "messages"

    messages: Messages = []
    tools: Tools = []

    def settings(self) -> Settings:
        continues = self.messages[-1].role == "assistant" and not self.messages[-1].tool_calls
        return Settings(continues=continues, **self.common_settings())

    def tool_use(self) -> ToolUse:
        return ToolUse([tool.function for tool in self.tools])

    def conversation(self) -> list[Message]:
        return self.messages


class GenerateBody(OllamaBody):
    prompt_field = "prompt"

    prompt: str = ""
    system: str = ""
    raw: bool = False
    images: Pictures = []
    suffix: Annotated[str, unsupported("filling in is not supported")] = ""
    template: Annotated[str, unsupported("the model's own template is used; or send a raw prompt")] = ""
    context: Annotated[Any, unsupported("use /api/chat, which does not read a conversation twice")] = None

    def settings(self) -> Settings:
        return Settings(raw=self.raw, **self.common_settings())

    def conversation(self) -> list[Message]:
        system = [Message.model_validate({"role": "system", "content": self.system})] if self.system else []
        return [*system, Message.model_validate({"role": "user", "content": self.prompt, "images": self.images})]

    def encode(self, tokenizer: PreTrainedTokenizerBase, processor: SeesAsAPerson | None, limit: int) -> Prompt:
        if self.raw and self.images:
            raise ApiError(400, "a raw prompt cannot have pictures", "images")
        return encode_raw(tokenizer, self.prompt, limit) if self.raw else super().encode(tokenizer, processor, limit)


@router.get("/version")
async def get_version() -> Json:
    return {"version": PROTOCOL_VERSION, "norn": version("norn-lm")}


@router.get("/tags")
async def list_models(service: Served) -> Json:
    return {"models": [_listing(service)]}


@router.get("/ps")
async def list_running(service: Served) -> Json:
    tensors = chain(service.model.parameters(), service.model.buffers())
    on_accelerator = sum(tensor.nbytes for tensor in tensors if tensor.device.type not in ("cpu", "meta"))
    loaded = {"size_vram": on_accelerator, "expires_at": NEVER, "context_length": service.limits.max_prompt_tokens}
    return {"models": [_listing(service) | loaded]}


@router.post("/show")
async def show(run: Admitted, service: Served) -> Json:
    await run.parse(Schema)
    config, template = service.model.config, service.tokenizer.get_chat_template()
    info = {
        "general.architecture": "norn",
        "general.basename": service.name,
        "general.parameter_count": service.model.num_parameters(),
        "norn.context_length": service.limits.max_prompt_tokens,
        "norn.block_count": config.num_hidden_layers,
        "norn.embedding_length": config.hidden_size,
        "norn.attention.sliding_window": config.sliding_window,
        "norn.state_bytes": service.state_bytes,
    }
    optional = {"thinking": "<think>" in template, "vision": service.processor is not None}
    capabilities = ["completion", "tools", *(name for name, has in optional.items() if has)]
    parameters = f"num_ctx {service.limits.max_prompt_tokens}"  # where Continue looks for the context's length
    described = {"template": template, "parameters": parameters, "model_info": info, "capabilities": capabilities}
    return _summary(service) | described


@router.post("/chat")
async def chat(run: Admitted) -> Response:
    body = await run.parse(ChatBody)
    return await _respond(
        run, body, not body.messages, lambda parts: {"message": {"role": "assistant", **_said(parts, "content")}}
    )


@router.post("/generate")
async def generate(run: Admitted) -> Response:
    body = await run.parse(GenerateBody)
    return await _respond(run, body, not (body.prompt or body.images), lambda parts: _said(parts, "response"))


def _listing(service: Service) -> Json:
    weights = {"size": service.model.get_memory_footprint(), "digest": service.model.config.weights_id}
    return {"name": service.name, "model": service.name} | _summary(service) | weights


def _summary(service: Service) -> Json:
    model, millions = service.model, service.model.num_parameters() / 1e6
    details = {
        "parent_model": public_donor(model.config.donor) or "",
        "format": "safetensors",
        "family": "norn",
        "families": ["norn"],
        "parameter_size": f"{millions:.0f}M" if millions < 1000 else f"{millions / 1000:.1f}B",
        "quantization_level": "NF4"
        if getattr(model, "is_quantized", False)
        else str(model.dtype).removeprefix("torch."),
    }
    return {"modified_at": datetime.fromtimestamp(service.created, UTC).isoformat(), "details": details}


def _said(parts: list[Part], content_field: str) -> Json:
    optional = {
        "thinking": text_of(parts, Reasoning),
        "tool_calls": [
            {"id": part.id, "function": {"index": part.index, "name": part.name, "arguments": part.arguments}}
            for part in parts
            if isinstance(part, ToolCall)
        ],
    }
    return {content_field: text_of(parts, Content), **{key: value for key, value in optional.items() if value}}


async def _respond(run: Run, body: OllamaBody, is_empty: bool, fields_of: Callable[[list[Part]], Json]) -> Response:
    def record(parts: list[Part]) -> Json:
        return {
            "model": run.service.name,
            "created_at": datetime.now(UTC).isoformat(),
            **fields_of(parts),
            "done": False,
        }

    def about(step: Step) -> Json:
        scored = {"logprobs": entries} if (entries := logprobs.listed(run.service, step.scores)) else {}
        if isinstance(step.event, Done):
            return record([] if body.stream else step.event.parts) | scored | ending(step.event) | step.report
        return record([step.event] if isinstance(step.event, Part) else []) | scored

    def ending(done: Done) -> Json:
        reading, writing = round(done.reading_seconds * 1e9), round(done.writing_seconds * 1e9)
        return {
            "done": True,
            "done_reason": done.finish_reason,
            "total_duration": reading + writing,
            "load_duration": 0,
            "prompt_eval_count": len(done.prompt),
            "prompt_eval_duration": reading,
            "eval_count": len(done.tokens),
            "eval_duration": writing,
        }

    if is_empty:  # an empty request asks Ollama to load the model
        return JSONResponse(record([]) | {"done": True, "done_reason": "load"})
    await run.start(body)
    if not body.stream:
        (end,) = await run.results()
        return JSONResponse(about(end))

    async def lines() -> AsyncIterator[str]:
        try:
            async for step in run:
                if not isinstance(step.event, Progress):
                    yield json.dumps(about(step)) + "\n"
        except ApiError as error:
            yield json.dumps(error.body(run.request)) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")
