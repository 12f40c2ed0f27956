"""Turns conversations and documents into token ids. A control token that a user wrote stays text."""

import re
import uuid
from importlib.resources import files
from itertools import groupby
from typing import Any

import torch
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

Message = dict[str, Any]

CHAT_TEMPLATE = files("norn").joinpath("chat_template.jinja").read_text(encoding="utf-8")
IMAGE = {"type": "image"}
IMAGE_MARKUP = "<|vision_start|><|image_pad|><|vision_end|>"  # what the template writes for that part


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def end_tokens(model: Any, tokenizer: Any = None) -> set[int]:
    """The ids that end a reply."""
    ends = model.generation_config.eos_token_id
    listed = [*(ends if isinstance(ends, list) else [ends]), getattr(tokenizer, "eos_token_id", None)]
    return {token for token in listed if token is not None}


def pad_left(rows: list[list[int]], device: torch.device, pad: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Input ids and their attention mask."""
    width = max(map(len, rows))
    padded = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=device)
    return padded.where(padded >= 0, pad), (padded >= 0).long()


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """The ids of `text` alone: no start token, and no control tokens."""
    return encode_marked_chat(tokenizer, _mark(text, _control_tokens(tokenizer)))


def encode_chat(
    tokenizer: Any,
    messages: list[Message],
    tools: list[dict[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    **template_kwargs: Any,
) -> list[int]:
    """The ids of a conversation in the tokenizer's chat template.

    A template without `<tool_call>` would drop tools, or ask for calls in a form that nothing here parses, so it gets
    them as plain messages.
    """
    messages, tools = _mark([[_join_text_parts(message) for message in messages], tools], _control_tokens(tokenizer))
    uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
    try:
        if uses_tools and "<tool_call>" not in tokenizer.get_chat_template(tools=tools):
            messages, tools = _tools_as_text(tokenizer, messages, tools), None
        text = tokenizer.apply_chat_template(
            messages, tools or None, add_generation_prompt=add_generation_prompt, tokenize=False, **template_kwargs
        )
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None
    return encode_marked_chat(tokenizer, text)


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Special tokens, and tags such as `<think>` that a tokenizer adds without calling them special."""
    added = tokenizer.added_tokens_decoder.values()
    tokens = [token.content for token in added if token.special or re.fullmatch(r"<.+>", token.content)]
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _join_text_parts(message: Message) -> Message:
    """Most templates read only strings, and two parts could spell a control token between them."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": content}
    parts: list[dict[str, Any]] = []
    for kind, group in groupby(content, lambda part: part["type"]):
        run = list(group)
        parts += [text_part("".join(part["text"] for part in run))] if kind == "text" else run
    return {**message, "content": parts[0]["text"] if [part["type"] for part in parts] == ["text"] else parts}


def _mark(value: Any, controls: re.Pattern[str]) -> Any:
    """As `sanitize_control_tokens` does, and in dict keys too, which tool schemas and arguments choose freely."""
    if isinstance(value, dict):
        return {_mark(key, controls): _mark(item, controls) for key, item in value.items()}
    if isinstance(value, list):
        return [_mark(item, controls) for item in value]
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):  # how Python holds bytes it could not decode
        raise ValueError("the text is not UTF-8")
    return mark_control_tokens(value, controls)


def _tools_as_text(tokenizer: Any, messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """Renders with Norn's template, and cuts the result into system, user and assistant messages again."""
    edge = uuid.uuid4().hex
    template = CHAT_TEMPLATE.replace("<|im_start|>", edge).replace("<|im_end|>", edge)
    picture = uuid.uuid4().hex
    template = template.replace(IMAGE_MARKUP, picture)
    turns = tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False).split(edge)
    roles_and_texts = (turn.split("\n", 1) for turn in turns[1::2])
    return [{"role": role, "content": _with_images(text.split(picture))} for role, text in roles_and_texts]


def _with_images(texts: list[str]) -> str | list[dict[str, str]]:
    """A message's content, with an image part between each text and the next."""
    parts = [part for text in texts for part in (IMAGE, text_part(text))]
    return texts[0] if len(texts) == 1 else parts[1:]
