"""Byte-level tokenizers with the real chat templates and control tokens of the donors' families."""

from importlib.resources import files

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

DEEPSEEK_TAGS = [
    "User",
    "Assistant",
    "tool▁calls▁begin",
    "tool▁calls▁end",
    "tool▁call▁begin",
    "tool▁call▁end",
    "tool▁sep",
]
# The start token, the end token, other special tokens, and added tokens that are not special
TOKENS = {
    "llama": (
        "<|begin_of_text|>",
        "<|end_of_text|>",
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"],
        [],
    ),
    "mistral": ("<s>", "</s>", ["[INST]", "[/INST]", "[TOOL_CALLS]"], []),
    "qwen": (
        None,
        "<|endoftext|>",
        ["<|im_start|>", "<|im_end|>"],
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    "gemma": ("<bos>", "<eos>", ["<start_of_turn>", "<end_of_turn>"], []),
    "phi3": (None, "<|endoftext|>", ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], []),
    "phi4_mini": (None, "<|endoftext|>", ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], []),
    "phi4": (None, "<|im_end|>", ["<|im_start|>", "<|im_sep|>"], []),
    "smollm3": (None, "<|im_end|>", ["<|im_start|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "deepseek": (
        "<｜begin▁of▁sentence｜>",
        "<｜end▁of▁sentence｜>",
        [],
        ["<think>", "</think>", *(f"<｜{tag}｜>" for tag in DEEPSEEK_TAGS)],
    ),
}
MISTRAL = ["mistral", "mistral_v2", "mistral_v3", "mistral_7b_v0_3", "mistral_nemo"]
DEEPSEEK = ["deepseek_r1_distill", "deepseek_r1_distill_v2"]
TEMPLATES = ["llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_thinking_2507", *MISTRAL, *DEEPSEEK]
TEMPLATES += ["gemma3", "phi3", "phi3_5", "phi4", "phi4_mini", "smollm3", "qwen3_5_think", "qwen3_5_nothink"]


def tokenizer(name, base=False):
    start, end, special, added = next(tokens for family, tokens in TOKENS.items() if name.startswith(family))
    backend = Tokenizer(
        models.BPE({byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([token for token in (start, end, *special) if token])
    backend.add_tokens(added)
    if start:
        backend.post_processor = processors.TemplateProcessing(single=[start, "$A"], special_tokens=[(start, 256)])
    template = None if base else files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=start, eos_token=end, chat_template=template)
