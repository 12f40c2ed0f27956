"""Tells one model from another, so that a saved state is only ever read by the model that wrote it."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .cache_norn import Origin

STATE_SETTINGS = (
    "sliding_window",
    "num_sinks",
    "num_slots",
    "slot_shares",
    "slot_span",
    "slot_horizon",
    "slot_exact_share",
    "archive_tokens",
    "hologram_depth",
    "rms_norm_eps",
    "rope_parameters",
    "early_exit",
    "memory_layers",
    "memory_type",
    "second_memory_type",
    "memory_features",
    "memory_feature_dim",
    "memory_decay",
    "memory_shared_conv",
    "memory_copies",
    "memory_unit_keys",
)
SAMPLES = 4096  # of each tensor


def weights_digest(named_tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Names a backbone's weights from a sample of each. Rounding them to bfloat16 does not change the name."""
    digests = []
    for name, tensor in named_tensors:
        sample = tensor.detach().flatten()[:: tensor.numel() // SAMPLES | 1].to("cpu", torch.bfloat16)
        digests.append(hashlib.sha256(name.encode() + sample.float().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def origin_of(backbone: PreTrainedModel) -> Origin:
    config = backbone.config
    # A model that was never saved has no id yet. Its weights change at every step while it trains.
    weights_id = config.weights_id or (
        "in training" if backbone.training else weights_digest(backbone.state_dict().items())
    )
    settings = {field: getattr(config, field) for field in STATE_SETTINGS}
    return Origin(config.name_or_path or "an unsaved model", weights_id, settings)
