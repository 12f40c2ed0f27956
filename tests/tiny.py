"""Small seeded models, in which every part changes the output."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from norn import NornConfig, NornForCausalLM
from norn.scripts.common.prompts import CHAT_TEMPLATE
from norn.scripts.convert.families import FAMILIES
from norn.scripts.convert.recall import describe_vocabulary

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BACKBONE = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 2,
}
CACHE = {"sliding_window": 8, "num_sinks": 2, "num_slots": 6, "slot_span": 16, "slot_horizon": 200, "scorer_size": 8}
MEMORY = {"memory_heads": 2, "memory_head_dim": 16, "memory_copies": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3, 4, 5], "long_factor": [9] * 6}
RECURRENT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# What makes a donor of each family use all that sets it apart from a Llama.
TRAITS = {
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 5,
        "query_pre_attn_scalar": 9,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"original_max_position_embeddings": 128, "partial_rotary_factor": 0.75, "rope_parameters": LONGROPE},
    "smollm3": {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
    "qwen3_moe": {**EXPERTS, "mlp_only_layers": [0], "norm_topk_prob": True},
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": {**RECURRENT, **EXPERTS, "shared_expert_intermediate_size": 32},
}


def model(seed=0, **config):
    torch.manual_seed(seed)
    norn = NornForCausalLM(NornConfig(**{**BACKBONE, **CACHE, **MEMORY, **config})).eval()
    for name, buffer in norn.named_buffers():
        if ".scorer." in name:
            buffer.normal_(std=0.5)
    return norn


def recalling(seed=0, vocabulary=None, **config):
    """With an archive. Its replies are noise, but it finds what a question's words point to."""
    vocabulary = vocabulary or describe_vocabulary(tokenizer())
    norn = model(seed, **{"archive_tokens": 8192, "hologram_depth": 1, **vocabulary.settings, **config})
    norn.load_state_dict(vocabulary.tensors, strict=False)
    return norn


def donor_config(family, **config):
    settings = {**BACKBONE, "head_dim": 16, "max_position_embeddings": 256, **TRAITS.get(family, {}), **config}
    return AutoConfig.for_model(family, **deepcopy(settings))


def like(family, build=model, **config):
    """A model, as `build` makes it, with the weights of `donor(family)`."""
    source = donor(family)
    norn = build(**FAMILIES[family].settings(source.config) | config)
    assert not norn.load_state_dict(source.state_dict(), strict=False).unexpected_keys
    return norn


def donor(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(donor_config(family, **config)).eval()
    with torch.no_grad():
        for weight in built.parameters():
            if weight.ndim == 1:  # biases start at 0 and norms at 1, which would hide their loss
                weight.add_(0.2 * torch.randn_like(weight))
    return built


def tokenizer():
    """One token a byte, with ChatML's control tokens first."""
    vocabulary = {token: index for index, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=CHAT_TEMPLATE
    )


def save(built, folder):
    built.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def ids(length, rows=1, seed=0):
    return torch.randint(3, 259, (rows, length), generator=torch.Generator().manual_seed(seed))


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-12)).item()


def assert_same_state(actual, expected):
    """Two caches hold the same tokens. The order of the bank depends on how the input was cut, and means nothing."""
    assert torch.equal(actual.positions, expected.positions)
    assert torch.equal(actual.system_closed, expected.system_closed)
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        for recurrence, expected_recurrence in zip(ours.recurrences, theirs.recurrences, strict=True):
            for x, y in zip(recurrence or (), expected_recurrence or (), strict=True):
                assert relative_error(x, y) < 1e-4
        if ours.attention is None and theirs.attention is None:
            continue
        a, b = (
            entries.take((entries.priority % 2**31 - (entries.priority == -(2**62)).long()).argsort(2))
            for entries in (ours.attention, theirs.attention)
        )
        assert torch.equal(a.priority % 2**31, b.priority % 2**31)
        assert relative_error(a.keys, b.keys) < 1e-4 and relative_error(a.values, b.values) < 1e-4
