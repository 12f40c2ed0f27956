"""What Norn adds to a donor, and the small file that holds it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cache_norn import write_tensors
from ...configuration_norn import NornConfig
from ...modeling_norn import NornForCausalLM
from ...precision_norn import KEPT_IN_FP32
from ..common.files import read_noted_tensors
from .donor import Donor
from .fit.layers import is_added

FORMAT = "norn-added-weights-1"
SETTINGS = ("sliding_window", "num_sinks", "num_slots", "scorer_size", "archive_tokens", "hologram_depth")
SETTING_GROUPS = ("slot_", "memory_", "second_memory_", "adapter_")
# What a file means by leaving these out.
UNSTATED = {name: getattr(NornConfig, name) for name in ("archive_tokens", "slot_remarks")}


class AddedWeights(NamedTuple):
    tensors: dict[str, Tensor]
    notes: dict[str, Any]  # the donor and settings that they were fitted for, and a sentence on how

    @classmethod
    def of(cls, tensors: dict[str, Tensor], donor: Donor, config: NornConfig, training: str) -> AddedWeights:
        """In the donor's dtype, but for the parts that always run in fp32."""
        stored = {
            name: tensor.detach().to("cpu", torch.float32 if set(name.split(".")) & set(KEPT_IN_FP32) else donor.dtype)
            for name, tensor in tensors.items()
            if _is_fitted(name)
        }
        settings = {name: value for name, value in config.to_dict().items() if _is_setting(name)}
        return cls(
            stored, {"donor": donor.name, "donor_digest": donor.digest, "settings": settings, "training": training}
        )

    def for_config(self, config: NornConfig) -> AddedWeights:
        """Those that a model of this config has; refuses if any is missing."""
        with torch.device("meta"):
            needed = {
                name: value.shape for name, value in NornForCausalLM(config).state_dict().items() if _is_fitted(name)
            }
        for name, shape in needed.items():
            if name not in self.tensors or self.tensors[name].shape != shape:
                raise ValueError(f"the added weights have no {name} of shape {list(shape)}")
        return self._replace(tensors={name: self.tensors[name] for name in needed})

    def save(self, path: Path) -> None:
        write_tensors(path, self.tensors, {"format": FORMAT, "notes": json.dumps(self.notes)})

    @classmethod
    def load(cls, path: Path, donor: Donor) -> AddedWeights:
        tensors, notes = read_noted_tensors(path, FORMAT, "a file of added weights", "--save-weights")
        if notes["donor_digest"] != donor.digest:
            raise ValueError(f"{path} was fitted for {notes['donor']}, and {donor.name} has other weights")
        return cls(tensors, notes | {"settings": UNSTATED | notes["settings"]})


def _is_fitted(name: str) -> bool:
    return is_added(name) and ".spelling." not in name


def _is_setting(name: str) -> bool:
    return name in SETTINGS or name.startswith(SETTING_GROUPS)
