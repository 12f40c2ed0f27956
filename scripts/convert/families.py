"""The donors that Norn converts, each described by its config's fields and its tensors' names."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...configuration_norn import SLIDING

# The fields that a donor's config and NornConfig name alike.
COPIED = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
    "hidden_act max_position_embeddings rope_parameters rms_norm_eps attention_bias attention_dropout mlp_bias "
    "tie_word_embeddings initializer_range pad_token_id bos_token_id eos_token_id"
)


class Family(NamedTuple):
    fields: Mapping[str, Any] = {}  # NornConfig's that differ from a Llama's: a value, or a function of the text config
    refused: tuple[str, ...] = ()  # fields of the text config that Norn cannot reproduce if they are set
    text_config: str | None = None  # the field that holds it, in a multimodal config
    renamed: Mapping[str, str] = {}  # from a pattern in a stored tensor's name to the text model's
    left_out: tuple[str, ...] = ()  # patterns for the starts of the stored names that are no part of the text model
    keeps_vision: bool = False  # its tower, projector and processor are Idefics3's

    def settings(self, config: Any) -> dict[str, Any]:
        """The NornConfig fields that make it compute what a donor of this text config does."""
        copied = {field: getattr(config, field) for field in COPIED.split() if hasattr(config, field)}
        return copied | {field: value(config) if callable(value) else value for field, value in self.fields.items()}

    def name_of(self, stored: str) -> str | None:
        """A stored tensor's name in the text model; None if it is left out."""
        if stored.endswith("rotary_emb.inv_freq") or any(re.match(pattern, stored) for pattern in self.left_out):
            return None
        for pattern, replacement in self.renamed.items():
            stored = re.sub(pattern, replacement, stored)
        return stored


def _sparse_layers(config: Any) -> list[int]:
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    return [index for index in sparse if config.num_experts and index not in config.mlp_only_layers]


def _with_rope_factor(config: Any) -> dict[str, Any]:
    """LongRoPE's factor is implied by the two lengths, but transformers warns at every load unless it is stated."""
    if (rope := config.rope_parameters)["rope_type"] != "longrope":
        return rope
    return {"factor": config.max_position_embeddings / rope["original_max_position_embeddings"], **rope}


def _for_its_modules(config: Any) -> dict[str, Any]:
    unneeded = ("_", "architectures", "auto_map", "dtype", "transformers_version")
    return {field: value for field, value in config.to_diff_dict().items() if not field.startswith(unneeded)}


def _multimodal(family: Family, *left_out: str) -> Family:
    """transformers has stored a language model under both of these prefixes."""
    renamed = {r"^(model\.language_model|language_model\.model)\.": "model.", r"^language_model\.lm_head": "lm_head"}
    return family._replace(text_config="text_config", renamed=renamed, left_out=(*family.left_out, *left_out))


QWEN3 = {"qk_norm": True, "mlp_bias": False}
OWN_WINDOWS = {
    "layer_kinds": lambda config: config.layer_types if SLIDING in config.layer_types else None,
    "local_window": lambda config: config.sliding_window,
}
GEMMA3 = Family(
    {
        **QWEN3,
        **OWN_WINDOWS,
        "hidden_act": lambda config: config.hidden_activation,
        "rope_parameters": lambda config: config.rope_parameters["full_attention"],
        "local_rope_parameters": lambda config: config.rope_parameters["sliding_attention"],
        "attention_scale": lambda config: config.query_pre_attn_scalar**-0.5,
        "embedding_scale": lambda config: config.hidden_size**0.5,
        "zero_centered_norms": True,
        "sandwich_norms": True,
    },
    refused=("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"),
)
QWEN3_5 = Family(
    {
        **QWEN3,
        "layer_kinds": lambda config: config.layer_types,
        # In text, the three axes of its multimodal RoPE hold the same position.
        "rope_parameters": lambda config: {k: v for k, v in config.rope_parameters.items() if "mrope" not in k},
        "borrowed_config": _for_its_modules,
        "attention_gate": True,
        "zero_centered_norms": True,
    },
    renamed={r"^model\.language_model\.": "model."},
    left_out=(r"mtp\.",),
)
QWEN3_5_MOE = QWEN3_5._replace(
    fields={**QWEN3_5.fields, "expert_layers": lambda config: list(range(config.num_hidden_layers))}
)
IDEFICS3 = Family(
    text_config="text_config",
    renamed={r"^model\.text_model\.": "model."},
    left_out=(r"model\.(vision_model|connector)\.",),
    keeps_vision=True,
)
FAMILIES = {
    "llama": Family(),
    "mistral": Family({"attention_bias": False, "mlp_bias": False}),
    "qwen2": Family({"attention_bias": True, "attention_output_bias": False, "mlp_bias": False}),
    "qwen3": Family(QWEN3),
    "qwen3_moe": Family({**QWEN3, "expert_layers": _sparse_layers, "borrowed_config": _for_its_modules}),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": _multimodal(QWEN3_5, r"model\.visual\."),
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_moe": _multimodal(QWEN3_5_MOE, r"model\.visual\."),
    "gemma3_text": GEMMA3,
    "gemma3": _multimodal(GEMMA3, r"(model\.)?(vision_tower|multi_modal_projector)\."),
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "phi3": Family(
        {"fused_projections": True, "attention_bias": False, "mlp_bias": False, "rope_parameters": _with_rope_factor}
    ),
    "smollm3": Family(
        {
            **OWN_WINDOWS,
            "layers_without_rope": lambda config: [
                index for index in range(config.num_hidden_layers) if not config.no_rope_layers[index]
            ],
        }
    ),
}
