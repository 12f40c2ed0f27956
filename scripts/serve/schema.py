"""What every protocol's request for a reply has in common."""

import sys
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field
from transformers import PreTrainedTokenizerBase

from ...processing_norn import SeesAsAPerson
from ..common.prompts import encode_in_windows
from ..engine.events import Settings
from ..engine.pictures import Prompt, encode_prompt
from ..engine.sources import Place, message_text
from .fields import Json, Schema, at_most
from .messages import Function, Message

MAX_STOPS, MAX_ALTERNATIVES = 32, 20
THINKING_SHARES = {"minimal": 0.1, "low": 0.25, "medium": 0.5}  # of max_tokens; higher efforts get the default

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.1, le=10)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Length = Annotated[  # below 0: no limit but the server's
    int, Field(ge=-2, lt=2**31), AfterValidator(lambda tokens: sys.maxsize if tokens < 0 else tokens)
]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Sampling(Schema):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], at_most(MAX_STOPS), BeforeValidator(_as_list)] = []

    def sampling(self) -> Json:
        fields = self.model_dump(include=set(Sampling.model_fields))
        return {**fields, "stop": tuple(self.stop), "top_k": self.top_k and max(self.top_k, 0)}


class ToolUse(NamedTuple):
    """The tools that the model is shown, and what it is to do with them."""

    shown: list[Function]
    required: bool = False
    named: str | None = None  # the only one that it may call


class GenerationBody(Schema):
    """`model` is not checked: there is one, and the response names it."""

    prompt_field: ClassVar[str]
    format_field: ClassVar[str]

    model: str = ""
    thinking_budget: Annotated[int, Field(ge=0)] | None = None
    recall: bool = True
    skim: bool = True
    memory: bool = False
    surprise_threshold: Probability = 0.5

    def settings(self) -> Settings:
        raise NotImplementedError

    def common_settings(self) -> Json:
        return {
            "thinking_share": THINKING_SHARES.get(self.effort(), Settings.thinking_share),
            "thinking_budget": self.thinking_budget,
            "tools": [function.for_template() for function in self.tool_use().shown] or None,
            "recall": self.recall,
            "skim": self.skim,
            "reports_surprise": self.memory,
        }

    def effort(self) -> Effort:
        return "high"

    def conversation(self) -> list[Message]:
        return []

    def tool_use(self) -> ToolUse:
        return ToolUse([])

    def answer_schema(self) -> Json | None:
        return None

    def for_each_prompt(self) -> list[GenerationBody]:
        return [self]

    def choices_per_prompt(self) -> int:
        return 1

    def encode(self, tokenizer: PreTrainedTokenizerBase, processor: SeesAsAPerson | None, limit: int) -> Prompt:
        messages, settings = [message.for_template() for message in self.conversation()], self.settings()
        options = {"enable_thinking": self.effort() != "none", "continue_final_message": settings.continues}
        return encode_prompt(tokenizer, processor, messages, settings.tools, token_limit=limit, **options)

    def texts(self) -> list[str]:
        """Those in which a source may stand."""
        if isinstance(prompt := getattr(self, "prompt", None), str):
            return [prompt]
        return [message_text(message.for_template()) for message in self.conversation()]

    def describe(self, place: Place) -> Json:
        """A place in `texts()`, in the client's terms."""
        messages = self.conversation()
        if messages and messages[place.message].documents():
            return place._asdict() | messages[place.message].place_among_files(place.offset)
        return place._asdict()


def encode_raw(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> Prompt:
    """The caller writes the whole prompt here, so its control tokens count as such."""
    return Prompt(encode_in_windows(tokenizer.encode, text, limit))
