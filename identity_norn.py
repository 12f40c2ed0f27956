"""Tells one model from another, so that a saved state is only ever read by the model that wrote it."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

STATE_SETTINGS = (
    "sliding_window",
    "num_sinks",
    "num_slots",
    "slot_shares",
    "slot_span",
    "slot_horizon",
    "archive_tokens",
    "hologram_depth",
    "rms_norm_eps",
    "rope_parameters",
    "layer_kinds",
    "local_window",
    "local_rope_parameters",
    "layers_without_rope",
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
SAMPLES, FINGERPRINT_SAMPLES = 4096, 64  # of each tensor
UNSEEN_BY_STATES = ("vision", "spelling", "rotary_emb")  # a picture that has been read no longer depends on the first


class Origin(NamedTuple):
    """The model that wrote a cache."""

    name: str
    weights_id: str | None
    settings: dict[str, Any]  # the config fields that shape the state
    fingerprints: dict[str, list[str]] = {}  # of its weights as they were then

    def check(self, model: "Origin") -> None:
        """Refuses a model that is not this one."""
        ours, theirs = self.fingerprints, model.fingerprints
        agree = {group: any(map(str.__eq__, ours[group], theirs[group])) for group in ours.keys() & theirs.keys()}
        if self.weights_id != model.weights_id and not agree.get("projections"):
            raise ValueError(
                f"this state was written by another model: {self.name} (weights {self.weights_id}), "
                f"not {model.name} (weights {model.weights_id})"
            )
        for field, value in self.settings.items():
            if value != model.settings[field]:
                raise ValueError(
                    f"this state was written by {self.name} with {field}={value}, "
                    f"and {model.name} has {field}={model.settings[field]}"
                )
        if not all(agree.values()):
            raise ValueError(
                f"this state was written by {self.name} with other weights than {model.name} has now: "
                "they have been trained, edited or given an adapter. Read the text again"
            )


def weights_digest(named_tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Names a backbone's weights from a sample of each. Rounding them to bfloat16 does not change the name."""
    digests = []
    for name, tensor in named_tensors:
        sample = tensor.detach().flatten()[:: tensor.numel() // SAMPLES | 1].to("cpu", torch.bfloat16)
        digests.append(hashlib.sha256(name.encode() + sample.float().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def origin_of(backbone: PreTrainedModel) -> Origin:
    config = backbone.config
    settings = {field: getattr(config, field) for field in STATE_SETTINGS}
    # Weights change at every step of training, and a compiled call cannot look at them.
    marks = {} if backbone.training or torch.compiler.is_compiling() else _fingerprints(backbone)
    return Origin(config.name_or_path or "an unsaved model", config.weights_id, settings, marks)


def _fingerprints(backbone: nn.Module) -> dict[str, list[str]]:
    """Of the weights as they are now, adapters included: one of the unquantised projections, and one of the rest.

    Each is taken in both half precisions, so that the same weights in another dtype agree in at least one.
    """
    groups: dict[str, list[Tensor]] = {"projections": [], "other": []}
    for name, module in backbone.named_modules():
        for kind, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_projection = kind == "weight" and isinstance(module, nn.Linear) and "lora_" not in name
            if tensor is not None and kind != "scale" and not name.startswith(UNSEEN_BY_STATES):
                groups["projections" if is_projection else "other"].append(tensor)
    marks = {}
    for group, tensors in groups.items():
        is_plain = all(type(each) in (Tensor, nn.Parameter) and not each.is_meta for each in tensors)
        if is_plain and all(each.itemsize > 1 and each.dtype != torch.int32 for each in tensors):  # nor packed
            samples = [tensor.data.reshape(-1)[:: tensor.numel() // FINGERPRINT_SAMPLES | 1] for tensor in tensors]
            sample = torch.cat([each.to(samples[0].device) for each in samples]).float().cpu()
            rounded = (sample.to(dtype).float().numpy() for dtype in (torch.bfloat16, torch.float16))
            marks[group] = [hashlib.sha256(values.data).hexdigest()[:16] for values in rounded]
    return marks
