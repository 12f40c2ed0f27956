"""`norn convert --check`: what a conversion would give, from the donor's config alone."""

from collections import Counter

import torch
from torch import nn

from ...configuration_norn import FULL, RECURRENT, SLIDING, NornConfig
from ...modeling_norn import NornForCausalLM
from ...recall_archive import archive_bytes
from .donor import DonorOutline
from .sizing import CacheSizes, cache_bytes, make_config
from .vision import own_vision_settings

NF4_BYTES = 0.5 + 4 / 64  # a weight, with an fp32 scale for each 64
COMPARED_AT = 2**16  # tokens


def check(name: str, sizes: CacheSizes) -> None:
    donor = DonorOutline(name)
    # The tokenizer decides how much spelling the model holds, which is no part of its state.
    config = make_config(
        donor, sizes, {}, {"spelling_tokens": 1}, own_vision_settings(donor) if donor.family.keeps_vision else {}
    )
    in_bf16, in_nf4 = _weight_bytes(config)
    archive = archive_bytes(config.archive_tokens) + config.archive_picture_bytes
    print(f"{name} converts: {donor.whole_config.model_type}, {donor.num_parameters:,} parameters")
    rows = {
        "Layers": _layers(config),
        "State": f"at most {_size(cache_bytes(config))} a sequence in bfloat16, with an archive of {_size(archive)}",
        "Donor": f"{_size(_donor_cache_bytes(config))} of keys and values at {COMPARED_AT:,} tokens",
        "Weights": f"{_size(in_bf16)} in bfloat16, {_size(in_nf4)} in NF4"
        + ", which leaves the experts as they are" * bool(config.expert_layers),
        "On disk": _size(in_bf16 // 2 * donor.dtype.itemsize),
    }
    for label, text in rows.items():
        print(f"{label:9}{text}")


def _layers(config: NornConfig) -> str:
    counts = Counter(map(config.layer_kind, range(config.num_hidden_layers)))
    fates = {
        FULL: f"get a window of {config.sliding_window}, {config.num_sinks} sinks and {config.num_slots} slots",
        SLIDING: f"keep their own window of {config.local_window}",
        RECURRENT: "keep their own recurrent state",
    }
    return "; ".join(f"{counts[kind]} {fate}" for kind, fate in fates.items() if counts[kind])


def _weight_bytes(config: NornConfig) -> tuple[int, int]:
    """In bfloat16, and with the layers' projections in NF4."""
    with torch.device("meta"):
        model = NornForCausalLM(config).to(torch.bfloat16)
    whole = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    projections = (each.weight for each in model.model.layers.modules() if type(each) is nn.Linear)
    return whole, whole - sum(int((2 - NF4_BYTES) * each.numel()) for each in projections if each.itemsize == 2)


def _donor_cache_bytes(config: NornConfig) -> int:
    """Its keys and values, in bfloat16."""
    held = {FULL: COMPARED_AT, SLIDING: min(config.local_window or 0, COMPARED_AT), RECURRENT: 0}
    tokens = sum(held[config.layer_kind(index)] for index in range(config.num_hidden_layers))
    return tokens * 2 * config.num_key_value_heads * config.head_dim * torch.bfloat16.itemsize


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 10**9 else f"{count / 1e6:.1f} MB"
