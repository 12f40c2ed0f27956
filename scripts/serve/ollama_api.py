"""Ollama's chat, generate, tags, show and version."""

import json
import sys
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BeforeValidator, Field
from transformers import PreTrainedTokenizerBase

from ...contents_norn import public_donor
from ...processing_norn import NornProcessor
from ..engine.events import DEFAULT_MAX_TOKENS, Content, Done, Part, Progress, Reasoning, Settings, ToolCall, text_of
from ..engine.pictures import Prompt
from .errors import ApiError
from .run import Admitted, Run
from .schema import (
    NO_FORMAT,
    Effort,
    GenerationBody,
    Message,
    Messages,
    Pictures,
    RepetitionPenalty,
    Sampling,
    Schema,
    Tools,
    encode_raw,
    tool_schemas,
    unsupported,
)
from .service import Served, Service

PROTOCOL_VERSION = "0.9.0"  # clients compare it with Ollama's releases; this one added `think`

router = APIRouter(prefix="/api")
Json = dict[str, Any]


def _as_effort(think: Any) -> Any:
    return ("high" if think else "none") if isinstance(think, bool) else think


class Options(Sampling):
    num_predict: Annotated[int, Field(ge=-2, lt=2**31)] = DEFAULT_MAX_TOKENS  # below 0: no limit but the server's
    repeat_penalty: RepetitionPenalty | None = None


class OllamaBody(GenerationBody):
    stream: bool = True
    options: Options = Options()
    think: Annotated[Effort, BeforeValidator(_as_effort)] = "high"
    format: Annotated[Any, unsupported(NO_FORMAT)] = None

    def effort(self) -> Effort:
        return self.think

    def shared_settings(self) -> Json:
        options = self.options
        return {
            **options.sampling(),
            **self.extensions(),
            "seed": None if options.seed == -1 else options.seed,
            "max_tokens": options.num_predict if options.num_predict >= 0 else sys.maxsize,
            "repetition_penalty": options.repeat_penalty,
        }


class ChatBody(OllamaBody):
    prompt_field = "messages"

    messages: Messages = []
    tools: Tools = []

    def settings(self) -> Settings:
        continues = self.messages[-1].role == "assistant" and not self.messages[-1].tool_calls
        return Settings(tools=tool_schemas(self.tools), continues=continues, **self.shared_settings())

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
        return Settings(raw=self.raw, **self.shared_settings())

    def conversation(self) -> list[Message]:
        system = [Message.model_validate({"role": "system", "content": self.system})] if self.system else []
        return [*system, Message.model_validate({"role": "user", "content": self.prompt, "images": self.images})]

    def encode(self, tokenizer: PreTrainedTokenizerBase, processor: NornProcessor | None, limit: int) -> Prompt:
        if self.raw and self.images:
            raise ApiError(400, "a raw prompt cannot have pictures", "images")
        return encode_raw(tokenizer, self.prompt, limit) if self.raw else super().encode(tokenizer, processor, limit)


@router.get("/version")
async def get_version() -> Json:
    return {"version": PROTOCOL_VERSION, "norn": version("norn-lm")}


@router.get("/tags")
async def list_models(service: Served) -> Json:
    model = service.model
    names = {"name": service.name, "model": service.name}
    return {
        "models": [
            names | _summary(service) | {"size": model.get_memory_footprint(), "digest": model.config.weights_id}
        ]
    }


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
    return _summary(service) | {"template": template, "model_info": info, "capabilities": capabilities}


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
            **run.report,
        }

    if is_empty:  # an empty request asks Ollama to load the model
        return JSONResponse(record([]) | {"done": True, "done_reason": "load"})
    await run.start(body)
    if not body.stream:
        done = await run.result()
        return JSONResponse(record(done.parts) | ending(done))

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in run:
                if not isinstance(event, Progress):
                    yield json.dumps(record([]) | ending(event) if isinstance(event, Done) else record([event])) + "\n"
        except ApiError as error:
            yield json.dumps(error.body(run.request)) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")
