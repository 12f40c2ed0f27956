"""Greedy replies from a model in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from .....identity_norn import weights_digest
from ....common.jobs import digest
from ....common.loading import load_model, load_tokenizer, pick_device, speed_up
from ....common.prompts import encode_chat, end_tokens, shared_length
from ...tables import Row
from ..answers import empty_cache, generate, read
from .grading import ModelReply
from .prompting import Prompting, Replies

DATE = "26 Jul 2024"  # some templates would write today's
PLAIN_ATTENTION = ("llama", "qwen2", "qwen3")


class LocalModel:
    def __init__(self, source: str, device: str, dtype: str, four_bit: bool) -> None:
        self.source, self.device, self.dtype, self.four_bit = source, device, dtype, four_bit
        self.name = Path(source).as_posix() + (" in NF4" if four_bit else "")
        pick_device(device)
        self.tokenizer = load_tokenizer(source)
        if not self.tokenizer.chat_template:
            raise ValueError(f"{source} has no chat template, and the questions are asked in a chat")

    @contextmanager
    def opened(self) -> Iterator[Row]:
        model = self.model = load_model(self.source, self.device, self.dtype, self.four_bit, only_generates=True)
        ends = sorted(end_tokens(model, self.tokenizer))
        model.generation_config = GenerationConfig(eos_token_id=ends, pad_token_id=0)  # no sampling and no penalties
        config, _ = PreTrainedConfig.get_config_dict(self.source)  # as stored, without a later release's new defaults
        yield {
            "weights": weights_digest(model.state_dict().items()),
            "config": digest([config, ends, self.tokenizer.chat_template]),
            "dtype": str(model.dtype).removeprefix("torch."),
        }
        del self.model  # before the next is loaded

    def answer(self, questions: dict[str, str], prompting: Prompting) -> Replies:
        prompts = {
            name: encode_chat(self.tokenizer, prompting.messages(text), date_string=DATE, **prompting.template_options)
            for name, text in questions.items()
        }
        # Like lengths waste little on padding, and with the longest first a lack of memory shows at once.
        names = sorted(prompts, key=lambda name: -len(prompts[name]))
        ordered, size = [prompts[name] for name in names], prompting.batch_size
        batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
        for name, ids in zip(names, _continue_all(self.model, batches, prompting.max_tokens), strict=True):
            yield (
                name,
                ModelReply(self.tokenizer.decode(ids, skip_special_tokens=True), len(ids) == prompting.max_tokens),
            )


def _can_share(config: PreTrainedConfig) -> bool:
    """Whether the cache can be copied, and padding may stand between it and a prompt."""
    if config.model_type == "norn":
        return True
    return config.model_type in PLAIN_ATTENTION and not getattr(config, "sliding_window", None)


def _continue_all(model: PreTrainedModel, batches: list[list[list[int]]], limit: int) -> Iterator[list[int]]:
    """What all prompts start with is read only once, where the architecture allows."""
    shared, cache = 0, None
    if _can_share(model.config):
        if model.config.model_type != "norn":
            speed_up(model)
        first = batches[0][0]
        shared = min(shared_length(first, prompt[:-1]) for prompt in chain(*batches))
        read(model, first[:shared], cache := empty_cache(model))
    for batch in batches:
        yield from generate(model, cache, [prompt[shared:] for prompt in batch], limit)
