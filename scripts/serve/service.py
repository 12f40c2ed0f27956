"""What all requests share: the model, the engine, the threads and the limits."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import torch
from fastapi import Depends, Request
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from ...modeling_norn import NornForCausalLM
from ...processing_norn import SeesAsAPerson
from ..common.prompts import TooManyTokensError
from ..engine.events import Done, Event, Settings
from ..engine.grammar import Grammar, answer_matcher, call_matcher
from ..engine.pictures import Prompt
from ..engine.scheduler import Engine, Job
from ..engine.sources import Place, locate_sources
from . import MB, Limits
from .errors import ApiError
from .schema import GenerationBody
from .worker import Worker

THREADS = 2  # for each size of request, so that books do not hold up a question, or fill the memory
MAX_ECHOED_LOGPROBS = 1_000_000
MAX_TOKENS_OF_CHOICES = 16_000_000  # each choice holds a copy of its prompt


class Choice(NamedTuple):
    """One of a request's replies."""

    body: GenerationBody  # with this reply's prompt alone
    job: Job


class Service:
    def __init__(
        self,
        model: NornForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        limits: Limits,
        processor: SeesAsAPerson | None = None,
    ) -> None:
        self.processor = processor
        self.model, self.tokenizer, self.name, self.limits = model, tokenizer, name, limits
        self.created = int(time.time())
        with torch.inference_mode():
            self.state_bytes = model(
                torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True
            ).cache.nbytes
        self.engine = Engine(model, tokenizer, limits.max_batch, int(limits.snapshot_mb * MB // self.state_bytes))
        self.worker = Worker(self.engine)
        self.small_request_threads = ThreadPoolExecutor(THREADS)
        self.large_request_threads = ThreadPoolExecutor(THREADS)
        self.runs: set[Any] = set()

    @property
    def load(self) -> int:
        """Requests that arrive, wait or run."""
        return len(self.runs)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Made when it is first needed, since a large one takes a second."""
        return from_tokenizer(self.tokenizer, eos_token=sorted(self.engine.end_tokens))

    def bytes_of(self, token: int) -> bytes:
        return self.vocabulary.decode_bytes([token]) if token < self.vocabulary.vocab_size else b""

    def make_choices(
        self, body: GenerationBody, owner: int, emit: Callable[[int, Event | Exception], None]
    ) -> list[Choice]:
        """`emit` hears each event with the index of its choice."""
        settings, tokens = self._settings(body, owner), 0
        choices: list[Choice] = []
        for each in body.for_each_prompt():
            with self._refusing(body.prompt_field):
                prompt = self.engine.with_skimming(self._encode(each), settings)
                tokens += len(prompt.ids) * body.choices_per_prompt()
                _check_size(tokens, settings, self.limits.max_prompt_tokens)
                for number in range(body.choices_per_prompt()):
                    seeded = replace(settings, seed=None if settings.seed is None else settings.seed + number)
                    choices.append(Choice(each, Job(self.engine, prompt, seeded, partial(emit, len(choices)))))
        return choices

    def _settings(self, body: GenerationBody, owner: int) -> Settings:
        settings, config = body.settings(), self.model.config
        if body.memory and not (config.memory_layers or config.archive_tokens):
            raise ApiError(400, "this model has no memory layers", "memory")
        if max(settings.logit_bias or (), default=0) >= config.vocab_size:
            raise ApiError(400, f"this model's token ids are below {config.vocab_size}", "logit_bias")
        if settings.logprobs is not None:
            with self._refusing("logprobs"):
                self.bytes_of(0)  # here, and not on the thread that writes every response
        max_tokens = min(settings.max_tokens, self.limits.max_reply_tokens)
        return replace(settings, owner=owner, max_tokens=max_tokens, grammar=self._grammar(body))

    def _grammar(self, body: GenerationBody) -> Grammar | None:
        shown, required, named = body.tool_use()
        schema = None if required else body.answer_schema()
        tools = [tool for tool in shown if named in (None, tool.name)]
        strict = {tool.name: tool.parameters for tool in tools if tool.strict}
        if not (required or strict or schema is not None):
            return None
        with self._refusing(body.format_field):
            answer = None if schema is None else answer_matcher(self.vocabulary, schema)
        with self._refusing("tools"):
            parameters = {tool.name: tool.parameters for tool in tools}
            call = call_matcher(self.vocabulary, parameters, strict) if tools else None
        return Grammar(answer, call, allows_text=not (required or answer), strict=strict)

    def _encode(self, body: GenerationBody) -> Prompt:
        if (count := sum(message.picture_count() for message in body.conversation())) > self.limits.max_pictures:
            raise ApiError(413, f"{count} pictures are over the limit of {self.limits.max_pictures}", body.prompt_field)
        prompt = body.encode(self.tokenizer, self.processor, limit := self.limits.max_prompt_tokens)
        if len(prompt.ids) > limit:
            raise TooManyTokensError(limit)
        return prompt

    @staticmethod
    @contextmanager
    def _refusing(field: str) -> Iterator[None]:
        try:
            yield
        except TooManyTokensError as error:
            raise ApiError(413, str(error), field, "context_length_exceeded") from None
        except ValueError as error:
            raise ApiError(400, str(error), field) from None

    def report(self, body: GenerationBody, done: Done) -> dict[str, Any]:
        """The fields that Norn adds to a response."""
        places = locate_sources(self.model, done, body.texts()) if done.sources else []
        sources = [
            {**source, **(body.describe(place) if place else dict.fromkeys(Place._fields))}
            for source, place in zip(done.sources, places, strict=True)
        ]
        documents = [document for message in body.conversation() for document in message.documents()]
        optional = {
            "archive_dropped_tokens": done.dropped_tokens,
            "warnings": [document.warning for document in documents if document.warning],
        }
        extras = {key: value for key, value in optional.items() if value}
        return {"sources": sources, **extras, **(self._memory_report(body, done) if body.memory else {})}

    def _memory_report(self, body: GenerationBody, done: Done) -> dict[str, Any]:
        read = (done.prompt + done.tokens)[: len(done.surprise)]
        texts = {token: self.tokenizer.decode([token]) for token in set(read)}
        report = {
            "tokens": [texts[token] for token in read],
            "surprise": [round(surprise, 4) for surprise in done.surprise],
            "threshold": body.surprise_threshold,
            "surprising_tokens": sum(surprise > body.surprise_threshold for surprise in done.surprise),
            "state_bytes": self.state_bytes,
        }
        return {"memory": report}


def _check_size(tokens: int, settings: Settings, longest_prompt: int) -> None:
    """`tokens` counts a prompt once for each of its choices."""
    if tokens > (limit := max(longest_prompt, MAX_TOKENS_OF_CHOICES)):
        raise ApiError(413, f"the prompts of all the choices are over the limit of {limit:,} tokens", "n")
    if settings.scores_prompt and tokens * ((settings.logprobs or 0) + 1) > MAX_ECHOED_LOGPROBS:
        raise ApiError(413, f"that is over the limit of {MAX_ECHOED_LOGPROBS:,} log probabilities", "echo")


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
