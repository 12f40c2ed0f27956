"""The converted model's tokenizer, chat template and sampling settings."""

import json
from importlib.resources import files
from math import inf
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..common.loading import load_tokenizer
from ..common.prompts import CHAT_TEMPLATE, control_tokens, shared_length, try_render, turn_end
from .donor import Donor
from .unpacking import has_tokenizer

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What time is it?"}
ANSWER = {"role": "assistant", "content": "Noon."}
THOUGHT = {"role": "assistant", "content": "<think>\nLook it up.\n</think>\n\nNoon."}
TOOL = {"type": "function", "function": {"name": "clock", "description": "The time.", "parameters": {"type": "object"}}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}],
}
PROBES: list[dict[str, Any]] = [
    {"conversation": [USER]},
    {"conversation": [USER], "enable_thinking": False},
    {"conversation": [SYSTEM, USER, THOUGHT, USER]},
    {"conversation": [USER, CALL, {"role": "tool", "content": "12:00"}], "tools": [TOOL]},
]
SYSTEM_TURN = """\
{#- Gives the system prompt a turn of its own at the start, where the model pins it and reads it once. -#}
{%- if messages and messages[0].role == "system" -%}
    {%- set rules = messages[0].content -%}
    {%- set rules = rules if rules is string else rules | map(attribute="text") | join -%}
    {%- set turn = [{"role": "user", "content": "System: " ~ rules}, {"role": "assistant", "content": "OK."}] -%}
    {%- set messages = turn + messages[1:] -%}
{%- endif -%}
"""
TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
SAMPLING_RANGES = {"temperature": (0, inf), "top_k": (-1, inf), "top_p": (0, 1), "min_p": (0, 1), "typical_p": (0, 1)}
# The rest would change how `generate` reads or caches. A repetition penalty would punish quoting a document.
KEPT_FIELDS = {*TOKEN_FIELDS, *SAMPLING_RANGES, "do_sample", "max_new_tokens", "suppress_tokens", "bad_words_ids"}


def _packaged(name: str) -> dict[str, Any]:
    return json.loads(files("norn").joinpath(name).read_bytes())


def make_tokenizer(donor: Donor) -> Any:
    if not has_tokenizer(donor.folder):
        raise FileNotFoundError(f"{donor.name} has no tokenizer files")
    return with_chat_format(load_tokenizer(str(donor.folder)))


