"""Small seeded models, in which every part changes the output."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from norn import NornConfig, NornForCausalLM
from norn.scripts.common.prompts import CHAT_TEMPLATE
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


def donor(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    settings = {**BACKBONE, "head_dim": 16, "max_position_embeddings": 256, **config}
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()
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
        a, b = (
            entries.take((entries.priority % 2**31 - (entries.priority == -(2**62)).long()).argsort(2))
            for entries in (ours.attention, theirs.attention)
        )
        assert torch.equal(a.priority % 2**31, b.priority % 2**31)
        for x, y in zip(
            (a.keys, a.values, *(ours.memory or ())), (b.keys, b.values, *(theirs.memory or ())), strict=True
        ):
            assert relative_error(x, y) < 1e-4
