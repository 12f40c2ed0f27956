"""The converted model's tokenizer, chat template and sampling settings."""

import json
from importlib.resources import files
from typing import Any

from jinja2 import TemplateError
from transformers import GenerationConfig

from ..loading import load_tokenizer
from ..prompts import CHAT_TEMPLATE, shared_length
from .donor import Donor

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What time is it?"}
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


def _packaged(name: str) -> dict[str, Any]:
    return json.loads(files("norn").joinpath(name).read_bytes())


def make_tokenizer(donor: Donor) -> Any:
    if not any((donor.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise FileNotFoundError(f"{donor.name} has no tokenizer files")
    tokenizer = load_tokenizer(str(donor.folder))
    if not tokenizer.chat_template or _renders(tokenizer, None) == _renders(tokenizer, CHAT_TEMPLATE):
        tokenizer.chat_template = CHAT_TEMPLATE
    if not tokenizer.response_template and "<|im_start|>assistant" in (_renders(tokenizer, None)[0] or ""):
        tokenizer.response_template = _packaged("tokenizer_config.json")["response_template"]
    return tokenizer


def _renders(tokenizer: Any, template: str | None) -> list[str | None]:
    return [_render(tokenizer, chat_template=template, add_generation_prompt=True, **probe) for probe in PROBES]


def _render(tokenizer: Any, **arguments: Any) -> str | None:
    try:
        return tokenizer.apply_chat_template(**arguments, tokenize=False)
    except (TemplateError, TypeError):  # templates refuse the roles and fields that they do not know
        return None


def system_markers(tokenizer: Any) -> dict[str, Any]:
    """The config fields by which the model recognises a system turn; none if the template does not mark one."""
    texts = [_render(tokenizer, conversation=[{**SYSTEM, "content": word}, USER]) for word in ("Alpha", "Omega")]
    if None in texts:
        return {}
    first, second = tokenizer(texts, add_special_tokens=False).input_ids
    shared = shared_length(first, second)
    controls = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    end = next((token for token in first[shared:] if token in controls), None)
    # Only up to the role's name: some templates go on with today's date.
    named = next((n for n in range(1, shared + 1) if "sys" in tokenizer.decode(first[:n]).lower()), None)
    if end is None or named is None:
        return {}
    return {"system_start_ids": first[:named], "system_end_id": end}


def make_generation_config(donor: Donor) -> GenerationConfig:
    """The donor's stop tokens and sampling, or Norn's sampling if it has none."""
    if (donor.folder / "generation_config.json").is_file():
        settings = GenerationConfig.from_pretrained(donor.folder).to_diff_dict()
    else:
        settings = GenerationConfig.from_model_config(donor.config).to_diff_dict()
    # A repetition penalty also falls on the prompt, and so punishes quoting a document.
    for field in ("repetition_penalty", "max_length", "cache_implementation", "_from_model_config"):
        settings.pop(field, None)
    return GenerationConfig(**(settings if "do_sample" in settings else _packaged("generation_config.json") | settings))
