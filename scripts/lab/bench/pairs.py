"""A Norn model and its donor, loaded alike: from a folder, or with random weights in a preset's shape."""

from typing import Any, NamedTuple

import torch
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedModel, Qwen3Config, Qwen3ForCausalLM

from ....configuration_norn import NornConfig
from ....modeling_norn import NornForCausalLM
from ....precision_norn import allow_nf4_repacking
from ...common.loading import load_model, load_norn, pick_device, pick_dtype

SHARED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rope_parameters",
    "rms_norm_eps",
)


class ModelPair(NamedTuple):
    norn: NornForCausalLM
    donor: PreTrainedModel


def _greedy_and_endless(norn: NornForCausalLM, donor: PreTrainedModel) -> ModelPair:
    for model in (norn, donor):
        model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    return ModelPair(norn, donor)


def load_pair(name: str, donor: str | None, device: str, dtype: str, four_bit: bool) -> ModelPair:
    norn = load_norn(name, device, dtype, four_bit, only_generates=True)
    if not (donor := donor or norn.config.donor):
        raise ValueError(f"{name} does not name its donor; pass --donor")
    return _greedy_and_endless(norn, load_model(donor, device, dtype, four_bit, only_generates=True))


def preset_config(name: str) -> NornConfig:
    """With a converted model's sinks and slots, and Qwen3's norms."""
    return NornConfig.from_preset(name, num_sinks=4, num_slots=512, qk_norm=True)


def qwen3_like(config: NornConfig) -> Qwen3Config:
    return Qwen3Config(**{field: getattr(config, field) for field in SHARED_FIELDS})


def random_pair(config: NornConfig, device: str, dtype: str, four_bit: bool) -> ModelPair:
    """As if freshly converted from a Qwen3: the two share their weights, and the memory's output is zero."""
    place = pick_device(device)
    precision = pick_dtype(dtype, place)
    donor_config = qwen3_like(config)
    torch.manual_seed(0)
    with place:
        weights = NornForCausalLM._from_config(config, dtype=precision).state_dict()
    for name, tensor in weights.items():
        if ".memory.out_proj." in name:
            tensor.zero_()
    with torch.device("meta"):
        donor_weights = {name: weights[name] for name in Qwen3ForCausalLM(donor_config).state_dict()}

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": precision}
    nf4 = BitsAndBytesConfig(**settings) if four_bit else None

    def load(kind: Any, config: Any, state_dict: dict[str, torch.Tensor]) -> Any:
        model = kind.from_pretrained(
            None, config=config, state_dict=state_dict, dtype=precision, device_map=place, quantization_config=nf4
        )
        allow_nf4_repacking(model, precision == torch.bfloat16)
        return model

    norn = load(NornForCausalLM, config, weights)
    norn.config.weights_id = "random"
    return _greedy_and_endless(norn, load(Qwen3ForCausalLM, donor_config, donor_weights))
