"""What a caller asks of the engine, and what it hears back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from ...recall_norn import Source
    from .grammar import Grammar

DEFAULT_MAX_TOKENS = 2048


@dataclass(frozen=True)
class Settings:
    """A sampling field left at None takes its value from the model's generation_config.json."""

    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    thinking_share: float = 0.75  # of max_tokens
    thinking_budget: int | None = None  # tokens, in place of that share
    tools: list[dict[str, Any]] | None = None  # calls are parsed only when there are tools
    grammar: Grammar | None = None  # what the answer and the calls must follow
    single_call: bool = False  # the reply ends with its first tool call
    continues: bool = False  # the prompt ends inside the answer
    raw: bool = False  # a plain continuation, with no reasoning or tool calls
    recall: bool = True  # re-read what answers the question, if the model has an archive
    skim: bool = True  # leave the middle of a long message to the archive alone
    reports_surprise: bool = False
    logprobs: int | None = None  # scores each token of the answer, and so many of the likeliest in its place
    scores_prompt: bool = False  # and each of the prompt's but the first
    owner: int = 0  # requests share snapshots only with those of the same owner

    @property
    def reads_every_token(self) -> bool:
        """A report on each token of the prompt leaves no room for snapshots or skimming."""
        return self.reports_surprise or self.scores_prompt


class NotFiniteError(ValueError):
    def __init__(self) -> None:
        super().__init__("the model's output is not finite: its weights are damaged, or overflow in this --dtype")


class Score(NamedTuple):
    """Log probabilities as the model gives them, before temperature, penalties, biases and masks."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


@dataclass(frozen=True)
class Scores:
    """Comes before the parts that these tokens spell."""

    scores: list[Score]


@dataclass(frozen=True)
class Progress:
    read: int
    total: int


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    index: int
    id: str


Part = Reasoning | Content | ToolCall


def text_of(parts: list[Part], kind: type[Reasoning | Content]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))


@dataclass(frozen=True)
class Done:
    finish_reason: Literal["stop", "length"]
    parts: list[Part]
    prompt: list[int]
    tokens: list[int]
    reasoning_tokens: int  # of `tokens`, with the thought's tags
    cached_tokens: int
    reading_seconds: float  # from submission to the first token
    writing_seconds: float
    surprise: list[float]  # of every token but the last, which the model has not read; empty unless asked for
    sources: list[Source]  # what was re-read, by its place in `prompt`
    dropped_tokens: int  # of the prompt's first, for which the archive had no room

    @property
    def content(self) -> str:
        return text_of(self.parts, Content)

    @property
    def reasoning(self) -> str:
        return text_of(self.parts, Reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


Event = Progress | Scores | Part | Done
