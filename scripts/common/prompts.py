"""Turns conversations and documents into token ids. A control token that a user wrote stays text."""

import re
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

Message = dict[str, Any]

CHAT_TEMPLATE = files("norn").joinpath("chat_template.jinja").read_text(encoding="utf-8")
IMAGE = {"type": "image"}
IMAGE_MARKUP = "<|vision_start|><|image_pad|><|vision_end|>"  # what the template writes for that part
WINDOW = 2**16  # characters tokenised at once: a tokenizer needs over a hundred bytes for each
OVERLAP = 2**11  # characters that two windows share, far more than one token's choice depends on
LONGEST_TOKEN = 256  # characters
NOT_SPACE = re.compile(r"\S")


class TooManyTokensError(ValueError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the prompt is over the limit of {limit:,} tokens")


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> set[int]:
    """The ids that end a reply."""
    ends = model.generation_config.eos_token_id
    listed = [*(ends if isinstance(ends, list) else [ends]), getattr(tokenizer, "eos_token_id", None)]
    return {token for token in (*listed, turn_end(tokenizer)) if token is not None}


def turn_end(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The control token with which the chat template ends a reply."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    answer = uuid.uuid4().hex
    text = try_render(tokenizer, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}])
    found = control_tokens(tokenizer).match((text or "").partition(answer)[2].lstrip())
    return tokenizer.convert_tokens_to_ids(found[0]) if found else None


def try_render(tokenizer: PreTrainedTokenizerBase, conversation: list[Message], **arguments: Any) -> str | None:
    """None if the chat template refuses the conversation."""
    try:
        return _render(tokenizer, conversation, **arguments)
    except ValueError:
        return None


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of `text` alone: no start token, and no control tokens."""
    return encode_in_windows(partial(encode_marked_chat, tokenizer), _mark(text, control_tokens(tokenizer)))


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    tools: list[dict[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    *,
    continue_final_message: bool = False,
    token_limit: int | None = None,
    **template_kwargs: Any,
) -> list[int]:
    """The ids of a conversation in the tokenizer's chat template.

    A template without `<tool_call>` would drop tools, or move them from turn to turn, so it gets them as text.
    """
    messages, tools = _mark([[_join_text_parts(message) for message in messages], tools], control_tokens(tokenizer))
    final = messages.pop() if continue_final_message else None
    template = tokenizer.get_chat_template(tools=tools)
    uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
    if uses_tools and "<tool_call>" not in template:
        messages, tools = _tools_as_text(tokenizer, messages, tools), None
    options = {**template_kwargs, "tools": tools or None}
    if final:  # through a stand-in, since templates trim a message or cut thoughts out of it
        stand_in = uuid.uuid4().hex
        opening, found, _ = _render(tokenizer, [*messages, {**final, "content": stand_in}], **options).partition(
            stand_in
        )
        if not found or not isinstance(final["content"], str) or final.get("tool_calls"):
            raise ValueError("the last message can be continued only if it is text alone")
        text = opening + final["content"]
    else:
        text = _render(tokenizer, messages, add_generation_prompt=add_generation_prompt, **options)
        if add_generation_prompt and template_kwargs.get("enable_thinking") is False:
            text += _empty_thought(template, text)
    return encode_in_windows(partial(encode_marked_chat, tokenizer), text, token_limit)


def encode_in_windows(encode: Callable[[str], list[int]], text: str, limit: int | None = None) -> list[int]:
    """`encode(text)`, in memory that follows the text's size. Stops as soon as there are over `limit` tokens."""
    ids: list[int] = []
    shared: dict[int, int] = {}  # one int object for each token of the vocabulary, not for each of the text
    for part in _window_ids(encode, text):
        ids += map(shared.setdefault, part, part, strict=True)
        if limit is not None and len(ids) > limit:
            raise TooManyTokensError(limit)
    return ids


def _window_ids(encode: Callable[[str], list[int]], text: str) -> Iterator[list[int]]:
    """Each window takes over in the middle of its overlap with the last, where the two give the same tokens."""
    start, given, size = 0, 0, WINDOW
    while (end := start + size) < len(text):
        if word := NOT_SPACE.search(text, end, end + WINDOW):  # how white space is split depends on where it ends
            end = word.end()
        ids = encode(text[start:end])
        for next_start in range(end - OVERLAP, end - OVERLAP - LONGEST_TOKEN, -1):  # "aaaa..." must start in step
            overlap = encode(text[next_start:end])
            if (half := len(overlap) // 2) and overlap[-half:] == ids[-half:]:
                yield ids[given:-half]
                start, given, size = next_start, len(overlap) - half, WINDOW
                break
        else:
            size *= 2
    yield encode(text[start:])[given:]


def _render(tokenizer: PreTrainedTokenizerBase, messages: list[Message], **arguments: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    except (TemplateError, TypeError) as error:  # the second is how a template meets a field of another type
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None


def _empty_thought(template: str, prompt: str) -> str:
    """What makes a model answer directly, where its template ignores `enable_thinking`."""
    if prompt[-16:].rstrip().endswith("<think>"):
        return "\n</think>\n\n"
    # DeepSeek's first template only cuts old thoughts out, and leaves it to the model to open one.
    return "<think>\n\n</think>\n\n" if "</think>" in template and "<think>" not in template else ""


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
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


def _tools_as_text(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: list[dict[str, Any]] | None
) -> list[Message]:
    """Renders with Norn's template, and cuts the result into system, user and assistant messages again."""
    edge = uuid.uuid4().hex
    template = CHAT_TEMPLATE.replace("<|im_start|>", edge).replace("<|im_end|>", edge)
    picture = uuid.uuid4().hex
    template = template.replace(IMAGE_MARKUP, picture)
    turns = [
        turn.split("\n", 1)
        for turn in _render(tokenizer, messages, tools=tools, chat_template=template).split(edge)[1::2]
    ]
    # Some templates demand that roles alternate, and here a tool's result is a user's message.
    joined = [(role, "\n\n".join(text for _, text in run)) for role, run in groupby(turns, lambda turn: turn[0])]
    return [{"role": role, "content": _with_images(text.split(picture))} for role, text in joined]


def _with_images(texts: list[str]) -> str | list[dict[str, str]]:
    """A message's content, with an image part between each text and the next."""
    parts = [part for text in texts for part in (IMAGE, text_part(text))]
    return texts[0] if len(texts) == 1 else parts[1:]