def with_chat_format(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Gives `tokenizer` the templates of a Norn model, and makes control tokens in messages stay text."""
    if not tokenizer.chat_template:
        tokenizer.chat_template = _template_for_base_model(tokenizer)
    elif _renders(tokenizer, None) == _renders(tokenizer, CHAT_TEMPLATE):
        tokenizer.chat_template = CHAT_TEMPLATE
    elif isinstance(templates := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: _with_system_turn(tokenizer, text) for name, text in templates.items()}
    else:
        tokenizer.chat_template = _with_system_turn(tokenizer, templates)
    question, *_, with_call = (text or "" for text in _renders(tokenizer, None))
    # Norn's reads calls that are written in JSON, and Qwen3.5 writes them in tags.
    if not tokenizer.response_template and "<|im_start|>assistant" in question and "<function=" not in with_call:
        tokenizer.response_template = _packaged("tokenizer_config.json")["response_template"]
    tokenizer.sanitize_control_tokens = True
    return tokenizer


def _template_for_base_model(tokenizer: PreTrainedTokenizerBase) -> str:
    """Norn's, with the start token that the model was trained behind, and an end that is one of its tokens."""
    template = CHAT_TEMPLATE
    if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
        template = "{{- bos_token -}}\n" + template
    if "<|im_end|>" not in tokenizer.get_added_vocab() and tokenizer.eos_token:
        template = template.replace("<|im_end|>", json.dumps(tokenizer.eos_token, ensure_ascii=False)[1:-1])
    return template


def _with_system_turn(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    """Mistral's templates refuse a system prompt, or make it part of the first or of the latest user message."""
    merged = {**USER, "content": f"{SYSTEM['content']}\n\n{USER['content']}"}
    given, *without_system = (
        try_render(tokenizer, conversation, chat_template=template)
        for conversation in ([SYSTEM, USER, ANSWER, USER], [merged, ANSWER, USER], [USER, ANSWER, merged])
    )
    lacks_one = given is None or given in without_system
    return SYSTEM_TURN + template if lacks_one and not template.startswith(SYSTEM_TURN) else template


def _renders(tokenizer: PreTrainedTokenizerBase, template: str | None) -> list[str | None]:
    return [try_render(tokenizer, chat_template=template, add_generation_prompt=True, **probe) for probe in PROBES]


def system_markers(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The config fields by which the model recognises a system turn; none if the template does not mark one."""
    texts = [try_render(tokenizer, [{**SYSTEM, "content": word}, USER]) for word in ("Alpha", "Omega")]
    if None in texts:
        return {}
    first, second = tokenizer(texts, add_special_tokens=False).input_ids
    shared, is_control = shared_length(first, second), control_tokens(tokenizer).fullmatch
    controls = {index for index, token in tokenizer.added_tokens_decoder.items() if is_control(token.content)}
    end = next((token for token in first[shared:] if token in controls), None)
    # Only up to the role's name: some templates go on with today's date. DeepSeek's has only its start token there.
    unnamed = shared if set(first[:shared]) <= controls else 0
    opening = next((n for n in range(1, shared + 1) if "sys" in tokenizer.decode(first[:n]).lower()), unnamed)
    if end is None or not opening:
        return {}
    return {"system_start_ids": first[:opening], "system_end_id": end}


def make_generation_config(donor: Donor, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """The donor's stop tokens and the template's, with the donor's sampling, or Norn's if it has none."""
    file = donor.folder / "generation_config.json"
    try:
        settings = {field: getattr(donor.config, field, None) for field in TOKEN_FIELDS}
        settings |= {field: value for field in TOKEN_FIELDS if (value := getattr(donor.whole_config, field, None))}
        stored = dict(json.loads(file.read_bytes())) if file.is_file() else {}
        settings |= {field: value for field, value in stored.items() if field in KEPT_FIELDS and value is not None}
        config = GenerationConfig(**_sampling(settings) | _tokens(settings, tokenizer, donor.config.vocab_size))
        config.validate(strict=True)  # as saving will
    except (TypeError, ValueError) as error:
        raise ValueError(f"{donor.name}'s {file.name} cannot be used: {error}") from None
    return config


def _sampling(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, less the sampling fields that greedy decoding would ignore."""
    if "do_sample" not in settings:
        settings = _packaged("generation_config.json") | settings
    if not settings["do_sample"] or settings.get("temperature") == 0:
        return {field: value for field, value in settings.items() if field not in SAMPLING_RANGES} | {
            "do_sample": False
        }
    for field, (low, high) in SAMPLING_RANGES.items():
        value = settings.get(field, low)
        if not (isinstance(value, int if field == "top_k" else int | float) and low <= value <= high):
            raise ValueError(f"{field} is {value!r}")
    return settings | ({"top_k": 0} if settings.get("top_k") == -1 else {})  # vLLM's way to say "all"


def _tokens(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> dict[str, Any]:
    """An id outside the vocabulary, such as -1, stands for none."""

    def known(*tokens: Any) -> list[int]:
        if wrong := [token for token in tokens if not isinstance(token, int | None)]:
            raise ValueError(f"{wrong[0]!r} is not a token id")
        return [token for token in dict.fromkeys(tokens) if token is not None and 0 <= token < vocab_size]

    ends = settings["eos_token_id"]
    ends = known(*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id, turn_end(tokenizer))
    single = {field: next(iter(known(settings[field])), None) for field in ("bos_token_id", "pad_token_id")}
    return single | {"eos_token_id": ends[0] if len(ends) == 1 else ends or None}
